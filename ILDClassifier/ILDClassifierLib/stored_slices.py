"""An ROI's stored slices in the slice views, for a reader who does not have its scan."""

from typing import Any

import numpy as np
import slicer
from slicer.i18n import tr as _

from lungcad_core.annotation.listing import Roi
from lungcad_core.annotation.placement import Corner
from lungcad_core.annotation.surroundings import Surroundings
from lungcad_core.ild.rois import ROI_SPAN
from lungcad_slicer import binding
from lungcad_slicer.ct import CT, RAS_TO_LPS


class StoredSlicesVolume:
    """A volume that is never saved, and that no selector lists, so that no panel takes it for a CT."""

    def __init__(self) -> None:
        self._volume: Any = None
        self._previousVolume: Any = None

    def showRoi(self, roi: Roi, context: np.ndarray, surroundings: Surroundings | None) -> tuple[CT, Corner]:
        """Put the slices in the views. Returns them as a CT, and the ROI's corner in it."""
        slices = context[None]
        plane = 0
        stepMm = roi.thickness_mm or 1.0
        if surroundings and len(surroundings.contexts):
            plane = int((surroundings.slice_offsets < 0).sum())
            slices = np.insert(surroundings.contexts, plane, context, axis=0)
            stepMm = float(np.ptp([0, *surroundings.offsets_mm])) / len(surroundings.contexts)
        if not (self._volume and self._volume.GetScene()):
            self._volume = _addHiddenVolume()
        ijkToLps = np.diag([roi.pixel_mm[1], roi.pixel_mm[0], stepMm, 1.0])
        self._volume.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(RAS_TO_LPS @ ijkToLps))
        slicer.util.updateVolumeFromArray(self._volume, slices)
        for _view, volume in binding.getBackgroundVolumes():
            if volume and volume is not self._volume:
                self._previousVolume = volume
        slicer.util.setSliceViewerLayers(background=self._volume, fit=True)
        return CT(self._volume), (plane, ROI_SPAN.start, ROI_SPAN.start)

    def removeVolume(self) -> None:
        """Remove the slices and, if the views show them, restore the volume that they replaced."""
        volume = self._volume
        previousVolume = self._previousVolume
        self._volume = None
        self._previousVolume = None
        if not (volume and volume.GetScene()):
            return
        isShown = any(shownVolume is volume for _view, shownVolume in binding.getBackgroundVolumes())
        if isShown and previousVolume and previousVolume.GetScene():
            slicer.util.setSliceViewerLayers(background=previousVolume, fit=True)
        binding.removeNode(volume)


def _addHiddenVolume() -> Any:
    volume = slicer.vtkMRMLScalarVolumeNode()
    volume.SetName(_("Stored slices of the ROI"))
    volume.SetHideFromEditors(True)
    volume.SetSaveWithScene(False)
    volume.SetAttribute(binding.ORIENTATION, "LPS")  # A patch is too small for its orientation to be detected.
    slicer.mrmlScene.AddNode(volume)
    volume.CreateDefaultDisplayNodes()
    volume.GetDisplayNode().SetSaveWithScene(False)
    volume.GetDisplayNode().AutoWindowLevelOff()
    return volume
