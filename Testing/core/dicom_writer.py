"""Writes arrays as DICOM, so that tests can make the files that users bring."""

import nibabel as nib
import numpy as np
import pydicom
from pydicom import uid


def build_datasets(scan, **tags):
    """One CT dataset per slice of `scan`. A tag's value may be a function of the slice number."""
    series, study, frame = (uid.generate_uid() for _ in range(3))
    for index, plane in enumerate(scan.hu):
        dataset = pydicom.Dataset()
        dataset.file_meta = pydicom.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.SOPClassUID = uid.CTImageStorage
        dataset.SOPInstanceUID = uid.generate_uid()
        dataset.Modality = "CT"
        dataset.SeriesInstanceUID = series
        dataset.StudyInstanceUID = study
        dataset.FrameOfReferenceUID = frame
        dataset.PatientName = "Secret^Name"
        dataset.PatientID = "SECRET-ID"
        dataset.PatientBirthDate = "19500607"
        dataset.InstanceNumber = index + 1
        dataset.SliceThickness = scan.details.thickness_mm
        steps = np.array([scan.column_step_lps, scan.row_step_lps])
        dataset.ImageOrientationPatient = (
            (steps / np.linalg.norm(steps, axis=1, keepdims=True)).round(7).ravel().tolist()
        )
        dataset.ImagePositionPatient = scan.origins_lps[index].round(5).tolist()
        dataset.PixelSpacing = list(scan.pixel_mm)
        dataset.Rows, dataset.Columns = plane.shape
        dataset.SamplesPerPixel = 1
        dataset.PhotometricInterpretation = "MONOCHROME2"
        dataset.BitsAllocated = 16
        dataset.BitsStored = 16
        dataset.HighBit = 15
        dataset.PixelRepresentation = 1
        dataset.RescaleSlope = 1
        dataset.RescaleIntercept = 0
        for keyword, value in tags.items():
            setattr(dataset, keyword, value(index) if callable(value) else value)
        stored = np.rint((plane - float(dataset.RescaleIntercept)) / float(dataset.RescaleSlope))
        dataset.PixelData = stored.astype("<i2" if dataset.PixelRepresentation else "<u2").tobytes()
        yield dataset


def write_series(directory, scan, name="{}.dcm", **tags):
    directory.mkdir(parents=True, exist_ok=True)
    for index, dataset in enumerate(build_datasets(scan, **tags)):
        dataset.save_as(directory / name.format(index), enforce_file_format=True)
    return directory


def write_volume(path, scan, values=None):
    """`scan`, or `values` on its grid, as NIfTI, NRRD or MetaImage."""
    import SimpleITK as sitk

    image = sitk.GetImageFromArray(scan.hu if values is None else values)
    matrix = scan.ijk_to_lps
    spacing = np.linalg.norm(matrix[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((matrix[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(matrix[:3, 3].tolist())
    sitk.WriteImage(image, str(path))
    return path


def write_nifti(path, scan, values=None, kind=nib.Nifti1Image, mm_per_unit=1, unit="mm"):
    """Through nibabel, with the geometry in the sform alone."""
    matrix = np.diag([-1 / mm_per_unit, -1 / mm_per_unit, 1 / mm_per_unit, 1]) @ scan.ijk_to_lps
    image = kind((scan.hu if values is None else values).T, matrix)
    if isinstance(image, nib.Nifti1Pair):
        image.header.set_xyzt_units(unit)
    nib.save(image, path)
    return path


def assert_same(scan, other):
    assert np.array_equal(scan.axial.hu, other.axial.hu)
    assert np.allclose(scan.axial.origins_lps, other.axial.origins_lps, atol=1e-3)
    assert np.allclose(scan.axial.ijk_to_lps, other.axial.ijk_to_lps, atol=1e-3)


def reorient_scan(scan, order, flips):
    """The same patient with the array's axes permuted by `order`, then reversed where `flips` says."""
    from lungcad_core import Scan

    hu = scan.hu.transpose(order)[tuple(slice(None, None, -1 if flip else 1) for flip in flips)]
    steps = scan.ijk_to_lps[:3, 2::-1].T[list(order)]
    origin = scan.ijk_to_lps[:3, 3]
    origin = origin + (steps * (np.array(hu.shape) - 1)[:, None])[list(flips)].sum(0)
    steps = steps * np.where(flips, -1, 1)[:, None]
    return Scan.from_affine(hu, np.vstack([np.column_stack([*steps[::-1], origin]), [0, 0, 0, 1]]))
