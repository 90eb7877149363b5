"""The MRML nodes that display one CT's findings: segments, a marker on each nodule, and the selected one's axes."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import slicer
from slicer.i18n import tr as _

from lungcad_core.exam.opacity import Opacity
from lungcad_core.nodule.result import Nodule
from lungcad_core.patterns import COLOURS
from lungcad_core.reporting import images
from lungcad_core.reporting.outputs import READING_COLOURS
from lungcad_slicer import binding, scene_record, segments
from lungcad_slicer.ct import CT
from lungcad_slicer.finding_rows import FindingRow, getMarkerLps

OPACITY_COLOURS = images.OPACITY_COLOURS | {"consolidation": COLOURS["consolidation"]}
"""Consolidation has its pattern's pink, since the report's orange is close to a suspicious nodule's red."""
MARKER_COLOUR = (0.1, 0.35, 1.0)
AXIS_COLOUR = (0.1, 0.85, 0.35)
MARKER_KEYS_ATTRIBUTE = "LungCAD.keys"
"""On the markers node: a JSON object of nodule keys by control point ID."""
AXIS_ROLES = ("longAxis", "shortAxis")
ROLES = ("outlines", "opacities", "markers", *AXIS_ROLES)
"""Node reference roles of the record node. Saved scenes use these names."""


class FindingNodes:
    """The nodes that `recordNode` refers to. A node that the user deleted is created again when it is needed.

    A segment's ID is its finding's key. `recordNode` is None while the exam has nothing to store.
    """

    def __init__(self, ct: CT, recordNode: Any, storedNodules: Mapping[str, Nodule]) -> None:
        self.ct = ct
        self.recordNode = recordNode
        self.drawnNodules = dict(storedNodules)
        """By key, the nodule whose mask was last written to its segment or read from it."""
        self._drawnOpacities: dict[str, Opacity] = {}
        self._opacitiesModifiedTime: Any = None
        self._segmentModifiedTimes: dict[str, int] = {}
        self._markerPositions: dict[Nodule, list[float]] = {}
        for node in self._listNodes():  # Scenes of 0.1.0 and 0.2.0 lack this attribute.
            node.SetAttribute(binding.OPINION, "1")

    def getNode(self, role: str) -> Any:
        """The node in one of `ROLES`, or None."""
        return self.recordNode and self.recordNode.GetNodeReference(role)

    def ensureRecordNode(self) -> Any:
        if self.recordNode is None:
            self.recordNode = binding.addBoundNode(scene_record.NODE_CLASS, "NoduleFindings", self.ct.volume)
        return self.recordNode

    def ensureOutlinesNode(self) -> Any:
        if self.getNode("outlines") is None:
            self.drawnNodules.clear()
        return self._ensureNode("outlines", functools.partial(self._addSegmentationNode, _("Nodules")))

    def ensureNoduleNodes(self) -> None:
        """Create every node that displaying a nodule needs."""
        self.ensureOutlinesNode()
        self._ensureNode("markers", self._addMarkersNode)
        for role in AXIS_ROLES:
            self._ensureNode(role, functools.partial(self._addAxisNode, role))

    def listSegmentIds(self) -> list[str]:
        """Of the nodules' segmentation, including segments that the user added."""
        outlinesNode = self.getNode("outlines")
        return list(outlinesNode.GetSegmentation().GetSegmentIDs()) if outlinesNode else []

    def getSegment(self, key: str) -> Any:
        return self.getNode("outlines").GetSegmentation().GetSegment(key)

    def isSegmentModified(self, key: str) -> bool:
        """Whether its labelmap has changed since `markSegmentRead`."""
        return self._segmentModifiedTimes.get(key) != self._getSegmentModifiedTime(key)

    def markSegmentRead(self, key: str) -> None:
        self._segmentModifiedTimes[key] = self._getSegmentModifiedTime(key)

    def areOpacitiesModified(self) -> bool:
        """Whether the user has edited the opacities' segmentation since it was drawn."""
        node = self.getNode("opacities")
        return bool(node and self._drawnOpacities and segments.getModifiedTime(node) != self._opacitiesModifiedTime)

    def getDraggedKey(self) -> str | None:
        """The key of the marker that is being dragged."""
        markersNode = self.getNode("markers")
        index = markersNode and markersNode.GetAttribute("Markups.MovingMarkupIndex")
        return self._listMarkerKeys()[int(index)] if index else None

    def readMarkerPositions(self) -> dict[str, np.ndarray] | None:
        """The LPS position of each defined marker by key, or None without a markers node."""
        markersNode = self.getNode("markers")
        if markersNode is None:
            return None
        return {
            key: self.ct.convertLocalToLps(markersNode.GetNthControlPointPosition(index))
            for index, key in enumerate(self._listMarkerKeys())
            if markersNode.GetNthControlPointPositionStatus(index) == markersNode.PositionDefined
        }

    def drawRows(self, rows: Mapping[str, FindingRow], selectedKey: str | None) -> None:
        """Change only what differs from `rows`, so that drawing in response to the nodes' own events terminates."""
        listedRows = [row for row in rows.values() if not row.rejected]
        records = {row.key: row.record for row in listedRows if row.record}
        if records or self.getNode("outlines"):
            self._drawSegments({key: record.nodule for key, record in records.items()})
            self._drawMarkers(records)
        self._drawOpacities({row.key: row.opacity for row in listedRows if row.opacity})
        selectedRow = rows.get(selectedKey or "")
        if selectedRow and selectedRow.record and not selectedRow.error:
            self._drawAxes(selectedRow.record.nodule)
        else:
            self.hideAxes()

    def hideAxes(self) -> None:
        for lineNode in filter(None, map(self.getNode, AXIS_ROLES)):
            lineNode.SetDisplayVisibility(False)

    def bindNodes(self) -> None:
        """Record that the nodes match the volume's current geometry."""
        for node in (*self._listNodes(), self.recordNode):
            binding.bindNode(node, self.ct.volume)

    def removeDisplacedNodes(self) -> None:
        """Remove markups that a hardened transform has moved, which must not be read as dragged."""
        for node in self._listNodes():
            if node.GetAttribute(binding.DISPLACED):
                binding.removeNode(node)

    def removeNodes(self) -> None:
        for node in self._listNodes():
            binding.removeNode(node)
        if self.recordNode:
            slicer.mrmlScene.RemoveNode(self.recordNode)
        self.recordNode = None

    def _listNodes(self) -> list[Any]:
        return list(filter(None, map(self.getNode, ROLES)))

    def _listMarkerKeys(self) -> list[str]:
        """In the order of the control points. For a point that the user added, its ID."""
        markersNode = self.getNode("markers")
        keysByPointId = json.loads(markersNode.GetAttribute(MARKER_KEYS_ATTRIBUTE) or "{}")
        pointIds = map(markersNode.GetNthControlPointID, range(markersNode.GetNumberOfControlPoints()))
        return [keysByPointId.get(pointId, pointId) for pointId in pointIds]

    def _getSegmentModifiedTime(self, key: str) -> int:
        representationName = self.getNode("outlines").GetSegmentation().GetSourceRepresentationName()
        return self.getSegment(key).GetRepresentation(representationName).GetMTime()

    def _drawSegments(self, nodules: Mapping[str, Nodule]) -> None:
        """A segment is replaced only if the session's mask has changed, which preserves edits not yet measured."""
        outlinesNode = self.ensureOutlinesNode()
        for key in self.drawnNodules.keys() - nodules.keys():
            del self.drawnNodules[key]
            if self.getSegment(key):
                outlinesNode.GetSegmentation().RemoveSegment(key)
        for key, nodule in nodules.items():
            drawn = self.drawnNodules.get(key)
            if drawn is nodule:
                continue
            if drawn is None or drawn.box != nodule.box or not np.array_equal(drawn.mask, nodule.mask):
                segments.putSegment(self.ct, outlinesNode, key, nodule.box, nodule.mask)
                self.markSegmentRead(key)
            if segment := self.getSegment(key):
                segment.SetColor(READING_COLOURS[nodule.reading])
                if drawn is None or drawn.name != nodule.name:
                    segment.SetName(nodule.name)
            self.drawnNodules[key] = nodule

    def _drawMarkers(self, records: Mapping[str, Any]) -> None:
        markersNode = self._ensureNode("markers", self._addMarkersNode)
        for index, key in reversed(list(enumerate(self._listMarkerKeys()))):
            isDefined = markersNode.GetNthControlPointPositionStatus(index) == markersNode.PositionDefined
            if isDefined and key not in records:
                markersNode.RemoveNthControlPoint(index)
        markerKeys = self._listMarkerKeys()
        keysByPointId = {}
        positions = {}
        for key, record in records.items():
            position = self._markerPositions.get(record.measured) or self.ct.convertLpsToLocal(getMarkerLps(record))
            positions[record.measured] = position
            index = markerKeys.index(key) if key in markerKeys else markersNode.AddControlPoint(position)
            if list(markersNode.GetNthControlPointPosition(index)) != position:
                markersNode.SetNthControlPointPosition(index, position)
            markersNode.SetNthControlPointLabel(index, record.name)
            keysByPointId[markersNode.GetNthControlPointID(index)] = key
        self._markerPositions = positions
        markersNode.SetAttribute(MARKER_KEYS_ATTRIBUTE, json.dumps(keysByPointId))

    def _drawOpacities(self, opacities: dict[str, Opacity]) -> None:
        node = self.getNode("opacities")
        if node and not opacities:
            binding.removeNode(node)
        if not opacities or (node and opacities == self._drawnOpacities and not self.areOpacitiesModified()):
            return
        node = self._ensureNode("opacities", functools.partial(self._addSegmentationNode, _("Opacities")))
        node.GetSegmentation().RemoveAllSegments()
        for key, opacity in opacities.items():
            segment = segments.putSegment(self.ct, node, key, opacity.box, opacity.mask)
            segment.SetName(opacity.name)
            segment.SetColor(OPACITY_COLOURS[opacity.kind])
        self._drawnOpacities = opacities
        self._opacitiesModifiedTime = segments.getModifiedTime(node)

    def _drawAxes(self, nodule: Nodule) -> None:
        endpointsLps = np.array([nodule.long_axis_lps, nodule.short_axis_lps])
        # Slicer draws a label above and to the right of its point, so at this endpoint it does not cover the nodule.
        labelledEndpoint = np.unravel_index((endpointsLps @ [1, -1, 1]).argmax(), (2, 2))
        for axisIndex, role in enumerate(AXIS_ROLES):
            lineNode = self._ensureNode(role, functools.partial(self._addAxisNode, role))
            endpoints = np.array([self.ct.convertLpsToLocal(point) for point in endpointsLps[axisIndex]])
            slicer.util.updateMarkupsControlPointsFromArray(lineNode, endpoints)
            for pointIndex in range(2):
                label = nodule.name if (axisIndex, pointIndex) == labelledEndpoint else ""
                lineNode.SetNthControlPointLabel(pointIndex, label)
            lineNode.SetDisplayVisibility(True)

    def _ensureNode(self, role: str, addNode: Callable[[], Any]) -> Any:
        if self.getNode(role) is None:
            node = addNode()
            node.SetAttribute(binding.OPINION, "1")
            self.ensureRecordNode().SetNodeReferenceID(role, node.GetID())
            if binding.startWatcher().blind:
                binding.startWatcher().update()
        return self.getNode(role)

    def _addSegmentationNode(self, name: str) -> Any:
        node = segments.addSegmentation(self.ct, name)
        node.GetDisplayNode().SetOpacity2DFill(0.0)  # A fill would hide the finding.
        node.GetDisplayNode().SetSliceIntersectionThickness(2)
        return node

    def _addMarkersNode(self) -> Any:
        node = binding.addBoundNode("vtkMRMLMarkupsFiducialNode", _("Nodule markers"), self.ct.volume)
        node.SetLocked(True)  # Nodule Classifier unlocks it while that module is open.
        displayNode = node.GetDisplayNode()
        displayNode.SetGlyphScale(1.2)
        displayNode.SetPointLabelsVisibility(False)  # They would cover the nodule.
        displayNode.SetSelectedColor(MARKER_COLOUR)
        return node

    def _addAxisNode(self, role: str) -> Any:
        name = _("Nodule long axis") if role == "longAxis" else _("Nodule short axis")
        node = binding.addBoundNode("vtkMRMLMarkupsLineNode", name, self.ct.volume)
        node.SetLocked(True)
        displayNode = node.GetDisplayNode()
        displayNode.SetPropertiesLabelVisibility(False)
        displayNode.SetPointLabelsVisibility(True)
        displayNode.SetTextScale(2.5)
        displayNode.SetGlyphScale(0.6)
        displayNode.SetLineThickness(0.4)
        displayNode.SetLineColorFadingStart(0.5)
        displayNode.SetLineColorFadingEnd(1.0)
        displayNode.SetSelectedColor(AXIS_COLOUR)
        return node
