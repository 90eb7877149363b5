"""Opening a scan in any supported format."""

from dataclasses import replace
from pathlib import Path

from lungcad_core.errors import LungCADError
from lungcad_core.files import PathLike
from lungcad_core.imaging.archives import InputFile, is_archive, read_archive
from lungcad_core.imaging.checks.orientation import orient_by_anatomy
from lungcad_core.imaging.hounsfield import as_hu
from lungcad_core.imaging.scan import Scan
from lungcad_core.imaging.temporary_files import create_temporary_directory
from lungcad_core.imaging.volume_files.images import read_volume

VOLUME_ENDINGS = (".nii", ".nii.gz", ".hdr", ".nrrd", ".nhdr", ".mha", ".mhd")
DETACHED_HEADER_ENDINGS = (".hdr", ".nhdr", ".mhd")
MAX_VOLUME_ARCHIVE_MEMBERS = 3
"""An archive with more visible files than this is searched for DICOM, even if it holds a volume file."""


def load_scan(
    path: PathLike, series: str | int | None = None, thickness_mm: float | None = None, orientation: str | None = None
) -> Scan:
    """Read a DICOM directory or file, a NIfTI, NRRD or MetaImage file, or an archive of one of them.

    `series` selects a DICOM series by SeriesNumber or UID. Without it, the best reconstruction of the one acquisition
    is read, and several acquisitions raise an error that lists them.
    `thickness_mm` states the slice thickness, which only DICOM records.
    `orientation` states where the header's left, posterior and superior truly point: see `Scan.with_orientation`.
    Without it, a scan whose anatomy clearly contradicts its header is reoriented.
    """
    path = Path(path)
    series_name = None if series is None else str(series)
    if not path.exists():
        raise LungCADError("The scan does not exist. Give a DICOM folder, or a NIfTI, NRRD or MetaImage file.", path)
    if is_archive(path):
        scan = _read_archived_scan(path, series_name, orientation)
    elif is_volume_file(path):
        scan = _read_volume_scan(path, orientation)
    else:
        from lungcad_core.imaging.dicom.loading import read_dicom  # Deferred, as pydicom is slow to import.

        source = path.parent if path.name.upper() == "DICOMDIR" else path
        scan = read_dicom(filter(Path.is_file, source.rglob("*")) if source.is_dir() else [source], series_name)
    if thickness_mm is not None:
        scan = replace(scan, details=replace(scan.details, thickness_mm=thickness_mm))
    return scan.with_orientation(orientation) if orientation else orient_by_anatomy(scan)


def is_volume_file(path: Path) -> bool:
    """Some archives also name DICOM files .img, but those have no .hdr beside them."""
    has_header = path.suffix == ".img" and path.with_suffix(".hdr").exists()
    return path.is_file() and (has_header or path.name.lower().endswith(VOLUME_ENDINGS))


def _read_volume_scan(path: Path, orientation: str | None) -> Scan:
    volume = read_volume(path)
    if not (volume.has_orientation or orientation):
        raise LungCADError(
            "The file records no orientation, so the patient's left is unknown. Convert it again from DICOM or, "
            "with --orientation, state where its columns, rows and slices run, such as LPS.",
            path,
        )
    return Scan.from_affine(as_hu(volume.values), volume.ijk_to_lps)


def _read_archived_scan(archive: Path, series_name: str | None, orientation: str | None) -> Scan:
    members = read_archive(archive)
    visible_members = [member for member in members if not member.path.name.startswith(".")]
    volumes = [member for member in visible_members if member.path.name.lower().endswith(VOLUME_ENDINGS)]
    if len(volumes) == 1 and len(visible_members) <= MAX_VOLUME_ARCHIVE_MEMBERS:
        return _read_archived_volume(volumes[0], visible_members, orientation)
    from lungcad_core.imaging.dicom.loading import read_series

    scan, _ = read_series(members, series_name)
    return replace(scan, details=replace(scan.details, files=(archive,)))


def _read_archived_volume(volume: InputFile, members: list[InputFile], orientation: str | None) -> Scan:
    name = volume.path.name
    if name.lower().endswith(DETACHED_HEADER_ENDINGS):  # The header refers to its data file by name.
        contents = {member.path.name: member.content or b"" for member in members}
    else:
        name = "volume" + next(ending for ending in VOLUME_ENDINGS if name.lower().endswith(ending))
        contents = {name: volume.content or b""}
    with create_temporary_directory(contents) as directory:
        try:
            return _read_volume_scan(directory / name, orientation)
        except LungCADError as error:
            error.path = volume.path
            raise
