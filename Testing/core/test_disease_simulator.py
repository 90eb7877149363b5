"""The disease simulator, and how the starter model labels what it paints into a real scan."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

import lungcad_core as lc
from lungcad_core import patterns
from lungcad_core.simulation.disease import DiseaseMix, estimate_depth_mm, paint_pattern, simulate_disease
from lungcad_core.simulation.painter import LungPainter
from lungcad_core.simulation.textures import TextureBank


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.fixture(scope="module")
def bank():
    return TextureBank.generate(1, create_generator(5), (10, 64, 64))


@pytest.fixture(scope="module")
def slab(demo_scan):
    """Eight clear slices of a right lung that no model was trained on, and its mask."""
    axial = demo_scan.axial
    box = np.s_[50:58, 130:400, 20:290]
    scan = replace(axial, hu=axial.hu[box], origins_lps=axial.origins_lps[box[0]])
    return scan, demo_scan.to_axial(lc.segment_lungs(demo_scan))[box] == 1


@pytest.fixture
def cylinders():
    """HU and depth of eight identical volumes, each with a cylinder of lung in soft tissue, at 2 mm."""
    lung = torch.from_numpy(np.hypot(*np.ogrid[-24:24, -24:24]) < 20).expand(8, 3, 48, 48)
    return torch.where(lung, -860.0, 30.0), estimate_depth_mm(lung, (2, 2))


def test_depth_is_the_euclidean_distance_to_the_pleura():
    lung = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(12, 30, 30)), 3) > 0
    spacing_mm = (3, 1, 1.5)
    inside_mm, outside_mm = (ndimage.distance_transform_edt(mask, spacing_mm) - 0.5 for mask in (lung, ~lung))
    expected_mm = np.where(lung, inside_mm, -outside_mm).clip(-30, 30)
    assert estimate_depth_mm(torch.from_numpy(lung), spacing_mm).numpy() == pytest.approx(expected_mm, abs=1e-3)


def test_simulation_is_seeded_varies_by_example_and_stays_in_the_lung(cylinders, bank):
    hu, depth_mm = cylinders
    mix = DiseaseMix(opacity=0.8, fibrosis=0.6, emphysema=0.5)
    first, second = (simulate_disease(hu, depth_mm, (2, 2, 2), bank, create_generator(), mix) for _ in range(2))
    assert torch.equal(first.hu, second.hu)
    assert len(first.hu.mean((1, 2, 3)).unique()) == len(hu)
    assert set(first.labels.unique().tolist()) == {0, *range(patterns.GROUND_GLASS, patterns.HONEYCOMBING + 1)}
    assert not first.labels[depth_mm < 0].any()
    assert torch.allclose(first.hu[depth_mm < -4], hu[depth_mm < -4], atol=1)


def test_a_shallow_breath_is_denser_at_the_back_and_has_no_label(cylinders, bank):
    hu, depth_mm = cylinders
    unchanged = simulate_disease(hu, depth_mm, (2, 2, 2), bank, create_generator(), DiseaseMix(0, 0, 0, haze=0))
    assert torch.allclose(unchanged.hu, hu, atol=0.01)
    hazy = simulate_disease(hu, depth_mm, (2, 2, 2), bank, create_generator(), DiseaseMix(0, 0, 0, haze=1))
    assert not hazy.labels.any()
    assert hazy.hu[:, :, 36:42, 20:28].mean() > hazy.hu[:, :, 6:12, 20:28].mean() + 20


@pytest.mark.parametrize(
    ("pattern", "min_hu", "max_hu"),
    [(patterns.EMPHYSEMA, -1000, -880), (patterns.GROUND_GLASS, -800, -450), (patterns.CONSOLIDATION, -350, 80)],
)
def test_a_pattern_has_its_density_up_to_the_pleura(cylinders, bank, pattern, min_hu, max_hu):
    hu, depth_mm = cylinders
    painted = paint_pattern(hu, depth_mm, (2, 2, 2), bank, create_generator(), pattern, torch.ones_like(hu))
    for region in (depth_mm > 10, (depth_mm > 0) & (depth_mm < 4)):
        assert min_hu < painted.hu[region].mean() < max_hu
        assert (painted.labels[region] == pattern).float().mean() > 0.8


def map_subpleural_band(slab, paint, seed):
    """Return where `paint` labelled the outer 14 mm of the slab, and the starter model's labels."""
    scan, lung = slab
    depth_mm = estimate_depth_mm(torch.from_numpy(lung)[None], scan.pixel_mm)
    hu = torch.from_numpy(scan.hu.clip(-1024))[None]
    # A bank generates its blocks on first use, so a shared one would make the texture depend on the tests' order.
    generator = create_generator(seed)
    bank = TextureBank.generate(1, generator, (10, 64, 64))
    painter = LungPainter(hu, depth_mm, (2.5, *scan.pixel_mm), bank, generator, thickness_mm=1.25)
    paint(painter, (14 - depth_mm).clamp(0, 1) * painter.extent)
    labels = lc.map_patterns(replace(scan, hu=painter.render_hu()[0].round().short().numpy()), lung).labels
    return painter.labels[0].numpy() > 0, labels


@pytest.mark.parametrize(
    ("paint", "pattern"),
    [(LungPainter.paint_honeycombing, patterns.HONEYCOMBING), (LungPainter.paint_reticulation, patterns.RETICULAR)],
    ids=["honeycombing", "reticulation"],
)
def test_subpleural_fibrosis_is_distinguished_without_stripes(slab, paint, pattern):
    painted, labels = map_subpleural_band(slab, paint, seed=0)
    assert np.mean(labels[painted & (labels > 0)] == pattern) > 0.6
    assert np.mean(labels[~painted & (labels > 0)] == patterns.NORMAL) > 0.8

    def compute_change_rate(first, second):
        return np.mean((first != second)[(first > 0) & (second > 0)])

    assert compute_change_rate(labels[1:], labels[:-1]) < 1.5 * compute_change_rate(labels[:, 4:], labels[:, :-4])


READS_AS_HONEYCOMBING = pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="The shipped weights take this texture for honeycombing."
)


@pytest.mark.parametrize("seed", [*range(5), pytest.param(5, marks=READS_AS_HONEYCOMBING)])
def test_subpleural_emphysema_is_not_taken_for_fibrosis(slab, seed):
    painted, labels = map_subpleural_band(slab, LungPainter.paint_paraseptal_emphysema, seed)
    assert np.mean(labels[painted & (labels > 0)] == patterns.EMPHYSEMA) > 0.6


def test_ground_glass_over_a_whole_lung_is_not_normal(slab):
    scan, lung = slab
    hazy_hu = np.where(lung, scan.hu + 0.3 * (40 - scan.hu).clip(0), scan.hu).astype(np.int16)
    assert lc.map_patterns(scan, lung).percent["normal"] > 95
    assert lc.map_patterns(replace(scan, hu=hazy_hu), lung).percent["ground_glass"] > 80
