"""The disease simulator: paints parenchymal patterns into batches of real or generated lung, on any device.

Volumes are [batch, slice, row, column], with rows running from anterior to posterior; a slice is a volume of depth 1.
`depth_mm` is the signed distance to the pleura, positive inside the lung. Acquisition effects are in `scanner`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lungcad_core import patterns
from lungcad_core.simulation.painter import AIR_HU, LungPainter
from lungcad_core.simulation.textures import TextureBank

MAX_DEPTH_MM = 30
MAX_PARENCHYMA_HU = -480
"""The densest that simulated dependent lung becomes."""


@dataclass(frozen=True)
class DiseaseMix:
    """The probability of each process in an example: one value, or a tensor [batch, 1, 1, 1]. They may coincide."""

    opacity: float | Tensor = 0.4
    fibrosis: float | Tensor = 0.3
    emphysema: float | Tensor = 0.2
    haze: float | Tensor = 0.2
    """Another depth of breath, with its gravitational gradient. It is normal, and gets no label."""
    dense_fraction: float = 0.4
    """The fraction of opacities whose mean density is that of consolidation."""


@dataclass(frozen=True)
class SimulatedDisease:
    hu: Tensor
    labels: Tensor
    """The label value of the pattern painted at each lung voxel, or 0."""
    parenchyma_hu: Tensor
    """The density of the lung without disease, broadcastable to `hu`."""


DEFAULT_MIX = DiseaseMix()


def simulate_disease(
    hu: Tensor,
    depth_mm: Tensor,
    spacing_mm: Sequence[float],
    bank: TextureBank,
    generator: torch.Generator,
    mix: DiseaseMix = DEFAULT_MIX,
    thickness_mm: Tensor | float | None = None,
) -> SimulatedDisease:
    """Paint random patterns with random distributions. `thickness_mm` defaults to the slice spacing."""
    with torch.autocast(hu.device.type, enabled=False):
        painter = LungPainter(hu, depth_mm, spacing_mm, bank, generator, thickness_mm)
        random = painter.random
        _simulate_inflation(painter, random.bernoulli(mix.haze))
        has_fibrosis = random.bernoulli(mix.fibrosis)
        # Smokers often have both, and their combination is what is mistaken for honeycombing.
        has_emphysema = random.bernoulli(mix.emphysema * (1 + 0.7 * has_fibrosis))
        available = _add_emphysema(painter, has_emphysema, has_fibrosis)
        available = _add_fibrosis(painter, has_fibrosis, available)
        has_opacity = random.bernoulli(mix.opacity)
        for enabled in (has_opacity, has_opacity & random.bernoulli(0.55)):
            _add_opacity(painter, enabled, available, mix.dense_fraction)
        return SimulatedDisease(painter.render_hu(), painter.labels.long(), painter.parenchyma_hu)


def paint_pattern(
    hu: Tensor,
    depth_mm: Tensor,
    spacing_mm: Sequence[float],
    bank: TextureBank,
    generator: torch.Generator,
    pattern: int,
    amount: Tensor,
) -> SimulatedDisease:
    """Paint the label value `pattern` as strongly as `amount`, from 0 to 1, says. Normal changes nothing."""
    with torch.autocast(hu.device.type, enabled=False):
        painter = LungPainter(hu, depth_mm, spacing_mm, bank, generator)
        amount = amount * painter.extent
        match pattern:
            case patterns.GROUND_GLASS:
                painter.paint_opacity(amount, painter.random.uniform(painter.parenchyma_hu + 100, -480))
            case patterns.CONSOLIDATION:
                painter.paint_opacity(amount, painter.random.uniform(-220, 120))
            case patterns.RETICULAR:
                painter.paint_reticulation(amount)
            case patterns.EMPHYSEMA:
                painter.paint_centrilobular_emphysema(amount)
            case patterns.HONEYCOMBING:
                painter.paint_honeycombing(amount)
        return SimulatedDisease(painter.render_hu(), painter.labels.long(), painter.parenchyma_hu)


def estimate_depth_mm(lung: Tensor, spacing_mm: Sequence[float]) -> Tensor:
    """Return the signed distance to the edge of the boolean `lung`, positive inside and clipped at MAX_DEPTH_MM.

    It is measured along the last `len(spacing_mm)` axes, so two spacings give the distance within each slice.
    """
    squared = torch.stack([lung, ~lung]).float() * (MAX_DEPTH_MM + max(spacing_mm)) ** 2
    for axis, step_mm in enumerate(spacing_mm, -len(spacing_mm)):
        source = squared.clone()
        size = source.shape[axis]
        for shift in range(1, min(math.ceil(MAX_DEPTH_MM / step_mm) + 2, size)):
            for target_start, source_start in ((0, shift), (shift, 0)):
                candidates = source.narrow(axis, source_start, size - shift) + (shift * step_mm) ** 2
                squared.narrow(axis, target_start, size - shift).clamp_(max=candidates)
    inside_mm, outside_mm = (squared.sqrt() - min(spacing_mm) / 2).clamp(0, MAX_DEPTH_MM)
    return inside_mm - outside_mm


def _simulate_inflation(painter: LungPainter, enabled: Tensor) -> None:
    """A shallow breath makes lung denser, most of all where it is dependent and along the posterior pleura."""
    random = painter.random
    density = painter.parenchyma_hu - AIR_HU
    mean_density = torch.maximum(65 + 270 * random.uniform() ** 2, 0.6 * density)
    posterior_mm = painter.project_onto(random.uniform(-0.35, 0.35))
    gradient = random.uniform(0.3, 1) * mean_density / 45_000
    lobular_variation = random.uniform(0, 0.1) * painter.draw_field((8, 25))
    target_density = mean_density * (gradient * posterior_mm + lobular_variation).clamp(-0.7, 0.7).exp()

    # Where the depth falls towards posterior, the nearest pleura is the dependent one.
    smooth_depth_mm = painter.blur(painter.depth_mm, 4)
    slope = torch.gradient(smooth_depth_mm, spacing=painter.spacing_mm[1], dim=2)[0]
    crescent = (-slope).clamp(0, 1) ** 2 * (-painter.depth_mm.clamp(min=0) / random.log_uniform(3, 25)).exp()
    target_density = target_density + random.bernoulli(0.5) * random.uniform(0.2, 1) * mean_density * crescent
    target_hu = (AIR_HU + target_density).clamp(-940, MAX_PARENCHYMA_HU)
    # Small vessels also fill, so they stay conspicuous in the denser lung.
    vessel_hu = painter.blur((painter.hu - painter.parenchyma_hu).clamp(-100, 200), 0.6) * (painter.depth_mm > 2)
    painter.hu = painter.hu + enabled * random.uniform() * (mean_density / density - 1).clamp(0, 1) * vessel_hu
    painter.scale_parenchyma(torch.where(enabled, target_hu, painter.parenchyma_hu))


def _draw_score(painter: LungPainter, grain_mm: tuple[float, float], pleural_weight: Tensor) -> Tensor:
    """Return where disease starts. It favours the pleura for a positive `pleural_weight`, in score units per mm."""
    roughness = painter.random.uniform(0.05, 0.35) * painter.draw_field((4, 10))
    return painter.draw_field(grain_mm) + roughness - pleural_weight * painter.depth_mm.clamp(0, MAX_DEPTH_MM)


def _add_emphysema(painter: LungPainter, enabled: Tensor, has_fibrosis: Tensor) -> Tensor:
    """Return how much of each voxel is available to the other patterns."""
    random = painter.random
    is_paraseptal = enabled & random.bernoulli(0.6 + 0.2 * has_fibrosis)
    is_centrilobular = enabled & (~is_paraseptal | random.bernoulli(0.3))

    band_mm = random.log_uniform(6, 24) * (1 + 0.3 * painter.draw_field((5, 12)))
    band_mm = band_mm * (painter.draw_field((20, 50)) + random.uniform(-0.2, 1.2)).clamp(0, 1.3).sqrt()
    paraseptal = ((band_mm - painter.depth_mm) / 1.2 + 0.5).clamp(0, 1) * (band_mm - 2).clamp(0, 1)
    paraseptal = paraseptal * painter.extent * is_paraseptal

    score = _draw_score(painter, (20, 70), random.uniform(-0.02, 0.03))
    fraction = random.uniform(0.1, 1.2).clamp(max=1) * (1 - 0.4 * has_fibrosis) * is_centrilobular
    centrilobular = painter.select_fraction(score, fraction, random.uniform(0.1, 0.9)) * (1 - paraseptal)
    painter.paint_centrilobular_emphysema(centrilobular)
    painter.paint_paraseptal_emphysema(paraseptal)
    return 1 - (paraseptal + centrilobular) * random.bernoulli(0.65)


def _add_fibrosis(painter: LungPainter, enabled: Tensor, available: Tensor) -> Tensor:
    """Paint from the pleura inwards, with honeycombing outermost. Return what is then left of `available`."""
    random = painter.random
    has_cysts = enabled & random.bernoulli(0.55)
    has_lines = enabled & (~has_cysts | random.bernoulli(0.6))
    score = _draw_score(painter, (18, 60), random.uniform(0.06, 0.4) * random.bernoulli(0.85))
    cyst_fraction = random.uniform(0.08, 0.9) * has_cysts
    cysts = painter.select_fraction(score, cyst_fraction, random.uniform(0.1, 0.6)) * available
    painter.paint_honeycombing(cysts * (painter.labels != patterns.EMPHYSEMA))
    line_fraction = (cyst_fraction + (1 - cyst_fraction) * random.uniform(0.12, 0.9)) * has_lines
    score = score + 0.7 * painter.draw_field((15, 40))
    lines = painter.select_fraction(score, line_fraction, random.uniform(0.1, 1.2)) * (available - cysts)
    painter.paint_reticulation(lines)
    return available - cysts - lines


def _add_opacity(painter: LungPainter, enabled: Tensor, available: Tensor, dense_fraction: float) -> None:
    """Paint patches that may be subpleural, may follow the vessels, and may end at a fissure."""
    random = painter.random
    score = _draw_score(painter, (7, 60), random.uniform(0, 0.14) * random.bernoulli(0.5))
    lung = painter.lung.float()
    vessel_density = painter.blur((painter.hu - painter.parenchyma_hu).clamp(0, 500) * lung, 4) / 100
    score = score + random.bernoulli(0.25) * random.uniform(0, 1.2) * vessel_density.clamp(max=2)
    is_diffuse = random.bernoulli(0.2)
    fraction = torch.where(is_diffuse, 1, 0.02 + 0.9 * random.uniform() ** 1.5) * enabled
    amount = painter.select_fraction(score, fraction, random.log_uniform(0.1, 1.5))
    fissure_mm = painter.project_onto(random.uniform(0, math.tau)) + 4 * painter.draw_field(50)
    beyond_fissure = ((fissure_mm - random.uniform(-15, 30)) / random.uniform(1, 4)).clamp(0, 1)
    amount = amount * (1 - random.bernoulli(0.2) * beyond_fissure)

    # Without spared lung beside it, faint ground glass cannot be told from a shallow breath.
    mean_parenchyma_hu = painter.parenchyma_hu.mean((1, 2, 3), keepdim=True)
    faintest_hu = torch.where(fraction > 0.8, mean_parenchyma_hu.clamp(min=-790) + 130, mean_parenchyma_hu + 70)
    ground_glass_hu = random.uniform(faintest_hu.clamp(min=-830), -410)
    mean_hu = torch.where(random.bernoulli(dense_fraction), random.uniform(-400, 120), ground_glass_hu)
    painter.paint_opacity(amount * available, mean_hu)
