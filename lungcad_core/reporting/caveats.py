"""A result's notes, sorted so that the report gives each once."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Caveats:
    leading: list[str]
    """What limits the whole exam or its comparison, beside the quality flags."""
    closing: list[str]
    """What concerns the pattern map, or several nodules."""
    shared: set[str]
    """The nodules' notes that are among `closing`, and so are left off their cards."""


def collect_caveats(result: dict[str, Any]) -> Caveats:
    patterns = result.get("patterns", {})
    nodules = result.get("nodules", ())
    flagged = {flag["message"] for flag in result["quality"]}
    sections = result["scan"], result.get("prior", {}), patterns.get("change", {})
    leading = [note for section in sections for note in section.get("notes", ()) if note not in flagged]

    names_by_note = defaultdict(list)
    for nodule in nodules:
        guidance = nodule.get("guidelines", {"advice": (), "notes": ()})
        for note in dict.fromkeys(
            note for section in (nodule, guidance, *guidance["advice"]) for note in section["notes"]
        ):
            names_by_note[note].append(nodule["name"])
    shared = {note: nodule_names for note, nodule_names in names_by_note.items() if len(nodule_names) > 1}
    closing = [
        f"{'Every nodule' if len(nodule_names) == len(nodules) else ', '.join(nodule_names)}: {note}"
        for note, nodule_names in shared.items()
    ]
    closing += [note for note in patterns.get("notes", ()) if note not in flagged and note not in leading]
    return Caveats(list(dict.fromkeys(leading)), closing, set(shared))
