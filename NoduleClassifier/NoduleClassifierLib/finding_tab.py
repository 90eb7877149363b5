"""The Finding tab: the selected nodule's or opacity's measurements, and the reader's corrections."""

from functools import partial

import slicer
from slicer.i18n import tr as _

from lungcad_core.exam.nodule_text import format_suspicion
from lungcad_core.exam.opacity import PLEURAL_KINDS
from lungcad_core.exam.report_text import format_opacity
from lungcad_core.exam.session import ExamSession
from lungcad_core.nodule.result import SUSPICION_MEANING, TYPES, Nodule
from lungcad_slicer.finding_rows import FindingRow, getMarkerLps
from lungcad_slicer.scene_exam import SceneExam
from lungcad_slicer.styles import MUTED_STYLE, PROBLEM_STYLE, confirmAction

from .base_panel import NodulePanelBase


class FindingTab:
    def __init__(self, panel: NodulePanelBase) -> None:
        self._panel = panel
        self.ui = ui = panel.ui
        self._shownKey: str | None = None
        for label in (ui.meaningLabel, ui.sourceLabel):
            label.styleSheet = MUTED_STYLE
        for label in (ui.suspicionLabel, ui.meaningLabel):
            label.toolTip = SUSPICION_MEANING
        for typeBox, spiculatedBox in ((ui.typeBox, ui.spiculatedBox), (ui.factTypeBox, ui.factSpiculatedBox)):
            for name in TYPES:
                typeBox.addItem(name.capitalize())
            panel.connectToNodule(typeBox, "activated(int)", _setType)
            panel.connectToNodule(spiculatedBox, "clicked(bool)", _setSpiculation)
        corrections = {"grow": ui.growButton, "shrink": ui.shrinkButton, "cut-vessel": ui.cutButton}
        for correction, button in (corrections | {"split": ui.splitButton}).items():
            panel.connectToNodule(button, "clicked()", partial(self._correctOutline, correction))
        panel.connectToNodule(ui.nameEdit, "editingFinished()", self._renameNodule)
        panel.connectToNodule(ui.ratingBox, "activated(int)", _setRating)
        panel.connectToNodule(ui.deleteButton, "clicked()", self._deleteNodule)
        panel.connectToSession(ui.moveButton, "clicked()", self._moveFinding)
        panel.connect(ui.editButton, "clicked()", self._onEditClicked)
        panel.connect(ui.drawButton, "clicked()", self._onDrawClicked)

    def showRow(self, row: FindingRow | None, isCurrentTab: bool) -> None:
        """Fill the tab, and the notes label that the Prior and Guidelines tabs also show."""
        ui = self.ui
        record = row.record if row and not row.rejected else None
        ui.nameRow.visible = isCurrentTab and record is not None
        ui.results.visible = bool(isCurrentTab and row and row.isMeasuredNodule)
        ui.notesLabel.styleSheet = PROBLEM_STYLE if row and row.error else ""
        opacity = row.opacity if row and not row.rejected else None
        ui.opacityLabel.visible = isCurrentTab and opacity is not None
        ui.opacityLabel.text = format_opacity(opacity.to_dict()) if opacity else ""
        ui.moveButton.visible = isCurrentTab and bool(record or (opacity and opacity.kind not in PLEURAL_KINDS))
        ui.moveButton.text = _("Move to the nodules") if opacity else _("Move to the opacities")
        if not (row and record):
            ui.notesLabel.text = _getHint(row)
            return
        ui.notesLabel.text = row.error or (" ".join(record.nodule.notes) if isCurrentTab else "")
        if not (row.key == self._shownKey and ui.nameEdit.modified):  # The user may be typing.
            ui.nameEdit.text = record.name
        self._shownKey = row.key
        self._showNodule(record.nodule)

    def _showNodule(self, nodule: Nodule) -> None:
        ui = self.ui
        ui.suspicionLabel.text = format_suspicion(nodule.to_dict())
        ui.meaningLabel.text = _("Not a probability of cancer.")
        if f"{nodule.suspicion:.0%}" in ui.suspicionLabel.text:  # A mass or a doubtful nodule shows no percentage.
            rangeText = _("Range {:.0%} to {:.0%}.").format(*nodule.suspicion_range)
            ui.meaningLabel.text = f"{rangeText} {ui.meaningLabel.text}"
        planes = {"axial": _("axial"), "coronal": _("coronal"), "sagittal": _("sagittal")}
        axesText = _("{n.long_axis_mm:.1f} × {n.short_axis_mm:.1f} mm, {plane}")
        ui.axesLabel.text = axesText.format(n=nodule, plane=planes[nodule.measurement_plane])
        ui.volumeLabel.text = _("Not measurable") if nodule.volume_mm3 is None else f"{nodule.volume_mm3:,.0f} mm³"
        ui.densityLabel.text = f"{nodule.mean_hu:.0f} HU" + (_(", calcified") if nodule.calcified else "")
        for typeBox in (ui.typeBox, ui.factTypeBox):
            typeBox.currentIndex = TYPES.index(nodule.type)
        for spiculatedBox in (ui.spiculatedBox, ui.factSpiculatedBox):
            spiculatedBox.checked = bool(nodule.spiculated)
        ui.ratingBox.currentIndex = nodule.reader_rating or 0
        ui.sourceLabel.text = _("Model {name} ({version}), LungCAD {lungcad}").format(**nodule.model)

    def _correctOutline(self, correction: str, session: ExamSession, key: str) -> None:
        self._panel.loadModel("nodule")
        session.correct_outline(key, correction)
        if self._panel.ct:
            self._panel.ct.jumpTo(getMarkerLps(session.records[key]))
        self._panel.showStatus(_("It was measured and scored again. Press Z to undo."))

    def _moveFinding(self, session: ExamSession) -> None:
        exam = self._panel.sceneExam
        row = self._panel.selectedRow
        if not (exam and row):
            return
        if row.opacity:
            self._panel.loadModel("nodule")
            exam.selectedKey = next(iter(session.move_to_nodules(row.key)), None)
        else:
            exam.selectedKey = session.move_to_opacities(row.key)
        self._panel.showStatus(_("It was moved. Press Z to undo."))

    def _renameNodule(self, session: ExamSession, key: str) -> None:
        if name := self.ui.nameEdit.text.strip():
            session.rename_nodule(key, name)
        self.ui.nameEdit.modified = False

    def _deleteNodule(self, session: ExamSession, key: str) -> None:
        record = session.records[key]
        question = _("Delete {name}, with your changes to it?").format(name=record.name)
        if not (record.edited or record.has_reader_input) or confirmAction(question):
            session.remove_nodule(key)
            self._panel.showStatus(_("Press Z to undo."))

    def _onEditClicked(self) -> None:
        exam = self._panel.sceneExam
        if exam and (row := exam.selectedRow) and row.record:
            exam.ct.jumpTo(getMarkerLps(row.record))
            _openSegmentEditor(exam, row.key)

    def _onDrawClicked(self) -> None:
        if exam := self._panel.sceneExam:
            _openSegmentEditor(exam, exam.addEmptySegment())


def _setType(session: ExamSession, key: str, index: int) -> None:
    session.review_nodule(key, type=TYPES[index])


def _setSpiculation(session: ExamSession, key: str, checked: bool) -> None:
    session.review_nodule(key, spiculated=checked)


def _setRating(session: ExamSession, key: str, index: int) -> None:
    session.review_nodule(key, reader_rating=index or None)


def _getHint(row: FindingRow | None) -> str:
    if row is None:
        return _("No finding is listed.")
    if row.rejected:
        return _("You have rejected this, so it is in no result. Press A to take it back.")
    if row.trace:
        return _("Press A if it has gone, or X if it was no nodule. If it is still there, press N and click it.")
    return _(
        "Press A if you agree, or X if there is no such finding. To list a nodule inside it, press N and click it."
    )


def _openSegmentEditor(exam: SceneExam, key: str) -> None:
    slicer.util.showStatusMessage(_("When the outline is done, go back to Nodule Classifier."), 20_000)
    slicer.util.selectModule("SegmentEditor")
    editor = slicer.util.getModuleWidget("SegmentEditor").editor
    editor.setSegmentationNode(exam.nodes.getNode("outlines"))
    editor.setSourceVolumeNode(exam.ct.volume)
    editor.setCurrentSegmentID(key)
