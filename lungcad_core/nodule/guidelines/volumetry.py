"""Lung-RADS by volume. The table's volumes are those of spheres of its diameters, to a whole cubic millimetre."""

import math
from dataclasses import replace

from lungcad_core.nodule.guidelines import screening
from lungcad_core.nodule.guidelines.advice import Advice
from lungcad_core.nodule.guidelines.inputs import NEW, Earlier, Facts, Patient
from lungcad_core.nodule.guidelines.usual_practice import with_usual_practice
from lungcad_core.nodule.rounding import round_half_up

RULE = f"{screening.RULE} by volume"


@with_usual_practice
def lung_rads_by_volume(facts: Facts, patient: Patient) -> Advice:
    """The category of a sphere of this nodule's volume. If a volume is missing, the diameters are used."""
    earlier = None if facts.earlier == NEW else facts.earlier
    is_part_solid = facts.type == "part-solid"
    if (
        facts.volume_mm3 is None
        or (is_part_solid and facts.solid_volume_mm3 is None)
        or (earlier and earlier.volume_mm3 is None)
    ):
        return screening.lung_rads(facts, patient).with_notes("A volume is lacking, so this is by diameter.")
    size_mm = compute_sphere_diameter_mm(facts.volume_mm3)
    solid_mm = min(compute_sphere_diameter_mm(facts.solid_volume_mm3 or 0), size_mm) if is_part_solid else None
    sphere = replace(facts, long_axis_mm=size_mm, short_axis_mm=size_mm, solid_mm=solid_mm)
    if earlier:
        solid_scale = solid_mm / facts.solid_mm if solid_mm and facts.solid_mm else None
        sphere = replace(sphere, earlier=_to_sphere(earlier, solid_scale))
    advice = screening.lung_rads(sphere, patient)
    if advice.rule != screening.RULE:
        return advice
    if advice.result:
        advice = replace(advice, row=f"{advice.row}, as a sphere of {round_half_up(facts.volume_mm3):,} mm³")
    return replace(screening.apply_mass_rule(advice, facts), rule=RULE)


def compute_sphere_diameter_mm(volume_mm3: float) -> float:
    """Rounded down to 0.1 mm, so that it reaches a threshold of the table exactly when the volume does."""
    tenths = math.floor(10 * (6 * (round_half_up(volume_mm3) + 0.5) / math.pi) ** (1 / 3))
    return max(tenths, 1) / 10


def _to_sphere(earlier: Earlier, solid_scale: float | None) -> Earlier:
    """The solid part is scaled by `solid_scale` or, if that is None, like the whole nodule."""
    size_mm = compute_sphere_diameter_mm(earlier.volume_mm3 or 0)
    scale = solid_scale or size_mm / earlier.mean_mm
    return replace(earlier, mean_mm=size_mm, solid_mm=earlier.solid_mm and earlier.solid_mm * scale)
