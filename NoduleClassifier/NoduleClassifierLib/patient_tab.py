"""The Patient tab, and the setting and guideline boxes on the Result tab."""

from dataclasses import replace
from functools import partial
from typing import Any

from slicer.i18n import tr as _

from lungcad_core.exam.session import ExamSession
from lungcad_core.nodule.guidelines import Patient
from lungcad_core.nodule.guidelines.inputs import CHOICES
from lungcad_slicer.styles import setSpinBoxValue

from .base_panel import NodulePanelBase
from .choice_box import ChoiceBox


class PatientTab:
    def __init__(self, panel: NodulePanelBase) -> None:
        self.ui = ui = panel.ui
        yesNo = (_("Yes"), _("No"))
        settings = (_("Found by chance"), _("First screening CT"), _("Repeat screening CT"))
        guidelines = (_("Fleischner"), _("Lung-RADS"), _("Lung-RADS by volume"), _("BTS"))
        cancers = (_("None"), _("Outside the chest, over 5 years ago"), _("Any other but lung"), _("Lung cancer"))
        self._choiceBoxes = [
            ChoiceBox(ui.settingBox, "setting", settings),
            ChoiceBox(ui.guidelineBox, "guideline", guidelines),
            ChoiceBox(ui.previousCategoryBox, "previous_category", CHOICES["previous_category"]),
            ChoiceBox(ui.sexBox, "sex", (_("Female"), _("Male"))),
            ChoiceBox(ui.smokerBox, "smoker", (_("Now or ever"), _("Never"))),
            ChoiceBox(ui.cancerBox, "cancer", cancers),
            ChoiceBox(ui.familyHistoryBox, "family_history", yesNo),
            ChoiceBox(ui.emphysemaBox, "emphysema", yesNo),
            ChoiceBox(ui.immunosuppressedBox, "immunosuppressed", yesNo),
            ChoiceBox(ui.highRiskBox, "high_risk", (_("High"), _("Low"))),
        ]
        ui.guidelineBox.setItemText(0, _("As the setting says"))
        self._spinBoxes = {"age": ui.ageBox, "nodule_count": ui.countBox}
        self._captions = {
            "age": (ui.ageCaption, ui.ageCaption.text, _("from DICOM")),
            "sex": (ui.sexCaption, ui.sexCaption.text, _("from DICOM")),
            "nodule_count": (ui.countCaption, ui.countCaption.text, _("from the list")),
        }
        """For each field that can be proposed: its label, the label's own text, and the proposal's source."""
        for choiceBox in self._choiceBoxes:
            panel.connectToSession(choiceBox.comboBox, "activated(int)", partial(_onChoiceActivated, choiceBox))
        for fieldName, spinBox in self._spinBoxes.items():
            panel.connectToSession(spinBox, "valueChanged(int)", partial(_onNumberChanged, fieldName))

    def showPatient(self, session: ExamSession) -> None:
        proposedFields = session.proposed_patient_fields
        patient = replace(session.patient or Patient(), **proposedFields)
        for fieldName, (label, text, source) in self._captions.items():
            label.text = f"{text}, {source}" if fieldName in proposedFields else text
        for choiceBox in self._choiceBoxes:
            choiceBox.showValue(patient)
        for widget in (self.ui.previousCategoryCaption, self.ui.previousCategoryBox):
            widget.visible = patient.setting == "repeat-screen"
        self.ui.previousCategoryBox.setItemText(0, _formatProposedCategory(session))
        for fieldName, spinBox in self._spinBoxes.items():
            setSpinBoxValue(spinBox, int(getattr(patient, fieldName) or 0))


def _formatProposedCategory(session: ExamSession) -> str:
    """The blank entry's title: the highest category that the guidelines give to a nodule as it was on the prior."""
    priorFindings = [guidance.facts.earlier for guidance in session.exam.guidance if guidance]
    categories = [finding.category for finding in priorFindings if finding and finding.category]
    return _("{category}, from the prior").format(category=max(categories)) if categories else _("Not given")


def _onChoiceActivated(choiceBox: ChoiceBox, session: ExamSession, index: int) -> None:
    _setPatientField(session, choiceBox.fieldName, choiceBox.values[index])


def _onNumberChanged(fieldName: str, session: ExamSession, number: int) -> None:
    _setPatientField(session, fieldName, number or None)


def _setPatientField(session: ExamSession, fieldName: str, value: Any) -> None:
    patient = replace(session.patient or Patient(), **{fieldName: value})
    session.set_patient(None if patient == Patient() else patient)
