"""Small scans, sessions and collections for the tests of ROI collections."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import lungcad_core as lc
from lungcad_core import patterns
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.imaging.scan import ScanDetails

CENTRE_LPS = (45.0, 45.0, 0.0)


@pytest.fixture
def collection(tmp_path):
    with lc.RoiCollection.open(tmp_path / "sité 1.lungcad", create=True) as empty_collection:
        yield empty_collection


def create_small_scan(seed, slice_count=1, **details):
    """Return noisy lung, 90 mm wide."""
    hu = np.random.default_rng(seed).normal(-850, 30, (slice_count, 128, 128))
    return replace(lc.Scan.from_array(hu, (0.7, 0.7, 1.0)), details=ScanDetails(**details))


def add_rois(collection, count, first_seed=0):
    """Add one ROI on each of `count` patients, and return the IDs."""
    with collection.transaction():
        seeds = range(first_seed, first_seed + count)
        return [collection.add(create_small_scan(seed), CENTRE_LPS, "RUL") for seed in seeds]


def get_collection_state(collection):
    return collection.list_readings(), collection.history(), collection.agreement(), collection.one_per_lobe


class HazeModel:
    """A pattern model whose uncertainty rises with the ROI's attenuation."""

    def roi_probabilities(self, context, pixel_mm):
        haze = np.clip((np.median(context[:, 33:63, 33:63], (1, 2)) + 850) / 400, 0, 1)
        return np.column_stack([1 - haze, haze, 0 * haze])


def create_stub_session(seed=0, **details):
    """Return a finished session with one lobe on each of five slices, whose map shows normal lung and one hazy corner.

    The first 70 rows of each lobe are liver, which the lung mask includes and the map shows as consolidation.
    """
    hu = np.random.default_rng(seed).normal(-850, 30, (5, 160, 160))
    hu[:, :70] += 900
    hu[:, 110:, 110:] += 200
    lobes = np.zeros(hu.shape, np.uint8)
    lobes[:, 5:-5, 5:-5] = np.arange(1, 6)[:, None, None]
    labels = np.full(hu.shape, patterns.NORMAL, np.uint8)
    labels[:, :70] = patterns.CONSOLIDATION
    anatomy = Anatomy(np.digitize(lobes, [1, 4]).astype(np.uint8), lobes, np.zeros_like(lobes))
    return SimpleNamespace(
        scan=replace(lc.Scan.from_array(hu, (0.7, 0.7, 10)), details=ScanDetails(**details)),
        anatomy=anatomy,
        inspect_scan=lambda: SimpleNamespace(anatomy=anatomy),
        patterns=SimpleNamespace(labels=labels * (lobes > 0), repainted=None, **vars(anatomy)),
        is_searched=True,
        exam=SimpleNamespace(nodules=[], opacities=[]),
        models=SimpleNamespace(pattern=HazeModel()),
    )
