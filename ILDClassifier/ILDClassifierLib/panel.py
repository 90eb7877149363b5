"""The ILD Classifier's panel: five tabs, with the choice of collection and reader."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import qt
import slicer
from slicer.i18n import tr as _

from lungcad_core.annotation.collection import RoiCollection
from lungcad_core.annotation.copies import OtherKeyError
from lungcad_core.annotation.vocabulary import normalise_reader_name, normalise_text, parse_reader
from lungcad_core.errors import LungCADError
from lungcad_slicer import binding
from lungcad_slicer.styles import confirmAction

from .base_panel import BasePanel
from .classify_tab import ClassifyTab
from .consensus_tab import ConsensusTab
from .label_tab import LabelTab
from .logic import COLLECTION_SETTING
from .place_tab import PlaceTab
from .reading_tab import ReadingTab
from .tab import Tab
from .train_tab import TrainTab

COLLECTION_PARAMETER = "collection"
COLLECTION_SUFFIX = ".lungcad"


class ILDPanel(BasePanel):
    def __init__(self, formPath: str, moduleLogic: Any) -> None:
        super().__init__(formPath, moduleLogic)
        self._labellingReader = ""
        self._lastUsedPath = slicer.util.settingsValue(COLLECTION_SETTING, "")
        self.placeTab = PlaceTab(self)
        self.labelTab = LabelTab(self)
        self.consensusTab = ConsensusTab(self)
        self.classifyTab = ClassifyTab(self)
        self.trainTab = TrainTab(self, self.classifyTab.modelChooser, lambda: self.openTab(self.classifyTab))
        self.tabs = (self.placeTab, self.labelTab, self.consensusTab, self.trainTab, self.classifyTab)
        self.currentTab: Tab = self.classifyTab

        ui = self.ui
        self.tabBar = qt.QTabBar()
        self.tabBar.usesScrollButtons = False
        ui.tabRow.layout().addWidget(self.tabBar)
        for tab in self.tabs:
            self.tabBar.addTab(tab.title)
            tab.widget.visible = False
            ui.pages.layout().addWidget(tab.widget)
        self.tabBar.currentIndex = self.tabs.index(self.currentTab)
        self.connect(self.tabBar, "currentChanged(int)", lambda index: self._onTabChanged(self.tabs[index]))
        self.connect(ui.newButton, "clicked()", self._onNewCollection)
        self.connect(ui.openButton, "clicked()", self._onOpenCollection)
        self.connect(ui.copyButton, "clicked()", self._onCopyForReader)
        self.connect(ui.mergeButton, "clicked()", self._onMergeCopies)
        self.connect(ui.readerEdit, "editingFinished()", lambda: self.setReader(ui.readerEdit.text))
        self.connect(ui.readerEdit, "textEdited(QString)", self._onReaderEdited)
        self.connect(ui.readerEdit, "returnPressed()", ui.readerEdit.clearFocus)  # It would consume the shortcuts.
        for key in "012345678CDENOUZ":
            self.addShortcut(key, functools.partial(self._onKey, key))
        self.addShortcut("W", self.cycleWindow)
        self.addShortcut("Ctrl+Z", functools.partial(self._onKey, "Z"))
        self._deferredSceneLoaded = self.createDeferred(self._onSceneLoaded)
        for event in (slicer.mrmlScene.EndImportEvent, slicer.mrmlScene.EndCloseEvent):
            self.addObserver(slicer.mrmlScene, event, self._deferredSceneLoaded.request)

    def enter(self) -> None:
        super().enter()
        self._deferredSceneLoaded.request()

    def exit(self) -> None:
        super().exit()
        self._stopTools()
        self.roiMarkups.lockNodes()

    def cleanup(self) -> None:
        super().cleanup()
        self.clickTool.close()
        self._setBlind(False)
        if self.study.collection:
            self.study.collection.close()

    def onCTChanged(self) -> None:
        self.clickTool.stop()
        self.roiMarkups.showMarkups({})
        for tab in self.tabs:
            tab.onCTChanged()
        if self.entered and not slicer.mrmlScene.IsBatchProcessing():
            self.updateWidgets()

    def onExamChanged(self) -> None:
        if self.currentTab is self.classifyTab:
            self.updateWidgets()

    def onSceneSynchronized(self) -> None:
        if self.currentTab is self.classifyTab:
            self.classifyTab.onSceneSynchronized()

    def showFinding(self, key: str | None) -> None:
        self.openTab(self.classifyTab)
        super().showFinding(key)

    def cycleWindow(self) -> None:
        if isinstance(self.currentTab, ReadingTab) and self.currentTab.ui.question.visible:
            self.currentTab.viewer.cycleWindow()
        else:
            super().cycleWindow()

    def updateGuidance(self) -> None:
        tab = self.currentTab
        if tab.needsCollection and not self.study.collection:
            self.showStatus(_("Start a collection with New, or open one. For a map alone, go to Classify."))
        elif tab.needsReader and not self.reader:
            self.showStatus(_("Type your name, and press Return."))
        elif tab.needsCT and not self.ct and (self.refusalMessage or tab is not self.placeTab):
            super().updateGuidance()
        else:
            self.showStatus(tab.getGuidance())

    def updateWidgets(self) -> None:
        ui = self.ui
        tab = self.currentTab
        collection = self.study.collection
        isReady = bool((collection or not tab.needsCollection) and (self.reader or not tab.needsReader))
        ui.collectionRow.visible = tab.needsCollection
        ui.collectionLabel.text = collection.path.stem if collection else _("No collection")
        ui.readerRow.visible = bool(collection and tab.needsReader)
        ui.readerCaption.text = _("Settled by") if tab is self.consensusTab else _("Reader")
        ui.copyButton.visible = tab is self.labelTab
        ui.mergeButton.visible = tab is self.consensusTab
        for otherTab in self.tabs:
            otherTab.widget.visible = otherTab is tab and isReady
        self._setBlind(tab.isBlind)
        if collection:
            self.moduleLogic.getParameterNode().SetParameter(COLLECTION_PARAMETER, str(collection.path))
        if isReady:
            tab.updateWidgets()
        else:
            self.roiMarkups.showMarkups({})
            tab.stopTools()
        self.updateGuidance()

    def openTab(self, tab: Tab) -> None:
        self.tabBar.currentIndex = self.tabs.index(tab)

    def setCollection(self, collection: RoiCollection | None) -> None:
        """Close the open collection, and use this one."""
        self.study.setCollection(collection)
        self._labellingReader = collection.owner if collection else ""
        self._resetReader()
        for tab in self.tabs:
            tab.onCollectionChanged()
        self.updateWidgets()

    def setReader(self, name: str) -> None:
        """The name is never saved: at a shared workstation, the next reader would label under it."""
        name = self.ui.readerEdit.text = normalise_text(name) if normalise_reader_name(name) else ""
        if name != self.reader:
            self.reader = name
            self.updateWidgets()

    def setClickMode(self, button: Any, isEnabled: bool) -> None:
        button.checked = False
        if isEnabled and self.ct:
            self.currentTab.stopTools()
            self.clickTool.start(self.ct.volume)
            button.checked = True
            self.updateGuidance()
        else:
            self.clickTool.stop()

    def onClick(self, ras: tuple[float, ...]) -> None:
        if self.ct:
            self.currentTab.onClick(self.ct.convertWorldToLps(ras))

    def onRoiDragged(self, key: str, lps: np.ndarray) -> None:
        self.currentTab.onRoiDragged(key, lps)

    def onClicksStopped(self) -> None:
        self.placeTab.ui.placeButton.checked = self.classifyTab.ui.clickButton.checked = False
        self.updateGuidance()

    def _onKey(self, key: str) -> None:
        self.currentTab.onKey(key)

    def _onTabChanged(self, tab: Tab) -> None:
        self.ui.readerEdit.clearFocus()
        self._stopTools()
        if self.currentTab is not self.consensusTab:
            self._labellingReader = self.reader
        self.currentTab = tab
        self._resetReader()
        self.updateWidgets()

    def _stopTools(self) -> None:
        self.clickTool.stop()
        self.currentTab.stopTools()

    def _resetReader(self) -> None:
        """Consensus asks for a name each time: the last reader to label may have left, and must stay blind."""
        self.reader = self.ui.readerEdit.text = "" if self.currentTab is self.consensusTab else self._labellingReader

    def _setBlind(self, isBlind: bool) -> None:
        """The state persists while another module is open, as when the reader loads the next scan."""
        watcher = binding.startWatcher()
        if watcher.blind != isBlind:
            watcher.blind = isBlind
            watcher.update()

    def _onSceneLoaded(self) -> None:
        """A scene's collection never replaces an open one, into which someone may be labelling."""
        if not self.entered:
            return
        path = self.moduleLogic.getParameterNode().GetParameter(COLLECTION_PARAMETER) or self._lastUsedPath
        self._lastUsedPath = ""
        try:
            if not self.study.collection and Path(path).is_file():
                self.setCollection(RoiCollection.open(path))
        finally:
            self.updateWidgets()

    def _onReaderEdited(self, text: str) -> None:
        """While the name is being edited, no answer can be recorded under the old one."""
        if self.reader:
            self.reader = ""
            self.updateWidgets()

    def _showFileDialog(self, dialog: Any, title: str, name: str = "") -> Any:
        directory = self.study.collection.path.parent if self.study.collection else Path.home()
        fileFilter = _("ROI collections") + f" (*{COLLECTION_SUFFIX})"
        return dialog(slicer.util.mainWindow(), title, str(directory / name), fileFilter)

    def _requestNewPath(self, title: str, name: str) -> Path | None:
        selection = self._showFileDialog(qt.QFileDialog.getSaveFileName, title, name + COLLECTION_SUFFIX)
        if not selection:
            return None
        path = Path(selection.removesuffix(COLLECTION_SUFFIX) + COLLECTION_SUFFIX)
        if path.exists():
            raise LungCADError(_("{} may hold labels, so it is never replaced. Choose a new name.").format(path.name))
        return path

    def _onNewCollection(self) -> None:
        if path := self._requestNewPath(_("New ROI collection"), "site"):
            self.setCollection(RoiCollection.open(path, create=True))

    def _onOpenCollection(self) -> None:
        if path := self._showFileDialog(qt.QFileDialog.getOpenFileName, _("Open an ROI collection")):
            self.setCollection(RoiCollection.open(path))
            if self._labellingReader:
                self.openTab(self.labelTab)

    def _onCopyForReader(self) -> None:
        collection = self.currentTab.collection
        reader = parse_reader(self.ui.readerEdit.text)
        name = f"{collection.path.stem}-{''.join(filter(str.isalnum, reader))}"
        if path := self._requestNewPath(_("Save the reader's copy"), name):
            with self.showBusy(_("Copying…")):
                collection.copy_for(reader, path)
            self.showStatus(_("Give {} to {}. Merge it back under Consensus.").format(path.name, reader))

    def _onMergeCopies(self) -> None:
        collection = self.currentTab.collection
        question = _(
            "{} was begun apart from this collection, so a patient who is in both would count as two. "
            "Merge it only if they have no patient in common."
        )
        counts = []
        try:
            for path in self._showFileDialog(qt.QFileDialog.getOpenFileNames, _("Merge readers' copies")):
                try:
                    with self.showBusy(_("Merging…")):
                        counts.append(collection.merge(path))
                except OtherKeyError:
                    if confirmAction(question.format(Path(path).name)):
                        counts.append(collection.merge(path, other_patients=True))
        finally:
            self.updateWidgets()
        if counts:
            roiCount, entryCount = map(sum, zip(*counts, strict=True))
            self.showStatus(_("Merged. New ROIs: {}. New entries in the history: {}.").format(roiCount, entryCount))
