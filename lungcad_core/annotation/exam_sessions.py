"""The exam stages that placing ROIs depends on."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from lungcad_core.imaging.scan import Scan
from lungcad_core.patterns import CONSOLIDATION

if TYPE_CHECKING:
    from lungcad_core.exam.session import ExamSession
    from lungcad_core.ild.model import ClassifiesPatterns
    from lungcad_core.learning.models import ModelChoice


class SessionProvider:
    """Keeps the session of the most recent scan, so that consecutive ROIs share its anatomy, and scans the models."""

    def __init__(self) -> None:
        self._scan: Scan | None = None
        self._session: ExamSession | None = None
        self._settings: tuple[object, ...] = ()

    def get_session(
        self, scan: Scan, device: str = "auto", model: ModelChoice[ClassifiesPatterns] = None
    ) -> ExamSession:
        from lungcad_core.exam.session import ExamSession  # slow to import
        from lungcad_core.learning.model_set import ModelSet

        if self._session is None or self._settings != (device, model):
            self._session = ExamSession(scan, models=ModelSet(device, pattern=model))
        elif scan is not self._scan:
            self._session = ExamSession(scan, models=self._session.models)
        self._scan = scan
        self._settings = (device, model)
        return self._session


def run_pattern_stages(session: ExamSession, needs_search: bool) -> None:
    """Map the patterns and, if `needs_search`, detect the tumours that the map shows as a pattern."""
    from lungcad_core.nodule.detection.detector import NotSearchableError

    if session.patterns is None:
        session.map_patterns()
    if needs_search and not session.is_searched:
        with suppress(NotSearchableError):
            session.search_nodules()


def build_target_labels(session: ExamSession) -> np.ndarray:
    """Return the map's labels, with consolidation only where the exam reports it as an opacity.

    Other dense regions of the map may be tumour, hilum or mediastinal fat.
    """
    assert session.patterns
    labels = session.patterns.labels
    target_labels = labels * (labels != CONSOLIDATION)
    for opacity in session.exam.opacities:
        if opacity.kind in ("multifocal", "consolidation"):
            np.copyto(target_labels[opacity.box], labels[opacity.box], where=opacity.mask)
    return target_labels


def build_lesion_mask(session: ExamSession) -> np.ndarray | None:
    """Return the union of the session's nodules and masses as an array like `scan.hu`, or None if it has none."""
    if not session.exam.nodules:
        return None
    mask = session.scan.create_label_array()
    for nodule in session.exam.nodules:
        mask[nodule.box] |= nodule.mask
    return mask
