"""A CT's pattern map in the scene: its arrays as segmentations, and its figures in a parameter node."""

from __future__ import annotations

import json
import re
import zlib
from typing import TYPE_CHECKING, Any

import numpy as np
from slicer.i18n import tr as _

from lungcad_core.anatomy.names import LOBE_COLOURS, LOBES, SIDES, TREE_COLOURS
from lungcad_core.errors import LungCADError
from lungcad_core.exam.serialization import pack_patterns, unpack_patterns
from lungcad_core.imaging.boxes import Box
from lungcad_core.imaging.volume_files.segmentations import Segment
from lungcad_core.patterns import COLOURS, PATTERNS, format_title
from lungcad_slicer import binding, segments
from lungcad_slicer.covered_labels import Lesions, encodeCoveredLabels, listCoveredBoxes, restoreCoveredLabels
from lungcad_slicer.ct import CT
from lungcad_slicer.label_patches import LabelPatcher

if TYPE_CHECKING:
    from lungcad_core.exam.session import ExamSession
    from lungcad_core.ild.mapping import PatternMap

FORMAT_VERSION = 3
RECORD_CLASS = "vtkMRMLScriptedModuleNode"
RECORD_PARAMETER = "patternMap"
COVERED_PARAMETER = "coveredLabels"
"""Since format 3, the "labels" segmentation omits listed nodules and masses, as the figures do."""
VISIBLE_ROLES = ("labels", "zones")
HIDDEN_ROLES = ("trees", "repainted")
"""Each role is a key of `pack_patterns`, and the name of the record's reference to that array's segmentation."""
SOURCE_ROLE = "source"
OVERLAY_OPACITY = 0.3
LUNG_NAME_PATTERN = re.compile("lung|lobe|[rl][uml]l", re.IGNORECASE)
"""Avoids copying the masks of a hundred other organs. The core decides which of the matching segments count."""


class PatternNodes:
    """Keeps a session's map and the scene's nodes equal.

    `sourceNode` is the user's segmentation of the lobes or lungs, for the next map. The map `isStale` once that or
    its own segmentations have been edited in another module; the session then has no map.
    """

    def __init__(self, ct: CT) -> None:
        self.ct = ct
        self.record: Any = None
        self.sourceNode: Any = None
        self.isStale = False
        self._patterns: PatternMap | None = None
        self._change: Any = None
        self._lesions: Lesions | None = None
        self._nodeState: list[Any] = []
        self._pendingSource: tuple[Any, int] | None = None
        self._patchers: dict[str, LabelPatcher] = {}

    def getNode(self, role: str) -> Any:
        return self.record and self.record.GetNodeReference(role)

    def synchronize(self, session: ExamSession) -> None:
        """Restore a saved map into the session, or remove one that is stale or deleted. Fast if no node changed."""
        record = self._findRecord(session)
        isNewRecord = record is not self.record
        self.record = record
        if not isNewRecord and self._getNodeState() == self._nodeState:
            return
        self._nodeState = self._getNodeState()
        self._patchers = {}
        if isNewRecord:
            self.sourceNode = self.getNode(SOURCE_ROLE)
        arrays = self._readArrays(VISIBLE_ROLES) if record else {}
        self.isStale = bool(record) and (self._hasEdits(arrays) or self._isSourceEdited())
        if record is None or self.isStale:
            if self._patterns is not None and session.patterns is self._patterns:
                session.set_patterns(None)
            self._patterns = None
        elif isNewRecord or self._patterns is None:
            self._restoreMap(session, arrays)

    def update(self, session: ExamSession, box: Box | None = None) -> None:
        """Write the session's map to the scene. With `box`, it differs from the last one only there."""
        patterns = session.patterns
        if patterns is None:
            self._patterns = None
            return
        lesions = (session.exam.patterns or patterns).excluded_lesions or ()
        if patterns is not self._patterns:
            if box is None or self._patterns is None:
                self._replaceRecord(patterns)
            self._writeMap(patterns, box, lesions)
        elif lesions is not self._lesions and self._getNodeState() == self._nodeState:  # Or an edit would be lost.
            self._lesions = lesions
            if encodeCoveredLabels(patterns.labels, lesions) != self.record.GetParameter(COVERED_PARAMETER):
                self._writeOverlay(patterns, [], lesions)
                self._updateRecord(format=FORMAT_VERSION)
                self._nodeState = self._getNodeState()
        if session.pattern_change is not self._change:
            self._change = session.pattern_change
            self._updateRecord(change=self._change and self._change.to_dict())

    def takeUserSegments(self) -> dict[str, np.ndarray] | None:
        """Return the `segments` option for the next map: the user's masks, {} for LungCAD's, or None for no change."""
        source = self.sourceNode if self.sourceNode and self.sourceNode.GetScene() else None
        previousSource = self.getNode(SOURCE_ROLE)
        isCorrected = bool(self.record and _readRecord(self.record)["facts"]["anatomy"].get("edited"))
        if source is previousSource and isCorrected and not self.isStale:  # The session keeps the brush's corrections.
            self._pendingSource = source and (source, _readRecord(self.record)[SOURCE_ROLE])
            return None
        if self.isStale and source in (None, previousSource) and (isCorrected or self._areZonesEdited()):
            source = self.sourceNode = self.getNode("zones")
        self._pendingSource = None
        if source is None:
            return {}
        masks = _readLungMasks(self.ct, source)
        if not masks:
            raise LungCADError(_("That segmentation is empty. Choose another, or let LungCAD estimate the lobes."))
        self._pendingSource = (source, _computeMaskDigest(masks))
        return masks

    def _findRecord(self, session: ExamSession) -> Any:
        """Return None also if the map's segmentation was deleted, or the CT's geometry has changed since."""
        for record in reversed(self._listRecords()):
            if record.GetNodeReference("labels") and not binding.hasMoved(record):
                if record is self.record:
                    return record
                # A scene of 0.1.0 may have a map from before the scan's true orientation was detected.
                return (
                    record if _readRecord(record).get("orientation", "") == session.scan.details.orientation else None
                )
        return None

    def _listRecords(self) -> list[Any]:
        nodes = binding.getBoundNodes(self.ct.volume, RECORD_CLASS)
        return [node for node in nodes if node.GetParameter(RECORD_PARAMETER)]

    def _getNodeState(self) -> list[Any]:
        return [node and segments.getModifiedTime(node) for node in map(self.getNode, (*VISIBLE_ROLES, SOURCE_ROLE))]

    def _readArrays(self, roles: tuple[str, ...], record: Any = None) -> dict[str, Any]:
        """Return each role's labels, or None if its segmentation is missing."""
        record = record or self.record
        segmentsByRole = _getSegmentsByRole(bool(_readRecord(record)["facts"]["anatomy"]["lobes"]))
        nodes = {role: record.GetNodeReference(role) for role in roles}
        arrays = {
            role: node and segments.getSegmentLabels(self.ct, node, segmentsByRole[role])
            for role, node in nodes.items()
        }
        if arrays.get("labels") is not None:
            restoreCoveredLabels(arrays["labels"], record.GetParameter(COVERED_PARAMETER))
        return arrays

    def _hasEdits(self, arrays: dict[str, Any], record: Any = None) -> bool:
        checksums = [_computeChecksum(arrays[role]) for role in VISIBLE_ROLES]
        return checksums != _readRecord(record or self.record)["checksum"]

    def _areZonesEdited(self) -> bool:
        zones = self._readArrays(("zones",))["zones"]
        return zones is not None and _computeChecksum(zones) != _readRecord(self.record)["checksum"][1]

    def _isSourceEdited(self) -> bool:
        source = self.getNode(SOURCE_ROLE)
        if source is None:
            return False
        return _computeMaskDigest(_readLungMasks(self.ct, source)) != _readRecord(self.record)[SOURCE_ROLE]

    def _restoreMap(self, session: ExamSession, arrays: dict[str, Any]) -> None:
        from lungcad_core.ild.change import PatternChange

        content = _readRecord(self.record)
        packed = arrays | self._readArrays(HIDDEN_ROLES)
        if _computeChecksum(packed["trees"]) != content.get("trees"):
            packed["trees"] = None
        if packed["repainted"] is not None:
            packed["repainted"] = packed["repainted"].view(bool)
        packed["facts"] = content["facts"]
        packed["quality"] = content.get("quality", [])
        # Format 1 kept a comparison after a brush stroke, with the checksum of the map that it was made from.
        change = content.get("change") if content.get("compared", content["checksum"]) == content["checksum"] else None
        if change:
            packed["quality"] = [*packed["quality"], *content.get("prior_quality", ())]
        self._change = PatternChange(**change | {"notes": tuple(change["notes"])}) if change else None
        self._patterns = unpack_patterns(packed)
        self._lesions = None
        session.set_patterns(self._patterns, self._change)

    def _replaceRecord(self, patterns: PatternMap) -> None:
        """Start an empty record. An old map is kept, hidden, if it has manual edits that the new one lacks."""
        source, sourceDigest = self._pendingSource or (None, 0)
        for record in self._listRecords():
            wasCorrected = _readRecord(record)["facts"]["anatomy"].get("edited") and not patterns.anatomy.get("edited")
            isUnmodified = record is self.record and not self.isStale and self._getNodeState() == self._nodeState
            wasEdited = not isUnmodified and self._hasEdits(self._readArrays(VISIBLE_ROLES, record), record)
            wasRepainted = record.GetNodeReference("repainted") and patterns.repainted is None
            hasManualEdits = wasCorrected or wasEdited or wasRepainted
            for role in (*VISIBLE_ROLES, *HIDDEN_ROLES):
                node = record.GetNodeReference(role)
                if node and role in VISIBLE_ROLES and (hasManualEdits or node is source):
                    node.SetName(_("{}, edited").format(node.GetName()))
                    node.SetDisplayVisibility(False)
                elif node:
                    binding.removeNode(node)
            record.GetScene().RemoveNode(record)
        self.record = binding.addBoundNode(RECORD_CLASS, "LungCAD pattern map", self.ct.volume)
        self.record.SetParameter(RECORD_PARAMETER, json.dumps({"format": FORMAT_VERSION, SOURCE_ROLE: sourceDigest}))
        if source and source.GetScene():
            self.record.SetNodeReferenceID(SOURCE_ROLE, source.GetID())
        self._pendingSource = None
        self._patchers = {}
        self._change = None
        self.isStale = False

    def _writeMap(self, patterns: PatternMap, box: Box | None, lesions: Lesions) -> None:
        packed = pack_patterns(patterns)
        boxes = None if box is None else [box]
        self._writeOverlay(patterns, boxes, lesions)
        for role in ("zones", *HIDDEN_ROLES):
            if packed.get(role) is not None:
                self._getPatcher(role, patterns).writeLabels(packed[role].view(np.uint8), boxes)
            elif role == "repainted" and (node := self.getNode(role)):  # Its last stroke was undone.
                binding.removeNode(node)
                self._patchers.pop(role, None)
        self._updateRecord(
            format=FORMAT_VERSION,
            facts=packed["facts"],
            quality=packed["quality"],
            orientation=self.ct.scan.details.orientation,
            checksum=[_computeChecksum(packed[role]) for role in VISIBLE_ROLES],
            trees=_computeChecksum(packed["trees"]),
        )
        self._patterns = patterns
        # The source may have been edited while the map was computed, so the next `synchronize` must check it.
        self._nodeState = [] if box is None and self.getNode(SOURCE_ROLE) else self._getNodeState()
        if box is None:
            binding.startWatcher().update()

    def _writeOverlay(self, patterns: PatternMap, boxes: list[Box] | None, lesions: Lesions) -> None:
        """Write the "labels" segmentation without `lesions`. With `boxes`, the map has changed only there."""
        if boxes is not None:
            boxes = boxes + listCoveredBoxes(self.record.GetParameter(COVERED_PARAMETER))
        self.record.SetParameter(COVERED_PARAMETER, encodeCoveredLabels(patterns.labels, lesions))
        self._lesions = lesions
        self._getPatcher("labels", patterns).writeLabels(patterns.labels, boxes, lesions)

    def _getPatcher(self, role: str, patterns: PatternMap) -> LabelPatcher:
        if role not in self._patchers:
            node = self.getNode(role) or self._addSegmentation(role, patterns)
            self._patchers[role] = LabelPatcher(self.ct, node, _getSegmentsByRole(patterns.lobes is not None)[role])
        return self._patchers[role]

    def _addSegmentation(self, role: str, patterns: PatternMap) -> Any:
        names = {"labels": _("Lung patterns"), "trees": _("Vessels and airways"), "repainted": _("Repainted lung")}
        names["zones"] = _("Lungs") if patterns.lobes is None else _("Lobes")
        node = segments.addSegmentation(self.ct, names[role])
        node.SetAttribute(binding.OPINION, "1")
        node.SetDisplayVisibility(role in VISIBLE_ROLES)
        display = node.GetDisplayNode()
        if role == "labels":
            display.SetOpacity2DFill(OVERLAY_OPACITY)
            display.SetVisibility2DOutline(False)
        elif role == "zones":
            display.SetVisibility2DFill(False)
        self.record.SetNodeReferenceID(role, node.GetID())
        return node

    def _updateRecord(self, **entries: Any) -> None:
        content = _readRecord(self.record) | entries
        if "change" in entries:
            content.pop("compared", None)
        self.record.SetParameter(RECORD_PARAMETER, json.dumps(content))


def _readRecord(record: Any) -> dict[str, Any]:
    content = json.loads(record.GetParameter(RECORD_PARAMETER))
    if content["format"] > FORMAT_VERSION:
        raise LungCADError(_("This scene's pattern map was saved by a newer LungCAD. Update LungCAD to use it."))
    return content


def _readLungMasks(ct: CT, node: Any) -> dict[str, np.ndarray]:
    """Return by name the masks of a user's segmentation that may be lungs or lobes."""
    segmentation = node.GetSegmentation()
    names = {segmentId: segmentation.GetSegment(segmentId).GetName() for segmentId in segmentation.GetSegmentIDs()}
    segmentIds = [segmentId for segmentId, name in names.items() if LUNG_NAME_PATTERN.search(name)] or list(names)[:6]
    return {
        f"{names[segmentId]} {index}": segments.getSegmentMask(ct, node, segmentId)
        for index, segmentId in enumerate(segmentIds)
    }


def _computeMaskDigest(masks: dict[str, np.ndarray]) -> int:
    return zlib.crc32(b"".join(name.encode() + np.packbits(mask).tobytes() for name, mask in masks.items()))


def _getSegmentsByRole(hasLobes: bool) -> dict[str, dict[str, Segment]]:
    """Return each role's segments by ID, in the order of their label values."""
    zones = {side: Segment(f"{side.capitalize()} lung", LOBE_COLOURS[3 * index]) for index, side in enumerate(SIDES)}
    if hasLobes:
        zones = dict(zip(LOBES, map(Segment, LOBES, LOBE_COLOURS), strict=True))
    return {
        "labels": {name: Segment(format_title(name), COLOURS[name]) for name in PATTERNS},
        "zones": zones,
        "trees": {name.lower(): Segment(name, colour) for name, colour in TREE_COLOURS.items()},
        "repainted": {"repainted": Segment("Repainted", (1.0, 1.0, 1.0))},
    }


def _computeChecksum(labels: np.ndarray | None) -> int | None:
    return None if labels is None else zlib.crc32(np.ascontiguousarray(labels, np.uint8).data)
