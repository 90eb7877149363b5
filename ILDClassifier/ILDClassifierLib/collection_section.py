"""The Place tab's sections about the whole collection: its progress, its settings, and importing."""

from typing import Any

import qt
import slicer
from slicer.i18n import tr as _

from lungcad_core.annotation.collection import RoiCollection
from lungcad_core.annotation.importing import ImportResult, NoReaderError, import_file
from lungcad_core.annotation.roi_log import FIXED_PIXEL_RANGE_MM
from lungcad_core.ild.rois import describe_size_range
from lungcad_core.patterns import PATTERNS
from lungcad_core.tables import TABLE_ENDINGS
from lungcad_slicer.device import getSelectedDevice
from lungcad_slicer.events import refreshScreen
from lungcad_slicer.styles import MUTED_STYLE, confirmAction, setSpinBoxValue

from . import tables
from .base_panel import BasePanel


class CollectionSection:
    def __init__(self, panel: BasePanel, ui: Any) -> None:
        self._panel = panel
        self._ui = ui
        ui.countLabel.styleSheet = MUTED_STYLE
        ui.pixelSizeBox.setRange(*FIXED_PIXEL_RANGE_MM)
        panel.connect(ui.ruleBox, "clicked(bool)", self._onRuleChanged)
        panel.connect(ui.fixedPixelBox, "clicked(bool)", lambda _isChecked: self._onPixelSizeChanged())
        panel.connect(ui.pixelSizeBox, "valueChanged(double)", lambda _sizeMm: self._onPixelSizeChanged())
        panel.connect(ui.importButton, "clicked()", self._onImport)

    @property
    def _collection(self) -> RoiCollection:
        assert self._panel.study.collection
        return self._panel.study.collection

    def updateWidgets(self) -> None:
        ui = self._ui
        collection = self._collection
        rois = collection.rois()
        rows = [
            [scanner, *(counts[name] or "·" for name in PATTERNS), counts.total()]
            for scanner, counts in collection.counts(self._panel.reader).items()
        ]
        tables.fillTable(ui.countTable, [_("Scanner"), *map(tables.getAbbreviation, PATTERNS), _("All")], rows)
        tables.setPatternToolTips(ui.countTable, PATTERNS)
        ui.progressSection.text = _("Progress: {:,} ROIs").format(len(rois))
        sentences = [_("Patterns by consensus."), describe_size_range([roi.pixel_mm for roi in rois])]
        if self._panel.reader:
            sentences[0] = _("Patterns by consensus, or else as {} labelled them.").format(self._panel.reader)
        if collection.has_mixed_scales:
            ui.progressSection.text += _(", {:.0f} to {:.0f} mm wide").format(*collection.roi_size_range_mm or ())
            sentences.append(_("A model may learn that scale. A new collection can have a fixed pixel size."))
        ui.countLabel.visible = bool(rois)
        ui.countLabel.text = " ".join(sentences)

        fixedPixelMm = collection.fixed_pixel_mm
        ui.ruleBox.checked = collection.one_per_lobe
        ui.fixedPixelBox.checked = fixedPixelMm is not None
        ui.fixedPixelBox.enabled = not rois
        ui.pixelSizeBox.enabled = fixedPixelMm is not None and not rois
        if fixedPixelMm:
            setSpinBoxValue(ui.pixelSizeBox, fixedPixelMm)

    def _onRuleChanged(self, isEnabled: bool) -> None:
        self._collection.one_per_lobe = isEnabled
        self._panel.updateWidgets()

    def _onPixelSizeChanged(self) -> None:
        try:
            sizeMm = round(self._ui.pixelSizeBox.value, 2)
            self._collection.fixed_pixel_mm = sizeMm if self._ui.fixedPixelBox.checked else None
        finally:
            self._panel.updateWidgets()

    def _onImport(self) -> None:
        fileFilter = _("Points and labels") + f" (*{' *'.join(TABLE_ENDINGS)} *.json)"
        directory = str(self._collection.path.parent)
        path = qt.QFileDialog.getOpenFileName(slicer.util.mainWindow(), _("Import"), directory, fileFilter)
        if not path:
            return
        try:
            result = self._importFile(path, "")
        except NoReaderError:
            question = _("Some patterns in this file name no reader. Record them as the labels of {}?")
            if not (self._panel.reader and confirmAction(question.format(self._panel.reader))):
                raise
            result = self._importFile(path, self._panel.reader)
        self._panel.updateWidgets()
        summary = _("New ROIs: {}. New labels: {}.").format(result.rois, result.labels)
        self._panel.showStatus(" ".join([summary, *result.notes]))

    def _importFile(self, path: str, reader: str) -> ImportResult:
        session = self._panel.sceneExam.session if self._panel.sceneExam else None
        with self._panel.showBusy(_("Importing…")):
            return import_file(
                self._collection,
                path,
                scan=session.scan if session else None,
                reader=reader,
                progress=lambda *_: refreshScreen(),
                device=getSelectedDevice(),
                anatomy=session.anatomy if session else None,
            )
