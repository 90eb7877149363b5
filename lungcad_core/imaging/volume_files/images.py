"""Reading NIfTI, NRRD and MetaImage files."""

import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.hounsfield import check_size
from lungcad_core.imaging.temporary_files import create_temporary_directory

NIFTI_ENDINGS = (".nii", ".nii.gz", ".hdr", ".img")
MM_PER_UNIT = {"": 1, "unknown": 1, "mm": 1, "cm": 10, "m": 1000, "meter": 1000, "um": 1e-3, "micron": 1e-3}
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_CONVERT_AGAIN = "Convert it again from DICOM."


@dataclass(frozen=True)
class Volume:
    """A file's values [slice, row, column], with a last axis if it has layers, and its named fields."""

    values: np.ndarray
    ijk_to_lps: np.ndarray
    header: dict[str, str] = field(default_factory=dict)
    has_orientation: bool = True
    """Without one, the matrix takes columns, rows and slices to run to the left, back and head."""


def read_volume(path: Path) -> Volume:
    """Read the whole file, or raise: a truncated file is never padded with zeros."""
    try:
        return _read_nifti(path) if path.name.lower().endswith(NIFTI_ENDINGS) else _read_with_itk(path)
    except (LungCADError, MemoryError):
        raise
    except Exception as error:  # A reader can raise any exception type for a damaged file.
        cause = str(error).strip().rpartition("\n")[2]
        if cause.startswith("Reason:"):  # For a MetaImage, ITK quotes the last errno, which is unrelated.
            cause = "Its header or its voxels are incomplete."
        raise LungCADError(
            "The file is truncated or cannot be decoded. Copy or export it again.", path, cause
        ) from error


def _read_nifti(path: Path) -> Volume:
    import nibabel as nib

    image: Any = nib.load(path)
    matrix = _choose_nifti_affine(path, image.header) if isinstance(image, nib.Nifti1Pair) else None
    stored = image.dataobj
    _check_one_volume(path, stored.shape[:4])
    check_size(stored.shape)
    voxels = Path(image.file_map["image"].filename)
    _check_length(voxels, 0, math.prod(stored.shape) * stored.dtype.itemsize)
    with nib.openers.ImageOpener(str(voxels)) as file:
        # Slice by slice: nibabel's own read of a compressed file takes a third longer, and twice the memory.
        values = np.empty((math.prod(stored.shape[2:]), *stored.shape[1::-1]), stored.dtype)
        file.seek(stored.offset)
        if any(file.readinto(plane.data.cast("B")) != plane.nbytes for plane in values.view(np.uint8)):
            raise EOFError("It ends before its last slice.")
        file.read(1)  # Reaching the end makes gzip verify its checksum.
    if (stored.slope, stored.inter) != (1, 0):
        values = values * np.float32(stored.slope) + np.float32(stored.inter)
    layers = values.reshape(-1, *(*stored.shape, 1)[2::-1])
    values = layers[0] if len(layers) == 1 else np.moveaxis(layers, 0, -1)
    if matrix is None:
        return Volume(values, np.diag([*image.header["pixdim"][1:4], 1.0]), has_orientation=False)
    return Volume(values, matrix)


def _choose_nifti_affine(path: Path, header: Any) -> np.ndarray | None:
    """Return the sform, which alone can hold a tilted gantry, unless it is missing or a placeholder; else the qform."""
    forms = [form for form, code in (header.get_sform(coded=True), header.get_qform(coded=True)) if code]
    forms = [form for form in forms if not np.allclose(np.abs(form), np.eye(4))] or forms[:1]
    if not forms:
        return None
    if np.linalg.det(forms[0]) * np.linalg.det(forms[-1]) < 0:
        raise LungCADError(f"The file's sform and qform mirror each other, so one is wrong. {_CONVERT_AGAIN}", path)
    return _convert_to_mm(path, RAS_TO_LPS @ forms[0], header.get_xyzt_units()[0])


def _read_with_itk(path: Path) -> Volume:
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    with _ensure_ascii_path(path) as name:
        reader.SetFileName(name)
        reader.ReadImageInformation()
        size = reader.GetSize()
        layers = reader.GetNumberOfComponents()
        dimension_count = reader.GetDimension()
        shape = (*size, 1)[2::-1] + (layers,) * (layers > 1)
        check_size(shape)
        _check_one_volume(path, size)
        fields, start = _read_text_header(path)
        if not fields.keys() & {"space directions", "spacings", "elementspacing", "elementsize"}:
            raise LungCADError(f"The file has no geometry: no spacing and no orientation. {_CONVERT_AGAIN}", path)
        detached = path.parent / (fields.get("data file") or fields.get("elementdatafile") or "LOCAL")
        if path.suffix.lower() not in (".nhdr", ".mhd"):
            _check_length(path, start, math.prod(shape))
        elif detached.is_file():
            _check_length(detached, 0, math.prod(shape))
        values = sitk.GetArrayFromImage(reader.Execute()).reshape(shape)
    axis_count = min(dimension_count, 3)
    matrix = np.eye(4)
    matrix[:axis_count, :axis_count] = (
        np.reshape(reader.GetDirection(), (dimension_count, dimension_count)) * reader.GetSpacing()
    )[:axis_count, :axis_count]
    matrix[:axis_count, 3] = reader.GetOrigin()[:axis_count]
    unit = (fields.get("space units") or fields.get("units", "")).replace('"', " ").split() or [
        fields.get("distanceunits", "")
    ]
    header = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys() if key.isascii()}
    matrix = _convert_to_mm(path, matrix, unit[0] if len(set(unit)) == 1 else "mixed")
    return Volume(values, matrix, header, has_orientation="spacings" not in fields)


def _read_text_header(path: Path) -> tuple[dict[str, str], int]:
    """Return an NRRD's or MetaImage's fields and their end offset. ITK ignores units and defaults the spacing."""
    fields = {}
    with path.open("rb") as file:
        while "elementdatafile" not in fields and (line := file.readline().decode(errors="replace").strip()):
            name, *value = re.split(r"\s*[:=]\s*", line, maxsplit=1)
            fields[name.lower()] = "".join(value)
        return fields, file.tell()


def _convert_to_mm(path: Path, matrix: np.ndarray, unit: str) -> np.ndarray:
    scale = MM_PER_UNIT.get(unit.lower())
    if scale is None:
        raise LungCADError("The file's unit of length is not mm, cm or m. Save it in millimetres.", path, unit)
    return np.diag([scale, scale, scale, 1.0]) @ matrix


def _check_one_volume(path: Path, size: tuple[int, ...]) -> None:
    if math.prod(size[3:]) > 1:
        raise LungCADError(f"The file holds {size[3]} volumes. Save the one to analyse by itself.", path)


def _check_length(path: Path, start: int, claimed_bytes: int) -> None:
    """Readers allocate the size that a header claims before they read. Verify a large size by decompressing."""
    if claimed_bytes <= max(2**27, 6 * path.stat().st_size):
        return
    decompressed_bytes = 0
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)
    with path.open("rb") as file:
        file.seek(start)
        chunk = file.read(2**14)
        is_compressed = chunk[:1] in (b"\x1f", b"\x78")
        while is_compressed and chunk and decompressed_bytes < claimed_bytes:
            decompressed_bytes += len(decompressor.decompress(chunk))
            chunk = decompressor.unused_data or file.read(2**14)
            if decompressor.eof:
                decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)
    if decompressed_bytes < claimed_bytes:
        raise EOFError("Its header claims more voxels than it holds.")


@contextmanager
def _ensure_ascii_path(path: Path) -> Iterator[str]:
    """Yield a name that ITK can open: on Windows it opens only ASCII paths, and it needs a lower-case suffix."""
    if path.suffix.lower() in (".mhd", ".nhdr") or (str(path).isascii() and path.suffix.islower()):
        yield str(path)
        return
    name = "volume" + path.suffix.lower()
    with create_temporary_directory({name: path.read_bytes()}) as directory:
        yield str(directory / name)
