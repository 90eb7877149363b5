"""Normalising slices to a soft reconstruction kernel, with the scan's own kernel estimated from the image.

A kernel is a filter within the slice, and the edges of one chest hold much the same mix of spatial frequencies as
those of another. So the amplitude at each frequency, relative to coarse detail, shows what the kernel has done.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from scipy import fft

from lungcad_core.imaging.boxes import Box
from lungcad_core.imaging.hounsfield import as_hu
from lungcad_core.imaging.scan import Scan

if TYPE_CHECKING:
    from lungcad_core.imaging.resampling.windows import PixelSize

BAND_WIDTH = 0.04
"""In cycles per millimetre: the width of a band, and the middle of the first."""
SOFT_SPECTRUM = (
    (0.04, 0.08, 0.12, 0.16, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.9),
    (1.0, 1.06, 1.09, 1.07, 1.0, 0.88, 0.76, 0.63, 0.51, 0.32, 0.19, 0.03),
)
"""Frequencies, and `_compute_spectrum` there for a soft kernel. docs/pattern-model.md names the scans."""
FIRST_BAND_FRACTION = 0.1
"""A kernel alters even the first band, by about this share (in logarithms) of what it does to the third."""
MEASURED_SLICE_COUNT = 8
MIN_SIDE_MM = 50
PREFERRED_SIDE_MM = 150
MIN_HU = -1100
"""Keeps the padding around the field from ringing into the lung."""


class SoftKernel:
    """The filter that takes one scan's slices to a soft kernel, as `gains` at multiples of BAND_WIDTH from 0.

    No gain is above 1, since sharpening could create false emphysema.
    """

    def __init__(self, gains: np.ndarray, pixel_mm: PixelSize) -> None:
        self.gains = gains
        self.pixel_mm = pixel_mm

    @classmethod
    def measure(cls, axial: Scan, box: Box) -> SoftKernel:
        """Estimate from the slices in and around `box`. Too small or flat an image gets the identity filter."""
        planes = np.unique(np.linspace(box[0].start, box[0].stop, 2 * MEASURED_SLICE_COUNT + 1)[1::2].astype(int))
        rows, columns = (
            expand_slice(span, max(round(PREFERRED_SIDE_MM / pixel) - (span.stop - span.start), 0) // 2)
            for span, pixel in zip(box[1:], axial.pixel_mm, strict=True)
        )
        hu = np.stack([_clip_padding(axial.hu[plane, rows, columns]) for plane in planes])
        if min(np.multiply(hu.shape[1:], axial.pixel_mm)) < MIN_SIDE_MM:
            return cls(np.ones(1), axial.pixel_mm)
        spectrum = _compute_spectrum(hu, axial.pixel_mm)
        if len(spectrum) < 3 or not spectrum.all():
            return cls(np.ones(1), axial.pixel_mm)
        gains = np.interp(BAND_WIDTH * np.arange(1, len(spectrum) + 1), *SOFT_SPECTRUM) * spectrum[0] / spectrum
        return cls(np.minimum([1, *gains * gains[2] ** FIRST_BAND_FRACTION], 1), axial.pixel_mm)

    def apply(self, slices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each filtered slice as int16 HU. The outermost few millimetres are invalid."""
        rows, columns = slices.shape[1:]
        shape = [fft.next_fast_len(side, real=True) for side in (rows, columns)]
        fine_gains = np.interp(np.arange(0, len(self.gains), 1 / 16), np.arange(len(self.gains)), self.gains)
        gains = fine_gains.astype(np.float32).take(
            (16 * _compute_band_frequencies(shape, self.pixel_mm) + 0.5).astype(np.intp), mode="clip"
        )
        padded = np.empty(shape, np.float32)
        for hu in slices:
            padded[:rows, :columns] = _clip_padding(hu)
            padded[:rows, columns:] = padded[:rows, columns - 1 : columns]
            padded[rows:] = padded[rows - 1]
            transform = fft.rfft2(padded)
            transform *= gains
            yield np.rint(fft.irfft2(transform, shape, overwrite_x=True)[:rows, :columns]).astype(np.int16)


def expand_slice(span: slice, margin: int) -> slice:
    return slice(max(span.start - margin, 0), span.stop + margin)


def _clip_padding(hu: np.ndarray) -> np.ndarray:
    return as_hu(hu).clip(MIN_HU, 32767).astype(np.float32)


def _compute_band_frequencies(shape: list[int], pixel_mm: PixelSize) -> np.ndarray:
    """Return the frequency of each term of a slice's transform, in bands."""
    rows = fft.fftfreq(shape[0], pixel_mm[0] * BAND_WIDTH)
    columns = fft.rfftfreq(shape[1], pixel_mm[1] * BAND_WIDTH)
    return np.sqrt(rows[:, None].astype(np.float32) ** 2 + columns.astype(np.float32) ** 2)


def _compute_spectrum(hu: np.ndarray, pixel_mm: PixelSize) -> np.ndarray:
    """Return the amplitude in each band from the first, scaled so that a sharp edge has the same in all."""
    taper = np.outer(*(np.hanning(side) ** 0.25 for side in hu.shape[1:])).astype(np.float32)
    shape = [fft.next_fast_len(side, real=True) for side in hu.shape[1:]]
    power = np.sum([np.abs(fft.rfft2((plane - plane.mean()) * taper, shape)) ** 2 for plane in hu], 0)
    bands = _compute_band_frequencies(shape, pixel_mm)
    band_indices = np.rint(bands).astype(int).ravel()
    return np.sqrt(np.bincount(band_indices, (power * bands**2 * bands).ravel()) / np.bincount(band_indices).clip(1))[
        1:
    ]
