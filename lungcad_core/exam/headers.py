"""What a scan's DICOM headers add to an exam: each nodule's image number, and the patient's age and sex."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.scan import Scan, ScanDetails
from lungcad_core.nodule.result import Nodule


def add_image_number(nodule: Nodule, scan: Scan) -> Nodule:
    """Return `nodule` with the series and image number of the slice that contains its long axis, if they are known."""
    if not (scan.details.image_numbers or scan.details.files):
        return nodule
    slice_index = scan.voxel_at(np.mean(nodule.long_axis_lps, axis=0))[0]
    for details in _iter_details(scan, slice_index):
        if (image_number := details.find_image_number(scan.origins_lps[slice_index])) is not None:
            return replace(nodule, series_number=details.series_number, image_number=image_number or None)
    return nodule


def _iter_details(scan: Scan, slice_index: int) -> Iterator[ScanDetails]:
    """Details from `read_details` number only a sample of the slices, so the slice's own file is read next."""
    yield scan.details
    from lungcad_core.imaging.dicom.loading import read_details  # Deferred, as pydicom is slow to import.

    paths = scan.details.files
    with suppress(OSError, LungCADError):  # The files have been removed since they were read.
        for path in (paths[slice_index], paths[-1 - slice_index]) if len(paths) == len(scan.hu) else paths:
            yield read_details([path])


def read_age_and_sex(details: ScanDetails) -> dict[str, Any]:
    """Return those of the two that the header gave, as fields of `Patient`."""
    fields = {"age": details.age_years, "sex": details.sex}
    return {name: value for name, value in fields.items() if value}
