"""The output of a guideline rule."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

MAX_URGENCY = 6
"""The urgency of a work-up. The minimum, 0, is no follow-up."""
INPUT_LABELS = {
    "nodule_count": "nodule count",
    "smoker": "smoking history",
    "family_history": "family history",
    "cancer": "cancer history",
    "immunosuppressed": "immunosuppression",
    "high_risk": "risk group",
    "spiculated": "spiculation",
    "solid_mm": "solid part",
    "prior_category": "previous category",
    "earlier": "comparison with the prior scan",
    "days": "days since the prior scan",
}
"""Display names of missing inputs, where they differ from the field name."""


@dataclass(frozen=True)
class Advice:
    """The output of one rule. Without a `result`, either inputs are `missing` or `row` says why it does not apply."""

    rule: str
    result: str | None = None
    row: str = ""
    """The table row that applied, or the terms of a risk model."""
    action: str = ""
    risk: float | None = None
    missing: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    label: str = ""
    """The result in a few words."""
    urgency: int | None = None
    """From 0 to MAX_URGENCY. Orders nodules under one guideline."""
    usual_practice: str = ""
    """What is usually done, if a guideline gives no result."""

    @property
    def summary(self) -> str:
        if self.missing:
            return f"Needs: {', '.join(self.missing)}"
        if self.action:
            return f"{self.result}: {self.action}"
        return self.result or "Does not apply"

    def with_notes(self, *notes: str) -> Advice:
        return replace(self, notes=(*self.notes, *notes))


class Step(NamedTuple):
    """One management option of a guideline."""

    urgency: int
    label: str
    text: str

    def to_advice(self, rule: str, row: str) -> Advice:
        return Advice(rule, self.text, row, label=self.label, urgency=self.urgency)


def create_missing_input_advice(rule: str, field_names: Iterable[str]) -> Advice:
    return Advice(rule, missing=tuple(INPUT_LABELS.get(name, name) for name in field_names))


def select_most_urgent(*candidates: Advice) -> Advice:
    """The first of the most urgent `candidates`. Only a work-up overrules one that has no result."""
    return max(candidates, key=lambda advice: MAX_URGENCY - 0.5 if advice.urgency is None else advice.urgency)
