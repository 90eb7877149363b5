"""Estimating the patient's orientation from the image.

The mediastinum separates the lungs, the spine is posterior, the lungs narrow towards the apex, and the heart is left.
"""

from dataclasses import dataclass

import numpy as np

from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.morphology import fill_spans
from lungcad_core.imaging.scan import Scan
from lungcad_core.imaging.survey import Survey

MIN_EVIDENCE = 0.15
"""Weaker evidence does not overrule the header. A typical chest gives about 0.4 of each kind."""


@dataclass(frozen=True)
class OrientationEstimate:
    """Where the image shows the header's L, P and S to point."""

    orientation: str
    """As for `Scan.with_orientation`, relative to the scan's `axial`."""
    heart_on_right: bool = False
    has_unknown_lateral_axis: bool = False
    """The lungs are not side by side along the header's L axis, and the true orientation is unclear."""


def orient_by_anatomy(scan: Scan) -> Scan:
    """Return the scan, reoriented if its anatomy clearly contradicts its header and it has no orientation yet."""
    if scan.details.orientation or (orientation := estimate_orientation(scan.survey).orientation) == "LPS":
        return scan
    return scan.with_orientation(orientation, stated=False)


def estimate_orientation(survey: Survey) -> OrientationEstimate:
    """Return the header's orientation unless the evidence against it is clear.

    A scan is never mirrored for the heart's side alone, since situs inversus looks the same.
    """
    if not survey.shows_chest or min(span.stop - span.start for span in find_bounding_box(survey.lungs)) < 5:
        return OrientationEstimate("LPS")
    lungs = survey.lungs
    is_enclosed = survey.encloses_lungs
    separations = [_measure_separation(lungs, axis) for axis in range(3)]
    lateral_axis = int(np.argmax(separations))
    if separations[lateral_axis] < 0.6 or sorted(separations)[1] > 0.4:
        return OrientationEstimate("LPS")

    # The slices are taken to be axial unless the lungs are whole, and clearly stand along another axis.
    # Part of a chest says nothing of head and feet, and less of front and back.
    first, second = (axis for axis in range(3) if axis != lateral_axis)
    orders = [(first, second, lateral_axis), (second, first, lateral_axis)]
    evidence = [
        np.array(_score_apex_and_spine(lungs.transpose(order), survey.bone.transpose(order))) for order in orders
    ]
    axial_evidence, swapped_evidence = np.abs(evidence)
    choice = int(
        is_enclosed
        and swapped_evidence.min() > MIN_EVIDENCE
        and swapped_evidence.sum() > axial_evidence.sum() + MIN_EVIDENCE
    )
    order = orders[choice]
    (apex, posterior_score) = evidence[choice] * ((1, 1) if is_enclosed else (0, 0.6))
    if lateral_axis != 2 and (abs(posterior_score) < MIN_EVIDENCE or (order[0] != 0 and abs(apex) < MIN_EVIDENCE)):
        return OrientationEstimate("LPS", has_unknown_lateral_axis=is_enclosed)
    signs = -1 if apex < -MIN_EVIDENCE else 1, -1 if posterior_score < -MIN_EVIDENCE else 1

    heart = _measure_heart_offset(lungs.transpose(order)[:: signs[0], :: signs[1]])
    if (order, signs) == ((0, 1, 2), (1, 1)):
        return OrientationEstimate("LPS", heart_on_right=is_enclosed and heart < -MIN_EVIDENCE)
    # Without a clear heart, assume that the scan was rotated and not mirrored.
    unmirrored = signs[0] * signs[1] * round(np.linalg.det(np.eye(3)[list(order)]))
    left = int(np.sign(heart)) if abs(heart) > MIN_EVIDENCE else unmirrored
    letters = {axis: pair[sign < 0] for axis, pair, sign in zip(order, ("SI", "PA", "LR"), (*signs, left), strict=True)}
    return OrientationEstimate(letters[2] + letters[1] + letters[0])


def _measure_separation(lungs: np.ndarray, axis: int) -> float:
    """Return about 1 if the lungs are separated along `axis`, and about 0 if not."""
    profile = np.trim_zeros(np.moveaxis(lungs, axis, 0).sum((1, 2)))
    first, middle, last = np.array_split(profile, 3)
    return float(1 - middle.min() / min(first.max(), last.max()))


def _normalise_positions(lungs: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return z-scores of sampled lung cells: superior, posterior, left, and distance from the midline."""
    positions = np.array(np.unravel_index(np.flatnonzero(lungs)[::3], lungs.shape), np.float32)
    positions = np.vstack([positions, np.abs(positions[2] - positions[2].mean())])
    return tuple((positions - positions.mean(1, keepdims=True)) / (positions.std(1, keepdims=True) + 1e-6))


def _score_apex_and_spine(lungs: np.ndarray, bone: np.ndarray) -> tuple[float, float]:
    """Return the evidence that the first axis points superiorly, and that the second points posteriorly."""
    superior, posterior, _, lateral = _normalise_positions(lungs)
    narrowing = -np.mean(superior * (lateral + 0.6 * posterior**2))
    # The heart displaces lung anteriorly, and the lungs extend lowest posteriorly.
    bulk_behind = np.mean(posterior * (superior**2 - posterior**2))

    planes, rows, columns = find_bounding_box(lungs)
    middle = (columns.start + columns.stop) // 2
    width = columns.stop - columns.start
    depth = rows.stop - rows.start
    midline = bone[planes, :, middle - width // 7 : middle + width // 7 + 1].sum(2)
    anterior_score, posterior_score = (
        np.percentile(midline[:, max(round(start), 0) : round(start + 0.33 * depth)].sum(1), 15)
        for start in (rows.start - 0.13 * depth, rows.stop - 0.2 * depth)
    )
    spine = (posterior_score - anterior_score) / (posterior_score + anterior_score + 2)

    # Ribs and scapulae are mostly posterior, and the lungs nearly meet anteriorly.
    wall = (bone & ~fill_spans(lungs, 2))[planes].sum((0, 2))
    wall_behind = wall @ (np.arange(len(wall)) - (rows.start + rows.stop - 1) / 2) / max(wall.sum(), 1) / depth
    near_midline = lungs[planes, rows, middle - width // 10 : middle + width // 10 + 1].mean((0, 2))
    junction = near_midline[: depth // 4].mean() - near_midline[::-1][: depth // 4].mean()
    # Contrast in the heart can exceed the spine's bone, and fluid can hide lung, so two of three must agree.
    return float(narrowing), float(np.median([1.3 * bulk_behind, 0.8 * spine, 2.5 * (wall_behind + junction)]))


def _measure_heart_offset(lungs: np.ndarray) -> float:
    """Return the leftward offset of the mediastinum (heart and descending aorta) from the chest's midline."""
    lungs = lungs[find_bounding_box(lungs)]
    planes, rows, width = lungs.shape
    columns = np.arange(width)
    first = lungs.argmax(2)[..., None]
    last = width - 1 - lungs[..., ::-1].argmax(2)[..., None]
    through_both = lungs.any(2, keepdims=True) & (last - first > 0.6 * width)
    mediastinum = ~lungs & (first < columns) & (columns < last) & through_both
    offsets = mediastinum * (columns - (first + last) / 2) / width
    halves = np.s_[planes // 4 :, : rows // 2], np.s_[planes // 3 :, rows // 2 :]
    return 6 * float(sum(offsets[half].sum() / max(mediastinum[half].sum(), 1) for half in halves))
