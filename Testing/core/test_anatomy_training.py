"""The recipes of the chest and lobe models, at the least effort."""

import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from dicom_writer import write_volume
from simulated_gpu import simulate_gpu

import lungcad_core as lc
from lungcad_core.training.anatomy import chest_training, demo_reference


def halve_in_plane(scan):
    steps = {"row_step_lps": 2 * scan.row_step_lps, "column_step_lps": 2 * scan.column_step_lps}
    return replace(scan, hu=scan.hu[:, ::2, ::2], **steps)


@pytest.fixture(scope="module")
def training_data(data, series, tmp_path_factory):
    """One whole scan, one gapped scan and a few lobe masks. The models are scored on a part of the demo scan."""
    directory = tmp_path_factory.mktemp("data")
    for name in ("scans/gapped", "lobes", "whole"):
        (directory / name).mkdir(parents=True)
    shutil.copyfile(data / "scans/gapped/LIDC-IDRI-0004.nii.gz", directory / "scans/gapped/LIDC-IDRI-0004.nii.gz")
    shapes = np.load(data / "lobes/shapes.npz")
    np.savez(directory / "lobes/shapes.npz", **{key: shapes[key] for key in shapes.files[:3]})
    (directory / "whole/scans.csv").write_text("case,use\nchest.nrrd,train\nabsent,score\n")
    (directory / "whole/marks.csv").write_text("patient_id,series_uid,L_mm,P_mm,S_mm,diameter_mm,kind\n")
    write_volume(directory / "chest.nrrd", halve_in_plane(series))

    scan, lobes = demo_reference.load_demo_lobes()
    middle = slice(55, 80)
    part = halve_in_plane(replace(scan, hu=scan.hu[middle], origins_lps=scan.origins_lps[middle]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo_reference, "load_demo_lobes", lambda: (part, lobes[middle, ::2, ::2]))
        patch.setattr(chest_training, "SHAPE", (48, 32, 48))
        yield directory


@pytest.mark.parametrize(
    ("task", "with_whole", "method"), [("lungs", False, "chest"), ("lungs", True, "chest"), ("lobes", True, "joint")]
)
def test_a_recipe_gives_a_scored_model_that_loads(training_data, tmp_path, lungcad, task, with_whole, method):
    path = tmp_path / "mine.safetensors"
    options = ["--whole", training_data] if with_whole else []
    with simulate_gpu() if with_whole else nullcontext():
        card = lungcad("train", task, training_data, *options, "--out", path, "--effort", 0.0001, "--json")
    assert card["method"] == method
    assert card["figures"] and all(figure["baseline"] is not None for figure in card["figures"])
    assert lc.load_model(path).card.version == card["version"]
    assert list(tmp_path.iterdir()) == [path]
