"""The inputs of the guideline rules. None always means "not known", never "no"."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Final, Literal

from lungcad_core.anatomy.names import LOBES
from lungcad_core.errors import LungCADError
from lungcad_core.nodule.guidelines.spellings import NOT_KNOWN, build_spelling_map
from lungcad_core.nodule.result import MASS_ABOVE_MM
from lungcad_core.nodule.rounding import round_lengths, round_mm, to_tenths

SETTINGS = ("incidental", "first-screen", "repeat-screen")
GUIDELINES = ("fleischner", "lung-rads", "lung-rads-volume", "bts")
CANCERS = ("none", "remote", "recent", "lung")
"""Remote is outside the chest and diagnosed over 5 years ago. Recent is any other but lung cancer."""
APPEARANCES = ("ordinary", "benign-pattern", "juxtapleural")
"""A benign pattern is fat, or complete, central, popcorn or ring calcium. Juxtapleural is also solid, smooth and
oval, lentiform or triangular."""
CATEGORIES = ("2", "3", "4A", "4B", "4X")
"""The Lung-RADS categories of a nodule, in ascending order."""
MIN_GROWTH_TENTHS = 20
"""Fleischner and BTS define growth as 2 mm or more."""
CHOICES: dict[str, tuple[Any, ...]] = {
    "setting": SETTINGS,
    "guideline": GUIDELINES,
    "sex": ("female", "male"),
    "cancer": CANCERS,
    "type": ("non-solid", "part-solid", "solid"),
    "lobe": LOBES,
    "appearance": APPEARANCES,
    "prior_category": CATEGORIES,
    "previous_category": ("0", "1", *CATEGORIES),
} | dict.fromkeys(
    ("smoker", "family_history", "emphysema", "immunosuppressed", "high_risk", "spiculated"), (True, False)
)
RANGES = {
    "age": (0, 120),
    "nodule_count": (1, 999),
    "long_axis_mm": (0.1, 500),
    "short_axis_mm": (0.1, 500),
    "solid_mm": (0, 500),
    "volume_mm3": (0.001, 10**7),
    "solid_volume_mm3": (0, 10**7),
}


def _validate_fields(inputs: object) -> None:
    for name, value in vars(inputs).items():
        if value is None:
            continue
        if name in CHOICES and value not in CHOICES[name]:
            raise LungCADError(f"{name} is {value!r}. Choose from: {', '.join(map(str, CHOICES[name]))}.")
        if name in RANGES:
            minimum, maximum = RANGES[name]
            is_count = name == "nodule_count"
            if not (isinstance(value, Real) and minimum <= float(value) <= maximum) or (is_count and value % 1):
                expected = "whole number" if is_count else "number"
                raise LungCADError(f"{name} is {value!r}. Give a {expected} from {minimum} to {maximum}.")


@dataclass(frozen=True)
class Patient:
    """The inputs that the scan does not supply."""

    setting: str | None = None
    age: float | None = None
    sex: str | None = None
    nodule_count: int | None = None
    """All nodules on the scan, whether or not they were clicked."""
    smoker: bool | None = None
    """Current or former."""
    family_history: bool | None = None
    """Of lung cancer."""
    emphysema: bool | None = None
    """Seen on CT."""
    cancer: str | None = None
    immunosuppressed: bool | None = None
    high_risk: bool | None = None
    """Fleischner's risk group, which is a clinical judgement."""
    guideline: str | None = None
    """By default Fleischner or Lung-RADS, according to `setting`."""
    previous_category: str | None = None
    """The Lung-RADS category of the prior exam. By default it is proposed from the prior's nodules."""

    def __post_init__(self) -> None:
        if self.previous_category is not None:
            object.__setattr__(self, "previous_category", from_text("previous_category", str(self.previous_category)))
        _validate_fields(self)


PATIENT_FIELDS = tuple(field.name for field in fields(Patient))


@dataclass(frozen=True)
class Earlier:
    """The same nodule on the prior scan. A `mean_mm` of 0 means that it was absent."""

    mean_mm: float
    days: int | None = None
    solid_mm: float | None = None
    """Its solid part, or 0 if it had none. A value below `mean_mm` means that the nodule was subsolid."""
    uncertainty_mm: float = 0.0
    """The largest difference in mean diameter that measurement error explains."""
    solid_uncertainty_mm: float = 0.0
    no_denser: bool = False
    """Whether the scans show that its type has not become denser. Overrules `solid_mm`."""
    volume_mm3: float | None = None
    volume_uncertainty_percent: float = 0.0
    category: str | None = None
    """Its Lung-RADS category on the prior, read as a baseline screen."""
    was_dominant: bool = True
    """False if another nodule had a higher `category`, and so accounts for `Patient.previous_category`."""


NEW = Earlier(0.0)
INCONCLUSIVE: Final = "inconclusive"
"""The prior was compared, but shows neither that the nodule was present nor that it was absent."""

type PriorFinding = Earlier | Literal["inconclusive"] | None


@dataclass(frozen=True)
class Facts:
    """The inputs that describe one nodule. The suspicion score is deliberately not among them."""

    long_axis_mm: float
    short_axis_mm: float
    type: str | None = None
    solid_mm: float | None = None
    """The solid part of a part-solid nodule."""
    spiculated: bool | None = None
    lobe: str | None = None
    appearance: str = "ordinary"
    earlier: Earlier | None = None
    prior_category: str | None = None
    """This nodule's Lung-RADS category on the prior. Overrules `Patient.previous_category`."""
    spiculation_confirmed: bool | None = None
    """False if `spiculated` is the model's prediction, and True if a reader set or confirmed it."""
    volume_mm3: float | None = None
    solid_volume_mm3: float | None = None
    comparison_inconclusive: bool = False
    """Whether `earlier` is None because the comparison with the prior was INCONCLUSIVE."""

    def __post_init__(self) -> None:
        _validate_fields(self)
        round_lengths(self, "long_axis_mm", "short_axis_mm", "solid_mm")
        for name, value in (("short axis", self.short_axis_mm), ("solid part", self.solid_mm or 0)):
            if value > self.long_axis_mm:
                raise LungCADError(f"The {name}, {value:.1f} mm, is longer than the long axis. Correct one of them.")

    @property
    def mean_mm(self) -> float:
        return round_mm((self.long_axis_mm + self.short_axis_mm) / 2)

    @property
    def is_mass(self) -> bool:
        return self.long_axis_mm > MASS_ABOVE_MM

    @property
    def solid_is_new(self) -> bool:
        """Whether a subsolid nodule has become solid, or a non-solid one has gained a solid part."""
        earlier = self.earlier
        if earlier is None or earlier.solid_mm is None or earlier.no_denser:
            return False
        if self.type == "solid":
            return to_tenths(earlier.solid_mm) < to_tenths(earlier.mean_mm)
        return self.type == "part-solid" and not earlier.solid_mm

    @property
    def has_grown(self) -> bool:
        return self.earlier is not None and _is_growth(self.earlier.mean_mm, self.mean_mm)

    @property
    def solid_part_has_grown(self) -> bool:
        return (
            self.type == "part-solid" and self.earlier is not None and _is_growth(self.earlier.solid_mm, self.solid_mm)
        )

    def discard_insignificant_change(self) -> Facts:
        """A copy in which each earlier size equals the current one, unless they differ by more than the uncertainty."""
        earlier = self.earlier
        if earlier is None or earlier == NEW:
            return self
        if _is_within(earlier.mean_mm, self.mean_mm, earlier.uncertainty_mm):
            earlier = replace(earlier, mean_mm=self.mean_mm)
            if self.type == "solid" and not self.solid_is_new:
                earlier = replace(earlier, no_denser=True)  # A larger `mean_mm` must not make it read as subsolid.
        if (
            self.solid_mm
            and earlier.solid_mm
            and _is_within(earlier.solid_mm, self.solid_mm, earlier.solid_uncertainty_mm)
        ):
            earlier = replace(earlier, solid_mm=self.solid_mm)
        return replace(self, earlier=earlier)


def _is_growth(prior_mm: float | None, current_mm: float | None) -> bool:
    return bool(prior_mm and current_mm and to_tenths(current_mm) - to_tenths(prior_mm) >= MIN_GROWTH_TENTHS)


def _is_within(prior_mm: float, current_mm: float, tolerance_mm: float) -> bool:
    return abs(to_tenths(current_mm) - to_tenths(prior_mm)) <= to_tenths(tolerance_mm)


_DERIVED_FIELDS = ("earlier", "spiculation_confirmed", "comparison_inconclusive")
CORRECTABLE = tuple(field.name for field in fields(Facts) if field.name not in _DERIVED_FIELDS)


def from_text(name: str, text: str) -> Any:
    """Parse the input `name` as users type it or store it in tables. Empty text, "NA" and the like give None."""
    token = "-".join(text.lower().replace("_", " ").split())
    if token in NOT_KNOWN:
        return None
    if name not in CHOICES:
        digits = re.sub(r"-?(y|yrs?|years?)$", "", token) if name == "age" else token
        try:
            number = float(digits.replace(",", "."))
        except ValueError:
            raise LungCADError(f"{name} is {text!r}. Give a number.") from None
        return int(number) if number.is_integer() else number
    key = token.replace("-", "")
    if name.endswith("_category"):  # As in "Lung-RADS 4A", "3S" or a spreadsheet's "3.0".
        key = re.sub(r"^(lungrads|lr)?(v?2022)?(category|cat\.?)?:?|([.,]0|/?s)$", "", key)
    choices_by_spelling = build_spelling_map(name, CHOICES[name])
    if key not in choices_by_spelling or token.startswith("-"):
        expected = ("yes", "no") if True in CHOICES[name] else CHOICES[name]
        raise LungCADError(f"{name} is {text!r}. Choose from: {', '.join(expected)}.")
    return choices_by_spelling[key]


def list_unknown_fields(inputs: object, *names: str) -> list[str]:
    return [name for name in names if getattr(inputs, name) is None]
