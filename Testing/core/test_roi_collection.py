"""Placing ROIs, and what the file keeps and refuses."""

import hashlib
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import roi_examples
from roi_examples import CENTRE_LPS, add_rois, create_small_scan

import lungcad_core as lc
from lungcad_core.anatomy.names import LOBES
from lungcad_core.annotation.flags import find_flags
from lungcad_core.annotation.placement import RoiCropper
from lungcad_core.ild.rois import cut_roi

collection = roi_examples.collection


def test_an_roi_keeps_its_pixels_and_acquisition_and_nothing_of_the_patient(collection, series):
    point = series.point_at([70, 300, 150])
    roi_id = collection.add(series, point, lobe="right lower")
    for reader in "AB":
        collection.label(roi_id, reader, "normal")
    with lc.RoiCollection.open(collection.path) as reopened_collection:
        (roi,) = reopened_collection.rois()
        training = reopened_collection.training_set()
    assert (roi.id, roi.lobe, roi.thickness_mm) == (roi_id, "RLL", 2.5)
    assert (roi.scanner, roi.kernel) == (series.details.scanner, series.details.kernel) != ("", "")
    assert np.allclose(roi.point_lps, point) and np.allclose(training.pixel_mm, series.pixel_mm)
    assert np.array_equal(training.hu[0], series.hu[70, 285:315, 135:165])
    assert np.array_equal(training.context[0], cut_roi(series, point))
    content = collection.path.read_bytes()
    identity = series.details.patient_id
    (key,) = collection.path.parent.glob("*.key")
    unkeyed = hashlib.sha256(identity.casefold().encode()).hexdigest()[:16]
    for secret in (identity, series.series_uid, series.details.files[0].parent.name, unkeyed, key.read_text()):
        assert secret.encode() not in content


@pytest.mark.parametrize("side", [30, 31, 61])
def test_a_crop_is_a_scan(collection, side):
    hu = np.random.default_rng(0).integers(-950, -700, (side, side))
    scan = lc.Scan.from_array(hu, (0.7, 0.7, 1))
    collection.add(scan, scan.point_at([0, side // 2, side // 2]), lobe="RUL")
    first = side // 2 - 15
    assert np.array_equal(
        collection.build_roi_set(collection.rois(), ["normal"]).hu[0], hu[first : first + 30, first : first + 30]
    )
    with pytest.raises(lc.LungCADError, match="edge"):
        collection.add(scan, (1, 1, 0), lobe="LUL")


def test_a_scan_in_another_orientation_finds_its_rois(collection, phantom):
    roi_id = collection.add(phantom.scan, (80, 120, 100), "RLL")
    flip = np.diag([1.0, -1, -1, 1])
    flip[1:3, 3] = np.subtract(phantom.scan.hu.shape[1::-1], 1)
    flipped = lc.Scan.from_affine(phantom.scan.hu[::-1, ::-1], phantom.scan.ijk_to_lps @ flip)
    assert [roi.id for roi in collection.rois(flipped)] == [roi_id] == [collection.add(flipped, (80, 120, 100), "RLL")]
    assert collection.rois(create_small_scan(0)) == []


def test_scans_share_a_pseudonym_by_tag_or_by_the_users_code(collection):
    scans = [
        create_small_scan(0, patient_id="X1"),
        create_small_scan(1, patient_id="X1"),
        *map(create_small_scan, (2, 3, 4)),
    ]
    for scan in scans:
        collection.add(scan, CENTRE_LPS, "RUL")
    assert len({roi.patient for roi in collection.rois()}) == 4
    collection.describe(scans[2], patient=" x1", scanner="Old  scanner")
    collection.describe(replace(scans[3], details=scans[0].details))  # the same pixels, now with their tags
    collection.add(replace(scans[0], details=scans[4].details), CENTRE_LPS, "LUL")  # and without them
    first, *others = collection.rois()
    assert [roi.patient == first.patient for roi in others] == [True, True, True, False, True]
    assert others[1].scanner == "Old scanner"


def test_only_a_new_scan_needs_the_key(collection, tmp_path):
    (roi_id,) = add_rois(collection, 1)
    (tmp_path / "elsewhere").mkdir()
    with lc.RoiCollection.open(shutil.copy(collection.path, tmp_path / "elsewhere/renamed.lungcad")) as moved:
        moved.label(roi_id, "A", "normal")
        moved.add(create_small_scan(0), (30, 30, 0), "LUL")
        with pytest.raises(lc.LungCADError, match=r"key file lungcad-\w+\.key"):
            moved.add(create_small_scan(1), CENTRE_LPS, "RUL")
        assert len(moved.rois()) == 2 and not list(moved.path.parent.glob("*.key"))
        shutil.copy(next(tmp_path.glob("*.key")), moved.path.parent)
        moved.add(create_small_scan(1), CENTRE_LPS, "RUL")
        add_rois(collection, 1, first_seed=1)
        assert moved.rois()[-1].patient == collection.rois()[-1].patient


def test_one_roi_per_lobe_until_the_rule_is_relaxed(collection):
    scan = create_small_scan(0)
    collection.add(scan, CENTRE_LPS, "RUL")
    other = collection.add(scan, (20, 20, 0), "RML")
    with pytest.raises(lc.LungCADError, match="RUL already"):
        collection.add(scan, (70, 70, 0), "RUL")
    with pytest.raises(lc.LungCADError, match="RUL already"):
        collection.set_lobe(other, "RUL")
    collection.one_per_lobe = False
    collection.add(scan, (70, 70, 0), "RUL")
    assert [roi.lobe for roi in collection.rois()] == ["RUL", "RML", "RUL"]


def test_moving_voids_labels_and_removing_frees_the_lobe(collection):
    scan = create_small_scan(0)
    roi_id = collection.add(scan, CENTRE_LPS, "RUL")
    stale_roi = collection.roi(roi_id)
    collection.label(roi_id, "A", "normal")
    assert collection.labels("A")
    collection.move(roi_id, RoiCropper(scan).create_placement((30, 30, 0), "RUL"))
    collection.label(stale_roi, "B", "normal")  # B's screen still showed the old position
    assert (collection.labels("A"), collection.labels("B"), len(collection.history())) == ({}, {}, 2)
    assert np.array_equal(collection.context(roi_id), cut_roi(scan, (30, 30, 0)))
    collection.remove(roi_id)
    assert (
        collection.add(scan, CENTRE_LPS, "RUL") != roi_id and len(collection.rois()) == 1 and not collection.labels("A")
    )
    with pytest.raises(lc.LungCADError, match="no ROI"):
        collection.label(roi_id, "A", "normal")


def test_a_failed_transaction_leaves_nothing(collection):
    with pytest.raises(lc.LungCADError), collection.transaction():
        collection.label(add_rois(collection, 1)[0], "A", "normal")
        assert len(collection.labels("A")) == 1
        collection.label("nothing", "A", "normal")
    (roi_id,) = add_rois(collection, 1, first_seed=1)
    assert [roi.id for roi in collection.rois()] == [roi_id] and not collection.history()


@pytest.mark.parametrize("create", [False, True])
@pytest.mark.parametrize(("kind", "message"), [("newer", "newer"), ("sqlite", "not a LungCAD"), ("text", "not a Lung")])
def test_a_newer_or_foreign_file_is_refused_untouched(collection, tmp_path, kind, message, create):
    path = tmp_path / "other/file.lungcad"
    path.parent.mkdir()
    if kind == "text":
        path.write_text("roi,pattern\n" * 100)
    else:
        with closing(sqlite3.connect(shutil.copy(collection.path, path) if kind == "newer" else path)) as connection:
            connection.execute("PRAGMA user_version = 3" if kind == "newer" else "CREATE TABLE notes (text)")
    original_bytes = path.read_bytes()
    for operation in (lambda: lc.RoiCollection.open(path, create=create), lambda: collection.merge(path)):
        with pytest.raises(lc.LungCADError, match=message):
            operation()
    assert path.read_bytes() == original_bytes and list(path.parent.iterdir()) == [path]


def test_a_missing_or_cut_off_file_is_named(collection, tmp_path):
    with pytest.raises(lc.LungCADError, match="no ROI collection"):
        lc.RoiCollection.open(tmp_path / "typo.lungcad")
    add_rois(collection, 5)
    (tmp_path / "cut.lungcad").write_bytes(collection.path.read_bytes()[:60_000])
    with pytest.raises(lc.LungCADError, match="damaged"):
        lc.RoiCollection.open(tmp_path / "cut.lungcad").rois()


def test_a_damaged_file_is_refused_or_read_correctly_and_never_merged_in(collection, tmp_path):
    def read_content(path):
        with lc.RoiCollection.open(path) as opened_collection:
            return (
                opened_collection.list_readings(),
                opened_collection.history(),
                opened_collection.training_set().context.tobytes(),
            )

    def read_merged_content(path):
        with lc.RoiCollection.open(tmp_path / "merged.lungcad", create=True) as target:
            target.merge(path)
        return read_content(target.path)

    for roi_id in add_rois(collection, 2):
        collection.adjudicate(roi_id, "A", "emphysema")
    intact_bytes = collection.path.read_bytes()
    expected_content = read_content(collection.path)
    path = tmp_path / "damaged.lungcad"
    zeroed_sectors = [
        intact_bytes[:offset] + bytes(512) + intact_bytes[offset + 512 :] for offset in range(0, len(intact_bytes), 512)
    ]
    corrupted_words = [intact_bytes.replace(word, word[:-1] + b"\xff") for word in (b"emphysema", b"CREATE")]
    refusal_count = 0
    for damaged in (*zeroed_sectors, *corrupted_words, intact_bytes.replace(b"emphysema", b"reticular")):
        path.write_bytes(damaged)
        for read in (read_content, read_merged_content):
            try:
                assert read(path) == expected_content
            except lc.LungCADError:
                refusal_count += 1
        (tmp_path / "merged.lungcad").unlink()
    assert refusal_count > len(zeroed_sectors) / 2


def test_the_file_itself_refuses_to_change_history(collection):
    collection.label(add_rois(collection, 1)[0], "A", "normal")
    with closing(sqlite3.connect(collection.path)) as connection, pytest.raises(sqlite3.IntegrityError):
        connection.execute("UPDATE answers SET value = 'emphysema'")


def test_flags_name_pleura_vessels_airways_and_dense_tissue():
    rows, columns = np.mgrid[:96, :96]
    distance_mm = 0.7 * np.hypot(rows - 48, columns - 48)
    lung = np.random.default_rng(0).normal(-860, 40, (96, 96))
    images_by_flags = {
        (): np.where(distance_mm < 1, 40, lung),
        ("vessel",): np.where(distance_mm < 3, 40, lung),
        ("pleura",): np.where(columns > 58, 40, lung),
    }
    assert [find_flags(hu, (0.7, 0.7)) for hu in images_by_flags.values()] == list(images_by_flags)
    consolidation = images_by_flags["pleura",]
    assert find_flags(consolidation, (0.7, 0.7), lung=columns < 90) == ("dense",)
    assert find_flags(consolidation, (0.7, 0.7), lung=columns < 20) == ("outside",)

    # With trees, a ring is an airway and a dense spot a vessel only where the anatomy says so.
    ring = np.select([distance_mm < 2.5, distance_mm < 4], [-1000, -200], lung)
    spot = images_by_flags["vessel",]
    all_lung = rows >= 0
    assert find_flags(ring, (0.7, 0.7)) == find_flags(ring, (0.7, 0.7), all_lung, 0 * rows) == ()
    assert find_flags(ring, (0.7, 0.7), distance_mm >= 2.5, 2 * (distance_mm < 2.5)) == ("airway",)
    assert find_flags(spot, (0.7, 0.7), all_lung, 0 * rows) == ("dense",)
    assert find_flags(spot, (0.7, 0.7), all_lung, 1 * (distance_mm < 3)) == ("vessel",)


def test_lobes_are_estimated_and_rois_proposed_on_a_real_scan(collection, series):
    rois = [collection.roi(roi_id) for roi_id in collection.propose(series)]
    assert [(roi.lobe, roi.flags) for roi in rois] == [(lobe, ()) for lobe in LOBES]
    anatomy = collection.find_anatomy(series)
    for value, roi in enumerate(rois, 1):
        plane, top, left = roi.corner
        assert (series.to_axial(anatomy.lobes)[plane, top : top + 30, left : left + 30] == value).all()
        collection.remove(roi.id)
        assert collection.roi(collection.add(series, roi.point_lps)).lobe == roi.lobe
    plane, row, _ = rois[0].corner
    edge_column = np.flatnonzero(series.to_axial(anatomy.lungs)[plane, row + 15])[0]
    edge_point = series.axial.point_at([plane, row + 15, edge_column])
    assert "pleura" in collection.roi(collection.add(series, edge_point, lobe="", anatomy=anatomy)).flags


def test_rois_can_be_grouped_by_scanner_site_and_kernel(collection):
    scans = [create_small_scan(seed, scanner="GE LightSpeed", kernel="BONE", site="St Mary") for seed in range(3)]
    for scan in (*scans, create_small_scan(3, scanner="ADAC Pinnacle3")):
        collection.adjudicate(collection.add(scan, CENTRE_LPS, "RUL"), "A", "normal")
    collection.describe(scans[2], site="North")
    training_set = collection.training_set()
    first_site, *other_sites = training_set.get_groups("site")
    assert other_sites == [first_site, "North", "Unknown site"] and b"Mary" not in collection.path.read_bytes()
    assert training_set.get_groups("scanner").tolist() == ["GE LightSpeed"] * 3 + ["Unknown scanner"]
    assert training_set.get_groups("kernel").tolist() == ["BONE"] * 3 + ["Unknown kernel"]
