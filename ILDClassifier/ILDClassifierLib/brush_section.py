"""The Classify tab's brush, which repaints patterns, removes what is not lung, and moves fissures."""

from typing import Any

from slicer.i18n import tr as _

from lungcad_core.anatomy.names import LOBES
from lungcad_core.annotation.vocabulary import LOBE_NAMES
from lungcad_core.errors import LungCADError
from lungcad_core.patterns import PATTERNS, format_title
from lungcad_slicer.brush import BrushTool, Ras
from lungcad_slicer.scene_exam import SceneExam

from . import pixmaps
from .base_panel import BasePanel

NOT_LUNG = ""


def formatStaleMessage() -> str:
    return _("The segmentations have been changed since the map was made, so its figures no longer hold. Map again.")


def requireCurrentMap(panel: BasePanel) -> SceneExam:
    """Return the panel's exam, after checking that its map's segmentations have not been edited elsewhere."""
    sceneExam = panel.sceneExam
    assert sceneExam
    sceneExam.patternNodes.synchronize(sceneExam.session)
    if sceneExam.session.patterns is None:
        sceneExam.commit()
        raise LungCADError(formatStaleMessage())
    return sceneExam


class BrushSection:
    """Forwards strokes to the exam's session, which keeps their undo history."""

    def __init__(self, panel: BasePanel, ui: Any) -> None:
        self._panel = panel
        self._ui = ui
        self._targets: tuple[str, ...] = ()
        self.brush = BrushTool(panel.wrapErrors(self._onStroke))
        panel.connect(ui.brushButton, "clicked(bool)", self._setBrushActive)
        panel.connect(ui.brushBox, "activated(int)", lambda _index: panel.updateGuidance())
        panel.connect(ui.brushSizeBox, "valueChanged(int)", lambda _sizeMm: self._setBrushActive(self.brush.active))
        panel.connect(ui.undoButton, "clicked()", self._onUndo)
        panel.connect(ui.addRoisButton, "clicked()", self._onAddRois)

    @property
    def target(self) -> str:
        """What lung under the brush becomes: NOT_LUNG, a pattern or a lobe."""
        return self._targets[self._ui.brushBox.currentIndex]

    def getGuidance(self) -> str:
        if self.target in PATTERNS:
            return _("Drag over lung that is {}. Z undoes, and E finishes.").format(format_title(self.target).lower())
        if self.target in LOBES:
            return _("Drag over lung that belongs to the {}. Z undoes, and E finishes.").format(self.target)
        return _("Drag over what is not lung. Z undoes, and E finishes.")

    def updateWidgets(self) -> None:
        session = self._panel.sceneExam.session if self._panel.sceneExam else None
        if not (session and (patterns := session.patterns)):
            self._ui.brushRow.visible = False
            self.stopBrush()
            return
        targets = (NOT_LUNG, *PATTERNS, *(() if patterns.lobes is None else LOBES))
        if targets != self._targets:
            self._targets = targets
            self._ui.brushBox.clear()
            self._ui.brushBox.addItem(_("Not lung"))
            for pattern in PATTERNS:
                self._ui.brushBox.addItem(pixmaps.renderSwatch(pattern), format_title(pattern))
            self._ui.brushBox.addItems([_("{} lobe").format(LOBE_NAMES[lobe]) for lobe in LOBES if lobe in targets])
        self._ui.brushRow.visible = self.brush.active or session.can_undo("map") or patterns.repainted is not None
        self._ui.undoButton.enabled = session.can_undo("map")
        self._ui.addRoisButton.visible = patterns.repainted is not None

    def stopBrush(self) -> None:
        self.brush.stopPainting()
        self._ui.brushButton.checked = False

    def onKey(self, key: str) -> None:
        if key == "E":
            self._setBrushActive(not self.brush.active)
        elif key == "Z":
            self._onUndo()

    def _setBrushActive(self, isActive: bool) -> None:
        self.stopBrush()
        sceneExam = self._panel.sceneExam
        if isActive and sceneExam and sceneExam.session.patterns:
            self._panel.clickTool.stop()
            with self._panel.showBusy(_("Preparing the brush…")):
                sceneExam.session.prepare_map_editor()
            self.brush.startPainting(sceneExam.ct.volume, self._ui.brushSizeBox.value)
            self._ui.brushButton.checked = True
        self._panel.updateWidgets()

    def _onStroke(self, stroke: list[Ras]) -> None:
        sceneExam = requireCurrentMap(self._panel)
        pointsLps = [sceneExam.ct.convertWorldToLps(ras) for ras in stroke]
        radiusMm = self._ui.brushSizeBox.value / 2
        if self.target in PATTERNS:
            box = sceneExam.session.paint_pattern(pointsLps, radiusMm, self.target)
        else:
            box = sceneExam.session.paint_map(pointsLps, radiusMm, self.target or None)
        if box:
            sceneExam.commit(box)
        else:
            message = _("That stroke changed nothing. The brush adds no lung, and keeps a lobe on its side.")
            self._panel.showStatus(message)

    def _onUndo(self) -> None:
        if self._panel.sceneExam and self._panel.sceneExam.session.can_undo("map"):
            sceneExam = requireCurrentMap(self._panel)
            sceneExam.commit(sceneExam.session.undo("map"))

    def _onAddRois(self) -> None:
        collection = self._panel.study.collection
        if collection is None:
            raise LungCADError(_("ROIs need a collection. Start or open one under Place, then press this again."))
        with self._panel.showBusy(_("Choosing ROIs…")):
            roiIds = collection.propose_repainted(requireCurrentMap(self._panel).session)
        message = _("New ROIs in {name}: {count}. Readers label them blind under Label.")
        if not roiIds:
            message = _("No ROI was added to {name}. Repaint at least a fifth of an ROI where there is none yet.")
            if collection.one_per_lobe:
                message += " " + _("A lobe takes one ROI, unless you relax that rule under Place.")
        self._panel.showStatus(message.format(name=collection.path.stem, count=len(roiIds)))
