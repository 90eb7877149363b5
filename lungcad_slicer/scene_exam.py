"""One CT's `ExamSession`, stored in the scene and displayed by its nodes."""

from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike
from slicer.i18n import tr as _

from lungcad_core.errors import LungCADError
from lungcad_core.exam.session import ExamSession
from lungcad_core.exam.session_state import create_key
from lungcad_core.imaging.boxes import Box
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.model_set import ModelSet
from lungcad_slicer import binding, scene_record
from lungcad_slicer.ct import CT
from lungcad_slicer.finding_nodes import FindingNodes
from lungcad_slicer.finding_rows import FindingRow, buildRows
from lungcad_slicer.pattern_nodes import PatternNodes
from lungcad_slicer.scene_edits import EditImporter, requireInsideScan
from lungcad_slicer.scene_record import SceneRecord

PRIOR_ROLE = "prior"


class SceneExam:
    """Change `session` or `selectedKey`, then call `commit`. Get instances from `ExamStore`.

    `previousScan` is the same voxels before a change of geometry or orientation, if that is known. `onChanged` is
    called after each commit that changes what a panel shows.
    """

    def __init__(
        self, ct: CT, models: ModelSet, onChanged: Callable[["SceneExam"], None], previousScan: Scan | None = None
    ) -> None:
        self.ct = ct
        self.priorCT: CT | None = None
        self.selectedKey: str | None = None
        self.rows: dict[str, FindingRow] = {}
        """As of the last commit."""
        self.segmentErrors: dict[str, str] = {}
        """By key, why a nodule's segment cannot be measured. There is no result while any remains."""
        self.surfaceNodes: dict[str, tuple[Any, Any]] = {}
        """For `ExamView3D`: by surface name, its model node and the object that it was built from."""
        self._onChanged = onChanged
        self._priorFingerprint: list[Any] | None = None
        self._keepsEmptyNodes = False
        self._displayedState: tuple[Any, ...] = ()
        self._storedState: tuple[Any, ...] = ()

        recordNode = scene_record.findRecordNode(ct.volume)
        self._storedJson = recordNode.GetParameter(scene_record.PARAMETER_NAME) if recordNode else ""
        hasMoved = bool(recordNode and binding.hasMoved(recordNode))
        if recordNode:
            self.session = self._restoreSession(recordNode, (hasMoved and previousScan) or ct.scan, models)
        else:
            self.session = ExamSession(ct.scan, models=models, interactive=True)
        storedNodules = {record.key: record.nodule for record in self.session.state.listed_records}
        self.nodes = FindingNodes(ct, recordNode, storedNodules)
        self.patternNodes = PatternNodes(ct)
        if hasMoved:  # As after a hardened transform: the same masks are measured at the new geometry.
            self.session.set_scan(ct.scan)
            self.nodes.bindNodes()
        self.patternNodes.synchronize(self.session)
        if hasMoved:
            self.commit()
        else:  # Drawing must wait for `synchronize`: the scene may hold edits that were saved before being measured.
            self._updateRows()

    @property
    def selectedRow(self) -> FindingRow | None:
        return self.rows.get(self.selectedKey or "")

    @property
    def unreviewedKeys(self) -> list[str]:
        return [key for key, row in self.rows.items() if row.needsReview]

    @property
    def hasFindingResults(self) -> bool:
        """Whether the scan was searched, or any finding is listed or rejected."""
        return bool(self.session.is_searched or self.rows)

    @property
    def errorMessage(self) -> str:
        """Why there is no result, or an empty string."""
        errors = (f"{row.record.name}: {row.error}" for row in self.rows.values() if row.record and row.error)
        return next(errors, "")

    def isCurrent(self) -> bool:
        """Whether the volume and the stored record are still those that this exam was built from."""
        recordNode = self.nodes.recordNode
        storedJson = recordNode.GetParameter(scene_record.PARAMETER_NAME) if recordNode else ""
        return bool(self.ct.volume.GetScene()) and self.ct.isCurrent() and storedJson == self._storedJson

    def addNodule(self, pointLps: ArrayLike) -> str:
        """List and select the nodule at `pointLps`, and return its key. The caller commits."""
        requireInsideScan(self.session, pointLps)
        self.selectedKey = self.session.add_nodule(pointLps)
        return self.selectedKey

    def addEmptySegment(self) -> str:
        """Return the ID of a segment for the user to paint. `synchronize` then lists it as a nodule."""
        segmentation = self.nodes.ensureOutlinesNode().GetSegmentation()
        key = next((key for key in segmentation.GetSegmentIDs() if key not in self.session.records), None)
        key = key or segmentation.AddEmptySegment(create_key(), self.session.state.create_name())
        self._storedState = ()
        self.commit()
        return key

    def keepEmptyNodes(self, keep: bool) -> None:
        """Creating the nodes takes longer than the rest of a click, so the click tool requests them in advance."""
        self._keepsEmptyNodes = keep
        if keep:
            self.nodes.ensureNoduleNodes()
        if keep or not self._hasContent():
            self._storedState = ()
            self.commit()

    def setPriorVolume(self, volume: Any, insist: bool = False) -> None:
        """Compare with `volume`, or with None. Raises DoubtfulPriorError as `ExamSession.set_prior` does."""
        if volume is self.ct.volume:
            raise LungCADError(_("That is this CT. Load the earlier one, and choose it."))
        priorCT = CT(volume) if volume else None
        self.session.set_prior(priorCT.scan if priorCT else None, insist=insist)
        self.priorCT = priorCT
        self._priorFingerprint = scene_record.computeFingerprint(volume) if volume else None
        self.commit()

    def canUndo(self) -> bool:
        return bool(self.segmentErrors) or self.session.can_undo("findings")

    def undoDecision(self) -> None:
        """Restore the segments that cannot be measured or, if there are none, revert the last decision on a finding."""
        if self.segmentErrors:
            for key in self.segmentErrors:
                del self.nodes.drawnNodules[key]
            self.segmentErrors.clear()
            return
        rowsBefore = self.rows
        self.session.undo("findings")
        for key, row in buildRows(self.session, {}).items():  # Select the finding that the step had changed.
            before = rowsBefore.get(key)
            if before is None or _getDecisionState(before) != _getDecisionState(row):
                self.selectedKey = key
                break

    def synchronize(
        self, confirm: Callable[[str], bool] = lambda question: True, loadModel: Callable[[], object] = lambda: None
    ) -> list[str]:
        """Forward the user's edits of the nodes to the session, and commit. See `EditImporter` for the arguments."""
        importer = EditImporter(self.session, self.nodes, self.segmentErrors, confirm, loadModel)
        try:
            self._checkPriorVolume()
            self.patternNodes.synchronize(self.session)
            return importer.importEdits()
        finally:
            self.selectedKey = importer.selectedKey or self.selectedKey
            self._storedState = ()  # Redraw, which moves a refused marker back and restores a deleted node.
            self.commit()

    def commit(self, mapBox: Box | None = None) -> bool:
        """Store and draw the session. Returns whether `onChanged` was called.

        `mapBox` is the only part of the pattern map that has changed, if that is known.
        """
        hasChanged = self._updateRows()
        self.patternNodes.update(self.session, mapBox)
        state = (self.session.state, self.selectedKey, dict(self.segmentErrors))
        if state != self._storedState:
            self._storedState = state
            self._writeToScene()
        if hasChanged:
            self._onChanged(self)
        return hasChanged

    def _updateRows(self) -> bool:
        """Returns whether the rows, the selection or the exam have changed."""
        self.session.rank = self.session.is_searched  # Until a search, nodules stay in the order of their clicks.
        listedKeys = {record.key for record in self.session.state.listed_records}
        for key in self.segmentErrors.keys() - listedKeys:
            del self.segmentErrors[key]
        content = (self.session.exam, self.session.inspection is None, dict(self.segmentErrors))
        if content != self._displayedState[:-1]:
            self.rows = buildRows(self.session, self.segmentErrors)
        if self.selectedKey not in self.rows:
            self.selectedKey = next(iter(self.rows), None)
        previousState = self._displayedState
        self._displayedState = (*content, self.selectedKey)
        return self._displayedState != previousState

    def _hasContent(self) -> bool:
        session = self.session
        return bool(self.hasFindingResults or session.patient or session.prior or self.nodes.listSegmentIds())

    def _writeToScene(self) -> None:
        if self.nodes.recordNode:  # This removes deleted nodules' segments before `_hasContent` counts them.
            self.nodes.drawRows(self.rows, self.selectedKey)
        if not (self._keepsEmptyNodes or self._hasContent()):
            self.nodes.removeNodes()
            self._storedJson = ""
            return
        if self.nodes.recordNode is None:
            self.nodes.ensureRecordNode()
            self.nodes.drawRows(self.rows, self.selectedKey)
        self._storedJson = SceneRecord(self.session.to_dict(), self.selectedKey, self._priorFingerprint).toJson()
        self.nodes.recordNode.SetParameter(scene_record.PARAMETER_NAME, self._storedJson)
        self.nodes.recordNode.SetNodeReferenceID(PRIOR_ROLE, self.priorCT and self.priorCT.volume.GetID())

    def _restoreSession(self, recordNode: Any, scan: Scan, models: ModelSet) -> ExamSession:
        record = SceneRecord.fromJson(self._storedJson)
        self.selectedKey = record.selectedKey
        priorVolume = recordNode.GetNodeReference(PRIOR_ROLE)
        if priorVolume and scene_record.computeFingerprint(priorVolume) == record.priorFingerprint:
            self.priorCT = CT(priorVolume)
            self._priorFingerprint = record.priorFingerprint
        priorScan = self.priorCT.scan if self.priorCT else None
        return ExamSession.from_dict(record.session, scan, priorScan, models=models, interactive=True)

    def _checkPriorVolume(self) -> None:
        """Matches are valid only for the voxels and geometry that they were made on."""
        if self.priorCT and not (self.priorCT.volume.GetScene() and self.priorCT.isCurrent()):
            self.session.set_prior(None)
            self.priorCT = None
            self._priorFingerprint = None


def _getDecisionState(row: FindingRow) -> tuple[Any, ...]:
    return row.record, row.rejected, row.accepted if row.record is None else None
