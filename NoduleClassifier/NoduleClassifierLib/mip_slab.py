"""A thin-slab maximum intensity projection (MIP) in the slice views."""

from collections.abc import Callable
from typing import Any

import numpy as np
import slicer
import vtk
from numpy.typing import ArrayLike

from lungcad_slicer.ct import CT

THICKNESS_MM = 10
SPACING_MM = 1.1
"""The views' slice spacing while the slab is shown. It gives an odd number of planes, one of them in the middle."""
PLATEAU_HU = 100
"""Samples within this of the slab's maximum count as equally dense."""


class MipSlab:
    def __init__(self) -> None:
        self._restoreCallbacks: list[Callable[[], None]] = []

    @property
    def isEnabled(self) -> bool:
        return any(_isMipView(logic.GetSliceNode()) for logic in _listSliceLogics())

    def setEnabled(self, enabled: bool) -> None:
        self.restoreViews()
        for logic in _listSliceLogics():
            if enabled:
                self._restoreCallbacks.append(_enableSlab(logic.GetSliceNode()))
            else:
                logic.GetSliceNode().SetSlabReconstructionEnabled(False)

    def restoreViews(self) -> None:
        """Remove the slab that `setEnabled` made, but not one that the user set up."""
        while self._restoreCallbacks:
            self._restoreCallbacks.pop()()

    def findClickedPoint(self, ct: CT, ras: ArrayLike) -> np.ndarray:
        """The LPS position of what a view shows at `ras`. In a MIP, that is the depth at which the slab is densest."""
        clickRas = np.asarray(ras, float)
        logic = min(_listSliceLogics(), key=lambda logic: _measureDistanceMm(logic, clickRas), default=None)
        if logic is None or not _isMipView(logic.GetSliceNode()):
            return ct.convertWorldToLps(ras)
        normal = slicer.util.arrayFromVTKMatrix(logic.GetSliceNode().GetSliceToRAS())[:3, 2]
        planeCount, stepMm = _getSlabSampling(logic)
        depthsMm = np.linspace(-0.5, 0.5, 2 * planeCount - 1) * (planeCount - 1) * stepMm
        pointsLps = np.array([ct.convertWorldToLps(clickRas + depthMm * normal) for depthMm in depthsMm])
        voxels = np.rint(ct.scan.index_at(pointsLps)).astype(int).clip(0, np.subtract(ct.scan.hu.shape, 1))
        hu = np.nan_to_num(ct.scan.hu[*voxels.T].astype(float), nan=-1000)
        densestIndices = np.flatnonzero(hu >= hu.max() - PLATEAU_HU)
        return pointsLps[densestIndices[len(densestIndices) // 2]]


def _enableSlab(view: Any) -> Callable[[], None]:
    """Returns the function that restores the view.

    Slicer 5.12 samples thickness / spacing planes, but spaces them by spacing * depth / oversampling, where depth is
    the third component of the field of view. All three are set here, so that the planes span the thickness.
    """
    slabType = view.GetSlabReconstructionType()
    thickness = view.GetSlabReconstructionThickness()
    oversampling = view.GetSlabReconstructionOversamplingFactor()
    spacingMode = view.GetSliceSpacingMode()
    spacing = tuple(view.GetPrescribedSliceSpacing())
    depth = view.GetFieldOfView()[2]
    stepMm = THICKNESS_MM / (int(THICKNESS_MM / SPACING_MM) - 1)
    with slicer.util.NodeModify(view):
        view.SetSliceSpacingModeToPrescribed()
        view.SetPrescribedSliceSpacing(*spacing[:2], SPACING_MM)
        view.SetFieldOfView(*view.GetFieldOfView()[:2], SPACING_MM)
        view.SetSlabReconstructionType(vtk.VTK_IMAGE_SLAB_MAX)
        view.SetSlabReconstructionThickness(THICKNESS_MM)
        view.SetSlabReconstructionOversamplingFactor(SPACING_MM**2 / stepMm)
        view.SetSlabReconstructionEnabled(True)

    def restoreView() -> None:
        with slicer.util.NodeModify(view):
            view.SetSlabReconstructionEnabled(False)
            view.SetSlabReconstructionType(slabType)
            view.SetSlabReconstructionThickness(thickness)
            view.SetSlabReconstructionOversamplingFactor(oversampling)
            view.SetSliceSpacingMode(spacingMode)
            view.SetPrescribedSliceSpacing(*spacing)
            view.SetFieldOfView(*view.GetFieldOfView()[:2], depth)

    return restoreView


def _listSliceLogics() -> list[Any]:
    logics = slicer.app.applicationLogic().GetSliceLogics()  # None without a main window.
    return [logic for logic in logics or () if logic.GetSliceNode()]


def _isMipView(view: Any) -> bool:
    return bool(view.GetSlabReconstructionEnabled()) and view.GetSlabReconstructionType() == vtk.VTK_IMAGE_SLAB_MAX


def _measureDistanceMm(logic: Any, ras: np.ndarray) -> float:
    """From `ras` to the view's plane. Infinite for a view that is not in the layout."""
    view = logic.GetSliceNode()
    sliceToRas = slicer.util.arrayFromVTKMatrix(view.GetSliceToRAS())
    return abs(np.dot(sliceToRas[:3, 2], ras - sliceToRas[:3, 3])) if view.IsMappedInLayout() else np.inf


def _getSlabSampling(logic: Any) -> tuple[int, float]:
    """The number of planes in a view's slab, and their distance in millimetres."""
    reslice = logic.GetBackgroundLayer().GetReslice()
    depthMm = float(np.linalg.norm(slicer.util.arrayFromVTKMatrix(logic.GetSliceNode().GetXYToRAS())[:3, 2]))
    return reslice.GetSlabNumberOfSlices(), reslice.GetSlabSliceSpacingFraction() * depthMm
