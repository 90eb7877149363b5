"""The search's detections as measured and rated nodules."""

from collections.abc import Iterable
from dataclasses import replace

from lungcad_core.anatomy.result import Anatomy
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.model_set import ModelSet
from lungcad_core.nodule.assessment import measure_and_rate
from lungcad_core.nodule.result import Nodule
from lungcad_core.progress import Progress, ignore_progress


def find_nodules(
    scan: Scan,
    anatomy: Anatomy | None,
    models: ModelSet,
    min_confidence: float | None = None,
    progress: Progress = ignore_progress,
) -> list[Nodule]:
    """The detections of `models.detector`, rated by `models.nodule`, the most confident first."""
    # This imports torch, which `select_unlisted` must not need.
    from lungcad_core.nodule.detection.detector import run_detector

    lungs = anatomy.lungs if anatomy else None
    outlines = (item.outline for item in run_detector(scan, lungs, models.detector, min_confidence, progress))
    return [replace(measure_and_rate(scan, outline, models.nodule), detected=True) for outline in outlines if outline]


def select_unlisted(detected: Iterable[Nodule], listed: Iterable[Nodule]) -> list[Nodule]:
    """Return those of `detected` that repeat neither each other nor `listed`, even after a reader has edited that."""
    known = list(listed)
    count = len(known)
    for nodule in detected:
        is_contained = any(other.contains_centre(nodule) for other in known)
        if not is_contained and 2 * sum(map(nodule.count_shared_voxels, known)) <= nodule.mask.sum():
            known.append(nodule)
    return known[count:]
