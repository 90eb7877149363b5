"""The exam in Slicer's 3D views: translucent lobes, the airways, the abnormal patterns and the findings."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import qt
import slicer
import vtk

from lungcad_core.anatomy.names import AIRWAY, LOBE_COLOURS, LOBES, SIDES, TREE_COLOURS
from lungcad_core.errors import LungCADError
from lungcad_core.patterns import COLOURS, PATTERNS
from lungcad_core.reporting.outputs import READING_COLOURS
from lungcad_slicer import binding, jobs, layouts, surfaces
from lungcad_slicer.covered_labels import Lesions
from lungcad_slicer.finding_nodes import OPACITY_COLOURS
from lungcad_slicer.scene_exam import SceneExam

DELAY_MS = 400
"""Surfaces are built once the exam has been unchanged for this long."""
REGION_SPACING_MM = 3.0
DETAIL_SPACING_MM = 1.2
CLICK_TOLERANCE_PIXELS = 3
PATTERN_COLOURS = COLOURS | {"emphysema": (0.1, 0.1, 0.15)}
"""In 3D only a suspicious nodule is red: a small patch of emphysema would look like one."""
SURFACE_ATTRIBUTE = "LungCAD.surface"
"""On each model node, its name in `ExamView3D`. For a finding, that is its key."""


@dataclass(frozen=True)
class Surface:
    source: Any
    """The surface is built again when this is another object."""
    array: np.ndarray
    value: int
    """The value of `array` inside the surface."""
    spacingMm: float
    colour: tuple[float, ...]
    opacity: float
    box: tuple[slice, ...] | None = None
    """The part of the scan that `array` covers. Only findings have one."""
    lesions: Lesions = ()
    """What the surface leaves out."""


def listSurfaces(exam: SceneExam) -> Iterator[tuple[str, Surface]]:
    patterns = exam.session.patterns
    anatomy = exam.session.anatomy
    if source := patterns or anatomy:
        hasLobes = source.lobes is not None
        labels = source.lobes if source.lobes is not None else source.lungs
        colours = LOBE_COLOURS if hasLobes else LOBE_COLOURS[::3]
        for value, (name, colour) in enumerate(zip(LOBES if hasLobes else SIDES, colours, strict=True), 1):
            yield name, Surface(source, labels, value, REGION_SPACING_MM, colour, 0.15)
    if (source := anatomy or patterns) and source.trees is not None:
        yield "airways", Surface(source, source.trees, AIRWAY, DETAIL_SPACING_MM, TREE_COLOURS["Airways"], 1.0)
    if reported := exam.session.exam.patterns:
        for value, name in enumerate(PATTERNS, 1):
            if name != "normal":
                yield (
                    name,
                    Surface(
                        reported,
                        reported.labels,
                        value,
                        REGION_SPACING_MM,
                        PATTERN_COLOURS[name],
                        0.35,
                        lesions=reported.excluded_lesions or (),
                    ),
                )
    for key, row in exam.rows.items():
        if row.isMeasuredNodule and row.record:
            nodule = row.record.measured
            yield key, Surface(nodule.mask, nodule.mask, 1, 0, READING_COLOURS[nodule.reading], 1.0, nodule.box)
        elif row.opacity and not row.rejected:
            opacity = row.opacity
            colour = OPACITY_COLOURS[opacity.kind]
            yield key, Surface(opacity.mask, opacity.mask, 1, DETAIL_SPACING_MM, colour, 0.6, opacity.box)


class ExamView3D:
    """Builds model nodes in the worker process while it is active and the layout has a 3D view.

    The nodes are never saved, and are hidden from a blind reader. They stay when the module is left, and the other
    module's instance replaces them. A click on a finding calls `onFindingClicked` with its key. Nothing starts while
    `isWorkerBusy()`, which would need a second process.
    """

    def __init__(self, onFindingClicked: Callable[[str], None], isWorkerBusy: Callable[[], bool]) -> None:
        self._onFindingClicked = onFindingClicked
        self._isWorkerBusy = isWorkerBusy
        self._exam: SceneExam | None = None
        self._isActive = False
        self._job: jobs.Job | None = None
        self._pressPosition = (0, 0)
        self._observers = slicer.util.VTKObservationMixin()
        self._timer = qt.QTimer()
        self._timer.setSingleShot(True)
        self._timer.connect("timeout()", self._updateModels)

    def setExam(self, exam: SceneExam | None) -> None:
        """Also call this after `exam` has changed."""
        if exam is not self._exam:
            self._cancelJob()
        self._exam = exam
        self._requestUpdate()

    def setActive(self, isActive: bool) -> None:
        if isActive == self._isActive:
            return
        self._isActive = isActive
        self._observers.removeObservers()
        self._cancelJob()
        if isActive and (layoutNode := layouts.getLayoutNode()):
            self._observers.addObserver(layoutNode, vtk.vtkCommand.ModifiedEvent, self._requestUpdate)
        self._requestUpdate()

    def close(self) -> None:
        self.setActive(False)
        self._timer.disconnect("timeout()", self._updateModels)

    def _requestUpdate(self, *_: Any) -> None:
        if self._isActive and self._exam:
            self._timer.start(DELAY_MS)
        else:
            self._timer.stop()

    def _cancelJob(self) -> None:
        if self._job:
            self._job.cancel()

    def _updateModels(self) -> None:
        exam = self._exam
        views = _listVisibleViews()
        if not (exam and views and exam.isCurrent()):
            return
        if self._isWorkerBusy() or (self._job and self._job.running) or slicer.mrmlScene.IsBatchProcessing():
            self._requestUpdate()
            return
        self._observeClicks(views)
        requested = dict(listSurfaces(exam))
        for node in _listModelNodes():
            name = node.GetAttribute(SURFACE_ATTRIBUTE)
            if name in requested and name in exam.surfaceNodes and exam.surfaceNodes[name][0] is node:
                node.GetDisplayNode().SetColor(requested[name].colour)
            else:
                binding.removeNode(node)
        exam.surfaceNodes = {name: entry for name, entry in exam.surfaceNodes.items() if entry[0].GetScene()}
        outdated = {
            name: surface
            for name, surface in requested.items()
            if name not in exam.surfaceNodes or exam.surfaceNodes[name][1] is not surface.source
        }
        if not outdated:
            return
        masks = {name: _sampleMask(exam, surface) for name, surface in outdated.items()}
        try:
            self._job = jobs.Job(
                "lungcad_slicer.surfaces:extract_meshes",
                {"masks": masks},
                lambda *_: None,
                lambda meshes: self._addModels(exam, outdated, meshes),
                logging.warning,
            )
        except LungCADError as error:
            logging.warning(error)

    def _addModels(self, exam: SceneExam, requested: dict[str, Surface], meshes: dict[str, surfaces.Mesh]) -> None:
        if not exam.isCurrent():
            return
        hadAnatomy = any(name not in exam.rows for name in exam.surfaceNodes)
        for name, surface in requested.items():
            node = exam.surfaceNodes[name][0] if name in exam.surfaceNodes else _addModelNode(exam, name, surface)
            node.SetAndObservePolyData(surfaces.create_poly_data(meshes[name]))
            exam.surfaceNodes[name] = (node, surface.source)
        binding.startWatcher().update()
        if not hadAnatomy:
            _resetCameras([node for node, _source in exam.surfaceNodes.values()])

    def _observeClicks(self, views: list[Any]) -> None:
        for view in views:
            for event in (vtk.vtkCommand.LeftButtonPressEvent, vtk.vtkCommand.LeftButtonReleaseEvent):
                if not self._observers.hasObserver(view.interactor(), event, self._onMouseButton):
                    # The view's own observers have priority 0, and abort the event.
                    self._observers.addObserver(view.interactor(), event, self._onMouseButton, priority=1.0)

    def _onMouseButton(self, interactor: Any, event: str) -> None:
        x, y = interactor.GetEventPosition()
        if event == "LeftButtonPressEvent":
            self._pressPosition = (x, y)
            return
        if self._exam is None or math.dist((x, y), self._pressPosition) > CLICK_TOLERANCE_PIXELS:
            return
        for view in _listVisibleViews():
            if view.interactor() is interactor:
                manager = view.displayableManagerByClassName("vtkMRMLModelDisplayableManager")
                manager.Pick(x, manager.GetRenderer().GetSize()[1] - y)  # `Pick` counts y from the top.
                displayNode = slicer.mrmlScene.GetNodeByID(manager.GetPickedNodeID() or "")
                key = displayNode and displayNode.GetDisplayableNode().GetAttribute(SURFACE_ATTRIBUTE)
                if key in self._exam.rows:
                    self._onFindingClicked(key)


def _resetCameras(nodes: list[Any]) -> None:
    """Fit `nodes` into every 3D view, including one that has left the layout while they were built."""
    box = vtk.vtkBoundingBox()
    bounds = [0.0] * 6
    for node in nodes:
        node.GetRASBounds(bounds)
        box.AddBounds(bounds)  # It ignores the bounds of an empty mesh.
    if not box.IsValid():
        return
    box.GetBounds(bounds)
    for view in _listViews():
        view.mrmlViewNode().SetBoxVisible(False)
        view.mrmlViewNode().SetAxisLabelsVisible(False)
        renderer = view.renderWindow().GetRenderers().GetFirstRenderer()
        renderer.ResetCamera(bounds)
        renderer.GetActiveCamera().Dolly(1.4)  # The reset fits a sphere around the bounding box.
        renderer.ResetCameraClippingRange(bounds)


def _listViews() -> list[Any]:
    layoutManager = slicer.app.layoutManager()
    viewCount = layoutManager.threeDViewCount if layoutManager else 0
    return [layoutManager.threeDWidget(index).threeDView() for index in range(viewCount)]


def _listVisibleViews() -> list[Any]:
    return [view for view in _listViews() if view.mrmlViewNode().IsMappedInLayout()]


def _listModelNodes() -> list[Any]:
    return [node for node in slicer.util.getNodesByClass("vtkMRMLModelNode") if node.GetAttribute(SURFACE_ATTRIBUTE)]


def _sampleMask(exam: SceneExam, surface: Surface) -> dict[str, np.ndarray]:
    """The arguments of `extract_mesh`, from every n-th voxel so that the spacing is at most about `spacingMm`."""
    ijkToRas = exam.ct.ijkToRas
    voxelMm = np.linalg.norm(ijkToRas[:3, :3], axis=0)[::-1]
    steps = tuple(slice(0, None, max(1, round(surface.spacingMm / lengthMm))) for lengthMm in voxelMm)
    arrayToRas = surfaces.get_box_to_ras(ijkToRas, surface.box) if surface.box else ijkToRas
    mask = surface.array[steps] == surface.value
    for box, lesion in surface.lesions:
        indices = np.argwhere(lesion) + [span.start for span in box]
        sampledIndices, remainders = np.divmod(indices, [step.step for step in steps])
        mask[tuple(sampledIndices[~remainders.any(axis=1)].T)] = False
    return {"mask": mask, "ijk_to_ras": surfaces.get_box_to_ras(arrayToRas, steps)}


def _addModelNode(exam: SceneExam, name: str, surface: Surface) -> Any:
    node = binding.addBoundNode("vtkMRMLModelNode", f"LungCAD {name}", exam.ct.volume, transient=True)
    node.SetAttribute(SURFACE_ATTRIBUTE, name)
    node.SetAttribute(binding.OPINION, "1")
    node.SetAttribute(binding.VIEW_TYPE, "3D")
    node.SetSelectable(surface.box is not None)  # A click passes through all but the findings.
    displayNode = node.GetDisplayNode()
    displayNode.SetColor(surface.colour)
    displayNode.SetOpacity(surface.opacity)
    displayNode.SetScalarVisibility(False)
    return node
