"""Quick corrections of an outline, on shapes whose right answer is known."""

import numpy as np
import pytest
from dicom_writer import reorient_scan

import lungcad_core as lc
from lungcad_core.nodule.corrections import cut_vessel, grow_mask, shrink_mask, split_mask

VOXELS = pytest.mark.parametrize("voxel_mm", [(0.7, 0.7, 0.7), (1.25, 0.6, 0.6), (2.5, 0.8, 0.8)])


def get_coordinates_mm(voxel_mm):
    return np.ix_(*(np.arange(-round(24 / mm), round(24 / mm) + 1) * mm for mm in voxel_mm))


def create_ball(voxel_mm, radius_mm, left_mm=0.0, stretch=1.0):
    up, back, left = get_coordinates_mm(voxel_mm)
    return up**2 + back**2 + ((left - left_mm) / stretch) ** 2 <= radius_mm**2


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@VOXELS
def test_growing_adds_a_pixel_all_round_and_shrinking_takes_it_back(voxel_mm):
    mask = create_ball(voxel_mm, 5)
    (grown,) = grow_mask(mask, voxel_mm)
    assert grown.any((0, 1)).sum() == mask.any((0, 1)).sum() + 2
    assert compute_dice(shrink_mask(grown, voxel_mm)[0], mask) > 0.98
    with pytest.raises(lc.LungCADError, match="too small"):
        shrink_mask(create_ball(voxel_mm, 0.5), voxel_mm)


@VOXELS
def test_one_vessel_is_cut_off_at_a_time_and_the_nodule_stays_whole(voxel_mm):
    up, back, left = get_coordinates_mm(voxel_mm)
    nodule = create_ball(voxel_mm, 4.5)
    long = (up**2 + back**2 <= 1.7) & (left > 0) & (left < 16)
    short = (up**2 + left**2 <= 1.7) & (back > 0) & (back < 10)
    (once,) = cut_vessel(nodule | long | short, voxel_mm)
    assert not (once & (left > 6.5)).any() and once[short].all()
    (twice,) = cut_vessel(once, voxel_mm)
    assert compute_dice(twice, nodule) > 0.96
    for plain in (twice, create_ball(voxel_mm, 4, stretch=1.4)):
        with pytest.raises(lc.LungCADError, match="Nothing like a vessel"):
            cut_vessel(plain, voxel_mm)


@VOXELS
def test_two_that_touch_are_split_and_one_is_not(voxel_mm):
    large = create_ball(voxel_mm, 6, -4)
    small = create_ball(voxel_mm, 4, 4.5)
    first, second = split_mask(large | small, voxel_mm)
    assert (
        compute_dice(first, large) > 0.93
        and compute_dice(second, small) > 0.85
        and np.array_equal(first ^ second, large | small)
    )
    with pytest.raises(lc.LungCADError, match="no waist"):
        split_mask(create_ball(voxel_mm, 4, stretch=2), voxel_mm)


def test_a_corrected_nodule_is_measured_again_in_any_orientation_and_keeps_the_readers_word():
    mask = create_ball((1, 1, 1), 5, 19)  # It touches the scan's edge.
    upright = lc.Scan.from_array(np.where(mask, 30, -850), (1, 1, 1))
    for scan in (upright, reorient_scan(upright, (1, 2, 0), (True, False, True))):
        nodule = lc.assess_outline(scan, scan.hu > 0).reviewed(type="part-solid", reader_rating=4)
        (grown,) = lc.correct_outline(scan, nodule, "grow")
        assert np.array_equal(scan.to_axial(grown.mask_on(scan)), grow_mask(mask, (1, 1, 1))[0])
        assert grown.volume_mm3 > 1.3 * nodule.volume_mm3 and (grown.type, grown.reader_rating) == ("part-solid", 4)
    with pytest.raises(lc.LungCADError, match="not a correction"):
        lc.correct_outline(scan, nodule, "smooth")
