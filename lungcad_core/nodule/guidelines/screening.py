"""The size and growth rules of Lung-RADS v2022 (American College of Radiology). The wording is LungCAD's."""

from dataclasses import replace

from lungcad_core.nodule.guidelines.advice import MAX_URGENCY, Advice, create_missing_input_advice
from lungcad_core.nodule.guidelines.inputs import CATEGORIES, NEW, Earlier, Facts, Patient, list_unknown_fields
from lungcad_core.nodule.guidelines.usual_practice import WORK_UP, with_usual_practice
from lungcad_core.nodule.rounding import round_mm, round_to_months, to_tenths

RULE = "Lung-RADS v2022"
_WORK_UP_ACTION = "diagnostic CT, PET/CT, tissue sampling or referral"
ACTIONS = {
    "1": "screen again in 12 months",
    "2": "screen again in 12 months",
    "3": "CT in 6 months",
    "4A": "CT in 3 months; PET/CT is an option if 8 mm or more is solid",
    "4B": _WORK_UP_ACTION,
    "4X": _WORK_UP_ACTION,
}
MASS_ACTION = f"{WORK_UP.text} for the mass"
URGENCIES = {"1": 0, "2": 1, "3": 2, "4A": 3, "4B": MAX_URGENCY, "4X": MAX_URGENCY}
# Each table row maps a category to the size in millimetres at which it begins.
SOLID = {"2": 0, "3": 6, "4A": 8, "4B": 15}
SOLID_NEW = {"2": 0, "3": 4, "4A": 6, "4B": 8}
SOLID_GROWING = {"4A": 0, "4B": 8}
SOLID_PART = {"3": 0, "4A": 6, "4B": 8}
SOLID_PART_GROWING = {"4A": 0, "4B": 4}
NON_SOLID = {"2": 0, "3": 30}
STEP_DOWN = {"2": ("2", 0), "3": ("2", 6), "4A": ("3", 3)}
"""For each previous category, the category of a stable nodule and the minimum interval in months."""
MAX_STABLE_TENTHS = 15


def classify_growth(prior_mm: float, current_mm: float, days: int | None) -> str:
    """One of growing (over 1.5 mm within 12 months), slowly growing, larger (`days` is None), stable and smaller."""
    change_tenths = to_tenths(current_mm) - to_tenths(prior_mm)
    if abs(change_tenths) <= MAX_STABLE_TENTHS:
        return "stable"
    if change_tenths < 0:
        return "smaller"
    if not days:
        return "larger"
    return "growing" if change_tenths * 366 > MAX_STABLE_TENTHS * days else "slowly growing"


def classify_baseline(type: str, mean_mm: float, solid_mm: float) -> str:
    """The category of a nodule of this type and size on a first screen."""
    return _advise_by_size(type, Earlier(mean_mm, solid_mm=solid_mm), "at baseline").label


def get_category_rank(category: str | None) -> int:
    """The index in CATEGORIES, or -1 for category 1 and for None."""
    return CATEGORIES.index(category) if category in CATEGORIES else -1


@with_usual_practice
def lung_rads(facts: Facts, patient: Patient) -> Advice:
    """The category of this nodule. The exam takes that of its most suspicious nodule."""
    if patient.setting == "incidental":
        return Advice(RULE, row="Not for a nodule found outside screening")
    missing = list_unknown_fields(patient, "setting") + list_unknown_fields(facts, "type")
    if facts.type == "part-solid":
        missing += list_unknown_fields(facts, "solid_mm")
    if missing:
        return create_missing_input_advice(RULE, missing)
    advice = apply_mass_rule(_advise_by_table(facts, patient), facts)
    if advice.result not in ("3", "4A", "4B"):
        return advice
    if facts.spiculated is None:
        return create_missing_input_advice(RULE, ["spiculated"])
    if not facts.spiculated:
        return advice
    if facts.spiculation_confirmed is False:
        return advice.with_notes(f"It may be spiculated. If a reader confirms that, it is 4X: {ACTIONS['4X']}.")
    return _create_advice("4X", f"{advice.row}: {advice.result}, and spiculated").with_notes(*advice.notes)


def apply_mass_rule(advice: Advice, facts: Facts) -> Advice:
    """A mass with 8 mm or more of solid tissue is 4B whatever its history. Any other keeps its category, but its
    action is a work-up too."""
    if not facts.is_mass or advice.urgency == MAX_URGENCY:
        return advice
    if facts.appearance != "benign-pattern" and (facts.type == "solid" or (facts.solid_mm or 0) >= 8):
        return _create_advice("4B", f"A mass, over 30 mm ({facts.long_axis_mm} mm)")
    if advice.result is None or MASS_ACTION in advice.action:
        return advice
    return replace(advice, action=f"{MASS_ACTION}; otherwise {advice.action}")


def _create_advice(category: str, row: str) -> Advice:
    return Advice(RULE, category, row, ACTIONS[category], label=category, urgency=URGENCIES[category])


NEGATIVE = _create_advice("1", "No nodule")
_LYMPH_NODE = _create_advice("2", "Juxtapleural, solid, smooth and under 10 mm")


def _advise_by_table(facts: Facts, patient: Patient) -> Advice:
    if facts.appearance == "benign-pattern":
        return _create_advice("1", "Fat, or a benign pattern of calcium")
    if facts.earlier is not None and facts.earlier != NEW:
        return _advise_against_prior(facts, facts.earlier, patient)
    if facts.earlier is None and patient.setting == "repeat-screen" and not facts.comparison_inconclusive:
        return create_missing_input_advice(RULE, ["earlier"])
    if _is_lymph_node(facts):
        return _LYMPH_NODE
    if facts.earlier == NEW:
        return _advise_new(facts)
    if not facts.comparison_inconclusive:
        return _advise_by_size(facts.type, facts, "at baseline")
    advice = _advise_by_size(facts.type, facts, "by size, as the comparison is inconclusive")
    category_if_new = _advise_new(facts).result
    if get_category_rank(category_if_new) > get_category_rank(advice.result):
        return advice.with_notes(f"If a reader finds that it is new, it is {category_if_new}.")
    return advice


def _is_lymph_node(facts: Facts) -> bool:
    return facts.appearance == "juxtapleural" and facts.type == "solid" and to_tenths(facts.mean_mm) < 100


def _look_up_size(table_row: dict[str, int], size_mm: float, description: str) -> Advice:
    thresholds = list(table_row.values())
    index = sum(to_tenths(size_mm) >= 10 * threshold for threshold in thresholds) - 1
    if index == len(thresholds) - 1:
        size_range = f"{thresholds[index]} mm or more"
    elif index == 0:
        size_range = f"under {thresholds[1]} mm"
    else:
        size_range = f"{thresholds[index]} to under {thresholds[index + 1]} mm"
    return _create_advice(list(table_row)[index], f"{description}, {size_range} ({round_mm(size_mm)} mm)")


def _advise_by_size(type: str | None, size: Facts | Earlier, context: str) -> Advice:
    if type != "part-solid":
        table_row = SOLID if type == "solid" else NON_SOLID
        return _look_up_size(table_row, size.mean_mm, f"{str(type).capitalize()}, {context}")
    if to_tenths(size.mean_mm) < 60:
        return _create_advice("2", f"Part-solid, {context}, under 6 mm in all ({round_mm(size.mean_mm)} mm)")
    return _look_up_size(SOLID_PART, size.solid_mm or 0, f"Part-solid, {context}, 6 mm or more in all, solid part")


def _advise_new(facts: Facts) -> Advice:
    if facts.type == "solid":
        return _look_up_size(SOLID_NEW, facts.mean_mm, "Solid, new")
    if facts.type == "non-solid":
        return _advise_by_size(facts.type, facts, "new")
    if to_tenths(facts.mean_mm) < 60:
        advice = _create_advice("3", f"Part-solid, new, under 6 mm in all ({facts.mean_mm} mm)")
        return advice.with_notes("The row for a new solid part, 4A or 4B, also fits. Choose between them.")
    return _look_up_size(SOLID_PART_GROWING, facts.solid_mm or 0, "Part-solid, new solid part")


def _advise_against_prior(facts: Facts, earlier: Earlier, patient: Patient) -> Advice:
    """An increase within the measurement's uncertainty neither raises the category nor lets it step down."""
    notes = []
    if facts.prior_category is None:
        facts = replace(facts, prior_category=_choose_previous_category(earlier, patient))
        if earlier.category and patient.previous_category in (None, "0"):
            notes.append(f"The previous category, {earlier.category}, is proposed from its size on the prior.")
    advice = _advise_existing(facts.discard_insignificant_change())
    as_measured = _advise_existing(facts)
    if get_category_rank(as_measured.result) > get_category_rank(advice.result):
        advice = _clamp_to_previous_category(advice, facts).with_notes(
            f"It measures larger, but within the measurement's uncertainty. Were that growth, it would be "
            f"{as_measured.result}. Compare the scans yourself."
        )
    return advice.with_notes(*notes)


def _choose_previous_category(earlier: Earlier, patient: Patient) -> str | None:
    """The prior exam's category belongs to its dominant nodule, and is an upper bound for the others."""
    if patient.previous_category in (None, "0"):
        return earlier.category
    exam_category = "2" if patient.previous_category == "1" else patient.previous_category
    if earlier.was_dominant or earlier.category is None:
        return exam_category
    return min(exam_category, earlier.category, key=get_category_rank)


def _clamp_to_previous_category(advice: Advice, facts: Facts) -> Advice:
    previous = facts.prior_category
    if not (previous and advice.result) or get_category_rank(advice.result) >= get_category_rank(previous):
        return advice
    row = f"{advice.row}: {advice.result}, but it was {previous}, and only a stable nodule steps down"
    return _create_advice(previous, row).with_notes(*advice.notes)


def _advise_existing(facts: Facts) -> Advice:
    earlier = facts.earlier
    assert earlier is not None
    if facts.type == "part-solid" and earlier.solid_mm is None:
        return create_missing_input_advice(RULE, ["earlier solid part"])
    if growth_advice := _advise_growth(facts, earlier):
        return _clamp_to_previous_category(growth_advice, facts)
    if _is_lymph_node(facts):
        return _LYMPH_NODE
    if facts.type == "non-solid" and get_category_rank(facts.prior_category) <= get_category_rank("3"):
        return _create_advice("2", f"Non-solid, {classify_growth(earlier.mean_mm, facts.mean_mm, earlier.days)}")
    return _advise_stable(facts.prior_category, earlier.days)


def _advise_growth(facts: Facts, earlier: Earlier) -> Advice | None:
    """The table row for a nodule that is larger or denser than on the prior, or None if it is neither."""
    growth = classify_growth(earlier.mean_mm, facts.mean_mm, earlier.days)
    solid_growth = ""
    if facts.type == "part-solid":
        solid_growth = classify_growth(earlier.solid_mm or 0, facts.solid_mm or 0, earlier.days)
        if facts.solid_is_new or solid_growth == "growing":
            description = f"Part-solid, {'new' if facts.solid_is_new else 'growing'} solid part"
            return _look_up_size(SOLID_PART_GROWING, facts.solid_mm or 0, description)
    elif facts.solid_is_new:
        return _look_up_size(SOLID_PART_GROWING, facts.mean_mm, "Subsolid before, new or growing solid part")
    if "larger" in (growth, solid_growth):
        return create_missing_input_advice(RULE, ["days"])
    by_size = _advise_by_size(facts.type, facts, "past a size threshold")
    prior_by_size = _advise_by_size(facts.type, earlier, "on the prior")
    crossed_threshold = get_category_rank(by_size.result) > get_category_rank(prior_by_size.result)
    if facts.type == "non-solid":
        if growth != "growing" and not crossed_threshold:
            return _create_advice("2", f"Non-solid, {growth}") if growth == "slowly growing" else None
        advice = _advise_by_size(facts.type, facts, "growing") if growth == "growing" else by_size
        if advice.result == "3":
            return advice.with_notes("The table has no row for this. It is given that of a new one.")
        return advice
    if facts.type == "solid" and growth == "growing":
        return _look_up_size(SOLID_GROWING, facts.mean_mm, "Solid, growing")
    if growth.endswith("growing") or solid_growth.endswith("growing"):
        context = "growing but not in its solid part" if growth == "growing" else "slowly growing"
        advice = _advise_by_size(facts.type, facts, context)
        return advice.with_notes("A nodule that keeps growing over several screens may be 4B.")
    return by_size if crossed_threshold and not _is_lymph_node(facts) else None


def _advise_stable(previous: str | None, days: int | None) -> Advice:
    """Size does not determine this: a nodule of 9 mm is 4A when first seen, and 2 after years without change."""
    if previous is None:
        return create_missing_input_advice(RULE, ["prior_category"])
    if previous not in STEP_DOWN:
        return _create_advice(previous, f"No growth, but {previous} steps down only once proven benign")
    lower_category, min_months = STEP_DOWN[previous]
    row = f"Category {previous} before, and no growth"
    if not min_months:
        return _create_advice(lower_category, row)
    if not days:
        note = f"It steps down to {lower_category} after {min_months} months. State the days since the prior."
        return _create_advice(previous, f"{row} over an unknown interval").with_notes(note)
    if round_to_months(days) < min_months:
        return _create_advice(previous, f"{row} for under {min_months} months")
    return _create_advice(lower_category, f"{row} for {min_months} months or more")
