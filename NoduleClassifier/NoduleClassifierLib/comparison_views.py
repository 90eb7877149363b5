"""The prior beside the current CT, in two axial views that scroll together."""

from typing import Any

import numpy as np
import slicer
import vtk
from numpy.typing import ArrayLike
from slicer.i18n import tr as _

from lungcad_core.nodule.result import Nodule
from lungcad_slicer import binding, layouts, surfaces
from lungcad_slicer.ct import CT, setWindow
from lungcad_slicer.layouts import CURRENT_VIEW, PRIOR_VIEW
from lungcad_slicer.scene_exam import SceneExam

PRIOR_COLOUR = (0.75, 0.45, 1.0)
NODULE_FIELD_MM = 90
READING_FIELD_MM = 160
CHEST_FIELD_MM = 360


class ComparisonViews:
    """Uses the green view for the prior and the yellow view for the current CT, and restores both afterwards.

    When the user scrolls, pans or zooms either, the other follows through the session's registration, corrected so
    that the two positions that were last shown correspond. Without a registration, it follows by their offset.
    """

    def __init__(self) -> None:
        self._exam: SceneExam | None = None
        self._priorCT: CT | None = None
        self._shownPositions: tuple[Any, ...] = ()
        self._anchorsLps: tuple[np.ndarray, np.ndarray] | None = None
        """A position on the current CT, and the corresponding one on the prior."""
        self._savedViews: list[tuple[Any, Any, list[float]]] = []
        self._savedLayoutId: int | None = None
        self._lastGeometries: dict[Any, np.ndarray] = {}
        self._outlineNode: Any = None
        self._observers = slicer.util.VTKObservationMixin()
        self._isMoving = False

    @property
    def isActive(self) -> bool:
        return self._exam is not None

    def showScans(self, exam: SceneExam, currentLps: ArrayLike | None) -> None:
        """Show the whole of both scans, at `currentLps` or else at the middle."""
        self._showPositions(exam, currentLps, None, None, CHEST_FIELD_MM)

    def showNodule(
        self, exam: SceneExam, currentLps: Any, priorLps: Any, priorNodule: Nodule | None, diameterMm: float
    ) -> None:
        """Zoom in on a nodule, and outline `priorNodule`. A position that could not be located is None."""
        if priorNodule:
            priorLps = np.mean(priorNodule.long_axis_lps, axis=0)
        isLocated = currentLps is not None and priorLps is not None
        fieldMm = max(NODULE_FIELD_MM, 2.5 * diameterMm) if isLocated else CHEST_FIELD_MM
        self._showPositions(exam, currentLps, priorLps, priorNodule, fieldMm)

    def restoreViews(self) -> None:
        if not (self._exam and self._priorCT):
            return
        self._observers.removeObservers()
        self._drawOutline(None)
        priorVolumeId = self._priorCT.volume.GetID()
        self._exam = None
        self._priorCT = None
        self._shownPositions = ()
        layoutNode = layouts.getLayoutNode()
        if self._savedLayoutId is not None and layoutNode.GetViewArrangement() == layouts.COMPARISON_LAYOUT_ID:
            layouts.setLayout(self._savedLayoutId)
        for view, sliceToRas, fieldOfView in self._savedViews:
            view.GetSliceToRAS().DeepCopy(sliceToRas)
            _zoomView(view, min(fieldOfView[:2]))
            view.UpdateMatrices()
        compositeNode = _getCompositeNode(PRIOR_VIEW)
        if compositeNode.GetBackgroundVolumeID() in (priorVolumeId, None):
            compositeNode.SetBackgroundVolumeID(_getCompositeNode(CURRENT_VIEW).GetBackgroundVolumeID())

    def _showPositions(
        self, exam: SceneExam, currentLps: Any, priorLps: Any, priorNodule: Nodule | None, fieldMm: float
    ) -> None:
        """Does nothing if these positions are already shown, since the user may have scrolled."""
        points = [None if point is None else tuple(point) for point in (currentLps, priorLps)]
        positions = (exam, exam.priorCT, priorNodule is None, *points)
        views = [_getSliceNode(PRIOR_VIEW), _getSliceNode(CURRENT_VIEW)]
        if positions == self._shownPositions or not (all(views) and exam.priorCT):
            return
        if self._exam is None:
            self._saveViews(views)
        self._exam = exam
        self._priorCT = exam.priorCT
        self._shownPositions = positions
        if displayNode := exam.ct.volume.GetDisplayNode():
            setWindow(exam.priorCT.volume, displayNode.GetWindow(), displayNode.GetLevel())
        currentLps, priorLps = self._anchorsLps = _completeAnchors(exam, exam.priorCT, currentLps, priorLps)
        self._observers.removeObservers()
        for view, ct, pointLps in zip(views, (exam.priorCT, exam.ct), (priorLps, currentLps), strict=True):
            _getCompositeNode(view.GetLayoutName()).SetBackgroundVolumeID(ct.volume.GetID())
            view.SetOrientation("Axial")
            _moveView(view, ct.convertLpsToWorld(pointLps), fieldMm)
        for view in views:
            self._lastGeometries[view] = _getViewGeometry(view)
            self._observers.addObserver(view, vtk.vtkCommand.ModifiedEvent, self._onViewModified)
        self._drawOutline(priorNodule)

    def _saveViews(self, views: list[Any]) -> None:
        self._savedViews = []
        for view in views:
            sliceToRas = vtk.vtkMatrix4x4()
            sliceToRas.DeepCopy(view.GetSliceToRAS())
            self._savedViews.append((view, sliceToRas, list(view.GetFieldOfView())))
        layoutNode = layouts.getLayoutNode()
        isReadingLayout = layoutNode and layoutNode.GetViewArrangement() == layouts.READING_LAYOUT_ID
        needsLayout = isReadingLayout or not all(view.IsMappedInLayout() for view in views)
        self._savedLayoutId = layouts.setLayout(layouts.COMPARISON_LAYOUT_ID) if needsLayout else None

    def _onViewModified(self, view: Any, event: str) -> None:
        exam = self._exam
        priorCT = self._priorCT
        geometry = _getViewGeometry(view)
        if self._isMoving or not (exam and priorCT and self._anchorsLps):
            return
        if np.allclose(geometry, self._lastGeometries[view], rtol=0, atol=1e-3):
            return
        currentAnchor, priorAnchor = self._anchorsLps
        registration = exam.session.registration
        correction = priorAnchor - (registration.map_to_prior(currentAnchor) if registration else currentAnchor)
        if view.GetLayoutName() == CURRENT_VIEW:
            pointLps = exam.ct.convertWorldToLps(geometry[:3])
            pointLps = (registration.map_to_prior(pointLps) if registration else pointLps) + correction
            otherView = _getSliceNode(PRIOR_VIEW)
            otherRas = priorCT.convertLpsToWorld(pointLps)
        else:
            pointLps = priorCT.convertWorldToLps(geometry[:3]) - correction
            otherView = _getSliceNode(CURRENT_VIEW)
            otherRas = exam.ct.convertLpsToWorld(registration.map_from_prior(pointLps) if registration else pointLps)
        self._isMoving = True
        try:
            _moveView(otherView, otherRas, geometry[3])
        finally:
            self._isMoving = False
        self._lastGeometries = {view: geometry, otherView: _getViewGeometry(otherView)}

    def _drawOutline(self, nodule: Nodule | None) -> None:
        """A model node, because Slicer requires a subject hierarchy item for a segmentation, and saves that item."""
        if self._outlineNode and self._outlineNode.GetScene():
            binding.removeNode(self._outlineNode)
        self._outlineNode = None
        if not (nodule and self._priorCT):
            return
        mesh = surfaces.extract_mesh(nodule.mask, surfaces.get_box_to_ras(self._priorCT.ijkToRas, nodule.box), False)
        node = binding.addBoundNode("vtkMRMLModelNode", _("Nodule on the prior"), self._priorCT.volume, transient=True)
        node.SetAttribute(binding.VIEW_TYPE, "2D")
        node.SetAndObservePolyData(surfaces.create_poly_data(mesh))
        node.GetDisplayNode().SetColor(PRIOR_COLOUR)
        node.GetDisplayNode().SetSliceIntersectionThickness(2)
        binding.startWatcher().update()
        self._outlineNode = node


def zoomForReading(ct: CT) -> None:
    """Zoom the views that show `ct` in far enough to judge a small nodule."""
    for view, volume in binding.getBackgroundVolumes():
        if volume is ct.volume and min(view.GetFieldOfView()[:2]) > READING_FIELD_MM:
            _zoomView(view, READING_FIELD_MM)


def _completeAnchors(exam: SceneExam, priorCT: CT, currentLps: Any, priorLps: Any) -> tuple[np.ndarray, np.ndarray]:
    """Replace a missing position by the registration's estimate, or else by the middle of its scan."""
    registration = exam.session.registration
    if currentLps is None:
        isMappable = registration and priorLps is not None
        currentLps = registration.map_from_prior(priorLps) if registration and isMappable else _getMiddleLps(exam.ct)
    if priorLps is None:
        priorLps = registration.map_to_prior(currentLps) if registration else _getMiddleLps(priorCT)
    return np.asarray(currentLps, float), np.asarray(priorLps, float)


def _getMiddleLps(ct: CT) -> np.ndarray:
    return ct.scan.point_at(np.floor_divide(ct.scan.hu.shape, 2))


def _getSliceNode(name: str) -> Any:
    return slicer.mrmlScene.GetSingletonNode(name, "vtkMRMLSliceNode")


def _getCompositeNode(name: str) -> Any:
    return slicer.mrmlScene.GetSingletonNode(name, "vtkMRMLSliceCompositeNode")


def _getViewGeometry(view: Any) -> np.ndarray:
    """The RAS position of the view's centre, followed by its smaller field of view."""
    width, height, _depth = view.GetDimensions()
    centreRas = view.GetXYToRAS().MultiplyPoint([width / 2, height / 2, 0, 1])[:3]
    return np.array([*centreRas, min(view.GetFieldOfView()[:2])])


def _zoomView(view: Any, fieldMm: float) -> None:
    width, height, depth = view.GetFieldOfView()
    scale = fieldMm / min(width, height)
    view.SetFieldOfView(width * scale, height * scale, depth)


def _moveView(view: Any, centreRas: Any, fieldMm: float) -> None:
    _zoomView(view, fieldMm)
    view.SetXYZOrigin(0, 0, 0)
    view.JumpSliceByCentering(*centreRas)
