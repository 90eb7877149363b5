"""The Train tab: training a model on the consensus ROIs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from slicer.i18n import tr as _

from lungcad_core.ild.rois import describe_size_range
from lungcad_core.learning.model_file import read_card
from lungcad_core.patterns import PATTERNS
from lungcad_slicer.device import getSelectedDevice
from lungcad_slicer.models import ModelChooser
from lungcad_slicer.styles import MUTED_STYLE, highlightPrimaryButton

from . import tables
from .base_panel import BasePanel
from .tab import Tab

METHODS = ("lungcad", "cnn", "svm")
"""In the order of the form's list."""
EFFORT = 1.0


class TrainTab(Tab):
    """`modelPath` is the file that was last trained. Model files go beside the collection, and none is replaced."""

    def __init__(self, panel: BasePanel, modelChooser: ModelChooser, openClassifyTab: Callable[[], None]) -> None:
        super().__init__(panel, _("Train"), "ILDTrain.ui")
        self._modelChooser = modelChooser
        self._openClassifyTab = openClassifyTab
        self.modelPath: Path | None = None
        self.ui.methodLabel.styleSheet = self.ui.notesLabel.styleSheet = MUTED_STYLE
        self.ui.outcome.visible = False
        panel.connect(self.ui.trainButton, "clicked()", self._onTrain)
        panel.connect(self.ui.useButton, "clicked()", self._onUseModel)
        panel.connect(self.ui.classifyButton, "clicked()", openClassifyTab)

    def onCollectionChanged(self) -> None:
        self.ui.outcome.visible = False

    def getGuidance(self) -> str:
        if self.ui.trainButton.enabled:
            return _("Choose a method, and press Train. It is scored on patients that it was not trained on.")
        return _("Training needs ROIs with a consensus. Have two readers label them first.")

    def updateWidgets(self) -> None:
        self.panel.roiMarkups.showMarkups({})
        rois = [roi for roi, reading in self.collection.list_readings() if reading.consensus in PATTERNS]
        self.ui.trainButton.enabled = bool(rois)
        self._highlightNextAction()
        counts = _("ROIs to train on: {:,}. Patients: {:,}. Scanners: {}.").format(
            len(rois), len({roi.patient for roi in rois}), len({roi.scanner for roi in rois})
        )
        self.ui.dataLabel.text = f"{counts} {describe_size_range([roi.pixel_mm for roi in rois])}"

    def _highlightNextAction(self) -> None:
        ui = self.ui
        primaryButton = ui.classifyButton if ui.outcome.visible else ui.trainButton
        highlightPrimaryButton(primaryButton, ui.trainButton, ui.classifyButton)

    def _onTrain(self) -> None:
        method = METHODS[self.ui.methodBox.currentIndex]
        modelPath = self.panel.study.chooseModelPath(method)
        arguments = {"path": self.collection.path, "model_path": modelPath, "method": method, "effort": EFFORT}
        self.panel.startJob(
            "lungcad_slicer.ild_jobs:train_model",
            arguments | {"device": getSelectedDevice()},
            lambda selectionNote: self._onTrained(modelPath, selectionNote),
            needsScene=False,
        )

    def _onTrained(self, modelPath: Path, selectionNote: str) -> None:
        from lungcad_core.ild.site_check import get_verdict  # slow to import

        self.modelPath = modelPath
        ui = self.ui
        card = read_card(modelPath)
        report = card.settings["cross_validation"]
        verdict = get_verdict(card)
        isRecommended = bool(verdict and verdict.recommended)
        ui.verdictLabel.text = verdict.message if verdict else _("It was not compared with the starter model.")
        ui.useButton.visible = not isRecommended
        self._modelChooser.addModelFile(str(modelPath))
        self._showScores(report, isRecommended)
        ui.notesLabel.text = " ".join([*report["notes"], selectionNote])
        ui.outcome.visible = True
        self._highlightNextAction()
        message = _("{name} is saved beside the collection. Classify still uses {current}.")
        if isRecommended:
            self._modelChooser.selectModel(str(modelPath))
            message = _("{name} is saved beside the collection, and Classify now uses it.")
        self.panel.showStatus(message.format(name=modelPath.name, current=self._modelChooser.readCard().name))

    def _showScores(self, report: dict[str, Any], isRecommended: bool) -> None:
        ui = self.ui
        rows = []
        for score, title, table in (
            (report["model"], _("New model"), ui.modelTable),
            (report["starter"], _("Starter model"), ui.starterTable),
        ):
            classes = report["classes"] if score else []
            tables.fillConfusionTable(table, title, classes, score["confusion"] if score else [])
            interval = "{:.0%} to {:.0%}".format(*score["interval"]) if score and score["interval"] else "–"
            rows.append((title, f"{score['accuracy']:.0%}" if score else "–", interval))
        rows.append((_("Always the commonest"), f"{report['commonest_class']:.0%}", ""))
        boldCells = {(0 if isRecommended else 1, 1)}
        tables.fillTable(ui.accuracyTable, ("", _("Accuracy"), _("95% interval")), rows, boldCells=boldCells)
        ui.methodLabel.text = _("Below, rows are the consensus and columns the answers.")
        if report["model"]:
            method = _("On the same {rois:,} ROIs, the new model by {folds} patient-wise folds.").format(**report)
            ui.methodLabel.text = f"{method} {ui.methodLabel.text}"

    def _onUseModel(self) -> None:
        self._modelChooser.selectModel(str(self.modelPath))
        self._openClassifyTab()
