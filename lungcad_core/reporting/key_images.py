"""The key images of an exam: those on the report's first screen, and a cohort's thumbnail."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from lungcad_core.exam.conclusion import rank_by_priority
from lungcad_core.exam.report_text import PROGRESSION_VALUES
from lungcad_core.exam.result import Exam
from lungcad_core.ild.distribution import MIN_REPORTED_PERCENT
from lungcad_core.nodule.result import Nodule
from lungcad_core.patterns import PATTERNS, format_title
from lungcad_core.reporting.chest_images import Chest
from lungcad_core.reporting.images import Picture, convert_to_image

THUMBNAIL_SHAPE = (230, 552)


def select_key_nodules(exam: Exam) -> list[int]:
    """The index of the dominant nodule, and of the next that reads high, is new or has grown.

    The dominant nodule may be a false positive, which must not displace a tumour from the first screen.
    """
    changes = exam.follow_up.changes if exam.follow_up else ()
    order = rank_by_priority(exam.nodules, exam.guidance, changes)
    suspicious_indices = [
        index
        for index in order[1:]
        if exam.nodules[index].reading == "high" or (changes and changes[index].growth in PROGRESSION_VALUES)
    ]
    return order[:1] + suspicious_indices[:1]


def render_nodule_key_images(exam: Exam) -> list[dict[str, Any]]:
    """The dominant nodule's slice, beside that of the next key nodule, its match on the prior, or its coronal plane.

    Each image has the index of its `nodule`.
    """
    key_indices = select_key_nodules(exam)
    views = [(index, exam.scan, exam.nodules[index], "Axial", "axial") for index in key_indices]
    if len(key_indices) == 1:
        index = key_indices[0]
        if exam.follow_up and (prior_nodule := exam.follow_up.changes[index].match.prior):
            views.append((index, exam.follow_up.prior, prior_nodule, "Axial", "on the prior"))
        else:
            views.append((index, exam.scan, exam.nodules[index], "Coronal", "coronal"))
    images = []
    for index, scan, nodule, plane, title in views:
        chest = Chest.from_finding(scan, nodule)
        if plane in chest.planes:
            images.append(chest.render_key_image(plane, nodule, title).to_dict() | {"nodule": index})
    return images


def render_pattern_key_images(chest: Chest, percent: dict[str, float]) -> list[Picture]:
    """The slice with most of the predominant pattern, and the plane through the most abnormal point."""
    predominant = max(PATTERNS[1:], key=percent.__getitem__)
    worst_point = chest.find_worst_points()[0]
    views = [(plane, worst_point, "Patterns at their worst") for plane in chest.planes]
    if percent[predominant] >= MIN_REPORTED_PERCENT:
        views[0] = "Axial", chest.find_worst_points(predominant)[0], f"{format_title(predominant)} at its worst"
    return [chest.render_key_image(plane, point, f"{title}, {plane.lower()}") for plane, point, title in views]


def render_thumbnail(exam: Exam, labels: np.ndarray) -> Image.Image:
    """Overlays of the slice of each key nodule or else the worst slice, and of the worst coronal plane."""
    chest = Chest.from_lungs(exam.scan, labels)
    worst_point = chest.find_worst_points()[0]
    targets: list[Nodule | ArrayLike] = [exam.nodules[index] for index in select_key_nodules(exam)]
    views = [*(("Axial", target) for target in targets or [worst_point]), (chest.planes[-1], worst_point)]
    shape = THUMBNAIL_SHAPE[0], THUMBNAIL_SHAPE[1] // len(views)
    tiles = [chest.render_key_image(plane, target, "", shape).pixels for plane, target in views]
    return convert_to_image(np.hstack(tiles))
