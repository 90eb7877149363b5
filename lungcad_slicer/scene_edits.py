"""Forwards the user's edits of markers and segments to the session."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from slicer.i18n import tr as _

from lungcad_core.errors import LungCADError
from lungcad_core.exam.session import ExamSession
from lungcad_slicer import segments
from lungcad_slicer.finding_nodes import FindingNodes
from lungcad_slicer.finding_rows import getMarkerLps

DRAG_TOLERANCE_MM = 0.05


def requireInsideScan(session: ExamSession, pointLps: ArrayLike) -> None:
    """The core's own message for such a point is about typed coordinates."""
    try:
        session.scan.voxel_at(pointLps)
    except LungCADError:
        raise LungCADError(_("That point is outside the CT.")) from None


@dataclass
class EditImporter:
    session: ExamSession
    nodes: FindingNodes
    segmentErrors: dict[str, str]
    """By key, why a segment cannot be measured. Updated in place."""
    confirm: Callable[[str], bool]
    """Called with a question before a drag discards the reader's input."""
    loadModel: Callable[[], object]
    """Called before the nodule model is used, so that a panel can announce the wait."""
    selectedKey: str | None = None
    """The key of the last nodule that a marker added or moved."""

    def importEdits(self) -> list[str]:
        """Return a status message for each edit that changed a result. Raises if a dragged marker is on no nodule."""
        self.nodes.removeDisplacedNodes()
        messages = []
        if self.nodes.areOpacitiesModified():
            messages.append(_("An opacity's outline cannot be edited. Move it to the nodules first."))
        if self.nodes.getNode("outlines") is None:
            if self._listKeys():  # Deleting the node rejects no nodule, and must not give a negative exam.
                self.session.clear_nodules()
            return messages
        self._importMarkers()
        return messages + self._importSegments()

    def _listKeys(self) -> set[str]:
        """The listed nodules that have been drawn."""
        return {record.key for record in self.session.state.listed_records} & self.nodes.drawnNodules.keys()

    def _importMarkers(self) -> None:
        positions = self.nodes.readMarkerPositions()
        if positions is None:
            return
        drawnKeys = self._listKeys()
        for key in drawnKeys - positions.keys():
            self.session.remove_nodule(key)
        for key, positionLps in positions.items():
            if key not in self.nodes.drawnNodules:
                requireInsideScan(self.session, positionLps)
                self.loadModel()
                self.selectedKey = self.session.add_nodule(positionLps)
            elif key in drawnKeys:
                expectedLps = getMarkerLps(self.session.records[key])
                if np.abs(positionLps - expectedLps).max() > DRAG_TOLERANCE_MM:
                    self._moveNodule(key, positionLps)

    def _moveNodule(self, key: str, pointLps: ArrayLike) -> None:
        session = self.session
        record = session.records[key]
        requireInsideScan(session, pointLps)
        self.loadModel()
        nodule = session.assess_point(pointLps)
        otherKey = session.find_record(nodule, exclude=key)
        if otherKey and not session.records[otherKey].rejected:
            name = session.records[otherKey].name
            raise LungCADError(_("That nodule is listed already, as {name}.").format(name=name))
        discardsInput = record.edited or (record.has_reader_input and session.find_record(nodule) != key)
        question = _("Assess {name} from this point, and discard your changes to it?").format(name=record.name)
        if not discardsInput or self.confirm(question):
            session.replace_nodule(key, nodule)
            self.selectedKey = key

    def _importSegments(self) -> list[str]:
        segmentIds = self.nodes.listSegmentIds()
        for key in self._listKeys() - set(segmentIds):
            self.session.remove_nodule(key)
        listedKeys = self._listKeys()
        messages = []
        for key in segmentIds:
            name = self.nodes.getSegment(key).GetName()
            if key in listedKeys and name != self.nodes.drawnNodules[key].name:
                self.session.rename_nodule(key, name)
            isNew = key not in self.nodes.drawnNodules
            if (isNew or key in listedKeys) and self.nodes.isSegmentModified(key):
                messages += self._importMask(key, name, isNew)
                self.nodes.markSegmentRead(key)
        return messages

    def _importMask(self, key: str, name: str, isNew: bool) -> list[str]:
        mask = segments.getSegmentMask(self.nodes.ct, self.nodes.getNode("outlines"), key)
        voxelCount = np.count_nonzero(mask)
        if isNew and voxelCount == 0:  # Added in Segment Editor, and not painted yet.
            return []
        drawn = self.nodes.drawnNodules.get(key)
        if drawn and voxelCount == drawn.mask.sum() and np.array_equal(mask[drawn.box], drawn.mask):
            self.segmentErrors.pop(key, None)
            return []
        self.loadModel()
        try:
            if isNew:
                self.session.add_outline(mask, name, key)
            else:
                self.session.set_outline(key, mask)
        except LungCADError as error:
            if not isNew:
                self.segmentErrors[key] = str(error)
            return [f"{name}: {error}"]
        self.segmentErrors.pop(key, None)
        self.nodes.drawnNodules[key] = self.session.records[key].nodule
        return [_("{name} was measured and scored from your outline.").format(name=name)]
