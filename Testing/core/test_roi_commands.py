"""`lungcad rois`, and the files that users import."""

import csv
import json

import numpy as np
import pytest
import SimpleITK as sitk
from roi_examples import create_small_scan

import lungcad_core as lc

CLEAN_TABLE = """scan,L,P,S,lobe,reader,pattern
a.nrrd,30.1,45.5,0,RUL,Zoë,ground_glass
a.nrrd,30.1,45.5,0,RUL,=1+1,ground_glass
a.nrrd,60.2,45.5,0,LUL,Zoë,normal
a.nrrd,60.2,45.5,0,LUL,=1+1,emphysema
b.nrrd,45.5,45.5,0,LLL,,
"""
EXCEL_TABLE = (
    "\ufeffOur ROIs;;;\r\n\r\nFile;R (mm);A (mm);S (mm);Lobe;Reader;Pattern\r\n"
    "a.nrrd;-30,1;-45,5;0;Right upper lobe;Zoë;Ground-glass opacity\r\na.nrrd;-30,1;-45,5;0;rul;=1+1;GGO \r\n;;;\r\n"
    "a.nrrd;-60,2;-45,5;0;LUL;Zoë;NORMAL\r\na.nrrd;-60,2;-45,5;0;LUL;=1+1;Emphysema\r\nb.nrrd;-45,5;-45,5;0;LLL\r\n"
)


@pytest.fixture
def directory(tmp_path):
    for seed, name in enumerate("ab"):
        image = sitk.GetImageFromArray(create_small_scan(seed).hu)
        image.SetSpacing((0.7, 0.7, 1.0))
        sitk.WriteImage(image, tmp_path / f"{name}.nrrd")
    return tmp_path


@pytest.fixture
def import_table(directory, lungcad):
    def run_import(text, *options, name="points.csv", fails=False):
        (directory / name).write_bytes(text.encode())
        return lungcad("rois", "import", directory / "site.lungcad", directory / name, *options, "--json", fails=fails)

    return run_import


def open_collection(directory):
    return lc.RoiCollection.open(directory / "site.lungcad")


@pytest.mark.parametrize("text", [CLEAN_TABLE, EXCEL_TABLE], ids=["clean", "excel"])
def test_import_list_and_agreement(directory, lungcad, import_table, text):
    assert import_table(text) == {"rois": 3, "labels": 4, "notes": []}
    assert import_table(CLEAN_TABLE) == {"rois": 0, "labels": 0, "notes": []}
    path = directory / "site.lungcad"
    listing = lungcad("rois", "list", path, "--json")
    assert [(row["lobe"], round(row["L_mm"], 1), row["status"], row["consensus"]) for row in listing["rois"]] == [
        ("RUL", 30.1, "agreed", "ground_glass"),
        ("LUL", 60.2, "disputed", None),
        ("LLL", 45.5, "unlabelled", None),
    ]
    assert listing["counts"]["Unknown scanner"]["no_consensus"] == 2
    assert "emphysema" not in lungcad("rois", "list", path)
    assert "no_consensus" in lungcad("rois", "list", path, "--counts")
    assert lungcad("rois", "agreement", path, "--json")["kappa"] == pytest.approx(1 / 3)
    assert "Cohen kappa 0.33" in lungcad("rois", "agreement", path)


def test_a_patient_scanner_and_site_given_without_a_scan_apply_to_the_scans_of_the_file(directory, import_table):
    import_table(CLEAN_TABLE, "--patient", "One", "--scanner", "Old", "--site", "North")
    with open_collection(directory) as collection:
        assert len({roi.patient for roi in collection.rois()}) == 1 and {roi.scanner for roi in collection.rois()} == {
            "Old"
        }
        assert {roi.site for roi in collection.rois()} == {"North"}


def test_export_and_labels_sent_back(directory, lungcad, import_table):
    import_table(CLEAN_TABLE)
    lungcad("rois", "export", directory / "site.lungcad", "--out", directory / "out")
    with (directory / "out/rois.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    with np.load(directory / "out/rois.npz", allow_pickle=False) as arrays:
        assert arrays["ids"].tolist() == [row["roi"] for row in rows]
        assert arrays["labels"].tolist() == ["ground_glass", "", ""]
        assert np.array_equal(arrays["hu"][2], create_small_scan(1).hu[0, 50:80, 50:80])
    labels = (directory / "out/labels.csv").read_text(encoding="utf-8-sig")
    assert ",'=1+1," in labels and import_table(labels)["labels"] == 0
    sheet = (directory / "out/rois.csv").read_text().splitlines()
    labelled_table = "\n".join(
        f"{line},{cell}" for line, cell in zip(sheet, ("Pattern", "", "", "reticular"), strict=True)
    )
    assert import_table(labelled_table, "--reader", "Cy", "--as-consensus")["labels"] == 1
    with open_collection(directory) as collection:
        assert collection.consensus()[rows[2]["roi"]] == "reticular" and len(collection.rois()) == 3


@pytest.mark.parametrize("name", ["points.mrk.json", "points.csv"])
def test_point_lists_saved_from_slicer(directory, import_table, name):
    points = {"RUL ground glass-1": (30, 30, 0), "not emphysema": (60, 60, 0), "honeycombing LLL": (30, 60, 0)}
    markup = {"type": "Fiducial", "controlPoints": [{"label": k, "position": v} for k, v in points.items()]}
    table = "label,l,p,s,defined,selected,visible,locked,description\nF-9,0,0,0,0,1,1,0,\n"
    table += "".join(f"{label},{x},{y},{z},1,1,1,0,\n" for label, (x, y, z) in points.items())
    options = ("--scan", directory / "a.nrrd", "--reader", "A", "--scanner", "Old", "--patient", "Jane Doe")
    import_table(json.dumps({"markups": [markup]}) if "json" in name else table, *options, name=name)
    with open_collection(directory) as collection:
        assert [(roi.lobe, roi.scanner) for roi in collection.rois()] == [("RUL", "Old"), ("", "Old"), ("LLL", "Old")]
        assert list(collection.labels("A").values()) == ["ground_glass", "honeycombing"]
        assert b"jane" not in collection.path.read_bytes().lower()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.nrrd,45,60,0,RLL,A,fibrosis", "line 7: 'fibrosis' is not a pattern"),
        ("a.nrrd,45,60,0,lingula,A,normal", "line 7: 'lingula' is not a lobe"),
        ("a.nrrd,45,60,0,RLL,,normal", "line 7: its pattern has no reader"),
        ("a.nrrd,45,600,0,RLL,A,normal", "outside the scan"),
        ("a.nrrd,45,,0,RLL,A,normal", "line 7: p is ''"),
        ("a.nrrd,45,60,0,RUL,A,normal", "RUL already"),
        ("c.nrrd,45,60,0,RLL,A,normal", "does not exist"),
        (",45,60,0,RLL,A,normal", "its point has no scan"),
        ("a.nrrd,60.2,45.5,0,LUL,zoë,reticular", "contradicts"),
    ],
)
def test_one_bad_line_is_named_and_nothing_is_imported(directory, import_table, line, message):
    assert message in import_table(CLEAN_TABLE + line, fails=True)
    with open_collection(directory) as collection:
        assert not collection.rois() and not collection.history()


def test_columns_that_are_ambiguous_are_not_guessed(import_table):
    assert "l, p, s; or r, a, s" in import_table("scan,x,y,z\na.nrrd,30,30,0", fails=True)
    assert "dr_b" in import_table("scan,l,p,s,lobe,Dr B\na.nrrd,30,30,0,RUL,normal")["notes"][0]
    assert import_table("scan,l,p,s,lobe\na.nrrd,60,60,0,RUL", "--many-per-lobe")["rois"] == 1
