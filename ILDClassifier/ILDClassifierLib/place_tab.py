"""The Place tab: adding ROIs to the open CT."""

from typing import Any

import numpy as np
import qt
from slicer.i18n import tr as _

from lungcad_core.anatomy.names import LOBES
from lungcad_core.annotation.flags import FLAG_DESCRIPTIONS
from lungcad_core.annotation.listing import Roi
from lungcad_core.annotation.placement import RoiCropper
from lungcad_core.annotation.roi_log import LobeTakenError
from lungcad_core.annotation.vocabulary import LOBE_NAMES
from lungcad_core.errors import LungCADError
from lungcad_core.exam.jobs import create_job
from lungcad_core.patterns import PATTERNS, format_title
from lungcad_slicer.styles import PROBLEM_COLOUR, confirmAction, highlightPrimaryButton

from . import tables
from .base_panel import BasePanel
from .collection_section import CollectionSection
from .roi_markups import DEFAULT_COLOUR, FLAGGED_COLOUR, RoiMarkup
from .tab import Tab
from .worklist_section import WorklistSection

LOBE_CHOICES = (*LOBES, "")


class PlaceTab(Tab):
    """`rows` is the checklist: each lobe with each of its ROIs, or with None. `selection` is an ROI's ID or a lobe."""

    needsCT = True
    isBlind = True

    def __init__(self, panel: BasePanel) -> None:
        super().__init__(panel, _("Place"), "ILDPlace.ui")
        ui = self.ui
        self.worklistSection = WorklistSection(panel, ui)
        self.collectionSection = CollectionSection(panel, ui)
        self.rows: list[tuple[str, Roi | None]] = []
        self.selection = ""
        self._proposalOptions: dict[str, dict[str, Any]] = {
            _("At random"): {},
            _("Rarest patterns first"): {"balance": True},
            _("Where the model is least sure"): {"least_sure": True},
        } | {format_title(pattern): {"pattern": pattern} for pattern in PATTERNS}
        ui.proposalBox.addItems(list(self._proposalOptions))
        ui.lobeBox.addItems([LOBE_NAMES.get(lobe) or _("Unknown lobe") for lobe in LOBE_CHOICES])
        panel.connect(ui.placeButton, "clicked(bool)", self._onClickModeToggled)
        panel.connect(ui.proposeButton, "clicked()", self._onPropose)
        panel.connect(ui.lobeTable, "cellClicked(int,int)", self._onRowClicked)
        panel.connect(ui.lobeBox, "activated(int)", self._onLobeChosen)
        panel.connect(ui.removeButton, "clicked()", self._onRemove)
        self._descriptionFields = (ui.patientEdit, ui.scannerEdit, ui.siteEdit)
        for field in self._descriptionFields:
            panel.connect(field, "editingFinished()", self._onDescriptionEdited)
            panel.connect(field, "returnPressed()", field.clearFocus)

    @property
    def selectedRoi(self) -> Roi | None:
        return next((roi for _lobe, roi in self.rows if roi and roi.id == self.selection), None)

    def onCTChanged(self) -> None:
        """The site is kept, as consecutive scans mostly share it."""
        self.selection = ""
        self.rows = []
        self.ui.patientEdit.text = self.ui.scannerEdit.text = ""

    def onCollectionChanged(self) -> None:
        self.onCTChanged()
        self.ui.siteEdit.text = ""

    def getGuidance(self) -> str:
        hasNextScan = self.ui.nextButton.enabled
        if self.panel.clickTool.active:
            return _("Click typical lung, clear of pleura, vessels and airways. Right-click or press N to finish.")
        if not self.panel.ct:
            return _("Press Next scan.") if hasNextScan else _("Load a chest CT, or choose a worklist of scans.")
        if not any(roi for _lobe, roi in self.rows):
            return _("Let LungCAD propose ROIs, or press N and click once in each lobe.")
        if hasNextScan:
            return _("Drag an ROI by its cross to move it. Then press Next scan.")
        return _("Drag an ROI by its cross to move it. Then load the next scan, or go on to Label.")

    def updateWidgets(self) -> None:
        ui = self.ui
        ct = self.panel.ct
        rois = self.collection.rois(ct.scan) if ct else []
        self.rows = []
        for lobe in LOBE_CHOICES if ct else ():
            self.rows += [(lobe, roi) for roi in rois if roi.lobe == lobe]
            if lobe and all(roi.lobe != lobe for roi in rois):
                self.rows.append((lobe, None))
        self._showChecklist()
        self._showDescription(rois)
        self.worklistSection.updateWidgets()
        self.collectionSection.updateWidgets()
        hasEmptyLobe = any(roi is None for _lobe, roi in self.rows)
        ui.placeButton.enabled = ct is not None
        ui.proposeButton.text = _("Propose more") if rois else _("Propose ROIs")
        ui.proposeButton.enabled = hasEmptyLobe or bool(ct and not self.collection.one_per_lobe)
        highlightPrimaryButton(ui.proposeButton if hasEmptyLobe else ui.nextButton, ui.proposeButton, ui.nextButton)
        ui.selectedRow.visible = bool(rois)
        ui.selectedRow.enabled = self.selectedRoi is not None
        ui.lobeBox.currentIndex = LOBE_CHOICES.index(self.selectedRoi.lobe) if self.selectedRoi else -1
        fixedPixelMm = self.collection.fixed_pixel_mm
        markups = {}
        for roi in rois:
            colour = FLAGGED_COLOUR if roi.flags else DEFAULT_COLOUR
            markups[roi.id] = RoiMarkup(roi.corner, f"ROI {roi.lobe}", colour, fixedPixelMm=fixedPixelMm)
        self.panel.roiMarkups.showMarkups(markups)

    def onKey(self, key: str) -> None:
        if key == "N" and self.widget.visible:
            self.ui.placeButton.click()

    def onClick(self, lps: np.ndarray) -> None:
        """The ROI goes to the estimated lobe or, if that is occupied or unknown, to an empty one that is selected."""
        cropper = self._createCropper()
        lobe = cropper.find_lobe(cropper.find_corner(lps))
        if self.selection in LOBES and (lobe, None) not in self.rows:
            lobe = self.selection
        placement = cropper.create_placement(lps, lobe)
        self._recordSite()
        try:
            self.selection = self.collection.add_placement(placement)
        except LobeTakenError as error:
            message = _("The {} has its ROI: drag that one. If this is another lobe, first click that in the list.")
            raise LungCADError(message.format(lobe)) from error
        self.ct.jumpTo(placement.point_lps)
        self.panel.updateWidgets()
        if not lobe:
            self.panel.showStatus(_("LungCAD cannot tell the lobe here. Choose it below the list."))

    def onRoiDragged(self, key: str, lps: np.ndarray) -> None:
        roi = self.collection.roi(key)
        self.selection = key
        try:
            cropper = self._createCropper()
            lobe = cropper.find_lobe(cropper.find_corner(lps))
            if lobe in ("", cropper.find_lobe(roi.corner)):  # A lobe that the user has corrected is kept.
                lobe = roi.lobe
            placement = cropper.create_placement(lps, lobe)
            question = _("This ROI has been labelled. Move it, and void its labels?")
            if placement.pixels != roi.pixels and self._confirmIfLabelled(roi, question):
                self.collection.move(key, placement)
        finally:
            self.panel.updateWidgets()

    def _showChecklist(self) -> None:
        table = self.ui.lobeTable
        cells = [
            (("✓ " if roi else "○ ") + LOBE_NAMES.get(lobe, _("Unknown lobe")), _formatRoiState(roi))
            for lobe, roi in self.rows
        ]
        tables.fillTable(table, (_("Lobe"), _("ROI")), cells, stretchColumn=1)
        for row, (lobe, roi) in enumerate(self.rows):
            if roi and roi.flags:
                table.item(row, 1).setForeground(qt.QBrush(qt.QColor(PROBLEM_COLOUR)))
            if self.selection == (roi.id if roi else lobe):
                table.selectRow(row)

    def _showDescription(self, rois: list[Roi]) -> None:
        """Show a field for each fact that the scan's tags lack."""
        ui = self.ui
        ct = self.panel.ct
        details = ct and self.panel.study.loadedDetails.get(ct.scan.fingerprint, ct.scan.details)
        ui.patientEdit.visible = bool(details and not details.patient_id)
        ui.scannerEdit.visible = bool(details and not details.scanner)
        ui.siteEdit.visible = bool(details and not details.site)
        if rois and not ui.scannerEdit.modified:
            ui.scannerEdit.text = rois[0].scanner
        if rois and ui.siteEdit.visible and not ui.siteEdit.modified:
            ui.siteEdit.text = rois[0].site

    def _createCropper(self) -> RoiCropper:
        return self.collection.create_cropper(self.ct.scan, self.sceneExam.session.anatomy)

    def _recordSite(self) -> None:
        if self.ui.siteEdit.visible and self.ui.siteEdit.text:
            self.collection.describe(self.ct.scan, site=self.ui.siteEdit.text)

    def _confirmIfLabelled(self, roi: Roi, question: str) -> bool:
        reading = self.collection.get_reading(roi)
        return not (reading.labels or reading.consensus) or confirmAction(question)

    def _onClickModeToggled(self, isEnabled: bool) -> None:
        self.panel.setClickMode(self.ui.placeButton, False)
        if isEnabled:
            self.panel.runAfterLungCheck(self._startClickMode)

    def _startClickMode(self) -> None:
        if self.widget.visible:
            self.panel.setClickMode(self.ui.placeButton, True)

    def _onPropose(self) -> None:
        """Proposals that need a model are made in the worker, so that no result of it reaches the scene."""
        self._recordSite()
        collection = self.collection
        session = self.sceneExam.session
        options = self._proposalOptions[self.ui.proposalBox.currentText]
        if options:
            arguments = {"path": collection.path, "request": create_job(session, None), "options": options}
            arguments["models"] = self.panel.store.modelChoices
            self.panel.startJob("lungcad_slicer.ild_jobs:propose_rois", arguments, self._showProposals)
        else:
            self.panel.runAfterLungCheck(lambda: self._showProposals(collection.propose(session.scan, session=session)))

    def _showProposals(self, roiIds: list[str]) -> None:
        self.selection = roiIds[0] if roiIds else self.selection
        self.panel.updateWidgets()
        if not self.widget.visible:
            return
        if roiIds and self.selectedRoi:
            self.ct.jumpTo(self._createCropper().get_point(self.selectedRoi.corner))
        if emptyLobes := ", ".join(lobe for lobe, roi in self.rows if roi is None):
            self.panel.showStatus(_("New ROIs: {}. None was suitable in: {}.").format(len(roiIds), emptyLobes))
        else:
            self.panel.showStatus(_("New ROIs: {}. Click a row to see, drag or remove its ROI.").format(len(roiIds)))

    def _onRowClicked(self, row: int, column: int) -> None:
        lobe, roi = self.rows[row]
        self.selection = roi.id if roi else lobe
        if roi:
            self.ct.jumpTo(self._createCropper().get_point(roi.corner))
        self.panel.updateWidgets()

    def _onLobeChosen(self, index: int) -> None:
        try:
            self.collection.set_lobe(self.selection, LOBE_CHOICES[index])
        finally:
            self.panel.updateWidgets()

    def _onRemove(self) -> None:
        question = _("This ROI has been labelled. Remove it, with its labels?")
        if self.selectedRoi and self._confirmIfLabelled(self.selectedRoi, question):
            self.collection.remove(self.selection)
            self.panel.updateWidgets()

    def _onDescriptionEdited(self) -> None:
        fields = self._descriptionFields
        if self.panel.ct and any(field.modified for field in fields):
            self.collection.describe(self.ct.scan, *(field.text if field.modified else "" for field in fields))
            for field in fields:
                field.modified = False
            self.panel.updateWidgets()


def _formatRoiState(roi: Roi | None) -> str:
    if roi is None:
        return ""
    if roi.flags:
        return _("Includes {}").format(", ".join(FLAG_DESCRIPTIONS[flag] for flag in roi.flags))
    return _("Placed at S {:.0f} mm").format(roi.point_lps[2])
