"""Follow-up claims against the CT values, on spheres in uniform lung. No network runs."""

from dataclasses import replace

import numpy as np
import pytest
from nodule_examples import create_nodule
from scipy import ndimage
from simulated_priors import average_slices

import lungcad_core as lc
from lungcad_core.nodule.follow_up.attenuation import find_absence_limitation
from lungcad_core.nodule.follow_up.change import Change, FollowUp
from lungcad_core.nodule.follow_up.comparison import compare_as_segmented
from lungcad_core.nodule.follow_up.pairing import Match, Trace
from lungcad_core.nodule.guidelines import Patient, lung_rads, propose

SHAPE = (45, 45, 45)
CENTRE_LPS = (22.0, 22.0, 22.0)
RADII_MM = np.linalg.norm(np.moveaxis(np.indices(SHAPE), 0, -1) - CENTRE_LPS, axis=-1)


def create_scan(*spheres, lung_hu=-850, noise_hu=15, seed=0):
    """Each sphere is (diameter in mm, HU), drawn in order at the centre."""
    hu = np.full(SHAPE, float(lung_hu))
    for diameter_mm, sphere_hu in spheres:
        hu[diameter_mm / 2 >= RADII_MM] = sphere_hu
    hu = ndimage.gaussian_filter(hu, 0.5) + np.random.default_rng(seed).normal(0, noise_hu, SHAPE)
    return lc.Scan.from_array(hu, (1, 1, 1), 1)


def segment_sphere(diameter_mm, type="solid", **fields):
    box = tuple(slice(0, length) for length in SHAPE)
    return create_nodule(diameter_mm, type, centre_lps=CENTRE_LPS, box=box, mask=diameter_mm / 2 >= RADII_MM, **fields)


def compare_scans(scan, nodule, prior, prior_nodule):
    return Change(nodule, Match("matched", prior=prior_nodule).with_comparison(scan, nodule, prior), 365)


@pytest.mark.parametrize(
    ("sphere", "other_scan", "expected"),
    [
        ((6, 0), create_scan(), None),
        ((6, 0), create_scan(noise_hu=60), None),
        ((12, -600), create_scan(), None),
        ((10, 0), create_scan((3, 0)), None),
        ((6, 0), average_slices(create_scan(), 5), "resolution"),
        ((10, 0), average_slices(create_scan(), 5), None),
        ((6, -650), create_scan(noise_hu=70), "contrast"),
        ((12, -600), create_scan(lung_hu=-620), "contrast"),
        ((6, 0), create_scan((6, 0), noise_hu=40, seed=1), "opacity"),
        ((10, 0), average_slices(create_scan((10, 0)), 5), "opacity"),
    ],
)
def test_absence_is_claimed_only_where_the_other_scan_proves_it(sphere, other_scan, expected):
    assert find_absence_limitation(create_scan(sphere), segment_sphere(sphere[0]), other_scan, CENTRE_LPS) == expected


@pytest.mark.parametrize(("true_prior_mm", "expected_growth", "category"), [(10, "stable", "2"), (8, "growing", "4B")])
def test_a_larger_segmentation_is_growth_only_with_added_tissue(true_prior_mm, expected_growth, category):
    prior = create_scan((true_prior_mm, 0), lung_hu=-750, seed=1)
    change = compare_scans(create_scan((10, 0)), segment_sphere(10), prior, segment_sphere(8))
    assert change.growth == expected_growth and bool(change.doubling_days) == (category == "4B")
    facts = propose(change.nodule, earlier=change.earlier, prior_category="2")
    assert lung_rads(facts, Patient("repeat-screen")).result == category


@pytest.mark.parametrize(("core_hu", "expected_growth", "category"), [(-380, "stable", "2"), (0, "denser", "4B")])
def test_a_new_solid_part_needs_a_rise_in_density_and_is_never_called_stable(core_hu, expected_growth, category):
    scan = create_scan((16, -380), (6, core_hu), noise_hu=70)
    nodule = segment_sphere(16, "part-solid", dense_part_mm=6)
    change = compare_scans(scan, nodule, create_scan((16, -380), seed=1), segment_sphere(16, "non-solid"))
    advice = lung_rads(propose(nodule, earlier=change.earlier), Patient("repeat-screen"))
    assert (change.growth, advice.result) == (expected_growth, category)
    assert ("new solid part" in advice.row) != ("stable" in change.summary.lower())


def test_a_nodule_that_this_scan_could_not_show_is_not_gone():
    hidden = Trace(segment_sphere(5), CENTRE_LPS, limitation="resolution")
    follow_up = FollowUp(create_scan(), None, (), traces=(hidden,))
    assert (follow_up.gone, follow_up.inconclusive) == ((), (hidden,))
    assert replace(hidden, confirmed=True).status == "gone"


@pytest.mark.parametrize(("volume_mm3", "expected_growth"), [(639, "stable"), (700, "growing")])
def test_a_nodule_that_a_breath_stretches_has_not_grown(volume_mm3, expected_growth):
    nodule = create_nodule(12.7, volume_mm3=volume_mm3)
    prior_nodule = create_nodule(10.6, volume_mm3=532)
    comparison = compare_as_segmented(nodule, prior_nodule) | {"tissue_gain": 0.3}
    assert Change(nodule, Match("matched", prior=prior_nodule, comparison=comparison), 365).growth == expected_growth
