"""The Guidelines tab: the selected nodule's facts, and each guideline's result for it."""

from functools import partial
from html import escape

from slicer.i18n import tr as _

from lungcad_core.exam.session import ExamSession
from lungcad_core.nodule.guidelines import NEW, Guidance
from lungcad_core.nodule.guidelines.inputs import CHOICES
from lungcad_slicer.styles import MUTED_STYLE, setSpinBoxValue

from .base_panel import NodulePanelBase
from .choice_box import ChoiceBox


class GuidelinesTab:
    def __init__(self, panel: NodulePanelBase) -> None:
        self.ui = ui = panel.ui
        appearances = (_("Ordinary"), _("Fat, or benign calcium"), _("Smooth, oval, juxtapleural"))
        self._choiceBoxes = [
            ChoiceBox(ui.lobeBox, "lobe", CHOICES["lobe"]),
            ChoiceBox(ui.priorCategoryBox, "prior_category", CHOICES["prior_category"]),
            ChoiceBox(ui.appearanceBox, "appearance", appearances, isOptional=False),
        ]
        self._sizeBoxes = {"long_axis_mm": ui.longBox, "short_axis_mm": ui.shortBox, "solid_mm": ui.solidBox}
        for choiceBox in self._choiceBoxes:
            panel.connectToNodule(choiceBox.comboBox, "activated(int)", partial(_onChoiceActivated, choiceBox))
        for fieldName, spinBox in self._sizeBoxes.items():
            panel.connectToNodule(spinBox, "valueChanged(double)", partial(_onSizeChanged, fieldName))
        panel.connectToNodule(ui.confirmBox, "clicked(bool)", ExamSession.confirm_facts)

    def showGuidance(self, session: ExamSession, key: str) -> None:
        ui = self.ui
        guidance = session.get_guidance(key)
        facts = guidance.facts
        for choiceBox in self._choiceBoxes:
            choiceBox.showValue(facts)
        for fieldName, spinBox in self._sizeBoxes.items():
            setSpinBoxValue(spinBox, float(getattr(facts, fieldName) or 0))
        for widget in (ui.solidCaption, ui.solidBox):
            widget.visible = facts.type == "part-solid"
        for widget in (ui.priorCategoryCaption, ui.priorCategoryBox):
            widget.visible = facts.earlier not in (None, NEW) and guidance.patient.setting != "incidental"
        ui.confirmBox.checked = session.is_confirmed(key)
        ui.adviceLabel.text = _formatGuidanceHtml(guidance)


def _onChoiceActivated(choiceBox: ChoiceBox, session: ExamSession, key: str, index: int) -> None:
    session.correct_facts(key, **{choiceBox.fieldName: choiceBox.values[index]})


def _onSizeChanged(fieldName: str, session: ExamSession, key: str, sizeMm: float) -> None:
    session.correct_facts(key, **{fieldName: float(sizeMm)})


def _formatGuidanceHtml(guidance: Guidance) -> str:
    paragraphs = []
    for advice in guidance.advice:
        lines = [f"<b>{escape(advice.rule)}</b> &nbsp;{escape(advice.summary)}"]
        if advice.row:
            lines.append(f'<span style="{MUTED_STYLE}">{escape(advice.row)}</span>')
        lines += [f"<i>{escape(note)}</i>" for note in advice.notes]
        paragraphs.append("<br>".join(lines))
    paragraphs += [f"<i>{escape(note)}</i>" for note in guidance.notes]
    return "".join(f'<p style="margin: 5px 0">{paragraph}</p>' for paragraph in paragraphs)
