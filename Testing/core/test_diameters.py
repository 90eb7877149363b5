"""A nodule's diameters in three planes, and the lobes in which it may lie, on geometric masks."""

import math
from dataclasses import replace

import numpy as np
import pytest
from nodule_examples import create_nodule

import lungcad_core as lc
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.exam.nodule_text import format_location
from lungcad_core.nodule.guidelines import Facts, lung_rads
from lungcad_core.nodule.lobe_location import add_possible_lobes
from lungcad_core.nodule.measurement.axes import measure_diameters, measure_solid_diameter

PIXEL_MM = 0.6


def create_ellipsoid(diameters_mm, step_mm, thickness_mm=None):
    """A scan, its whole box, and the mask of an ellipsoid with these diameters along L, P and S."""
    hu = np.full((2 * round(25 / step_mm), 80, 80), -850, np.int16)
    scan = lc.Scan.from_array(hu, (PIXEL_MM, PIXEL_MM, step_mm), thickness_mm or step_mm)
    offsets_mm = scan.point_at(np.moveaxis(np.indices(hu.shape), 0, -1)) - scan.point_at(np.subtract(hu.shape, 1) / 2)
    mask = np.linalg.norm(2 * offsets_mm / diameters_mm, axis=-1) <= 1
    return scan, tuple(slice(0, length) for length in hu.shape), mask


@pytest.mark.parametrize("step_mm", [0.6, 1.25, 2.5])
def test_a_tall_nodule_is_measured_upright_and_is_category_3(step_mm):
    scan, box, mask = create_ellipsoid((5, 5, 10), step_mm)
    diameters = measure_diameters(scan, box, mask)
    assert diameters.measurement_plane in ("coronal", "sagittal")
    assert diameters.long_axis_mm == pytest.approx(10, abs=1.1)
    assert diameters.short_axis_mm == pytest.approx(5, abs=0.7)
    assert math.dist(*diameters.long_axis_lps) == pytest.approx(diameters.long_axis_mm)
    facts = Facts(diameters.long_axis_mm, diameters.short_axis_mm, "solid", spiculated=False)
    assert lung_rads(facts, lc.Patient("first-screen")).result == "3"
    assert measure_solid_diameter(scan, box, mask) == pytest.approx(10, abs=1.1)


@pytest.mark.parametrize(
    ("diameters_mm", "step_mm", "thickness_mm", "plane"),
    [
        ((8, 8, 8), 0.6, None, "axial"),
        ((8, 8, 8), 2.5, None, "axial"),
        ((12, 6, 14), 1, None, "coronal"),
        ((6, 12, 14), 1, None, "sagittal"),
        ((6, 6, 20), 5, None, "axial"),
        ((6, 6, 20), 2.5, 5, "axial"),
        ((6, 6, 20), 2.5, 1, "axial"),
        ((33, 8, 8), 1, None, "axial"),
    ],
)
def test_the_plane_is_the_largest_that_the_slices_support(diameters_mm, step_mm, thickness_mm, plane):
    diameters = measure_diameters(*create_ellipsoid(diameters_mm, step_mm, thickness_mm))
    assert diameters.measurement_plane == plane
    normal_coordinate = ("sagittal", "coronal", "axial").index(plane)
    ends_lps = np.array([*diameters.long_axis_lps, *diameters.short_axis_lps])
    assert np.ptp(ends_lps[:, normal_coordinate]) == pytest.approx(0)


@pytest.mark.parametrize(
    ("fissure", "plane", "expected"),
    [
        ("seen", 14, "right middle lobe"),
        ("estimated", 14, "right middle lobe or right upper lobe"),
        ("estimated", 4, "right middle lobe"),
        ("seen", 20, "right upper lobe or right middle lobe"),
        (None, 14, "right lung"),
    ],
)
def test_a_lobe_is_hedged_at_an_estimated_fissure(fissure, plane, expected):
    scan = lc.Scan.from_array(np.full((40, 20, 20), -850, np.int16), (2, 2, 2))
    lobes = np.ones(scan.hu.shape, np.uint8)
    lobes[:20] = 2
    anatomy = Anatomy(np.ones_like(lobes), lobes if fissure else None, fissures={"horizontal": fissure})
    nodule = replace(
        create_nodule(6),
        centre_lps=tuple(scan.point_at((plane, 10, 10))),
        box=np.s_[plane - 1 : plane + 2, 9:12, 9:12],
        mask=np.ones((3, 3, 3), bool),
    )
    located = add_possible_lobes(nodule, scan, anatomy)
    lobe = next(iter(located.possible_lobes), None)
    assert format_location(located.to_dict() | {"lobe": lobe}) == expected
    assert format_location(located.to_dict() | {"lobe": "RLL"}) == "right lower lobe"
