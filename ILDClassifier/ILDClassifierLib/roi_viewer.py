"""The magnified ROI and its locator, in the reader's window and on the slice that they have scrolled to."""

from typing import Any

import numpy as np
import slicer
import vtk
from slicer.i18n import tr as _

from lungcad_core.annotation.collection import RoiCollection
from lungcad_core.annotation.listing import Roi
from lungcad_core.annotation.placement import Corner, RoiCropper
from lungcad_core.annotation.vocabulary import LOBE_NAMES
from lungcad_core.ild.rois import ROI_SIZE
from lungcad_slicer import binding
from lungcad_slicer.ct import CT, LUNG_WINDOW
from lungcad_slicer.ct_panel import SOFT_TISSUE_WINDOW

from . import pixmaps
from .base_panel import BasePanel
from .roi_markups import RoiMarkup
from .stored_slices import StoredSlicesVolume

EMPHYSEMA_WINDOW = (700, -800)
WINDOWS: tuple[pixmaps.Window, ...] = (LUNG_WINDOW, EMPHYSEMA_WINDOW, SOFT_TISSUE_WINDOW)
MAX_SLIDER_OFFSET = 10


class RoiViewer(slicer.util.VTKObservationMixin):
    """Shares its slice and its window with the slice views, which show the ROI's scan or else its stored slices.

    `sliceOffset` counts slices from the ROI's own. A window that the reader chooses persists to the next ROI.
    """

    def __init__(self, panel: BasePanel, ui: Any) -> None:
        super().__init__()
        self._panel = panel
        self._ui = ui
        self._ct: CT | None = None
        self._storedSlices = StoredSlicesVolume()
        self.sliceOffset = 0
        self.window = WINDOWS[0]
        self._isWindowChosen = False
        self._deferredSync = panel.createDeferred(self._syncWithViews)
        panel.connect(ui.windowBox, "activated(int)", self._selectWindow)
        panel.connect(ui.sliceSlider, "valueChanged(int)", self._selectSlice)

    def showRoi(self, collection: RoiCollection, roi: Roi, ct: CT | None) -> None:
        """`ct` is the ROI's scan, or None to show the stored slices."""
        self.removeObservers()
        self._ct = None
        self._roi = roi
        self._context = collection.context(roi)
        self._surroundings = collection.load_surroundings(roi)
        self.sliceOffset = 0
        usesStoredSlices = ct is None
        if ct is None:
            ct, self._roiCorner = self._storedSlices.showRoi(roi, self._context, self._surroundings)
            self._cropper = RoiCropper(ct.scan)
        else:
            self._storedSlices.removeVolume()
            self._roiCorner = roi.corner
            self._cropper = collection.create_cropper(ct.scan)
        plane = self._roiCorner[0]
        sliceCount = len(self._cropper.axial.hu)
        self._ui.sliceSlider.setRange(-min(MAX_SLIDER_OFFSET, plane), min(MAX_SLIDER_OFFSET, sliceCount - 1 - plane))
        self._ui.sliceSlider.enabled = sliceCount > 1
        markup = RoiMarkup(self._roiCorner, "ROI", isDraggable=False, fixedPixelMm=self._cropper.fixed_pixel_mm)
        self._panel.roiMarkups.showMarkups({"current": markup}, ct)
        ct.jumpTo(self._cropper.get_point(self._roiCorner))
        display = ct.volume.GetDisplayNode()
        if self._isWindowChosen or usesStoredSlices:
            display.SetWindowLevel(*self.window)
        self.window = (display.GetWindow(), display.GetLevel())
        self._ct = ct
        for node in (display, *(view for view, _volume in binding.getBackgroundVolumes())):
            self.addObserver(node, vtk.vtkCommand.ModifiedEvent, self._deferredSync.request)
        self._updateWidgets()

    def releaseViews(self) -> None:
        self.removeObservers()
        self._ct = None
        self._storedSlices.removeVolume()

    def cycleWindow(self) -> None:
        self._selectWindow((WINDOWS.index(self.window) + 1) % len(WINDOWS) if self.window in WINDOWS else 0)

    def stepSlice(self, step: int) -> None:
        self._ui.sliceSlider.value += step

    @property
    def _shownCorner(self) -> Corner:
        plane, top, left = self._roiCorner
        return plane + self.sliceOffset, top, left

    def _selectWindow(self, index: int) -> None:
        if self._ct and index < len(WINDOWS):
            self.window = WINDOWS[index]
            self._isWindowChosen = True
            self._ct.volume.GetDisplayNode().SetWindowLevel(*self.window)
            self._updateWidgets()

    def _selectSlice(self, offset: int) -> None:
        if self._ct:
            self.sliceOffset = offset
            self._ct.jumpTo(self._cropper.get_point(self._shownCorner))
            self._updateWidgets()

    def _syncWithViews(self) -> None:
        if not (self._ct and self._ct.isCurrent() and (display := self._ct.volume.GetDisplayNode())):
            return
        window = (display.GetWindow(), display.GetLevel())
        plane = self._findPlaneInViews(self._ct)
        offset = self.sliceOffset if plane is None else plane - self._roiCorner[0]
        if (window, offset) != (self.window, self.sliceOffset):
            self._isWindowChosen |= window != self.window
            self.window = window
            self.sliceOffset = offset
            self._updateWidgets()

    def _findPlaneInViews(self, ct: CT) -> int | None:
        """Return the index of the slice that the first axial view shows at the ROI."""
        axial = self._cropper.axial
        centreLps = np.array(self._cropper.get_point(self._roiCorner))
        centreRas = np.array(ct.convertLpsToWorld(centreLps))
        axialNormal = np.array(ct.convertLpsToWorld(centreLps + axial.normal_lps)) - centreRas
        for view, volume in binding.getBackgroundVolumes():
            viewNormal, viewOrigin = slicer.util.arrayFromVTKMatrix(view.GetSliceToRAS())[:3, 2:].T
            isAxial = abs(viewNormal @ axialNormal) > 0.75 * np.linalg.norm(axialNormal)
            if volume is ct.volume and view.IsMappedInLayout() and isAxial:
                projectedRas = centreRas + viewNormal * ((viewOrigin - centreRas) @ viewNormal)
                plane = axial.index_at(ct.convertWorldToLps(projectedRas))[0]
                return int(np.clip(round(plane), 0, len(axial.hu) - 1))
        return None

    def _updateWidgets(self) -> None:
        ui = self._ui
        context = self._cropper.crop_context(self._shownCorner) if self.sliceOffset else self._context
        ui.pictureLabel.setPixmap(pixmaps.renderRoi(context, self._roi.pixel_mm, self.window, not self.sliceOffset))
        ui.locatorLabel.visible = self._surroundings is not None
        if self._surroundings:
            ui.locatorLabel.setPixmap(pixmaps.renderLocator(self._surroundings, WINDOWS[0]))
        ui.sliceSlider.blockSignals(True)  # The views may have scrolled beyond its range.
        ui.sliceSlider.value = self.sliceOffset
        ui.sliceSlider.blockSignals(False)
        ui.windowBox.clear()
        ui.windowBox.addItems([_("Lung (W)"), _("Emphysema (W)"), _("Soft tissue (W)")])
        if self.window not in WINDOWS:
            ui.windowBox.addItem(_("W {:.0f}, L {:.0f}").format(*self.window))
        ui.windowBox.currentIndex = (*WINDOWS, self.window).index(self.window)
        ui.sliceCaption.text = _("Slice (D, U)")
        if self.sliceOffset:
            positionsMm = self._cropper.axial.positions_mm
            offsetMm = positionsMm[self._shownCorner[0]] - positionsMm[self._roiCorner[0]]
            ui.sliceCaption.text = _("{:+.1f} mm (D, U)").format(offsetMm)
        ui.captionLabel.text = self._formatCaption()

    def _formatCaption(self) -> str:
        if self.sliceOffset:
            return _("Your answer is for the ROI's own slice, where its frame is yellow.")
        roi = self._roi
        parts = [
            LOBE_NAMES.get(roi.lobe),
            _("{:.0f} mm square").format(ROI_SIZE * max(roi.pixel_mm)),
            _("{:g} mm slice").format(roi.thickness_mm) if roi.thickness_mm else None,
            roi.kernel,
        ]
        return " · ".join(filter(None, parts))
