"""A nodule's solid part at a standard sharpness, so that the kernel and the noise do not change its size."""

import math

import numpy as np

from lungcad_core.imaging.resampling.soft_kernel import SoftKernel, expand_slice
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.measurement.axes import SOLID_ABOVE_HU
from lungcad_core.nodule.segmentation.outline import Outline

FILTER_MARGIN_MM = 10
"""Holds the filter's invalid border."""


def segment_dense_voxels(axial: Scan, outline: Outline) -> np.ndarray:
    """Return the voxels of `outline.mask` that would be above SOLID_ABOVE_HU under a soft kernel."""
    slices, *spans = outline.box
    crop = [
        expand_slice(span, math.ceil(FILTER_MARGIN_MM / pixel_mm))
        for span, pixel_mm in zip(spans, axial.pixel_mm, strict=True)
    ]
    inner = [slice(span.start - outer.start, span.stop - outer.start) for span, outer in zip(spans, crop, strict=True)]
    filtered_slices = SoftKernel.measure(axial, outline.box).apply(axial.hu[slices, *crop])
    return outline.mask & np.stack([hu[*inner] > SOLID_ABOVE_HU for hu in filtered_slices])
