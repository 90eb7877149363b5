"""The impression's recommendation: the exam's category or, without one, the reason and the usual practice."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from lungcad_core.exam.conclusion import GROWTH_VALUES, join_actions, list_opacity_actions
from lungcad_core.exam.nodule_text import format_unconfirmed, get_facts
from lungcad_core.nodule.guidelines import NEW, Earlier, Facts, Patient, usual_practice
from lungcad_core.nodule.guidelines.advice import Step


def format_recommendations(result: dict[str, Any], nodules: list[dict[str, Any]]) -> Iterator[str]:
    """`nodules` are those of `result`, the dominant one first."""
    opacities = result.get("opacities", ())
    if category := result.get("category"):
        yield _format_category(category, has_findings=bool(nodules or opacities))
        return
    if actions := list_opacity_actions(opacities):
        yield f"Recommendation: {join_actions(actions)}."
    graded = [nodule for nodule in nodules if _get_advice(nodule).get("result")]
    if graded:
        leading = max(graded, key=lambda nodule: _get_advice(nodule).get("urgency") or 0)
        yield f"{_get_advice(leading)['rule']}, for {leading['name']} alone: {_get_advice(leading)['summary']}."
    if ungraded := [nodule for nodule in nodules if not _get_advice(nodule).get("result")]:
        leading = max(ungraded, key=lambda nodule: _choose_usual_step(nodule).urgency)
        yield f"{_explain_missing_result(leading)} Usual practice for it: {_choose_usual_step(leading).text}."


def _format_category(category: dict[str, Any], has_findings: bool) -> str:
    guideline = category["guideline"]
    qualifier = format_unconfirmed(category) if has_findings else ""
    if guideline == usual_practice.RULE:
        line = f"Recommendation, by usual practice{qualifier}: {category['advice']}."
        return f"{line} {category['reason']}." if category["reason"] else line
    if not guideline.startswith("Lung-RADS"):
        return f"Recommendation, by {guideline}{qualifier}: {category['advice']}."
    label = category["label"]
    if modifier := category.get("modifier"):
        label += f", with the {modifier} modifier ({label}{modifier})"
    if reason := category.get("reason"):
        label += f"; incomplete: {reason}"
    return f"{guideline}{qualifier}: {label}. Recommendation: {category['advice']}."


def _explain_missing_result(nodule: dict[str, Any]) -> str:
    advice = _get_advice(nodule)
    if not advice or list(advice["missing"]) == ["setting"]:
        return f"No guideline was applied to {nodule['name']}, as no setting was given."
    reason = advice["summary"] if advice["missing"] else advice["row"]
    return f"{advice['rule']} gives no result for {nodule['name']}. {reason}."


def _get_advice(nodule: dict[str, Any]) -> dict[str, Any]:
    return nodule["guidelines"]["advice"][0] if "guidelines" in nodule else {}


def _choose_usual_step(nodule: dict[str, Any]) -> Step:
    """Computed here, since a result without a patient, or of an earlier release, does not store it."""
    values = get_facts(nodule)
    change = nodule.get("follow_up", {})
    earlier = Earlier(**values["earlier"]) if values.get("earlier") else None
    if change.get("growth") == "new":
        earlier = NEW
    elif change.get("growth") in GROWTH_VALUES:
        return usual_practice.WORK_UP
    names = {field.name for field in fields(Facts)} & values.keys()
    inputs: dict[str, Any] = {name: values[name] for name in names} | {"earlier": earlier}
    inputs["solid_mm"] = min(inputs["solid_mm"] or 0, inputs["long_axis_mm"])
    patient = Patient(**nodule.get("guidelines", {}).get("patient", {}))
    return usual_practice.choose_usual_step(Facts(**inputs), patient)
