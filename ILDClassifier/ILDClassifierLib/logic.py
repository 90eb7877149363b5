"""The module's state and actions that need no widget: the open collection, its worklist, and the scans in the scene."""

import itertools
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import qt
import slicer
from slicer.i18n import tr as _

from lungcad_core.annotation.collection import RoiCollection
from lungcad_core.annotation.worklist import ScanSource, Worklist
from lungcad_core.cohort.cases import find_cases
from lungcad_core.errors import LungCADError
from lungcad_core.imaging.scan import Scan
from lungcad_slicer import binding
from lungcad_slicer.ct import CT
from lungcad_slicer.exam_store import getExamStore
from lungcad_slicer.scan_sources import listDatabaseSources, removeScan, showScan

COLLECTION_SETTING = "LungCAD/collection"
WORKLIST_SETTING = "LungCAD/worklist"
DATABASE = "DICOM database"
"""The location of a worklist that lists Slicer's database instead of a directory."""
MODEL_NAME_PARTS = {"lungcad": "tuned", "cnn": "cnn", "svm": "svm"}
"""By training method."""


def mapVolume(volume: Any, model: str) -> Any:
    """Map the patterns of the volume's exam in this process, and return the `PatternMap`."""
    store = getExamStore()
    sceneExam = store.getExam(volume)
    session = sceneExam.session
    session.set_models(session.models.with_models(pattern=model))
    try:
        session.map_patterns()
    finally:
        store.updateModels()
    sceneExam.commit()
    return session.exam.patterns


class StudyLogic:
    """The collection outlives scenes, as it spans many scans. One scan of its worklist at a time is in the scene."""

    def __init__(self) -> None:
        self.collection: RoiCollection | None = None
        self.openedIndex: int | None = None
        """The worklist's scan that was last opened."""
        self.loadedDetails: dict[str, Any] = {}
        """By fingerprint, the `ScanDetails` of opened scans, of which a volume node keeps only the anonymous part."""
        self._worklist: Worklist | None = None
        self._pendingLocation = ""
        self._openedVolume: Any = None
        self._fingerprints: dict[str, str] = {}

    def setCollection(self, collection: RoiCollection | None) -> None:
        """Close the open collection, and use this one with the worklist that it last had."""
        if self.collection:
            self.collection.close()
        self.collection = collection
        path = str(collection.path) if collection else ""
        qt.QSettings().setValue(COLLECTION_SETTING, path)
        savedPath, savedLocation = json.loads(slicer.util.settingsValue(WORKLIST_SETTING, '["", ""]'))
        self._pendingLocation = savedLocation if path == savedPath else ""
        self._worklist = None
        self.openedIndex = None
        self.loadedDetails = {}

    @property
    def worklist(self) -> Worklist | None:
        """A saved worklist's scans are listed when this is first read."""
        location = self._pendingLocation
        self._pendingLocation = ""
        if location and (Path(location).is_dir() or (location == DATABASE and slicer.dicomDatabase.patients())):
            self.loadWorklist(location)
        return self._worklist

    def loadWorklist(self, location: str) -> None:
        """List the scans of a directory, or of the DATABASE."""
        assert self.collection
        path = self.collection.path
        sources = listDatabaseSources() if location == DATABASE else ScanSource.from_cases(find_cases([location], path))
        self._worklist = Worklist(self.collection, sources)
        self.openedIndex = None
        qt.QSettings().setValue(WORKLIST_SETTING, json.dumps([str(path), location]))

    def findWorklistIndex(self, fingerprint: str) -> int | None:
        items = self.worklist.items() if self.worklist else ()
        indices = [index for index, item in enumerate(items) if item.scan == fingerprint]
        return self.openedIndex if self.openedIndex in indices else next(iter(indices), None)

    def openScan(self, index: int) -> None:
        assert self._worklist
        self._showScan(index, self._worklist.open_scan(index))

    def openNextScan(self, after: int | None) -> bool:
        """Return whether another scan was pending and readable."""
        assert self._worklist
        if indexedScan := self._worklist.open_next(after):
            self._showScan(*indexedScan)
        return indexedScan is not None

    def findVolume(self, fingerprint: str, preferredCT: CT | None) -> Any:
        """Return the scene's volume with this scan's pixels, or None. Each volume's voxels are hashed once."""
        if preferredCT and preferredCT.scan.fingerprint == fingerprint:
            return preferredCT.volume
        for volume in slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode"):
            if volume.GetHideFromEditors():
                continue
            checksum = binding.computeVoxelChecksum(volume)
            if checksum not in self._fingerprints:
                self._fingerprints[checksum] = ""
                with suppress(LungCADError):  # The volume is not a CT.
                    self._fingerprints[checksum] = CT(volume).scan.fingerprint
            if self._fingerprints[checksum] == fingerprint:
                return volume
        return None

    def chooseModelPath(self, method: str) -> Path:
        """Return an unused path beside the collection for a model trained with `method`."""
        assert self.collection
        path = self.collection.path
        names = (f"{path.stem}-{MODEL_NAME_PARTS[method]}-{number}.safetensors" for number in itertools.count(1))
        return next(path.with_name(name) for name in names if not path.with_name(name).exists())

    def _showScan(self, index: int, scan: Scan) -> None:
        """The volume is named by its number, as a file name may tell a blind reader the diagnosis."""
        previousVolume = self._openedVolume
        self._openedVolume = showScan(scan, _("Scan {}").format(index + 1))
        self.openedIndex = index
        self.loadedDetails[scan.fingerprint] = scan.details
        if previousVolume and previousVolume.GetScene() and not _hasSavedResults(previousVolume):
            removeScan(previousVolume)


def _hasSavedResults(volume: Any) -> bool:
    return any(node.GetSaveWithScene() for node in binding.getBoundNodes(volume, "vtkMRMLDisplayableNode"))
