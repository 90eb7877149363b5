"""The Consensus tab: settling disagreements, and the readers' agreement."""

from slicer.i18n import tr as _

from lungcad_core.annotation.exporting import export_collection
from lungcad_core.annotation.queues import ConsensusQueue
from lungcad_core.patterns import format_title
from lungcad_slicer.exports import chooseExportDirectory

from . import tables
from .base_panel import BasePanel
from .reading_tab import ReadingTab


class ConsensusTab(ReadingTab):
    queueClass = ConsensusQueue

    def __init__(self, panel: BasePanel) -> None:
        super().__init__(panel, _("Consensus"))
        self.ui.doneBar.format = _("%v of %m settled")
        panel.connect(self.ui.exportButton, "clicked()", self._onExport)

    def getGuidance(self) -> str:
        if self.queue and self.queue.current:
            return _("Press the number of the answer that you settle on.")
        return _("No disagreement is open. ROIs with a consensus: {:,}.").format(len(self.collection.consensus()))

    def updateWidgets(self) -> None:
        super().updateWidgets()
        ui = self.ui
        agreement = self.collection.agreement()
        ui.agreementLabel.text = agreement.format_summary()
        ui.agreementSection.text = _("Agreement")
        if agreement.kappa is not None:
            ui.agreementSection.text = _("Agreement: kappa {:.2f}").format(agreement.kappa)
        counts = [list(row.values()) for row in agreement.confusion.values()]
        tables.fillConfusionTable(ui.agreementTable, _("Blind labels"), list(agreement.confusion), counts)
        ui.axesLabel.text = agreement.describe_axes() if agreement.count else ""
        rows = [
            (format_title(name), f"{pattern.percent:.0f}%", "–" if pattern.kappa is None else f"{pattern.kappa:.2f}")
            for name, pattern in agreement.patterns.items()
        ]
        tables.fillTable(ui.patternTable, (_("Answer"), _("Agreement"), _("Kappa")), rows)

    def _showQueue(self) -> None:
        super()._showQueue()
        if self.queue.current:
            labels = sorted(self.queue.reveal_labels().labels.items())
            opinions = (f"{entry.reader}: {format_title(entry.value)}" for _key, entry in labels)
            self.ui.opinionsLabel.text = "  ·  ".join(opinions)
        else:
            self.ui.agreementSection.collapsed = False

    def _onExport(self) -> None:
        if outputDirectory := chooseExportDirectory("lungcad-rois"):
            with self.panel.showBusy(_("Exporting…")):
                export_collection(self.collection, outputDirectory)
            self.panel.showStatus(_("The tables and arrays are in {}").format(outputDirectory))
