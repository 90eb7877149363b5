"""Synonyms for the values of the rules' inputs. Ambiguous ones, such as "yes" for cancer, are excluded."""

from collections.abc import Sequence
from typing import Any

NOT_KNOWN = frozenset(
    (
        *("", "-", "--", "–", "—", ".", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "nk", "unk"),
        *("unknown", "missing", "not-known", "not-given", "not-recorded", "not-available", "not-applicable"),
    )
)
YES = "yes y 1 1.0"
NO = "no n 0 0.0"
PRESENCE = {True: "present positive", False: "absent negative none"}
SYNONYMS: dict[str, dict[Any, str]] = {
    "smoker": {
        True: "smoker current currentsmoker active ever eversmoker former formersmoker ex exsmoker past previous quit",
        False: "never neversmoker neversmoked nonsmoker none",
    },
    "family_history": PRESENCE,
    "emphysema": PRESENCE | {True: "present positive trace mild moderate severe"},
    "immunosuppressed": {True: "immunosuppressed immunocompromised", False: "immunocompetent none"},
    "high_risk": {True: "high highrisk", False: "low lowrisk"},
    "spiculated": {True: "spiculated present", False: "absent smooth"},
    "sex": {"female": "f woman", "male": "m man"},
    "cancer": {"none": f"{NO} false never"},
    "setting": {"first-screen": "baseline baselinescreen", "repeat-screen": "annualscreen"},
    "guideline": {"lung-rads-volume": "lungradsbyvolume"},
    "type": {"non-solid": "groundglass ggn", "part-solid": "semisolid"},
}


def build_spelling_map(name: str, choices: Sequence[Any]) -> dict[str, Any]:
    """Map each spelling, in lower case and without spaces or hyphens, to its choice."""
    entries = [(choice, str(choice).lower().replace("-", "")) for choice in choices]
    entries += SYNONYMS.get(name, {}).items()
    if True in choices:
        entries += [(True, YES), (False, NO)]
    return {spelling: choice for choice, spellings in entries for spelling in spellings.split()}
