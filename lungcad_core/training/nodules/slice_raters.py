"""Fitting the kernel raters for single slices to a site's ratings, on the features of the shipped 2D networks."""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import expit, ndtr
from sklearn.decomposition import PCA
from sklearn.kernel_ridge import KernelRidge

from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.model_file import Arrays, ModelCard, find_model, read_model, select_by_prefix
from lungcad_core.learning.models import load_model
from lungcad_core.nodule.dataset import NoduleSet
from lungcad_core.nodule.paper.experiment import assign_nodule_folds
from lungcad_core.nodule.rating.calibration import fit_calibration
from lungcad_core.nodule.rating.slice_features import compute_slice_features
from lungcad_core.nodule.rating.widest_slice import WidestSlice, extract_widest_slice
from lungcad_core.nodule.segmentation.outline import Outline
from lungcad_core.nodule.slices.ensemble import SliceEnsembleModel
from lungcad_core.nodule.slices.kernel_rater import SUSPICION, KernelRater, compute_kernel
from lungcad_core.progress import Progress
from lungcad_core.training.nodules.slice_evaluation import score_slices

COMPONENT_COUNT = 32
EMBEDDING_WEIGHT = 0.25
RIDGE_PENALTY = 7.5


def train_slice_raters(
    card: ModelCard, nodules: NoduleSet, device: torch.device, progress: Progress
) -> tuple[ModelCard, Arrays]:
    """Return a `SliceEnsembleModel`'s card and arrays. Each fold gets the shipped networks of that number."""
    nodules = nodules.select_rows(nodules.outlines.any((1, 2)))
    folds = assign_nodule_folds(nodules, "all", None, card.settings["seed"])
    shipped = load_model(None, "nodule", device.type)
    _, shipped_arrays = read_model(find_model("nodule"))
    ensemble: SliceEnsembleModel = shipped.slice_model.ensemble
    member_indices = {fold: fold % len(ensemble.members) for fold in np.unique(folds).tolist()}
    sections = []
    for row, fold in enumerate(folds.tolist()):
        progress(0.3 * row / len(nodules), "Segmenting the nodules")
        sections.append(_segment_section(nodules, row, ensemble.select_member(member_indices[fold])))
    measurements = np.array(list(map(compute_slice_features, sections)))

    arrays: Arrays = {}
    scores = np.zeros(len(nodules))
    for count, (fold, index) in enumerate(member_indices.items()):
        progress(0.3 + 0.2 * count / len(member_indices), "Fitting the raters")
        embeddings = np.array(list(map(ensemble.members[index].compute_embedding, sections)), float)
        is_training = folds != fold
        rater = _fit_rater(measurements[is_training], embeddings[is_training], nodules.select_rows(is_training))
        for row in np.flatnonzero(~is_training):
            scores[row] = expit(rater.predict_outputs(measurements[row], embeddings[row])[SUSPICION])
        rater_arrays = {f"rater.{key.replace('embedding', 'look')}": value for key, value in vars(rater).items()}
        member_arrays = select_by_prefix(f"slices.{index}", shipped_arrays) | rater_arrays
        arrays |= {f"{fold}.{key}": value for key, value in member_arrays.items()}

    progress(0.5, "Scoring on held-out patients")
    is_above_3 = nodules.task("all")[1]
    members = [
        fit_calibration(scores[folds != fold], is_above_3[folds != fold]) | {"fold": fold} for fold in member_indices
    ]
    card = replace(
        card,
        method="lungcad",
        settings=card.settings | fit_calibration(scores, is_above_3) | {"members": members},
        summary="Segments and rates a nodule from one click, with 2D networks.",
        training_data=f"Ratings: the largest slices of {len(nodules):,} nodules of {len(set(nodules.patients))} "
        "patients. The networks are the shipped ones.",
        checked_on=f"On single slices, radiologists' ratings and segmentations of {len(nodules):,} nodules, by "
        "patient-wise folds. Not checked against pathology, nor at another site.",
        credits=shipped.card.credits,
    )
    figures = score_slices(nodules, folds, SliceEnsembleModel.from_arrays(card, arrays, device).select_member)
    progress(1, "Done")
    return replace(card, figures=tuple(figures)), arrays


def _segment_section(nodules: NoduleSet, row: int, model: SliceEnsembleModel) -> WidestSlice:
    """A rater learns from the segmentations that it will be given; from the readers' if the click is refused."""
    scan = Scan.from_array(nodules.hu[row], (nodules.pixel_mm[row], nodules.pixel_mm[row], 1))
    consensus = Outline.around(nodules.outlines[row][None])
    _, pixel_row, pixel_column = np.random.default_rng(row).choice(consensus.voxels).tolist()
    return extract_widest_slice(scan, model.segment_click(scan, (0, pixel_row, pixel_column)) or consensus)


def _fit_rater(measurements: np.ndarray, embeddings: np.ndarray, nodules: NoduleSet) -> KernelRater:
    """Each nodule counts once for each of its readers, up to four."""
    mean = embeddings.mean(0)
    deviation = embeddings.std(0) + 0.05
    pca = PCA(min(COMPONENT_COUNT, *embeddings.shape), svd_solver="full").fit((embeddings - mean) / deviation)
    axes = np.ascontiguousarray(EMBEDDING_WEIGHT * (pca.components_ / deviation).T)
    examples = np.hstack([measurements, (embeddings - mean) @ axes]).astype(np.float16)
    get_column = nodules.get_numeric_column
    excess = get_column("malignancy_mean") - 3
    # A mean of 3.25 is hardly above one of 3, and a calcification code of 5 is a split vote.
    suspicion = 0.5 * (excess > 0) + 0.5 * ndtr((excess - 0.15) / 0.4) + 0.1 * excess
    calcification = np.clip((6 - get_column("calcification_mean")) / 2, 0, 1)
    targets = np.column_stack([suspicion, calcification, get_column("texture_mean"), get_column("spiculation_mean")])
    ridge = KernelRidge(RIDGE_PENALTY, kernel="precomputed")
    ridge.fit(compute_kernel(examples, examples), targets - targets.mean(0), np.minimum(get_column("n_readers"), 4))
    return KernelRater(mean, axes, examples, ridge.dual_coef_.astype(np.float32), targets.mean(0))
