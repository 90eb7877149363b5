"""`analyse`: an `ExamSession` run to the end."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from lungcad_core.anatomy.inspection import Mask
from lungcad_core.errors import LungCADError, NoLungError
from lungcad_core.exam.result import Exam
from lungcad_core.exam.session import ExamSession
from lungcad_core.imaging.scan import Point, Scan
from lungcad_core.learning.model_set import ModelSet
from lungcad_core.nodule.detection.detector import NotSearchableError
from lungcad_core.nodule.guidelines.inputs import Patient
from lungcad_core.progress import Progress, ignore_progress, scale_progress


def analyse(
    scan: Scan,
    patient: Patient | None = None,
    prior: Scan | None = None,
    points: Iterable[ArrayLike | tuple[str, ArrayLike]] = (),
    lung_mask: Mask | None = None,
    lobes: Mask | None = None,
    *,
    only: Literal["nodules", "patterns"] | None = None,
    search: bool = True,
    min_confidence: float | None = None,
    rank: bool = True,
    nodule_model: Any = None,
    pattern_model: Any = None,
    corrections: Mapping[int, Mapping[str, Any]] | None = None,
    matches: Mapping[int, ArrayLike | None] | None = None,
    days: int | None = None,
    insist: bool = False,
    device: str = "auto",
    progress: Progress = ignore_progress,
) -> Exam:
    """Find and assess nodules and map the patterns; with a `patient` apply guidelines, with a `prior` measure change.

    Each of `points` is (L, P, S) or (name, (L, P, S)). The `search` adds the nodules of `detect_nodules`, and takes in
    the prior too. They come the most worrying first or, without `rank`, in the order of their points and then of their
    confidence. By a point's index, `corrections` overrule facts of its nodule, and `matches` give its place on the
    prior, or None if it is new. `days` and `insist` are those of `check_prior`.
    """
    named_points = [] if only == "patterns" else [_parse_point(point) for point in points]
    corrections = corrections or {}
    matches = matches or {}
    if only not in (None, "nodules", "patterns"):
        raise LungCADError(f"{only!r} is not an analysis. Choose nodules or patterns.")
    if invalid_indices := {*corrections, *matches} - set(range(len(named_points))):
        raise LungCADError(f"No point has the index {invalid_indices.pop()!r}. Count corrections and matches from 0.")
    if matches and not prior:
        raise LungCADError("A match needs the scan that it speaks of. Give the prior.")
    session = ExamSession(
        scan,
        patient or (Patient() if corrections else None),
        prior,
        models=ModelSet(device, nodule=nodule_model, pattern=pattern_model),
        lung_mask=lung_mask,
        lobes=lobes,
        days=days,
        insist=insist,
        rank=rank,
        interactive=True,  # The stages are called below, in the order that reports progress evenly.
    )
    maps_patterns = only != "nodules"
    scan_progress = scale_progress(progress, 0, 0.5 if prior else 1)
    session.inspect_scan(scale_progress(scan_progress, 0, 0.3))
    keys = session.add_points(named_points) if named_points else {}
    if search and only != "patterns":
        try:
            session.search_nodules(min_confidence, scale_progress(scan_progress, 0.3, 0.7))
        except (NotSearchableError, NoLungError):
            if not (named_points or maps_patterns):
                raise
    if maps_patterns:
        session.map_patterns(scale_progress(scan_progress, 0.7, 1))
    if prior and (keys or session.is_searched):
        session.compare_nodules(min_confidence, scale_progress(progress, 0.5, 0.85 if maps_patterns else 1))
    if prior and maps_patterns:
        session.compare_patterns(progress=scale_progress(progress, 0.85, 1))
    for index, key in keys.items():
        session.correct_facts(key, **corrections.get(index, {}))
        if index in matches:
            _apply_match(session, key, matches[index])
    session.complete()
    return session.exam


def _parse_point(point: Any) -> tuple[str, Point]:
    """The name, which may be empty, and the coordinates."""
    try:
        name, coordinates = point if isinstance(point[0], str) and len(point) == 2 else ("", point)
        return name, tuple(np.asarray_chkfinite(coordinates, float).reshape(3).tolist())
    except (TypeError, ValueError, LookupError) as error:
        raise LungCADError(f"{point!r} is not a point. Give a list of points, each L, P, S in millimetres.") from error


def _apply_match(session: ExamSession, key: str, prior_point_lps: ArrayLike | None) -> None:
    if prior_point_lps is None:
        session.mark_as_new(key)
    else:
        session.match_at(key, prior_point_lps)
