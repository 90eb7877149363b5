"""Phrases and sentences about nodules. Each takes an entry of result.json, as any release stored it."""

from typing import Any

from lungcad_core.ild.pattern_text import LOBE_NAMES
from lungcad_core.nodule.result import DOUBTFUL_BELOW, MASS_ABOVE_MM
from lungcad_core.nodule.rounding import round_mm

TYPE_NAMES = {"solid": "solid", "part-solid": "part-solid", "non-solid": "ground-glass"}


def format_probability(probability: float) -> str:
    """As a percentage that never claims certainty."""
    return "over 99%" if probability > 0.99 else f"{probability:.0%}"


def format_suspicion(nodule: dict[str, Any]) -> str:
    """The suspicion and the confidence in one phrase.

    The suspicion presumes a nodule of at most 30 mm, so a mass and a doubtful nodule get no percentage for it.
    """
    if is_mass(nodule):
        return "Possible mass: check the segmentation" if is_doubtful(nodule) else "High suspicion: a mass"
    if is_doubtful(nodule):
        return f"Doubtful nodule (confidence {nodule['confidence']:.0%}): suspicion not rated"
    phrase = f"{nodule['reading'].capitalize()} suspicion: {format_probability(nodule['suspicion'])}"
    return phrase + _format_confidence(nodule)


def format_location(nodule: dict[str, Any]) -> str:
    """The lobe, both lobes if either is possible, or else the side. Empty if not even the side is known."""
    lobe = nodule.get("lobe")
    possible_lobes = nodule.get("possible_lobes", ())
    if not lobe:
        return f"{nodule['side']} lung" if nodule.get("side") else ""
    if lobe not in possible_lobes:  # The reader's correction, or a result of an earlier release.
        return LOBE_NAMES[lobe]
    if len(possible_lobes) > 2:
        return "right lung"
    return " or ".join(LOBE_NAMES[name] for name in possible_lobes)


def describe_nodule(nodule: dict[str, Any]) -> str:
    """As in: 6.5 mm solid nodule in the left lower lobe (series 3, image 45)."""
    facts = get_facts(nodule)
    mean_mm = round_mm((facts["long_axis_mm"] + facts["short_axis_mm"]) / 2)
    words = [f"{mean_mm:.1f} mm"]
    if nodule["spiculated"]:
        is_certain = "spiculated" in nodule["overridden"] or facts.get("spiculation_confirmed")
        words.append("spiculated" if is_certain else "possibly spiculated")
    if nodule["calcified"]:
        words.append("calcified")
    words += [TYPE_NAMES[nodule["type"]], "mass" if is_mass(nodule) else "nodule"]
    if is_mass(nodule) and mean_mm <= MASS_ABOVE_MM:
        words[-1] += f", {facts['long_axis_mm']:.1f} mm long,"
    if location := format_location(nodule):
        words.append(f"in the {location}")
    references = [f"{name} {nodule[f'{name}_number']}" for name in ("series", "image") if nodule.get(f"{name}_number")]
    if not nodule.get("image_number"):
        references.append(f"S = {nodule['centre_lps'][2]:.0f} mm")
    return f"{' '.join(words)} ({', '.join(references)})"


def format_nodule_finding(nodule: dict[str, Any]) -> str:
    facts = get_facts(nodule)
    axes = "measuring {long_axis_mm:.1f} x {short_axis_mm:.1f} mm".format(**facts)
    if "measurement_plane" in nodule and facts["long_axis_mm"] == nodule["long_axis_mm"]:
        axes += f" in the {nodule['measurement_plane']} plane"
    sizes = [axes]
    if nodule["type"] == "part-solid":
        solid_mm = facts["solid_mm"]
        sizes.append(f"solid component {solid_mm:.1f} mm" if solid_mm else "solid component not measurable")
    if facts["volume_mm3"]:
        sizes.append(f"volume {facts['volume_mm3']:,.0f} mm³")
    sentences = [f"{nodule['name']}: {describe_nodule(nodule)}, {', '.join(sizes)}."]
    if not is_confirmed(nodule):
        sentences.append(f"Found automatically{_format_confidence(nodule)}; not confirmed by a reader.")
    if change := nodule.get("follow_up"):
        sentences.append(f"Compared with the prior{format_unconfirmed(change)}. {change['summary']}")
    return " ".join([*sentences, *nodule["limits"]])


def format_nodule_impression(nodule: dict[str, Any]) -> str:
    line = describe_nodule(nodule)
    if is_doubtful(nodule):
        line += ", doubtful as a lesion: check it"
    else:
        line += f", of {nodule['reading']} suspicion"
    if change := nodule.get("follow_up"):
        if change["growth"]:
            line += f"; {change['growth']} since the prior{format_unconfirmed(change)}"
        else:
            line += "; the comparison with the prior is inconclusive"
    return f"{line}." if is_confirmed(nodule) else f"{line}. Not confirmed by a reader."


def format_unconfirmed(entry: dict[str, Any]) -> str:
    return "" if entry["confirmed"] else " (unconfirmed)"


def get_facts(nodule: dict[str, Any]) -> dict[str, Any]:
    """`nodule` with the reader's corrected sizes, on which the category rests."""
    return nodule | nodule.get("guidelines", {}).get("facts", {})


def is_mass(nodule: dict[str, Any]) -> bool:
    return get_facts(nodule)["long_axis_mm"] > MASS_ABOVE_MM


def is_confirmed(nodule: dict[str, Any]) -> bool:
    return nodule.get("confirmed", not nodule.get("detected"))


def is_doubtful(nodule: dict[str, Any]) -> bool:
    confidence = nodule.get("confidence")
    return confidence is not None and confidence < DOUBTFUL_BELOW and not nodule.get("accepted")


def _format_confidence(nodule: dict[str, Any]) -> str:
    """Empty where it would mislead: a reader has overruled it, or the lesion is beyond the model's size range."""
    if nodule.get("confidence") is None or nodule.get("accepted") or is_mass(nodule):
        return ""
    return f" (confidence {format_probability(nodule['confidence'])})"
