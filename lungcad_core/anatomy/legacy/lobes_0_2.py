"""The lobe model files of LungCAD 0.2, which fit each fissure separately to the structure network's detections."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lungcad_core.anatomy.fissure_surfaces import CELL_MM, apply_gaussian, estimate_distance_mm, refine_surface
from lungcad_core.anatomy.lobe_network import LobeNetwork, predict_fissure_logits, upsample_sign
from lungcad_core.anatomy.structures import StructureModel
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.morphology import keep_largest_component
from lungcad_core.learning.model_file import Arrays, ModelCard, select_by_prefix, with_arrays
from lungcad_core.learning.networks import prepare_for_inference

GATE_MM = 10


class FissureModel(StructureModel):
    """Today's structure network, with the earlier division into lobes."""

    @classmethod
    def from_arrays(cls, card: ModelCard, arrays: Arrays, device: torch.device) -> FissureModel:
        network = prepare_for_inference(with_arrays(LobeNetwork(tree_count=0), select_by_prefix("lobes", arrays)))
        return cls(card, arrays, partial(_predict_lobes, network), device)


@torch.inference_mode()
def _predict_lobes(network: LobeNetwork, lungs: np.ndarray, evidence: Tensor) -> tuple[np.ndarray, dict[str, float]]:
    lobes = np.zeros((2, *(2 * size for size in lungs.shape)), np.uint8)
    fractions = {}
    for side_index, side_name in enumerate(("right", "left")):
        if not (mask := lungs == side_index + 1).any():
            continue
        is_left = side_name == "left"
        box = find_bounding_box(mask)
        lung = torch.from_numpy(mask[box]).float()
        detection = evidence[0][box].cpu() * lung
        # Scars and accessory fissures are suppressed by first choosing one sheet for each fissure.
        prior_logits = predict_fissure_logits(network, torch.stack([lung, 0 * detection]), is_left)
        oblique_mm = _fit_sheet(prior_logits[0], detection, lung)
        gate = apply_gaussian(oblique_mm, GATE_MM)
        if not is_left:
            above = lung * (oblique_mm < -4)
            gate = gate.maximum(above * apply_gaussian(_fit_sheet(prior_logits[1], detection * above, lung), GATE_MM))
        logits = predict_fissure_logits(network, torch.stack([lung, detection * (0.15 + 0.85 * gate)]), is_left)
        oblique_mm, fractions[f"{side_name} oblique"] = _snap_to_detection(logits[0], detection, lung)
        if is_left:
            labels = 4 + upsample_sign(oblique_mm)
        else:
            horizontal_mm, fractions["horizontal"] = _snap_to_detection(logits[1], detection, lung * (oblique_mm < -2))
            labels = np.where(upsample_sign(oblique_mm), np.uint8(3), 1 + upsample_sign(horizontal_mm))
        margins = [(2 * span.start, 2 * (size - span.stop)) for span, size in zip(box, lungs.shape, strict=True)]
        lobes[side_index] = np.pad(labels, margins, "edge")
    return lobes, fractions


def _fit_sheet(prior_logits: Tensor, detection: Tensor, lung: Tensor) -> Tensor:
    """Return the signed distance from the prior fissure, shifted and tilted to cover the most of `detection`."""
    distance_mm = estimate_distance_mm(prior_logits, lung, 16)
    detected_cells = (detection > 0.2).nonzero()
    if not len(detected_cells):
        return distance_mm
    weights = lung * apply_gaussian(distance_mm, 10) + 1e-9
    rows_mm, columns_mm = (_compute_centred_positions_mm(weights.sum(axes)) for axes in ((0, 2), (0, 1)))
    cells = detected_cells[:: len(detected_cells) // 2500 + 1].unbind(1)
    tilts = torch.arange(-0.45, 0.46, 0.15)
    candidates = torch.cartesian_prod(torch.arange(-48.0, 49, 4), tilts, tilts)
    positions_mm = torch.stack([rows_mm[cells[1]], columns_mm[cells[2]]])
    residuals_mm = distance_mm[cells] - candidates[:, :1] - candidates[:, 1:] @ positions_mm
    prior = apply_gaussian(candidates[:, 0], 45) * apply_gaussian(candidates[:, 1:].norm(dim=1), 0.6)
    shift_mm, row_tilt, column_tilt = candidates[
        (apply_gaussian(residuals_mm, 4.5) @ detection[cells] * prior).argmax()
    ]
    return distance_mm - (shift_mm + row_tilt * rows_mm[:, None] + column_tilt * columns_mm)


def _compute_centred_positions_mm(weights: Tensor) -> Tensor:
    positions_mm = torch.arange(len(weights)) * CELL_MM
    return positions_mm - positions_mm @ weights / weights.sum()


def _snap_to_detection(logits: Tensor, detection: Tensor, mask: Tensor) -> tuple[Tensor, float]:
    """`refine_surface`, after making each side of the fissure one component."""
    for sign in (1, -1):
        side = (sign * logits * mask)[::2, ::2, ::2].numpy() > 0
        islands = torch.from_numpy(side & ~keep_largest_component(side)).float()
        islands = functional.interpolate(islands[None, None], logits.shape)[0, 0]
        logits = logits - sign * 4 * islands * logits.abs().clamp(min=1)
    return refine_surface(logits, detection, mask)
