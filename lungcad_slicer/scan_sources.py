"""The scans of Slicer's DICOM database, and showing any scan that the core has read."""

from typing import Any

import numpy as np
import slicer
import vtk
from slicer.i18n import tr as _
from vtk.util.numpy_support import numpy_to_vtk

from lungcad_core.annotation.worklist import ScanSource
from lungcad_core.errors import LungCADError
from lungcad_core.imaging.scan import Scan
from lungcad_slicer import binding
from lungcad_slicer.ct import RAS_TO_LPS, addVolume

MODALITY = "0008,0060"
POSITIONS = "LungCAD.slicePositions"


def listDatabaseSources() -> list[ScanSource]:
    """Of each study, the CT series with the most files."""
    database: Any = getattr(slicer, "dicomDatabase", None)
    sources = []
    for patient in database.patients() if database else ():
        for study in database.studiesForPatient(patient):
            series = {uid: tuple(database.filesForSeries(uid)) for uid in database.seriesForStudy(study)}
            ctUids = [uid for uid, files in series.items() if files and database.fileValue(files[0], MODALITY) == "CT"]
            if uid := max(sorted(ctUids), key=lambda uid: len(series[uid]), default=None):
                names = database.nameForPatient(patient), database.descriptionForSeries(uid)
                sources.append(ScanSource(", ".join(filter(None, names)), series=uid, files=series[uid]))
    if not sources:
        raise LungCADError(_("The DICOM database holds no CT. Import some in the DICOM module, or choose a folder."))
    return sources


def showScan(scan: Scan, name: str) -> Any:
    """Add a scan to the scene so that `CT` reads it back as it is, also if its slices are unevenly spaced."""
    volume = addVolume(scan, name)
    if scan.details.orientation_stated:
        volume.SetAttribute(binding.ORIENTATION, scan.details.orientation)
    if not scan.evenly_spaced:
        node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLGridTransformNode", _("{} slice positions").format(name))
        node.SetAndObserveTransformToParent(_createPositionTransform(scan))
        volume.SetAndObserveTransformNodeID(node.GetID())
        volume.SetNodeReferenceID(POSITIONS, node.GetID())
    return volume


def removeScan(volume: Any) -> None:
    """Remove all that `showScan` added."""
    positions = volume.GetNodeReference(POSITIONS)
    binding.removeNode(volume)
    if positions:
        slicer.mrmlScene.RemoveNode(positions)


def _createPositionTransform(scan: Scan) -> Any:
    """A shift at each corner of each slice, as in the DICOM module's acquisition transform."""
    slices, rows, columns = scan.hu.shape
    even = np.linspace(scan.origins_lps[0], scan.origins_lps[-1], slices)
    shifts = (scan.origins_lps - even) @ RAS_TO_LPS[:3, :3]
    toRas = RAS_TO_LPS @ scan.ijk_to_lps
    spacing = np.linalg.norm(toRas[:3, :3], axis=0)
    directions = np.eye(4)
    directions[:3, :3] = toRas[:3, :3] / spacing
    grid = vtk.vtkImageData()
    grid.SetDimensions(2, 2, slices)
    grid.SetOrigin(toRas[:3, 3].tolist())
    grid.SetSpacing((spacing * (columns, rows, 1)).tolist())
    grid.GetPointData().SetScalars(numpy_to_vtk(np.repeat(shifts, 4, axis=0), deep=True))
    transform = slicer.vtkOrientedGridTransform()
    transform.SetGridDirectionMatrix(slicer.util.vtkMatrixFromArray(directions))
    transform.SetDisplacementGridData(grid)
    return transform
