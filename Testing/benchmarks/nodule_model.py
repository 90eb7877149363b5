"""A nodule model's held-out figures. Run: python -m Testing.benchmarks.nodule_model DATA WHOLE BASELINE [MODEL]

MODEL, by default the shipped one, is scored in 3D beside the model file BASELINE, and then on single slices.
"""

import sys
from pathlib import Path

import lungcad_core as lc
from lungcad_core.nodule.dataset import NoduleSet
from lungcad_core.training.nodules.datasets import VolumeDataset
from lungcad_core.training.nodules.slice_evaluation import score_slices
from lungcad_core.training.nodules.volume_evaluation import compute_volume_figures, run_volume_trials


def print_figures(figures):
    for figure in figures:
        interval = "({:.3f} to {:.3f})".format(*figure.interval) if figure.interval else ""
        print(f"| {figure.name} | {figure.value:.3f} {interval} | {figure.baseline:.3f} | {figure.count} |")


def main(data_directory, whole_directory, baseline_path, model_path="nodule"):
    dataset = VolumeDataset(Path(data_directory), Path(whole_directory))
    model = lc.load_model(model_path)
    baseline_trials = run_volume_trials(dataset, lc.load_model(baseline_path))
    print_figures(compute_volume_figures(run_volume_trials(dataset, model), baseline_trials, baseline_path))
    nodules = NoduleSet.load(data_directory)
    folds = nodules.get_numeric_column("fold").astype(int)
    print_figures(score_slices(nodules, folds, model.select_member))


if __name__ == "__main__":
    main(*sys.argv[1:])
