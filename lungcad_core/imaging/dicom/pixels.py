"""Decoding the pixels of DICOM files, and rescaling them to HU."""

import importlib.util
import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.encaps import generate_frames
from pydicom.pixels import get_decoder

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.archives import InputFile
from lungcad_core.imaging.dicom.frames import Frame, translate_decoding_errors
from lungcad_core.imaging.hounsfield import as_hu
from lungcad_core.imaging.temporary_files import create_temporary_file
from lungcad_core.parallel import run_in_threads

LITTLE_ENDIAN_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
NATIVE_SYNTAXES = (*LITTLE_ENDIAN_SYNTAXES, uid.DeflatedExplicitVRLittleEndian, uid.ExplicitVRBigEndian)
ENCAPSULATED_UNCOMPRESSED = "1.2.840.10008.1.2.1.98"
LOSSLESS_JPEG_SYNTAXES = (uid.JPEGLossless, uid.JPEGLosslessSV1)
GDCM_SYNTAXES = (
    *(uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, *LOSSLESS_JPEG_SYNTAXES),
    *(uid.JPEGLSLossless, uid.JPEGLSNearLossless, uid.JPEG2000Lossless, uid.JPEG2000, uid.RLELossless),
)
PIXEL_DATA_START = b"\xe0\x7f\x10\x00OB\x00\x00\xff\xff\xff\xff"
PIXEL_DATA_END = b"\xfe\xff\xdd\xe0\x00\x00\x00\x00"
"""The delimiters of encapsulated pixel data: DICOM PS3.5, section A.4."""
JPEG_END_MARKER = b"\xff\xd9"
JPEG_FILL_VALUES = (2**11, 2**15)
"""For a precision of 12 and of 16 bits."""

type PixelReader = Callable[[], np.ndarray]


@dataclass(frozen=True)
class PixelLayout:
    """How a file stores its greyscale pixels."""

    syntax: uid.UID
    shape: tuple[int, int, int]
    bits_allocated: int
    bits_stored: int
    is_signed: bool

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"<{'i' if self.is_signed else 'u'}{self.bits_allocated // 8}")

    def clear_unused_bits(self, stored: np.ndarray) -> np.ndarray:
        """Extend the sign, in place, over the bits above `bits_stored`, which may hold an overlay."""
        if unused_bit_count := self.bits_allocated - self.bits_stored:
            stored <<= unused_bit_count
            stored >>= unused_bit_count
        return stored


def decode_frames(frames: Sequence[Frame]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each frame's index in `frames` and its HU, one file at a time. The headers keep no pixels."""
    indices_by_file = defaultdict(list)
    for index, frame in enumerate(frames):
        indices_by_file[frame.file].append(index)
    decoders = _DecoderFactory()
    readers = (decoders.create_reader(frames[indices[0]]) for indices in indices_by_file.values())
    is_compressed = bool(frames) and _get_transfer_syntax(frames[0].header) not in NATIVE_SYNTAXES
    stored_arrays = run_in_threads(readers) if is_compressed else (read() for read in readers)
    for indices, stored in zip(indices_by_file.values(), stored_arrays, strict=True):
        for index in indices:
            frame = frames[index]
            with translate_decoding_errors(frame.path):
                slope = float(frame.get_value("RescaleSlope", 1))
                intercept = float(frame.get_value("RescaleIntercept", 0))
                hu = rescale_to_hu(stored[frame.index], slope, intercept)
            yield index, hu


def decode_stored_values(frame: Frame) -> np.ndarray:
    """Return the pixels [frame, row, column] of the file of `frame`, before rescaling."""
    return _DecoderFactory().create_reader(frame)()


def rescale_to_hu(stored: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    if slope == 1 and intercept.is_integer() and abs(intercept) + max(int(stored.max()), -int(stored.min())) < 2**15:
        return np.add(stored, np.int16(intercept), dtype=np.int16, casting="unsafe")
    return as_hu(stored * np.float32(slope) + np.float32(intercept))


class _DecoderFactory:
    """Creates the pixel reader of each file in a series."""

    def __init__(self) -> None:
        self._has_imagecodecs = importlib.util.find_spec("imagecodecs") is not None
        self._minimal_headers: dict[PixelLayout, bytes] = {}

    def create_reader(self, frame: Frame) -> PixelReader:
        """Return a function that gives the file's stored values, and that any thread may call."""
        with translate_decoding_errors(frame.path):
            header = frame.header
            deferred_element = header.get_item("PixelData", keep_deferred=True)
            read = self._choose_decoder(frame, _read_layout(frame), deferred_element)
            if header.get_item("PixelData", keep_deferred=True) is not deferred_element:
                header["PixelData"] = deferred_element
        return translate_decoding_errors(frame.path)(read)

    def _choose_decoder(self, frame: Frame, layout: PixelLayout, element: object) -> PixelReader:
        header = frame.header
        if layout.syntax in LITTLE_ENDIAN_SYNTAXES and layout.bits_allocated == 16:
            byte_count = 2 * math.prod(layout.shape)
            if isinstance(element, RawDataElement) and element.length == byte_count:
                return partial(_read_uncompressed, frame.file, element.value_tell, layout)
        if layout.syntax in NATIVE_SYNTAXES:
            return partial(get_decoder(layout.syntax).as_array(header)[0].reshape, layout.shape)
        if layout.syntax == ENCAPSULATED_UNCOMPRESSED:
            return partial(_decode_encapsulated, header.PixelData, layout, partial(np.frombuffer, dtype=layout.dtype))
        if layout.syntax in LOSSLESS_JPEG_SYNTAXES and self._has_imagecodecs:
            from imagecodecs import jpeg8_decode

            return partial(_decode_encapsulated, header.PixelData, layout, partial(_decode_jpeg, jpeg8_decode))
        if layout.syntax in GDCM_SYNTAXES:
            if layout not in self._minimal_headers:
                self._minimal_headers[layout] = _encode_minimal_header(layout)
            content = self._minimal_headers[layout] + PIXEL_DATA_START + header.PixelData + PIXEL_DATA_END
            return partial(_decode_with_gdcm, content, layout)
        name = " ".join(dict.fromkeys([layout.syntax.name, str(layout.syntax)])) if layout.syntax.is_valid else "given"
        raise LungCADError(
            f"The transfer syntax {name} is not supported. Export the series uncompressed, or as JPEG lossless, "
            "JPEG-LS, JPEG 2000 or RLE.",
            frame.path,
        )


def _get_transfer_syntax(header: pydicom.Dataset) -> uid.UID:
    return header.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value


def _read_layout(frame: Frame) -> PixelLayout:
    layout = PixelLayout(
        uid.UID(str(_get_transfer_syntax(frame.header))),
        (frame.frame_count, *frame.shape),
        frame.require_value("BitsAllocated"),
        frame.require_value("BitsStored"),
        {0: False, 1: True}[frame.require_value("PixelRepresentation")],
    )
    if not 0 < layout.bits_stored <= layout.bits_allocated:
        raise ValueError(f"BitsStored is {layout.bits_stored} and BitsAllocated is {layout.bits_allocated}.")
    return layout


def _read_uncompressed(file: InputFile, offset: int, layout: PixelLayout) -> np.ndarray:
    stored = np.empty(layout.shape, layout.dtype)
    with file.open_stream() as stream:
        stream.seek(offset)
        if stream.readinto(stored.data) != stored.nbytes:  # type: ignore[attr-defined]
            raise EOFError("It ends before its last pixel.")
    return layout.clear_unused_bits(stored)


def _decode_encapsulated(
    pixel_data: bytes, layout: PixelLayout, decode_frame: Callable[[bytes], np.ndarray]
) -> np.ndarray:
    stored = np.empty(layout.shape, layout.dtype)
    for plane, encoded in zip(stored, generate_frames(pixel_data, number_of_frames=len(stored)), strict=True):
        plane[:] = decode_frame(encoded).reshape(plane.shape)
    return layout.clear_unused_bits(stored)


def _decode_jpeg(decode: Callable[[bytes], np.ndarray], encoded: bytes) -> np.ndarray:
    if JPEG_END_MARKER not in encoded[-16:]:
        raise EOFError("Its JPEG stream has no end marker.")
    return _reject_jpeg_fill(decode(encoded))


def _reject_jpeg_fill(stored: np.ndarray) -> np.ndarray:
    """libjpeg fills the rows after a premature end with the mid-range value, and only warns.

    Padding of that value would fill the first row as well.
    """
    is_fill = np.isin(stored[..., [0, -1], :].astype(np.uint16), JPEG_FILL_VALUES).all(-1)
    if (is_fill[..., 1] & ~is_fill[..., 0]).any():
        raise EOFError("Its JPEG stream ends before its last row.")
    return stored


def _encode_minimal_header(layout: PixelLayout) -> bytes:
    """Return a DICOM header that holds only `layout`: SimpleITK then does not rescale, and sees no patient data."""
    header = pydicom.Dataset()
    header.SOPClassUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    header.SOPInstanceUID = "2.25.1"
    header.SamplesPerPixel = 1
    header.PhotometricInterpretation = "MONOCHROME2"  # SimpleITK would invert MONOCHROME1.
    header.NumberOfFrames, header.Rows, header.Columns = layout.shape
    header.BitsAllocated = layout.bits_allocated
    header.BitsStored = layout.bits_stored
    header.HighBit = layout.bits_stored - 1
    header.PixelRepresentation = int(layout.is_signed)
    header.file_meta = pydicom.FileMetaDataset()
    header.file_meta.TransferSyntaxUID = layout.syntax
    header.save_as(stream := io.BytesIO(), enforce_file_format=True)
    return stream.getvalue()


def _decode_with_gdcm(content: bytes, layout: PixelLayout) -> np.ndarray:
    """Decode with SimpleITK, which has all the usual codecs and releases the GIL."""
    import SimpleITK as sitk

    with create_temporary_file(content) as path:
        stored = sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO")).reshape(layout.shape)
    return _reject_jpeg_fill(stored) if layout.syntax in LOSSLESS_JPEG_SYNTAXES else stored
