"""The morphology functions equal scipy's for any shape, radius and border."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from lungcad_core.imaging import morphology

axis_lengths_and_radii = st.lists(
    st.tuples(st.integers(1, 14), st.sampled_from([0, 0.7, 1, 1.5, 2.3, 4])), min_size=1, max_size=3
)


def build_footprint(radii, box):
    offsets = np.ix_(*(np.arange(-int(radius), int(radius) + 1) for radius in radii))
    return box | (sum((offset / (radius or 1)) ** 2 for offset, radius in zip(offsets, radii, strict=True)) <= 1)


@settings(max_examples=100)
@given(axis_lengths_and_radii, st.booleans(), st.booleans())
def test_dilation_and_erosion_equal_scipy(axes, box, border_value):
    shape, radii = zip(*axes, strict=True)
    image = np.random.default_rng(0).normal(size=shape)
    footprint = build_footprint(radii, box)
    sparse_mask = image > 1.5
    expected_dilation = ndimage.maximum_filter(sparse_mask, footprint=footprint, mode="constant")
    expected_erosion = ndimage.minimum_filter(~sparse_mask, footprint=footprint, mode="constant", cval=border_value)
    assert np.array_equal(morphology.dilate_mask(sparse_mask, radii, box), expected_dilation)
    assert np.array_equal(morphology.erode_mask(~sparse_mask, radii, box, border_value), expected_erosion)
    expected_maximum = ndimage.maximum_filter(image, footprint=footprint, mode="nearest")
    assert np.array_equal(morphology.dilate_image(image, radii, box), expected_maximum)
    assert np.array_equal(morphology.erode_image(-image, radii, box), -expected_maximum)


def test_opening_removes_thin_parts_and_closing_fills_thin_gaps():
    mask = np.zeros((12, 12), bool)
    mask[2:9, 2:9] = True
    with_spur = mask.copy()
    with_spur[5, 9:] = True
    with_gap = mask.copy()
    with_gap[5] = False
    assert np.array_equal(morphology.open_mask(with_spur, 1, box=True), mask)
    assert np.array_equal(morphology.close_mask(with_gap, 1, box=True), mask)
    with pytest.raises(ValueError, match="radius"):
        morphology.dilate_mask(mask, -1)


def test_component_filters():
    labels = np.array([[0, 0, 0, 0, 0, 0], [1, 1, 1, 0, 3, 0], [0, 0, 0, 0, 0, 2], [4, 4, 4, 0, 0, 2]])
    mask = labels > 0
    assert np.array_equal(morphology.keep_largest_component(mask), labels == 1)
    assert np.array_equal(morphology.keep_largest_component(mask, weights=labels == 3), labels == 3)
    assert np.array_equal(morphology.keep_largest_component(mask, 2, labels == 3), np.isin(labels, (2, 3)))
    assert not morphology.keep_largest_component(mask, weights=~mask).any()
    assert not morphology.keep_largest_component(labels > 4).any()
    assert np.array_equal(morphology.remove_small_components(mask, min_size=2), np.isin(labels, (1, 2, 4)))
    assert np.array_equal(morphology.remove_small_components(mask, min_fraction=0.9), np.isin(labels, (1, 4)))
    assert morphology.fill_spans(mask, 1)[:2].tolist() == [[False] * 6, [True] * 5 + [False]]
