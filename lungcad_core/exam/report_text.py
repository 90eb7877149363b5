"""A result as the text of a radiology report. The input is result.json's content, so stored results render too."""

from collections.abc import Iterator
from typing import Any

from lungcad_core.exam import nodule_text
from lungcad_core.exam.conclusion import GROWTH_VALUES, INCOMPLETE_COVERAGE_CODES, is_focal_opacity
from lungcad_core.exam.opacity import PARENCHYMAL_KINDS
from lungcad_core.exam.recommendation_text import format_recommendations
from lungcad_core.ild.pattern_text import LOBE_NAMES, format_pattern_findings, format_pattern_impression
from lungcad_core.nodule.guidelines.advice import MAX_URGENCY
from lungcad_core.nodule.rounding import round_to_months

NOT_SEARCHED = "The scan was not searched for nodules; only marked points are assessed."
NEVER_ASSESSED = (
    "mediastinum, hila and lymph nodes",
    "heart and great vessels",
    "airways",
    "bones and chest wall",
    "neck and upper abdomen",
)
PROGRESSION_VALUES = ("new", *GROWTH_VALUES)
"""The values of `Change.growth` that the impression always names."""
COUNT_WORDS = ("One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight", "Nine")
OPACITY_NAMES = {
    "pneumothorax": "pneumothorax",
    "multifocal": "multifocal opacities",
    "consolidation": "consolidation",
    "effusion": "pleural effusion",
}
"""In the order of the report."""
ABSENCE_PHRASES = {
    "gone": "is no longer seen",
    "not found": "has no certain counterpart on this scan, which does not show that it has resolved",
    "not located": "could not be located on this scan",
}


def format_report_text(result: dict[str, Any]) -> dict[str, str]:
    """The `findings`, the `impression` and, with both under their headings, the `text`. All are plain text."""
    findings = "\n".join(_iter_findings(result))
    impression = format_impression(result)
    source = f"Automated analysis by LungCAD {result['lungcad']}, for research use."
    text = f"FINDINGS\n{findings}\n\nIMPRESSION\n{impression}\n\n{source}"
    return {"findings": findings, "impression": impression, "text": text}


def format_impression(result: dict[str, Any]) -> str:
    """Numbered lines: the findings, the most important first, then the recommendation, patterns and limitations."""
    nodules = _sort_nodules(result)
    opacities = _sort_opacities(result)
    has_notable_nodule = any(map(_is_notable, nodules))
    leading = [opacity for opacity in opacities if opacity["kind"] == "pneumothorax" or not has_notable_nodule]
    lines = list(map(_format_opacity_impression, leading))
    lines += _iter_nodule_impression(result, nodules)
    lines += [_format_opacity_impression(opacity) for opacity in opacities if opacity not in leading]
    lines += format_recommendations(result, nodules)
    if patterns := result.get("patterns"):
        lines += format_pattern_impression(patterns)
    if _has_flag(result, "shallow_breath"):
        lines.append("Likely a shallow breath or expiration. Diffuse ground glass looks alike, and is not excluded.")
    if result["quality"]:
        lines.append("Limited examination: see the limitations above.")
    return "\n".join(f"{number}. {line}" for number, line in enumerate(lines, 1))


def format_opacity(opacity: dict[str, Any]) -> str:
    """As in "Right pleural effusion, about 350 ml" or "Consolidation in the left lower lobe, about 42 ml"."""
    name = "focal opacity" if is_focal_opacity(opacity) else OPACITY_NAMES[opacity["kind"]]
    lobes = [LOBE_NAMES[lobe] for lobe in opacity.get("lobes", ())]
    if opacity["kind"] not in PARENCHYMAL_KINDS:
        phrase = f"{opacity['side']} {name}"
    elif opacity["side"] == "both":
        phrase = f"{name} in both lungs" + (f", most in the {lobes[0]}" if lobes else "")
    else:
        phrase = f"{name} in the {' and '.join(lobes) if 0 < len(lobes) < 3 else opacity['side'] + ' lung'}"
    if volume_ml := opacity["volume_ml"]:
        phrase += f", about {float(f'{max(volume_ml, 1):.2g}'):,.0f} ml"
    return phrase.capitalize()


def format_not_assessed(result: dict[str, Any]) -> str:
    """The sentence that lists what this result says nothing about."""
    omitted = list(NEVER_ASSESSED)
    if not result.get("pleura_assessed"):
        omitted.append("pleura")
    if not result.get("patterns"):
        omitted.append("diffuse lung patterns")
    if _has_flag(result, *INCOMPLETE_COVERAGE_CODES):
        omitted.append("the part of the lungs that is not shown")
    return f"Not assessed: {'; '.join(omitted)}."


def _iter_findings(result: dict[str, Any]) -> Iterator[str]:
    prior = result.get("prior", {})
    comparisons = (prior, result.get("patterns", {}).get("change", {}))
    notes = [note for section in (result["scan"], *comparisons) for note in section.get("notes", ())]
    if limitations := dict.fromkeys([*(flag["message"] for flag in result["quality"]), *notes]):
        yield f"Limitations: {' '.join(limitations)}"
    if days := next((section["days"] for section in comparisons if section.get("days")), None):
        interval = f"{round_to_months(days)} months" if days > 60 else f"{days} days"
        yield f"Comparison: CT of {interval} earlier."
    yield from map(nodule_text.format_nodule_finding, result.get("nodules", ()))
    for trace in (*prior.get("gone", ()), *prior.get("inconclusive", ())):
        description = nodule_text.describe_nodule(trace["prior"])
        yield f"The prior's {description} {ABSENCE_PHRASES[trace['status']]}{nodule_text.format_unconfirmed(trace)}."
    for point in result.get("refused", ()):
        yield f"{point['name']}: no nodule could be measured at this point."
    yield from map(_format_opacity_finding, _sort_opacities(result))
    yield _format_search_finding(result)
    if _is_searched(result) and not prior.get("searched", True):
        yield "The prior was not searched for nodules."
    if patterns := result.get("patterns"):
        yield from format_pattern_findings(patterns)
    yield format_not_assessed(result)


def _format_search_finding(result: dict[str, Any]) -> str:
    if not _is_searched(result):
        return result.get("not_searched", NOT_SEARCHED)
    if result.get("opacities"):
        return "The automatic search can miss nodules, especially in or beside these findings."
    qualifier = "other " if result["nodules"] or result["refused"] else ""
    return f"No {qualifier}nodule was identified. The automatic search can miss some."


def _format_opacity_finding(opacity: dict[str, Any]) -> str:
    sentences = [f"{format_opacity(opacity)}."]
    if opacity["kind"] not in PARENCHYMAL_KINDS:
        sentences.append("Pleural findings have not been validated against expert labels.")
    if not opacity["confirmed"]:
        sentences.append("Found automatically; not confirmed by a reader.")
    return " ".join(sentences)


def _format_opacity_impression(opacity: dict[str, Any]) -> str:
    line = format_opacity(opacity)
    if is_focal_opacity(opacity):
        line += ", such as a scar or a band of collapse; a tumour is not excluded"
    elif opacity["suggests_infection"]:
        line += ", possibly infectious or inflammatory"
        if opacity["kind"] == "consolidation":
            line += "; collapse or an underlying tumour is not excluded"
    return f"{line}." if opacity["confirmed"] else f"{line}. Not confirmed by a reader."


def _iter_nodule_impression(result: dict[str, Any], nodules: list[dict[str, Any]]) -> Iterator[str]:
    """A line for the dominant nodule and for each notable one, then one line for the rest."""
    yield from map(nodule_text.format_nodule_impression, [*nodules[:1], *filter(_is_notable, nodules[1:])])
    if others := [nodule for nodule in nodules[1:] if not _is_notable(nodule)]:
        yield _summarise_nodules(others)
    if refused := result.get("refused"):
        yield f"No nodule could be measured at {', '.join(point['name'] for point in refused)}: check the images there."
    elif not (nodules or _is_searched(result)):
        yield "The scan was not searched for nodules."
    elif not (nodules or result.get("opacities")):
        is_incomplete = _has_flag(result, *INCOMPLETE_COVERAGE_CODES)
        yield (
            "The part of the lungs that is shown has no nodule." if is_incomplete else "No pulmonary nodule identified."
        )
    if resolved := [trace for trace in result.get("prior", {}).get("gone", ()) if trace["status"] == "gone"]:
        subject = "nodules of the prior are" if len(resolved) > 1 else "nodule of the prior is"
        qualifier = max(map(nodule_text.format_unconfirmed, resolved))
        yield f"{_format_count(len(resolved))} {subject} no longer seen{qualifier}."


def _is_notable(nodule: dict[str, Any]) -> bool:
    return (
        nodule_text.is_mass(nodule)
        or nodule["reading"] == "high"
        or nodule.get("follow_up", {}).get("growth") in PROGRESSION_VALUES
        or ("guidelines" in nodule and nodule["guidelines"]["advice"][0].get("urgency") == MAX_URGENCY)
    )


def _summarise_nodules(nodules: list[dict[str, Any]]) -> str:
    largest_mm = max(nodule["mean_diameter_mm"] for nodule in nodules)
    subject = "other nodules, up to" if len(nodules) > 1 else "other nodule, of"
    line = f"{_format_count(len(nodules))} {subject} {largest_mm:.1f} mm."
    unconfirmed_count = sum(not nodule_text.is_confirmed(nodule) for nodule in nodules)
    if unconfirmed_count == len(nodules):
        return f"{line} Not confirmed by a reader."
    return f"{line} {unconfirmed_count} not confirmed by a reader." if unconfirmed_count else line


def _sort_nodules(result: dict[str, Any]) -> list[dict[str, Any]]:
    """The dominant nodule, then the others by descending size."""
    nodules = result.get("nodules", [])
    dominant = result.get("dominant")
    indices = sorted(range(len(nodules)), key=lambda index: (index != dominant, -nodules[index]["mean_diameter_mm"]))
    return [nodules[index] for index in indices]


def _sort_opacities(result: dict[str, Any]) -> list[dict[str, Any]]:
    return sorted(result.get("opacities", ()), key=lambda opacity: list(OPACITY_NAMES).index(opacity["kind"]))


def _format_count(count: int) -> str:
    """In words, since a digit would run into the number of its line."""
    return COUNT_WORDS[count - 1] if count <= len(COUNT_WORDS) else f"A total of {count}"


def _is_searched(result: dict[str, Any]) -> bool:
    return result.get("not_searched", NOT_SEARCHED) is None


def _has_flag(result: dict[str, Any], *codes: str) -> bool:
    return any(flag["code"] in codes for flag in result["quality"])
