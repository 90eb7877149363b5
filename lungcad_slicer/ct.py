"""A Slicer volume as a `Scan`, and the way between Slicer's RAS and the scan's LPS."""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import slicer
from numpy.typing import ArrayLike
from slicer.i18n import tr as _

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.checks.orientation import orient_by_anatomy
from lungcad_core.imaging.checks.quality import check_picture
from lungcad_core.imaging.description import Flag
from lungcad_core.imaging.dicom.loading import read_details, read_dicom
from lungcad_core.imaging.scan import Scan, ScanDetails
from lungcad_slicer import binding

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])  # its own inverse
DETAILS = "LungCAD.details"
ANONYMOUS_DETAILS = (
    "series_uid",
    "scanner",
    "kernel",
    "thickness_mm",
    "series_number",
    "image_numbers",
    "resaved_by",
    "described_as_shallow",
)
IMAGE_POSITION = "0020,0032"
POSITION_TOLERANCE_MM = 0.05
VIEW_MARGIN_FRACTION = 0.1
LUNG_WINDOW = (1500, -600)


class CT:
    """`scan` shares its voxels with `volume`, and lies where the scanner put it.

    Transforms that move or warp the volume change where results are drawn, and never what is measured. The one
    exception is the transform with which the DICOM module corrects uneven or tilted slices: that is true geometry.
    Where that transform is missing, the DICOM files give the same.
    """

    def __init__(self, volume: Any) -> None:
        if not binding.computeVoxelChecksum(volume):
            raise LungCADError(_("This volume has no image. Choose a chest CT."))
        self.volume = volume
        self.ijkToRas = binding.getIjkToRas(volume)
        self._state = _getVolumeState(volume)
        self.scan = Scan.from_affine(
            slicer.util.arrayFromVolume(volume), RAS_TO_LPS @ self.ijkToRas, _readDetails(volume)
        )
        if correction := _findSliceCorrection(volume):
            origins = [correction.TransformPoint(origin) for origin in self.scan.origins_lps @ RAS_TO_LPS[:3, :3]]
            self.scan = replace(self.scan, origins_lps=origins @ RAS_TO_LPS[:3, :3])
        elif self.scan.details.files:
            self.scan = _restoreSlicePositions(self.scan, volume)
        self.lacksThickness = self.scan.details.thickness_mm is None
        if self.lacksThickness and (statedThickness := volume.GetAttribute(binding.THICKNESS)):
            self.scan = replace(self.scan, details=replace(self.scan.details, thickness_mm=float(statedThickness)))
        orientation = volume.GetAttribute(binding.ORIENTATION)
        self.scan = self.scan.with_orientation(orientation) if orientation else orient_by_anatomy(self.scan)

    @cached_property
    def pictureFlags(self) -> tuple[Flag, ...]:
        """The flags that need no model. Raises if the values are not HU."""
        return tuple(check_picture(self.scan))

    def isCurrent(self) -> bool:
        """Whether the volume is still what `scan` was made from."""
        return _getVolumeState(self.volume) == self._state

    def convertWorldToLps(self, ras: ArrayLike) -> np.ndarray:
        """The scan's point that the views show at `ras`."""
        local = [0.0] * 3
        self.volume.TransformPointFromWorld(list(np.asarray(ras, float)), local)
        return self.convertLocalToLps(local)

    def convertLpsToWorld(self, lps: ArrayLike) -> list[float]:
        world = [0.0] * 3
        self.volume.TransformPointToWorld(self.convertLpsToLocal(lps), world)
        return world

    def convertLocalToLps(self, ras: ArrayLike) -> np.ndarray:
        """Local RAS is the frame of the volume, and of the nodes bound to it, before any transform."""
        return self.scan.point_at(np.linalg.solve(self.ijkToRas, np.append(ras, 1))[2::-1])

    def convertLpsToLocal(self, lps: ArrayLike) -> list[float]:
        return (self.ijkToRas[:3] @ np.append(self.scan.index_at(lps)[::-1], 1)).tolist()

    def jumpTo(self, lps: ArrayLike, centred: bool = False) -> None:
        """Scroll the views of this volume to a point. Centre them on it if `centred`, or if it is near their edge."""
        ras = self.convertLpsToWorld(lps)
        for view, shownVolume in binding.getBackgroundVolumes():
            if shownVolume is not self.volume:
                continue
            view.JumpSliceByOffsetting(*ras)
            position = np.linalg.solve(slicer.util.arrayFromVTKMatrix(view.GetXYToRAS()), [*ras, 1])[:2]
            if centred or np.abs(position / view.GetDimensions()[:2] - 0.5).max() > 0.5 - VIEW_MARGIN_FRACTION:
                view.JumpSliceByCentering(*ras)


def setWindow(volume: Any, window: float, level: float) -> None:
    if displayNode := volume.GetDisplayNode():
        displayNode.AutoWindowLevelOff()
        displayNode.SetWindowLevel(window, level)


def addVolume(scan: Scan, name: str) -> Any:
    """Add an evenly spaced scan to the scene, and show it."""
    volume = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLScalarVolumeNode", name)
    volume.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(RAS_TO_LPS @ scan.ijk_to_lps))
    volume.CreateDefaultDisplayNodes()
    setWindow(volume, *LUNG_WINDOW)  # Before the voxels arrive, or Slicer computes their histogram for a window.
    slicer.util.updateVolumeFromArray(volume, scan.hu)
    storeDetails(volume, scan.details)
    slicer.util.setSliceViewerLayers(background=volume, fit=True)
    return volume


def storeDetails(volume: Any, details: ScanDetails) -> None:
    """Keep with the volume, and so in a saved scene, the details that do not identify the patient."""
    storedFields = {name: getattr(details, name) for name in ANONYMOUS_DETAILS}
    volume.SetAttribute(DETAILS, json.dumps(storedFields))


def _getInstanceUids(volume: Any) -> list[str]:
    """The DICOM module lists them in the order of the slices."""
    return (volume.GetAttribute("DICOM.instanceUIDs") or "").split()


def _restoreSlicePositions(scan: Scan, volume: Any) -> Scan:
    """Slicer spaces a series evenly. Undo that, unless the volume has been moved or resampled since."""
    database = slicer.dicomDatabase
    uids = _getInstanceUids(volume)
    positionTexts = [database.instanceValue(uid, IMAGE_POSITION) for uid in uids]
    if len(positionTexts) != len(scan.hu) or not all(positionTexts):
        return scan
    origins = np.array([text.split("\\") for text in positionTexts], float)
    errorsMm = np.abs(origins - scan.origins_lps).max(axis=1)
    worstIndex = int(errorsMm.argmax())
    if errorsMm[0] > POSITION_TOLERANCE_MM or errorsMm[worstIndex] <= POSITION_TOLERANCE_MM:
        return scan
    recorded = read_dicom([Path(database.fileForInstance(uids[worstIndex]))])
    hasOriginalValues = np.array_equal(recorded.hu[0], np.rint(scan.hu[worstIndex]))
    if not (hasOriginalValues and np.allclose(recorded.pixel_mm, scan.pixel_mm, 1e-3)):
        return scan
    return Scan(scan.hu, origins, recorded.row_step_lps, recorded.column_step_lps, scan.details)


def _readDetails(volume: Any) -> ScanDetails:
    """From the DICOM database if it has the volume's files, or else from `storeDetails`."""
    database = getattr(slicer, "dicomDatabase", None)
    files = [database.fileForInstance(uid) for uid in _getInstanceUids(volume)] if database else []
    if files and all(Path(file).is_file() for file in files):
        details = read_details(files)
        storeDetails(volume, details)
        return details
    return ScanDetails(**json.loads(volume.GetAttribute(DETAILS) or "{}"))


def _findSliceCorrection(volume: Any) -> Any:
    """The DICOM module's acquisition transform, known by its grid: one vector at each corner of each slice."""
    node = volume.GetParentTransformNode()
    grid = node and node.GetTransformToParentAs("vtkOrientedGridTransform", False)
    sliceCount = volume.GetImageData().GetDimensions()[2]
    if grid and grid.GetDisplacementGrid() and grid.GetDisplacementGrid().GetDimensions() == (2, 2, sliceCount):
        return node.GetTransformToParent()
    return None


def _getVolumeState(volume: Any) -> tuple[Any, ...]:
    checksum = binding.computeVoxelChecksum(volume)
    if not checksum:
        return ()
    address = slicer.util.arrayFromVolume(volume).ctypes.data
    geometry = binding.getIjkToRas(volume).tolist(), *map(volume.GetAttribute, binding.STATED)
    instanceUids = volume.GetAttribute("DICOM.instanceUIDs")  # The DICOM module sets it after adding the volume.
    return checksum, address, geometry, _findSliceCorrection(volume) is not None, instanceUids
