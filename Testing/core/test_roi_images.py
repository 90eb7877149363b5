"""An ROI's pixel size, neighbouring slices and locator, and the migration of older collections."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import roi_examples
from PIL import Image, ImageDraw, ImageFont
from released_files import ROOT
from roi_examples import CENTRE_LPS, create_small_scan

import lungcad_core as lc
from lungcad_core.ild.rois import cut_roi

collection = roi_examples.collection


@pytest.mark.parametrize(
    ("step_mm", "plane", "expected_offsets"),
    [(2.5, 5, [-3, -2, -1, 1, 2, 3]), (1.0, 2, [-2, 2, 4, 6]), (10.0, 11, [-3, -2, -1])],
)
def test_a_readers_copy_has_the_neighbouring_slices(collection, tmp_path, step_mm, plane, expected_offsets):
    scan = lc.Scan.from_array(create_small_scan(0, slice_count=12).hu, (0.7, 0.7, step_mm))
    roi_id = collection.add(scan, scan.point_at([plane, 60, 70]), "RUL")
    with lc.RoiCollection.open(collection.copy_for("A", tmp_path / "copy.lungcad")) as copy:
        surroundings = copy.load_surroundings(roi_id)
    assert surroundings.offsets_mm == pytest.approx(step_mm * np.array(expected_offsets))
    assert np.array_equal(surroundings.contexts, scan.hu[plane + np.array(expected_offsets), 12:108, 22:118])
    assert surroundings.locator_box == pytest.approx(np.array([55, 45, 85, 75]) / 128)


def draw_text_mask(shape, position, size):
    image = Image.new("L", shape[::-1])
    ImageDraw.Draw(image).text(position, "DOE JANE 1950", 255, ImageFont.load_default(size))
    return np.array(image) / 255


@pytest.mark.parametrize("location", ["on the lung", "beside the body"])
def test_burned_in_text_reaches_no_stored_image(collection, series, location):
    clean_scan = replace(series, hu=series.hu[67:74], origins_lps=series.origins_lps[67:74])
    if location == "on the lung":
        row = 300
        column = 150
        opacity = draw_text_mask((512, 512), (column - 45, row - 40), 16) > 0.5
    else:  # Anti-aliased text, next to an ROI in the chest wall.
        column = 256
        row = np.flatnonzero(series.hu[70, :, column] > -100)[0] + 12
        opacity = draw_text_mask((512, 512), (column - 45, row - 45), 16)
    stamped_scan = replace(clean_scan, hu=(clean_scan.hu * (1 - opacity) + 2000 * opacity).astype(np.int16))
    point = clean_scan.point_at([3, row, column])
    assert (cut_roi(stamped_scan, point) > cut_roi(clean_scan, point) + 1000).sum() > 100
    clean_id, stamped_id = (collection.add(scan, point, "") for scan in (clean_scan, stamped_scan))
    clean_images, stamped_images = map(collection.load_surroundings, (clean_id, stamped_id))
    assert (collection.context(stamped_id) - collection.context(clean_id)).max() < 300
    assert (stamped_images.contexts - clean_images.contexts).max() < 300
    assert (np.abs(stamped_images.locator - clean_images.locator) > 300).sum() < 5
    if location == "on the lung":
        assert np.array_equal(collection.context(clean_id), cut_roi(clean_scan, point))
        left, top, right, bottom = (128 * clean_images.locator_box).round().astype(int)
        assert np.median(clean_images.locator[top:bottom, left:right]) < -700 < np.median(clean_images.locator[64])


def create_wave_scan(pixel_mm):
    """Return the same smooth pattern, 100 mm wide, at any pixel size. (50, 50) is a pixel corner."""
    positions_mm = (np.arange(round(100 / pixel_mm)) + 0.5) * pixel_mm
    return lc.Scan.from_array(
        -800 + 100 * np.sin(positions_mm / 3) * np.cos(positions_mm / 4)[:, None], (pixel_mm,) * 3
    )


def test_a_fixed_pixel_size_gives_all_scanners_the_same_scale(collection, tmp_path, lungcad):
    scans = [create_wave_scan(pixel_mm) for pixel_mm in (0.4, 1.0)]
    fixed_path = tmp_path / "fixed.lungcad"
    assert "0.7 mm" in lungcad("rois", "configure", fixed_path, "--pixel-size", "0.7")
    with lc.RoiCollection.open(fixed_path) as fixed:
        for target in (collection, fixed):
            for scan in scans:
                target.adjudicate(target.add(scan, (50, 50, 0), "RUL"), "A", "normal")
        training_set = fixed.training_set()
        assert training_set.fixed_pixel_mm == 0.7 and np.abs(np.diff(training_set.context, axis=0)).max() < 4
        assert np.ptp(training_set.hu) > 150 and not fixed.has_mixed_scales
        with pytest.raises(lc.LungCADError, match="21 mm here would run over"):
            fixed.add(scans[0], (7, 50, 0), "LUL")
    assert lungcad("rois", "list", collection.path, "--json")["roi_size_mm"] == [12, 30]
    assert "12 to 30 mm wide. A model may learn" in lungcad("rois", "list", collection.path, "--counts")
    assert "new collection" in lungcad("rois", "configure", collection.path, "--pixel-size", "0.7", fails=True)
    assert "0.3 to 1.5 mm" in lungcad("rois", "configure", fixed_path, "--pixel-size", "7", fails=True)
    assert "same pixel size" in lungcad("rois", "merge", collection.path, fixed_path, fails=True)
    lungcad("rois", "merge", tmp_path / "new.lungcad", fixed_path)
    assert lungcad("rois", "configure", tmp_path / "new.lungcad", "--json")["fixed_pixel_mm"] == 0.7


def read_format_version(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


@pytest.mark.parametrize("release_directory", ["", "0.2.0"])
@pytest.mark.parametrize("trigger", ["add", "merge", "describe"])
def test_a_released_collection_is_migrated_by_the_first_new_image(tmp_path, lungcad, release_directory, trigger):
    directory = ROOT / "Testing/released" / release_directory
    for path in (directory / "site.lungcad", *directory.glob("*.key")):
        shutil.copy(path, tmp_path)
    with lc.RoiCollection.open(tmp_path / "site.lungcad") as collection:
        old_rois = collection.rois()
        collection.label(old_rois[0], "New reader", "normal")
        old_readings = collection.list_readings()
        assert read_format_version(collection.path) == 1 and collection.load_surroundings(old_rois[0]) is None
        if trigger == "add":
            new_roi = collection.add(create_small_scan(0), CENTRE_LPS, "RUL")
        elif trigger == "merge":
            with lc.RoiCollection.open(collection.copy_for("A", tmp_path / "copy.lungcad")) as copy:
                new_roi = copy.add(create_small_scan(0), CENTRE_LPS, "RUL")
            collection.merge(copy.path)
        else:
            assert lungcad("rois", "describe", collection.path, directory / "scan.nrrd", "--json")["completed_rois"]
            new_roi = collection.rois(lc.load_scan(directory / "scan.nrrd"))[0]
        assert read_format_version(collection.path) == 2 and collection.load_surroundings(new_roi)
    with lc.RoiCollection.open(tmp_path / "site.lungcad") as collection:
        assert collection.list_readings()[: len(old_rois)] == old_readings
        assert "not recorded whether they were proposed" in collection.training_set().describe_selection()
        collection.merge(directory / "copy.lungcad")
