"""The Label tab: one reader's blind answers."""

from slicer.i18n import tr as _

from lungcad_core.annotation.queues import LabelQueue

from .base_panel import BasePanel
from .reading_tab import ReadingTab


class LabelTab(ReadingTab):
    queueClass = LabelQueue

    def __init__(self, panel: BasePanel) -> None:
        super().__init__(panel, _("Label"))
        self.ui.opinionsLabel.visible = self.ui.agreementSection.visible = False
        self.ui.doneBar.format = _("%v of %m labelled")

    def getGuidance(self) -> str:
        if not (self.queue and self.queue.total_count):
            return _("This collection has no ROIs yet. Add some under Place.")
        if self.queue.current:
            return _("Press a number for what is in the square.")
        return _("You have labelled every ROI. The next reader can type their name here, or take a copy.")
