"""Applying all rules to assessed nodules."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from lungcad_core.imaging.description import get_thickness_mm
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.guidelines import british, incidental, screening
from lungcad_core.nodule.guidelines.advice import Advice, create_missing_input_advice
from lungcad_core.nodule.guidelines.inputs import INCONCLUSIVE, Earlier, Facts, Patient, PriorFinding
from lungcad_core.nodule.guidelines.risk import brock, mayo
from lungcad_core.nodule.guidelines.usual_practice import Rule, add_usual_practice
from lungcad_core.nodule.guidelines.volumetry import lung_rads_by_volume
from lungcad_core.nodule.result import Nodule

UNCONFIRMED = "Unconfirmed: no reader has checked the size, type, spiculation and lobe."
RULES: dict[str, Rule] = {
    "fleischner": incidental.fleischner,
    "lung-rads": screening.lung_rads,
    "lung-rads-volume": lung_rads_by_volume,
    "bts": british.bts,
}
NEGATIVE_ADVICE = {
    "fleischner": incidental.NO_FOLLOW_UP.to_advice(incidental.RULE, "No nodule"),
    "lung-rads": screening.NEGATIVE,
    "lung-rads-volume": screening.NEGATIVE,
    "bts": british.DISCHARGE.to_advice(british.RULE, "No nodule"),
}


@dataclass(frozen=True)
class Guidance:
    """The advice of all rules on one nodule, with their inputs."""

    facts: Facts
    patient: Patient
    confirmed: bool
    """Whether a reader has confirmed `facts`."""
    advice: tuple[Advice, ...]
    """Fleischner, Lung-RADS or BTS, then Brock, then Mayo."""
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"advice": [asdict(advice) | {"summary": advice.summary} for advice in self.advice]}


def propose(nodule: Nodule, lobe: str | None = None, earlier: PriorFinding = None, **corrections: Any) -> Facts:
    """The measured facts of `nodule`, overruled by the reader's `corrections`."""
    measured = {
        "long_axis_mm": nodule.long_axis_mm,
        "short_axis_mm": nodule.short_axis_mm,
        "type": nodule.type,
        "spiculated": nodule.spiculated,
        "spiculation_confirmed": "spiculated" in (*corrections, *nodule.overridden),
    }
    # A corrected size implies that the segmentation is wrong, and so is its volume.
    if not {"long_axis_mm", "short_axis_mm"} & corrections.keys():
        measured["volume_mm3"] = nodule.volume_mm3
    if "solid_mm" not in corrections:
        measured["solid_volume_mm3"] = nodule.solid_volume_mm3
    values: dict[str, Any] = measured | corrections
    # A solid part that the reader sees, and that was not measured, is of unknown size.
    is_unmeasured = not nodule.dense_part_mm and "type" in (*corrections, *nodule.overridden)
    solid_mm = values.pop("solid_mm", None if is_unmeasured else min(nodule.dense_part_mm, values["long_axis_mm"]))
    return Facts(
        **values,
        solid_mm=solid_mm if values["type"] == "part-solid" else None,
        lobe=lobe,
        earlier=earlier if isinstance(earlier, Earlier) else None,
        comparison_inconclusive=earlier == INCONCLUSIVE,
    )


def advise(
    facts: Facts,
    patient: Patient,
    confirmed: bool = False,
    scan: Scan | None = None,
    nodule: Nodule | None = None,
    marked: int = 1,
) -> Guidance:
    """Apply the rules. `scan`, `nodule` and the number of nodules `marked` only add warnings.

    If a reader has accepted `nodule`, all its facts but the predicted spiculation count as confirmed.
    """
    facts = replace(facts, spiculation_confirmed=confirmed or bool(facts.spiculation_confirmed))
    confirmed = confirmed or bool(nodule and nodule.accepted)
    notes = [] if confirmed else [UNCONFIRMED]
    if patient.nodule_count and patient.nodule_count < marked:
        notes.append(f"The nodule count is {patient.nodule_count}, but {marked} are marked. Check the count.")
    if scan and choose_guideline(patient) == "fleischner" and (thickness_mm := get_thickness_mm(scan) or 0) > 1.51:
        notes.append(f"Fleischner measures on slices of 1.5 mm or less, and these are {thickness_mm:g} mm.")
    if nodule and nodule.proposed_appearance and facts.appearance == "ordinary":
        alternative = _apply_guideline(replace(facts, appearance=nodule.proposed_appearance), patient)
        effect = "advice may change"
        if alternative.result:
            effect = f"{alternative.rule} would then say: {alternative.summary.rstrip('.')}"
        notes.append(f"Its appearance may be {nodule.proposed_appearance}. Set that if you agree; {effect}.")
    elif nodule and nodule.calcified and facts.appearance == "ordinary":
        notes.append("It looks calcified. If the pattern is a benign one, set its appearance: the advice then changes.")
    advice = (_apply_guideline(facts, patient), brock(facts, patient), mayo(facts, patient))
    return Guidance(facts, patient, confirmed, advice, tuple(notes))


def _apply_guideline(facts: Facts, patient: Patient) -> Advice:
    if guideline := choose_guideline(patient):
        return RULES[guideline](facts, patient)
    return add_usual_practice(create_missing_input_advice("Fleischner or Lung-RADS", ["setting"]), facts, patient)


def choose_guideline(patient: Patient) -> str | None:
    if patient.guideline or not patient.setting:
        return patient.guideline
    return "fleischner" if patient.setting == "incidental" else "lung-rads"


def advise_without_nodules(patient: Patient) -> Advice | None:
    """The advice for a scan with no nodule. None if no guideline is chosen, or it does not apply to `patient`."""
    guideline = choose_guideline(patient)
    if guideline is None:
        return None
    advice = RULES[guideline](Facts(1, 1, "solid", spiculated=False), patient)
    return NEGATIVE_ADVICE[guideline] if advice.result or advice.missing else None


def advise_nodules(
    scan: Scan,
    nodules: Sequence[Nodule],
    patient: Patient,
    earlier: Sequence[PriorFinding] | None = None,
    corrections: Sequence[Mapping[str, Any]] | None = None,
    lobes: np.ndarray | None = None,
) -> list[Guidance]:
    """Unconfirmed guidance for each nodule. `earlier` and `corrections` are in the order of `nodules`.

    The lobes are estimated, unless `lobes` is given or every correction has a "lobe".
    """
    corrections = corrections or [{}] * len(nodules)
    if lobes is None and not all("lobe" in correction for correction in corrections):
        from lungcad_core.anatomy.inspection import segment_anatomy

        lobes = segment_anatomy(scan).lobes
    all_facts = [
        propose(nodule, earlier=prior_finding, **{"lobe": find_nodule_lobe(scan, lobes, nodule), **correction})
        for nodule, prior_finding, correction in zip(
            nodules, earlier or [None] * len(nodules), corrections, strict=True
        )
    ]
    return [
        advise(facts, patient, False, scan, nodule, len(nodules))
        for nodule, facts in zip(nodules, mark_prior_dominant(all_facts), strict=True)
    ]


def mark_prior_dominant(all_facts: Sequence[Facts]) -> list[Facts]:
    """Clear `Earlier.was_dominant` of each nodule whose category on the prior was below another's."""
    ranks = [
        screening.get_category_rank(facts.prior_category or facts.earlier.category)
        if facts.earlier and facts.appearance == "ordinary"
        else -1
        for facts in all_facts
    ]
    return [
        replace(facts, earlier=replace(facts.earlier, was_dominant=False))
        if facts.earlier and facts.earlier.category and rank < max(ranks)
        else facts
        for facts, rank in zip(all_facts, ranks, strict=True)
    ]


def find_nodule_lobe(scan: Scan, lobes: np.ndarray | None, nodule: Nodule) -> str | None:
    if lobes is None:
        return None
    from lungcad_core.anatomy.lobes import find_lobe_at

    return find_lobe_at(scan, lobes, nodule.centre_lps)
