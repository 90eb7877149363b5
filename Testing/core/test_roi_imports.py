"""Tables that are imported again, or late, and exports that would replace the user's work."""

import csv
import sqlite3
import stat
import sys

import pytest
import roi_examples
from roi_examples import CENTRE_LPS, create_small_scan, get_collection_state

import lungcad_core as lc
from lungcad_core.annotation.exporting import export_collection
from lungcad_core.annotation.importing import import_file
from lungcad_core.annotation.placement import RoiCropper

collection = roi_examples.collection

SCAN = create_small_scan(0)
TABLE = "L,P,S,lobe,reader,pattern,patient,scanner\n45,45,0,RUL,A,normal,P1,Old\n"


@pytest.fixture
def import_table(collection, tmp_path):
    def run_import(text, **options):
        (tmp_path / "table.csv").write_text(text)
        return import_file(collection, tmp_path / "table.csv", SCAN, **options)

    return run_import


def move_roi(collection, roi):
    collection.move(roi.id, RoiCropper(SCAN).create_placement((45.7, 45, 0), "RUL"))


CORRECTIONS = {
    "label": lambda collection, roi: collection.label(roi, "a", "emphysema"),
    "undo": lambda collection, roi: collection.undo(collection.history()[0].id),
    "lobe": lambda collection, roi: collection.set_lobe(roi.id, "RML"),
    "move": move_roi,
    "remove": lambda collection, roi: collection.remove(roi.id),
    "patient": lambda collection, roi: collection.describe(SCAN, patient="P2"),
    "scanner": lambda collection, roi: collection.describe(SCAN, scanner="New"),
}


@pytest.mark.parametrize("correction", CORRECTIONS)
def test_importing_again_undoes_no_correction(collection, import_table, correction):
    import_table(TABLE)
    CORRECTIONS[correction](collection, collection.rois()[0])
    corrected_state = get_collection_state(collection)
    result = import_table(TABLE)
    assert get_collection_state(collection) == corrected_state and (result.rois, result.labels) == (0, 0)
    assert "Line 2" in result.notes[0] and "--overwrite" in result.notes[0]


@pytest.mark.parametrize("correction", sorted(CORRECTIONS.keys() - {"move"}))
def test_a_table_overrides_corrections_with_overwrite(collection, import_table, correction):
    import_table(TABLE)
    (before,) = collection.rois()
    CORRECTIONS[correction](collection, before)
    assert not import_table(TABLE, overwrite=True).notes
    (after,) = collection.rois()
    assert after[1:-1] == before[1:-1] and collection.labels("A") == {after.id: "normal"}


def test_a_corrected_table_corrects_the_collection(collection, import_table):
    import_table(TABLE)
    assert not import_table(TABLE.replace("RUL", "RML").replace("normal", "reticular").replace("Old", "New")).notes
    (roi,) = collection.rois()
    assert (roi.lobe, roi.scanner, collection.labels("A")) == ("RML", "New", {roi.id: "reticular"})
    with pytest.raises(lc.LungCADError, match="line 3: it contradicts line 2"):
        import_table(TABLE + "45,45,0,RLL,B,normal\n")


@pytest.mark.parametrize("agreed", [False, True])
def test_a_consensus_that_was_reopened_is_not_settled_by_the_old_table(collection, import_table, agreed):
    roi = collection.add(SCAN, CENTRE_LPS, "RUL")
    for reader in "AB" if agreed else "":
        collection.label(roi, reader, "normal")
    import_table(TABLE, as_consensus=True)
    collection.label(roi, "C", "emphysema")
    assert import_table(TABLE, as_consensus=True).notes and not collection.consensus()


def fill_in_answers(path, columns=None):
    """An exported table, with the answer of a new reader on every line."""
    with path.open(encoding="utf-8-sig") as file:
        rows = [row | {"reader": "B", "pattern": "reticular"} for row in csv.DictReader(file)]
    columns = columns or list(rows[0])
    return "\n".join(",".join(line) for line in [columns, *([row[name] for name in columns] for row in rows)])


@pytest.mark.parametrize("name", ["rois.csv", "labels.csv"])
@pytest.mark.parametrize("columns", [None, ["roi", "reader", "pattern"]])
@pytest.mark.parametrize("change", ["move", "remove"])
def test_labels_go_only_to_rois_that_have_not_moved_since_the_export(
    collection, import_table, tmp_path, name, columns, change
):
    import_table(TABLE + "30,30,0,LUL,A,normal\n")
    changed_roi, unchanged_roi = sorted(collection.rois(), key=lambda roi: roi.lobe, reverse=True)
    export_collection(collection, tmp_path / "out")
    CORRECTIONS[change](collection, changed_roi)
    assert "Line 2" in import_table(fill_in_answers(tmp_path / "out" / name, columns)).notes[0]
    assert collection.labels("B") == {unchanged_roi.id: "reticular"}


def test_a_moved_roi_takes_labels_from_a_later_export(collection, import_table, tmp_path):
    import_table(TABLE)
    move_roi(collection, collection.rois()[0])
    export_collection(collection, tmp_path / "out")
    assert import_table(fill_in_answers(tmp_path / "out/rois.csv")).labels == 1


def test_an_export_replaces_only_its_own_untouched_files(collection, import_table, tmp_path, lungcad):
    import_table(TABLE)
    command = ("rois", "export", collection.path, "--out", tmp_path / "out")
    table = tmp_path / "out/rois.csv"
    lungcad(*command)
    collection.label(collection.rois()[0], "B", "normal")
    lungcad(*command)
    table.write_text(edited_text := fill_in_answers(table))
    assert "agreed" in edited_text and "rois.csv" in lungcad(*command, fails=True) and table.read_text() == edited_text
    lungcad(*command, "--overwrite")
    assert "reticular" not in table.read_text()


@pytest.mark.parametrize(
    ("name", "lobe", "pattern"),
    [
        ("RUL ground glass-2", "RUL", "ground_glass"),
        ("Emphysema_1, left lower lobe", "", None),
        ("emphysema (left lower lobe) 3", "LLL", "emphysema"),
        ("emphysema?", "", None),
        ("?RUL", "", None),
        ("0% emphysema", "", None),
        ("emphysema=0", "", None),
        ("-emphysema", "", None),
        ("L1-L2-L3", "", None),
        ("R-U-L", "", None),
    ],
)
def test_a_points_name_counts_only_if_it_says_nothing_else(collection, import_table, name, lobe, pattern):
    import_table(f'label,l,p,s,defined\n"{name}",45,45,0,1', reader="A")
    (roi,) = collection.rois()
    assert (roi.lobe, collection.labels("A").get(roi.id)) == (lobe, pattern)


def test_a_points_name_does_not_fill_a_column_that_was_left_empty(collection, import_table):
    import_table("label,l,p,s,lobe,pattern\nRUL normal-1,45,45,0,,", reader="A")
    assert collection.rois()[0].lobe == "" and not collection.history()


def test_a_point_is_the_same_roi_whatever_orientation_is_stated(collection):
    first = collection.add(SCAN, (30, 60, 0), "RUL")
    reoriented_placement = RoiCropper(SCAN.with_orientation("RAS")).create_placement((30, 60, 0), "RUL")
    assert (
        collection.add_placement(reoriented_placement) == first
        and (reoriented_placement.context == collection.context(first)).all()
    )


def test_the_work_of_an_import_is_linear_in_its_rows(tmp_path, monkeypatch):
    steps = []
    connect = sqlite3.connect

    def connect_with_counter(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_progress_handler(lambda: steps.append(None), 100)
        return database

    def count_sqlite_steps(count):
        lines = [f"{20 + 0.7 * (row % 50)},{20 + 0.7 * (row // 50)},0,RUL,A,normal,P1,Old" for row in range(count)]
        (tmp_path / "table.csv").write_text("\n".join([TABLE.split()[0], *lines]))
        steps.clear()
        with lc.RoiCollection.open(tmp_path / f"{count}.lungcad", create=True) as collection:
            collection.one_per_lobe = False
            assert [import_file(collection, tmp_path / "table.csv", SCAN).labels for _ in range(2)] == [count, 0]
        return len(steps)

    monkeypatch.setattr(sqlite3, "connect", connect_with_counter)
    assert count_sqlite_steps(120) < 4.5 * count_sqlite_steps(30)


def test_only_its_owner_can_read_a_key_and_an_older_key_is_made_so(collection, tmp_path):
    collection.add(SCAN, CENTRE_LPS, "RUL")
    (key,) = tmp_path.glob("*.key")
    modes = [stat.S_IMODE(key.stat().st_mode)]
    for mode in (0o644, 0o640):
        key.chmod(mode)
        lc.RoiCollection.open(collection.path).close()
        modes.append(stat.S_IMODE(key.stat().st_mode))
    assert modes == ([0o666] * 3 if sys.platform == "win32" else [0o600, 0o600, 0o640])


def test_a_refusal_keeps_paths_out_of_its_message(collection, import_table, tmp_path):
    for operation in (
        lambda: import_table("l,p,s\n1,2,3000"),
        lambda: import_table(TABLE.replace("normal", "odd")),
        lambda: lc.RoiCollection.open(tmp_path / "table.csv"),
        lambda: lc.RoiCollection.open(tmp_path / "absent"),
        lambda: collection.copy_for("A", collection.path),
    ):
        with pytest.raises(lc.LungCADError) as error_info:
            operation()
        assert str(tmp_path) in str(error_info.value) and str(tmp_path) not in error_info.value.message
