"""The losses of the nodule networks. Each term is a weighted mean, so a weight of 0 leaves an example out."""

import torch
from torch import Tensor
from torch.nn import functional

from lungcad_core.learning.networks import compute_soft_dice_loss
from lungcad_core.nodule.patch_network import RATING_HEAD_COUNT, Encoding, Location, PatchNetwork
from lungcad_core.training.nodules.batches import LesionViews
from lungcad_core.training.nodules.scenes import Targets

PATCH_VIEW_COUNT = 3
LOSS_WEIGHTS = {
    "detection": 1.5,
    "location": 0.5,
    "mask": 2.0,
    "rating": 0.4,
    "volume_consistency": 0.5,
    "rating_consistency": 0.3,
}
LOGIT_PER_MALIGNANCY = 2.5
SUSPICIOUS_FROM_MALIGNANCY = 3.12
"""Half-way from a mean rating of 3 to the next that four readers can give."""

type Losses = dict[str, Tensor]


def compute_patch_losses(
    network: PatchNetwork, encoding: Encoding, location: Location, views: LesionViews, weight: Tensor
) -> Losses:
    """Return the losses of the lesions' views, which begin `encoding`. `weight` has one value for each scene."""
    targets = views.targets
    count = PATCH_VIEW_COUNT * len(weight)
    centred_count = 2 * len(weight)
    mask_logits = network.segment_lesion(encoding.take_first(count))
    step_mm = encoding.step_mm[:count]
    is_imaged = views.patches.is_imaged[:count, :, None, None]
    mask = views.mask[:count] * is_imaged
    predicted = mask_logits.sigmoid() * is_imaged
    mask_weight = weight * targets.has_mask
    view_weights = torch.cat([mask_weight, mask_weight, 0.4 * mask_weight])

    cross_entropy = functional.binary_cross_entropy_with_logits(mask_logits, mask, reduction="none") * is_imaged
    mask_loss = cross_entropy.sum((1, 2, 3)) / (mask.sum((1, 2, 3)) + 0.03 * mask[0].numel())
    mask_loss = 0.4 * mask_loss + compute_soft_dice_loss(predicted, mask)
    diameter_mm = views.diameter_mm[:count]
    offset_error = (location.offset_mm[:count] - views.offset_mm[:count]) / diameter_mm.clamp(min=8)[:, None]
    size_error = (location.diameter_mm[:count] / diameter_mm).log()
    location_loss = 2 * _compute_robust_norm(offset_error).sum(1) + _compute_robust_norm(size_error)

    ratings = network.rater(compute_rating_inputs(network, encoding, mask_logits, views, with_sections=False))

    # A sharpened sigmoid counts cells as the threshold will, and still has a gradient.
    counted = ((2 * mask_logits).sigmoid() * is_imaged)[:centred_count]
    cell_size = step_mm[:centred_count] ** 3
    log_volume = ((counted.sum((1, 2, 3)) + 5) * cell_size).log().view(2, -1)
    return {
        "location": _compute_weighted_mean(location_loss, mask_weight.repeat(PATCH_VIEW_COUNT)),
        "mask": _compute_weighted_mean(mask_loss, view_weights),
        **compute_rating_losses(ratings, targets, mask_weight),
        "volume_consistency": _compute_weighted_mean(_compute_robust_norm(log_volume[0] - log_volume[1]), mask_weight),
    }


def compute_rating_inputs(
    network: PatchNetwork, encoding: Encoding, mask_logits: Tensor, views: LesionViews, with_sections: bool = True
) -> Tensor:
    """Return [2, scene, feature] for the centred views: one with the true mask, and one with the network's own."""
    count = len(views.targets.weight)
    mask = torch.cat([views.mask[:count], (4 * mask_logits.detach()[count : 2 * count]).sigmoid()])
    mask = mask * views.patches.is_imaged[: 2 * count, :, None, None]
    return network.compute_rating_inputs(encoding.take_first(2 * count), mask, with_sections).unflatten(0, (2, -1))


def compute_rating_losses(ratings: Tensor, targets: Targets, weight: Tensor) -> Losses:
    """`ratings` is [view, scene, head, rating], for both centred views."""
    difference = _compute_robust_norm((ratings[0] - ratings[1]).mean(1))
    return {
        "rating": _compute_rating_loss(ratings, targets, weight > 0),
        "rating_consistency": _compute_weighted_mean(difference[:, :2].sum(1) / 4 + difference[:, 2:].sum(1), weight),
    }


def compute_detection_loss(
    logits: Tensor, is_lesion: Tensor, scene_weight: Tensor, negative_logits: Tensor, negative_weight: Tensor
) -> Tensor:
    """`logits` [2, scene] are of the centred views. A view at a click need not show enough to be judged."""
    target = is_lesion.float().expand_as(logits)
    lesion_loss = functional.binary_cross_entropy_with_logits(logits, target, reduction="none").mean(0)
    inconsistency = (logits[0].sigmoid() - logits[1].sigmoid()).square()
    negative_loss = _compute_weighted_mean(functional.softplus(negative_logits), negative_weight)
    return (_compute_weighted_mean(lesion_loss + inconsistency, scene_weight) + negative_loss) / 2


def _compute_rating_loss(ratings: Tensor, targets: Targets, is_used: Tensor) -> Tensor:
    """`ratings` is [view, scene, head, rating]."""
    malignancy, calcification_code, texture, spiculation = targets.ratings[:, None].unbind(2)
    suspicion_logit = (LOGIT_PER_MALIGNANCY * (malignancy - SUSPICIOUS_FROM_MALIGNANCY)).clamp(max=6)
    # Codes of 4 or less are calcified, 6 is not, and 5 is a split vote.
    calcified = ((6 - calcification_code) / 2).clamp(0, 1)
    errors = [
        functional.softplus(ratings[..., 0])
        - ratings[..., 0] * suspicion_logit.sigmoid()
        + 0.04 * (ratings[..., 0] - suspicion_logit).square(),
        functional.softplus(ratings[..., 1]) - ratings[..., 1] * calcified,
        0.7 * (ratings[..., 2] - texture).square(),
        0.5 * (ratings[..., 3] - spiculation).square(),
    ]
    is_trained = targets.patient_group[:, None] != torch.arange(RATING_HEAD_COUNT, device=ratings.device)
    weights = (is_trained & is_used[:, None])[:, :, None] * targets.rating_weights[:, None]
    return len(errors) * _compute_weighted_mean(torch.stack(errors, -1).mean(0), weights)


def _compute_robust_norm(error: Tensor) -> Tensor:
    """Return a smooth absolute value."""
    return (error.square() + 0.02**2).sqrt()


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / (weights.sum() + 1e-3)
