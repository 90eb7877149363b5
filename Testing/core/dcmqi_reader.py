"""DICOM exports as Slicer's QuantitativeReporting shows them: read by dcmqi, and then paired up by position."""

import json
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import SimpleITK as sitk


def _run_program(program, *arguments):
    subprocess.run([Path(sysconfig.get_path("scripts"), program), *arguments], check=True, capture_output=True)


def import_segments(path, directory):
    """Each segment's name and voxel count. The nth label that has voxels takes the nth description."""
    directory.mkdir()
    _run_program("segimage2itkimage", "--inputDICOM", path, "--outputDirectory", directory, "--mergeSegments")
    segments = []
    for number, segment_attributes in enumerate(
        json.loads((directory / "meta.json").read_bytes())["segmentAttributes"], 1
    ):
        counts = np.bincount(sitk.GetArrayFromImage(sitk.ReadImage(directory / f"{number}.nrrd")).ravel())[1:]
        segments += zip(
            (attributes["SegmentLabel"] for attributes in segment_attributes), counts[counts > 0].tolist(), strict=False
        )
    return segments


def import_table(path, directory):
    """Each group's name and row. The first group names the columns, and a derivation replaces a quantity's name."""
    _run_program("tid1500reader", "--inputDICOM", path, "--outputMetadata", directory / "report.json")
    groups = json.loads((directory / "report.json").read_bytes())["Measurements"]
    columns = [
        f"{item.get('derivationModifier', item['quantity'])['CodeMeaning']} [{item['units']['CodeValue']}]"
        for item in groups[0]["measurementItems"]
    ]
    values = ([float(item["value"]) for item in group["measurementItems"]] for group in groups)
    return [
        (group["TrackingIdentifier"], dict(zip(columns, row, strict=True)))
        for group, row in zip(groups, values, strict=True)
    ]
