"""Distribution, densitometry across kernels, and edits of a map. The labels are drawn here, so no network runs."""

import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pytest
from dicom_writer import reorient_scan
from scipy import ndimage

import lungcad_core as lc
from lungcad_core.ild.lesion_exclusion import exclude_lesions
from lungcad_core.ild.region_statistics import RegionCounter
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.morphology import erode_mask
from lungcad_core.patterns import CONSOLIDATION, EMPHYSEMA, GROUND_GLASS, HONEYCOMBING, NORMAL

LEFT_LUNG_LPS = np.array([235.0, 150, 120])


def build_map(scan, labels, lobes, trees=None):
    regions = RegionCounter(scan, labels, lobes, trees).compute_regions(has_lobes=True, has_thirds=True)
    lungs = np.digitize(lobes, [1, 4]).astype(np.uint8)
    return lc.PatternMap(labels, lungs, lobes, regions, (), {}, {"lobes": "user"}, trees=trees)


@pytest.fixture(scope="module")
def drawn_map(phantom):
    """Honeycombing under the pleura of the bases, emphysema deep in the apices, and ground glass all over."""
    height = np.arange(len(phantom.lungs))[:, None, None] * 2.5
    lobes = np.choose(phantom.lungs, [0, 3 - np.digitize(height, [90, 130]), 5 - np.digitize(height, [120])])
    lung = phantom.lungs > 0
    labels = lung * np.uint8(NORMAL)
    labels[~erode_mask(lung, (0, 7, 7), box=True) & (height < 90)] = HONEYCOMBING
    labels[erode_mask(lung, (0, 15, 15), box=True) & (height > 160)] = EMPHYSEMA
    labels[:, ::7] = GROUND_GLASS
    trees = (lung & (phantom.scan.hu > -300)).astype(np.uint8)
    return build_map(phantom.scan, labels * lung * (trees == 0), lobes.astype(np.uint8), trees)


def test_distribution_says_where_each_pattern_lies(drawn_map):
    distribution = drawn_map.to_dict()["distribution"]
    assert {
        name: (entry["axial"], entry["craniocaudal"]) for name, entry in distribution.items() if name != "normal"
    } == {
        "ground_glass": ("even", "even"),
        "consolidation": (None, None),
        "reticular": (None, None),
        "emphysema": ("central", "upper"),
        "honeycombing": ("peripheral", "lower"),
        "fibrosis": ("peripheral", "lower"),
    }
    assert distribution["fibrosis"]["peripheral_percent"] == drawn_map.regions["peel"].fibrosis_percent
    assert "mostly peripheral" in distribution["fibrosis"]["text"] and "lower-zone" in distribution["fibrosis"]["text"]
    assert distribution["reticular"]["text"] == "Reticular: under 1% of the lungs."
    partial_map = replace(drawn_map, regions={name: drawn_map.regions[name] for name in ("lungs", "peel", "core")})
    assert (
        partial_map.distribution["fibrosis"].craniocaudal is None
        and "zon" not in partial_map.distribution["fibrosis"].text
    )


def measure_densitometry(scan, lung):
    return RegionCounter(scan, lung, lung, None).compute_regions(False, False)["lungs"]


def segment_internal_air(scan):
    air = ndimage.gaussian_filter(scan.hu, (0, 2, 2)) < -500
    return np.stack([ndimage.binary_fill_holes(~plane) & plane for plane in air]).astype(np.uint8)


def test_one_acquisition_under_two_kernels_agrees(data):
    sharp, soft = map(lc.load_scan, sorted(data.glob("scans/gapped/LungDx*")))
    sharp, soft = (measure_densitometry(scan, segment_internal_air(scan)) for scan in (sharp, soft))
    assert sharp.laa950_percent - soft.laa950_percent > 10
    assert sharp.normalised_laa950_percent == pytest.approx(soft.normalised_laa950_percent, abs=1)
    assert sharp.normalised_perc15_hu == pytest.approx(soft.normalised_perc15_hu, abs=15)
    assert soft.normalised_perc15_hu == pytest.approx(soft.perc15_hu, abs=2)


def test_sharpening_is_undone_and_emphysema_stays(series):
    hu = series.hu[40:100:8].astype(np.float32).clip(-1024)
    lung = segment_internal_air(lc.Scan.from_array(hu, (*series.pixel_mm, 20)))
    destroyed = (lung > 0) & (hu < -750) & (np.arange(512) < 170)
    hu[destroyed] -= 150
    sharpened = hu + 2 * (hu - ndimage.gaussian_filter(hu, (0, 1.1, 1.1)))
    soft, sharp = (
        measure_densitometry(lc.Scan.from_array(image, (*series.pixel_mm, 20)), lung) for image in (hu, sharpened)
    )
    assert soft.laa950_percent > 10 and sharp.laa950_percent > soft.laa950_percent + 5
    assert soft.normalised_laa950_percent == pytest.approx(soft.laa950_percent, abs=2)
    assert sharp.normalised_laa950_percent == pytest.approx(soft.normalised_laa950_percent, abs=1)


def assert_matches_full_recount(scan, edited):
    expected = build_map(scan, edited.labels, edited.lobes, edited.trees)
    assert np.array_equal(edited.lungs, expected.lungs) and edited.regions.keys() == expected.regions.keys()
    for name, region in expected.regions.items():
        for key, value in asdict(region).items():
            assert getattr(edited.regions[name], key) == pytest.approx(value, abs=1 if "normalised" in key else 1e-9)


def test_a_brush_takes_lung_away_moves_a_boundary_and_is_undone(phantom, drawn_map):
    editor = lc.MapEditor(phantom.scan, drawn_map)
    before = drawn_map.labels.copy()
    box = editor.paint([LEFT_LUNG_LPS], 10)
    erased = editor.result()
    assert np.count_nonzero(drawn_map.lobes[box] != erased.lobes[box]) * 0.8**2 * 2.5 == pytest.approx(4189, rel=0.05)
    assert drawn_map.regions["left"].volume_ml - erased.regions["left"].volume_ml == pytest.approx(4, abs=0.5)
    assert erased.regions["right"] == drawn_map.regions["right"] and "by hand" in erased.notes[-1]

    editor.paint([LEFT_LUNG_LPS + np.array([0, 30, 0]), LEFT_LUNG_LPS - np.array([150, -30, 0])], 8, "LLL")
    moved = editor.result()
    assert moved.regions["LLL"].volume_ml > erased.regions["LLL"].volume_ml + 1
    assert [moved.regions[side] for side in ("right", "left")] == [erased.regions[side] for side in ("right", "left")]
    assert_matches_full_recount(phantom.scan, moved)

    assert (
        editor.paint([LEFT_LUNG_LPS + 900], 8) is None and editor.undo() and editor.result().regions == erased.regions
    )
    assert editor.undo() and not editor.undo() and np.array_equal(editor.labels, before)
    assert np.array_equal(drawn_map.labels, before)


def test_edited_zones_move_the_thirds_and_cannot_add_or_empty_the_lung(phantom, drawn_map):
    zones = drawn_map.lobes.copy()
    zones[60:] = 0
    assert_matches_full_recount(phantom.scan, lc.edit_map(phantom.scan, drawn_map, zones))
    editor = lc.MapEditor(phantom.scan, drawn_map)
    for invalid_zones, message in (
        (np.ones_like(zones), "Lung was added"),
        (0 * zones, "no lung"),
        (zones + 3, "0 to 5"),
    ):
        with pytest.raises(lc.LungCADError, match=message):
            editor.set_zones(invalid_zones)
    assert np.array_equal(editor.zones, drawn_map.lobes) and not editor.can_undo


def test_repainting_changes_only_parenchyma_and_shares_the_undo_stack(phantom, drawn_map):
    editor = lc.MapEditor(phantom.scan, drawn_map)
    box = editor.paint_pattern([LEFT_LUNG_LPS, LEFT_LUNG_LPS + np.array([70, 0, 0])], 10, "reticular")
    repainted = editor.result()
    changed = repainted.labels != drawn_map.labels
    assert np.array_equal(changed, repainted.repainted) and changed.sum() == changed[box].sum()
    assert drawn_map.labels[changed].all() and np.array_equal(repainted.lobes, drawn_map.lobes)
    assert repainted.regions["left"].ml["reticular"] == pytest.approx(changed.sum() * 0.8**2 * 2.5 / 1000)
    assert repainted.notes == ("The pattern map was repainted by hand.",) and "edited" not in repainted.anatomy
    assert editor.paint_pattern([LEFT_LUNG_LPS], 5, "reticular") is None

    editor.paint_pattern([LEFT_LUNG_LPS], 25, "consolidation")
    assert not editor.labels[drawn_map.trees > 0].any() and not editor.labels[drawn_map.lungs == 0].any()
    editor.paint([LEFT_LUNG_LPS], 6)
    assert not editor.repainted[editor.zones == 0].any()
    assert editor.undo() and editor.undo() and editor.result().regions == repainted.regions
    assert editor.undo() and editor.result() is drawn_map and not editor.repainted.any()
    with pytest.raises(lc.LungCADError, match="no pattern 'fibrosis'"):
        editor.paint_pattern([LEFT_LUNG_LPS], 5, "fibrosis")


@pytest.mark.parametrize("slices", [slice(None, None, 2), slice(48, 49)], ids=["reoriented volume", "one slice"])
def test_lesions_and_their_rims_leave_the_shares(phantom, drawn_map, slices):
    axial = replace(phantom.scan, hu=phantom.scan.hu[slices], origins_lps=phantom.scan.origins_lps[slices])
    is_volume = len(axial.hu) > 1
    scan = reorient_scan(axial, (1, 2, 0), (True, False, True)) if is_volume else axial
    heights_mm = axial.positions_mm[:, None, None]
    rows, columns = np.ogrid[:300, :400]
    distance_mm = np.sqrt((heights_mm - 120) ** 2 + (0.8 * rows - 150) ** 2 + (0.8 * columns - 265) ** 2)
    lobes = drawn_map.lobes[slices]
    labels = np.where(distance_mm < 14, np.uint8(CONSOLIDATION), np.uint8(NORMAL)) * (lobes > 0)

    def count_regions(axial_labels):
        counter = RegionCounter(scan, scan.from_axial(axial_labels), scan.from_axial(lobes), None)
        return counter.compute_regions(has_lobes=True, has_thirds=is_volume)

    pattern_map = lc.PatternMap(
        *map(scan.from_axial, (labels, drawn_map.lungs[slices], lobes)), count_regions(labels), (), {}, {}
    )
    masks = [scan.from_axial(distance_mm < radius_mm) for radius_mm in (8, 13)]
    lesions = [(box := find_bounding_box(mask), mask[box]) for mask in masks]
    excluded = exclude_lesions(scan, pattern_map, lesions)
    rendered = scan.to_axial(excluded.render_labels())
    assert excluded.percent["consolidation"] < 0.1 * pattern_map.percent["consolidation"]
    assert not rendered[distance_mm < 13].any() and rendered[labels == NORMAL].all()
    for name, expected in count_regions(rendered).items():
        assert excluded.regions[name].percent == pytest.approx(expected.percent, abs=1e-6), name
        assert excluded.regions[name].ml == pytest.approx(expected.ml, abs=1e-6), name
    assert [entry.to_dict()["excluded_lesion_count"] for entry in (pattern_map, excluded)] == [None, 2]


def test_showing_and_editing_a_map_does_not_import_torch():
    modules = ", ".join(
        f"lungcad_core.ild.{name}" for name in ("change", "editing", "lesion_exclusion", "pattern_text")
    )
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
