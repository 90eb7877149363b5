"""The middle layer of a module's panel: the header's choice of CT, with its display settings and quality flags."""

import math
from collections.abc import Callable
from typing import Any

import slicer
import vtk
from slicer.i18n import tr as _

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.description import THIN_UP_TO_MM, get_thickness_mm
from lungcad_core.learning.devices import DEVICES
from lungcad_slicer import binding, layouts
from lungcad_slicer.ct import CT, LUNG_WINDOW, addVolume, setWindow
from lungcad_slicer.device import chooseDevice, getSelectedDevice
from lungcad_slicer.exam_store import getExamStore
from lungcad_slicer.panel_base import PanelBase
from lungcad_slicer.quality import QualityBanner
from lungcad_slicer.scene_exam import SceneExam
from lungcad_slicer.styles import FLAG_STYLE, MUTED_STYLE

SOFT_TISSUE_WINDOW = (400, 40)
WINDOWED_ATTRIBUTE = "LungCAD.windowed"


def _getOrientationTitles() -> dict[str | None, str]:
    """By the code that `Scan.with_orientation` takes, what is wrong with the images as the views show them."""
    return {
        None: _("Orientation: automatic"),
        "LPS": _("As the views show it (LPS)"),
        "RAS": _("Turned 180° (RAS)"),
        "RPS": _("Left and right swapped (RPS)"),
        "LAS": _("Front and back swapped (LAS)"),
        "LPI": _("Head and feet swapped (LPI)"),
        "RPI": _("Feet first (RPI)"),
        "LAI": _("Feet first and prone (LAI)"),
        "RAI": _("All three swapped (RAI)"),
    }


class CTPanel(PanelBase):
    """`sceneExam` is the exam of the CT that the slice views show, or None.

    While the module is open, it follows the user's choice in the header and in the views.
    """

    def __init__(self, formPath: str) -> None:
        super().__init__(formPath)
        self.store = getExamStore()
        self.sceneExam: SceneExam | None = None
        self.refusalMessage = ""
        """Why the volume in the views cannot be opened as a CT."""
        self._afterLungCheck: Callable[[], Any] = lambda: None
        self._volume: Any = None  # The selector loses its selection whenever a scene is loaded.
        self._isChosenByUser = False

        header = self.header
        header.thicknessBox.visible = False
        header.settingsSection.visible = False
        header.scanLabel.styleSheet = MUTED_STYLE
        header.checkLabel.styleSheet = MUTED_STYLE
        header.qualityLabel.styleSheet = FLAG_STYLE
        self.quality = QualityBanner(header, self.store, self.createDeferred(self._onLungCheckEnded).request)
        self._cleanupCallbacks.append(self.quality.close)
        self._orientationCodes = list(_getOrientationTitles())
        for title in _getOrientationTitles().values():
            header.orientationBox.addItem(title)
        deviceTitles = {"auto": _("Any device"), "cpu": _("CPU"), "cuda": _("NVIDIA GPU"), "mps": _("Apple GPU")}
        for name in DEVICES:
            header.deviceBox.addItem(deviceTitles[name])

        self._deferredFollow = self.createDeferred(self._followViews)
        self.connect(header.volumeSelector, "currentNodeChanged(vtkMRMLNode*)", self._deferredFollow.request)
        self.connect(header.volumeSelector, "nodeActivated(vtkMRMLNode*)", self._onVolumeChosen)
        self.connect(header.deviceBox, "activated(int)", self._onDeviceChosen)
        self.connect(header.thicknessBox, "valueChanged(double)", self._onThicknessChanged)
        self.connect(header.orientationBox, "activated(int)", self._onOrientationChosen)
        self.connect(header.sampleButton, "clicked()", self._onSampleClicked)
        self.connect(header.settingsButton, "clicked(bool)", header.settingsSection.setVisible)
        self.connect(header.windowButton, "clicked()", self.cycleWindow)
        self.connect(header.layoutButton, "clicked()", layouts.toggleReadingLayout)
        self.addShortcut("L", layouts.toggleReadingLayout)
        self.addObserver(binding.startWatcher().changed, vtk.vtkCommand.ModifiedEvent, self._deferredFollow.request)

    @property
    def ct(self) -> CT | None:
        return self.sceneExam.ct if self.sceneExam else None

    @property
    def isSoftTissueWindow(self) -> bool:
        displayNode = self.ct.volume.GetDisplayNode() if self.ct else None
        return displayNode is not None and displayNode.GetLevel() > (LUNG_WINDOW[1] + SOFT_TISSUE_WINDOW[1]) / 2

    def onCTChanged(self) -> None:
        """Called when `sceneExam` has become another one, or None."""

    def onLungsChecked(self) -> None:
        """Called when the session has its anatomy and all its quality flags."""

    def updateGuidance(self) -> None:
        """Show the next step in the status line."""
        if self.refusalMessage:
            self.showStatus(self.refusalMessage, problem=True)
        else:
            self.showStatus("" if self.ct else _("Load a chest CT, or try the sample."))

    def enter(self) -> None:
        super().enter()
        self.header.deviceBox.currentIndex = DEVICES.index(getSelectedDevice())
        self.wrapErrors(self._followViews)()
        if self.job is not self.quality:
            self.quality.checkExam(self.sceneExam)

    def exit(self) -> None:
        if self.job is not self.quality:
            self.quality.stopJob()
        super().exit()

    def cleanup(self) -> None:
        self.exit()
        self._setExam(None)
        super().cleanup()

    def cycleWindow(self) -> None:
        """Switch the CT and its prior between the lung window and the soft-tissue window."""
        if self.sceneExam:
            window = LUNG_WINDOW if self.isSoftTissueWindow else SOFT_TISSUE_WINDOW
            for ct in filter(None, (self.sceneExam.ct, self.sceneExam.priorCT)):
                setWindow(ct.volume, *window)

    def runAfterLungCheck(self, action: Callable[[], Any]) -> None:
        """Call `action` once the session has its anatomy. Until then that is the job, which a change of CT cancels."""
        self.requireIdle()
        if self.quality.done:
            action()
            return
        self._afterLungCheck = action
        self.showStatus("")
        self._showJob(self.quality, _("Finding the lungs…"))
        self.quality.startNow()

    def _onLungCheckEnded(self) -> None:
        wasAwaited = self.job is self.quality
        if wasAwaited:
            self._showJob(None, "")
        if self.quality.done:
            self.onLungsChecked()
            if wasAwaited:
                self._afterLungCheck()
        elif wasAwaited:
            raise LungCADError(self.header.checkLabel.text)

    def _onSampleClicked(self) -> None:
        self.startJob("lungcad_slicer.sample:fetch_sample", {}, self._showSample)

    def _showSample(self, sample: dict[str, Any]) -> None:
        if "path" in sample:
            volume = slicer.util.loadVolume(sample["path"], {"name": "LIDC-IDRI-0001", "singleFile": True})
            message = _("This is a public CT from LIDC-IDRI. The views show its nodule.")
        else:
            volume = addVolume(sample["scan"], _("Generated chest"))
            message = _("The sample could not be downloaded, so this is a generated chest. The views show a nodule.")
        self._followViews()
        self.store.getExam(volume).ct.jumpTo(sample["nodule"])
        self.showStatus(f"{message} {self.header.statusLabel.text}")

    def _onSceneClosing(self, *_: Any) -> None:
        super()._onSceneClosing()
        self._setExam(None)

    def _onVolumeChosen(self, volume: Any) -> None:
        self._volume = volume
        self._isChosenByUser = True
        self._deferredFollow.request()

    def _onDeviceChosen(self, index: int) -> None:
        chooseDevice(DEVICES[index])
        self.store.updateModels()

    def _onThicknessChanged(self, thicknessMm: float) -> None:
        if self.ct and self.ct.lacksThickness:
            self.ct.volume.SetAttribute(binding.THICKNESS, str(thicknessMm) if thicknessMm else None)

    def _onOrientationChosen(self, index: int) -> None:
        if self.ct:
            self.ct.volume.SetAttribute(binding.ORIENTATION, self._orientationCodes[index])

    def _followViews(self) -> None:
        """Show the volume that was chosen in the header, or select the one that the views now show."""
        if not self.entered:
            return
        selector = self.header.volumeSelector
        shownVolumes = [volume for view, volume in binding.getBackgroundVolumes() if volume and view.IsMappedInLayout()]
        volume = self._volume if self._volume and slicer.mrmlScene.IsNodePresent(self._volume) else None
        if shownVolumes and volume not in shownVolumes and not (volume and self._isChosenByUser):
            volume = shownVolumes[0]
        if volume:
            selector.setCurrentNode(volume)
        volume = selector.currentNode()  # None if the views show another class of volume.
        self._volume = volume
        self._isChosenByUser = False
        if volume and volume not in shownVolumes:
            slicer.util.setSliceViewerLayers(background=volume, fit=True)
        if volume is None:
            self._setExam(None)
        elif not (self.sceneExam and self.sceneExam.ct.volume is volume and self.store.containsExam(self.sceneExam)):
            self._openVolume(volume)

    def _openVolume(self, volume: Any) -> None:
        try:
            exam = self.store.getExam(volume)
        except LungCADError as error:
            self._setExam(None, str(error))
            raise
        if volume.GetDisplayNode() and not volume.GetAttribute(WINDOWED_ATTRIBUTE):  # Once: the user's window stays.
            setWindow(volume, *LUNG_WINDOW)
            volume.SetAttribute(WINDOWED_ATTRIBUTE, "1")
        self._setExam(exam)

    def _setExam(self, exam: SceneExam | None, refusalMessage: str = "") -> None:
        hasChanged = exam is not self.sceneExam
        self.sceneExam = exam
        self.refusalMessage = refusalMessage
        self._showScanDetails()
        if hasChanged:
            if self.job is self.quality:
                self.cancelJob()
            self.quality.checkExam(exam)
        self.updateGuidance()
        if hasChanged:
            self.onCTChanged()

    def _showScanDetails(self) -> None:
        header = self.header
        ct = self.ct
        header.orientationBox.enabled = ct is not None
        if ct is None:
            header.thicknessBox.visible = False
            header.scanLabel.text = ""
            return
        details = ct.scan.details
        needsThickness = ct.lacksThickness and max(ct.scan.steps_mm, default=math.inf) > THIN_UP_TO_MM + 0.01
        header.thicknessBox.visible = bool(needsThickness)
        if needsThickness:
            header.thicknessBox.value = details.thickness_mm or 0.0
        header.orientationBox.currentIndex = self._orientationCodes.index(ct.volume.GetAttribute(binding.ORIENTATION))
        thicknessMm = get_thickness_mm(ct.scan)
        thicknessText = _("{mm:.3g} mm slices").format(mm=thicknessMm) if thicknessMm else ""
        header.scanLabel.text = " · ".join(filter(None, (details.scanner, details.kernel, thicknessText)))
