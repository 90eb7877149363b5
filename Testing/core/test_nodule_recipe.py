"""`lungcad train nodule` at tiny effort, on a miniature data set that is generated in the documented format."""

import csv

import numpy as np
import pytest
import SimpleITK as sitk
from dicom_writer import write_series
from simulated_gpu import simulate_gpu

import lungcad_core as lc
from lungcad_core.training.nodules import datasets
from lungcad_core.training.nodules.splits import get_split

SPACING_MM = (0.8, 0.8, 1.25)
FOLDS = {"train-1": 2, "train-2": 2, "validation-1": 1, "validation-3": 1, "test-1": 0, "test-2": 0}
SCAN_CASES = ("LIDC-IDRI-0013", "LIDC-IDRI-0063")
"""One of the training split, and one of the test split."""


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def write_image(path, values):
    image = sitk.GetImageFromArray(values)
    image.SetSpacing(SPACING_MM)
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def create_mark(patient_id, point_lps, diameter_mm):
    coordinates = dict(zip(("L_mm", "P_mm", "S_mm"), point_lps, strict=True))
    return {
        "patient_id": patient_id,
        "series_uid": patient_id,
        **coordinates,
        "diameter_mm": diameter_mm,
        "kind": "nodule",
    }


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds both DATA and --whole: a ball for each patient as slice, block and cube, and the last as two scans."""
    root = tmp_path_factory.mktemp("nodule-data")
    centre_lps = np.multiply((16, 16, 12), SPACING_MM)
    distance_mm = np.linalg.norm(
        np.moveaxis(np.indices((24, 32, 32)), 0, -1)[..., ::-1] * SPACING_MM - centre_lps, axis=-1
    )
    rng = np.random.default_rng(0)
    rows = []
    masks = {}
    slices = []
    for index, (patient_id, fold) in enumerate(FOLDS.items()):
        diameter_mm, malignancy = ((5, 2), (11, 4))[index % 2]
        mask = distance_mm < diameter_mm / 2
        hu = (np.where(mask, 20, -850) + rng.normal(0, 20, mask.shape)).astype(np.int16)
        write_image(root / f"blocks/{patient_id}.nii.gz", hu)
        masks[patient_id] = mask * np.uint8(0b1111)
        slices.append((hu[12], 4 * mask[12].astype(np.uint8)))
        row = create_mark(patient_id, centre_lps, diameter_mm) | {"nodule_id": patient_id, "block": patient_id}
        row |= {"fold": fold, "n_readers": 4, "malignancy_mean": malignancy, "malignancy_median": malignancy}
        row |= {"calcification_mean": 6, "texture_mean": 5, "spiculation_mean": 1, "volume_mm3": mask.sum() * 0.8}
        rows.append(row | {"pixel_spacing_mm": SPACING_MM[0], "manufacturer": "none"})
    write_image(root / "cubes/img/cube.nii.gz", ((hu + 1024) / 1324 * 255).astype(np.uint8))
    write_image(root / "cubes/seg/cube.nii.gz", mask.astype(np.uint8))
    write_rows(root / "whole/cubes.csv", [rows[1] | {"cube": "cube", "series_uid": "another series"}])
    write_rows(root / "whole/blocks.csv", rows)
    np.savez(root / "whole/block_masks.npz", **masks)
    write_rows(root / "nodules/nodules.csv", rows)
    slice_hu, votes = map(np.stack, zip(*slices, strict=True))
    np.savez(root / "nodules/slices.npz", nodule_id=list(FOLDS), hu=slice_hu, votes=votes)

    marks = [create_mark(row["patient_id"], centre_lps, row["diameter_mm"]) for row in rows]
    scan = lc.Scan.from_array(hu, SPACING_MM, SPACING_MM[2])
    for case in SCAN_CASES:
        write_series(root / case, scan)
        marks.append(create_mark(case, centre_lps, 11))
    write_rows(root / "whole/marks.csv", marks)
    write_rows(root / "whole/scans.csv", [{"case": case, "use": "train"} for case in SCAN_CASES])
    return root


def test_the_splits_keep_scored_patients_out_of_training():
    splits = [get_split(patient_id, fold) for patient_id, fold in FOLDS.items()]
    assert splits == [patient_id.replace("train", "training").partition("-")[0] for patient_id in FOLDS]
    assert {get_split(case, 3) for case in ("LIDC-IDRI-0001", "LIDC-IDRI-0003", "QIN-LSC-0049")} == {"test"}


def test_raters_for_slices_learn_the_given_ratings(lungcad, directory, tmp_path):
    path = tmp_path / "site.safetensors"
    card = lungcad("train", "nodule", directory, "--effort", 0.0001, "--out", path, "--json")
    scan = lc.load_scan(directory / SCAN_CASES[1])
    point_lps = scan.point_at((12, 16, 16))
    nodule = lc.assess_nodule(scan, point_lps, path)
    assert nodule.model["version"] == card["version"]
    assert {figure["name"]: figure["count"] for figure in card["figures"]}["On one slice, Dice, clear"] == len(FOLDS)
    assert nodule.volume_mm3 == pytest.approx(np.pi / 6 * 11**3, rel=0.25)
    small = lc.assess_nodule(lc.load_scan(directory / "blocks/test-1.nii.gz"), point_lps, path)
    assert small.suspicion < 0.5 < nodule.suspicion
    with pytest.raises(lc.LungCADError, match="cannot search"):
        lc.detect_nodules(scan, model=path)


def test_one_command_trains_calibrates_and_scores_a_model(lungcad, directory, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "segment_lungs", lambda scan: np.ones(scan.hu.shape, np.uint8))
    path = tmp_path / "site.safetensors"
    with simulate_gpu():
        card = lungcad("train", "nodule", directory, "--whole", directory, "--effort", 0.0001, "--out", path, "--json")
    figures = {figure["name"]: figure for figure in card["figures"]}
    assert figures["Dice in 3D"]["count"] == 2 and figures["Dice in 3D"]["baseline"] > 0.7
    assert figures["Dice in 3D against one reader"]["value"] > 0.7  # After one step, only from the shipped weights.
    (shipped,) = lungcad("models", "nodule", "--json")["models"]
    assert figures["On one slice, Dice, clear"] in shipped["figures"]
    assert list(tmp_path.iterdir()) == [path]
    scan = lc.load_scan(directory / SCAN_CASES[1])
    assert lc.assess_outline(scan, scan.hu > -400, path).model["version"] == card["version"]
