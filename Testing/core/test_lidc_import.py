"""`lungcad import lidc`, on a real series with its annotation XML."""

import csv
import shutil

import numpy as np
import pytest

from lungcad_core.nodule.dataset import NoduleSet
from lungcad_core.training.nodules.lidc_annotations import Contour, Mark


@pytest.fixture
def download(series_folder, tmp_path):
    return shutil.copytree(series_folder, tmp_path / "tcia" / "LIDC-IDRI-0003" / "study" / "series")


def test_the_import_matches_the_readers_table(lungcad, download, data, series, tmp_path):
    shutil.copy(download / "072.xml", tmp_path / "tcia" / "the same again.xml")
    (tmp_path / "tcia" / "radiograph.xml").write_text("<IdriReadMessage/>")
    result = lungcad("import", "lidc", tmp_path / "tcia", "--out", tmp_path / "set", "--json")
    assert result == {"nodules": 4, "patients": 1, "series": 1, "skipped": []}
    nodules = NoduleSet.load(tmp_path / "set")
    centres = np.column_stack([nodules.get_numeric_column(f"{axis}_mm") for axis in "LPS"])
    with (data / "scans/nodules.csv").open() as file:
        expected = [row for row in csv.DictReader(file) if row["scan"] == "LIDC-IDRI-0003"]
    for expected_row in expected:
        (row,) = np.flatnonzero(np.abs(centres - [float(expected_row[f"{axis}_mm"]) for axis in "LPS"]).max(1) < 0.02)
        assert nodules.columns["malignancy_ratings"][row].split("|") == expected_row["malignancy"].split()
        assert nodules.get_numeric_column("diameter_mm")[row] == pytest.approx(
            float(expected_row["diameter_mm"]), abs=0.01
        )
        assert nodules.get_numeric_column("texture_mean")[row] == np.mean(
            list(map(int, expected_row["texture"].split()))
        )
        hu, votes = nodules.volumes[row]
        consensus = votes * 2 >= int(expected_row["readers"])
        assert consensus.sum() * np.prod(series.pixel_mm) * 2.5 == pytest.approx(
            float(expected_row["volume_consensus_mm3"]), 1e-4
        )
        assert np.median(hu[consensus]) == float(expected_row["median_hu"])
        centre = tuple(int(nodules.get_numeric_column(f"centre_{axis}_3d")[row]) for axis in ("slice", "row", "col"))
        assert nodules.hu[row].shape == (71, 71) and nodules.hu[row, 35, 35] == hu[centre]
        assert nodules.outlines[row].sum() == consensus.sum((1, 2)).max()
    assert "already holds" in lungcad("import", "lidc", download, "--out", tmp_path / "set", fails=True)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda directory: (directory / "072.xml").unlink(), "no annotation XML"),
        (lambda directory: (directory / "072.xml").write_text("<LidcReadMessage>"), "072.xml cannot be read"),
        (lambda directory: (directory / "1-070.dcm").write_bytes(b""), "1-070.dcm: A DICOM file is truncated"),
        (lambda directory: [path.unlink() for path in directory.glob("1-0[5-9]*.dcm")], "lies on no slice"),
    ],
)
def test_a_broken_download_is_named_and_nothing_is_written(lungcad, download, tmp_path, corrupt, cause):
    corrupt(download)
    assert cause in lungcad("import", "lidc", download, "--out", tmp_path / "set", fails=True)
    assert not (tmp_path / "set").exists()


def test_a_hole_is_cut_out_of_its_outline(series):
    def create_square(low, high, included):
        rows = np.array([low, low, high, high])
        columns = np.array([low, high, high, low])
        sides = [np.linspace((rows[k - 1], columns[k - 1]), (rows[k], columns[k]), high - low + 1) for k in range(4)]
        return Contour(series.origins_lps[5, 2], np.vstack(sides).round().astype(int), included)

    assert (
        len(Mark({}, (create_square(14, 16, False), create_square(10, 20, True))).compute_voxels(series))
        == 9 * 9 - 3 * 3
    )
