"""Time the work around an exam, on the demo scan: `python -m Testing.benchmarks.other_work`. Linux or macOS."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import SimpleITK as sitk

import lungcad_core as lc
from lungcad_core.ild.fine_tuning import tune_pattern_model
from lungcad_core.ild.paper.training import train_pattern_model
from lungcad_core.ild.simulated_rois import simulated_rois
from lungcad_core.samples import DEMO_NODULE_LPS, demo_scan_path
from Testing.benchmarks.timing import against, cold_start, show, timed


def time_command(name, *arguments):
    seconds, peak_gb = cold_start("-m", "lungcad_core", *arguments)
    show(f"lungcad {name}", seconds, f"peak {peak_gb:.2f} GB")


def main(directory):
    path = demo_scan_path()
    scan = lc.load_scan(path)
    rois = simulated_rois(300)
    lungcad_seconds = timed(lambda: lc.load_scan(path), 3)
    show(
        "Read NIfTI",
        lungcad_seconds,
        against("SimpleITK", timed(lambda: sitk.ReadImage(str(path)), 3), lungcad_seconds),
    )
    show("ROI click", timed(lambda: lc.classify_roi(scan, (-70, 40, -150)), 9))
    train_pattern_model(rois, directory / "cnn.safetensors", "cnn", folds=2, effort=0.01)
    few = replace(scan, hu=scan.hu[66:74], origins_lps=scan.origins_lps[66:74])
    sliding = timed(lambda: lc.map_patterns(few, model=directory / "cnn.safetensors"))
    lungcad_seconds = timed(lambda: lc.map_patterns(few), 3)
    show("Map 8 slices", lungcad_seconds, against("the paper's sliding window", sliding, lungcad_seconds))
    nodule = lc.assess_nodule(scan, DEMO_NODULE_LPS)
    show("Follow a nodule to a prior", timed(lambda: lc.follow_nodules(scan, [nodule], scan, insist=True)))
    show("Fine-tune on 300 ROIs", timed(lambda: tune_pattern_model(rois)))
    (directory / "cohort").mkdir()
    for number in range(6):
        shutil.copyfile(path, directory / f"cohort/{number}.nii.gz")
    time_command("batch, 6 scans", "batch", directory / "cohort", "--out", directory / "batch")
    time_command("demo", "demo", "--out", directory / "demo")
    time_command("info", "info", path)
    time_command("models", "models")
    for name in ("rois", "train", "evaluate", "import"):
        time_command(f"{name} --help", name, "--help")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
