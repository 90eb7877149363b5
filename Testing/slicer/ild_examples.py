"""Fixtures for the ILD Classifier's tests. The phantom's ground truth replaces the networks' results."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from ild_reading import Radiologist

from lungcad_core import samples
from lungcad_core.anatomy.inspection import Inspection
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.ild.mapping import PatternMap
from lungcad_core.ild.region_statistics import RegionCounter
from lungcad_core.learning.model_file import find_model, read_card

UPPER_LOBE_LPS = np.array([100.0, 130, 160])
LOWER_LOBE_LPS = np.array([235.0, 150, 85])
"""Normal lung in the right upper and the left lower lobe."""


@functools.cache
def create_anatomy():
    """Return the phantom's lungs, divided into lobes by axial planes."""
    lungs = samples.phantom().lungs
    heights_mm = np.arange(len(lungs))[:, None, None] * 2.5
    right_lobes = (3 - np.digitize(heights_mm, [90, 130])).astype(np.uint8)
    left_lobes = (5 - np.digitize(heights_mm, [120])).astype(np.uint8)
    stamp = read_card(find_model("lobes")).create_stamp()
    lobes = np.choose(lungs, [0, right_lobes, left_lobes]).astype(np.uint8)
    return Anatomy(lungs, lobes, sources={"lungs": stamp, "lobes": stamp, "trees": None})


@functools.cache
def create_pattern_map():
    phantom = samples.phantom()
    anatomy = create_anatomy()
    trees = ((phantom.scan.hu > -400) & (phantom.patterns == 1)).astype(np.uint8)
    labels = phantom.patterns * (trees == 0)
    regions = RegionCounter(phantom.scan, labels, anatomy.lobes, trees).compute_regions(has_lobes=True, has_thirds=True)
    facts = anatomy.sources | {"trees": anatomy.sources["lobes"], "fissures": {}, "airway_ml": 0.0}
    stamp = read_card(find_model("ild")).create_stamp()
    return PatternMap(labels, phantom.lungs, anatomy.lobes, regions, (), stamp, facts, trees=trees)


@pytest.fixture
def anatomy():
    return create_anatomy()


@pytest.fixture
def pattern_map():
    return create_pattern_map()


@pytest.fixture
def user(app, volume, anatomy, tmp_path):
    """At Place, with a new collection."""
    radiologist = Radiologist(app)
    set_anatomy(radiologist, anatomy)
    radiologist.create_collection(tmp_path / "site")
    return radiologist


def set_anatomy(user, anatomy, flags=()):
    """Give the open CT's session this result of the lung check."""
    user.session.set_inspection(Inspection(user.session.scan, anatomy, flags, whole=True))
    user.panel.sceneExam.commit()


def show_map(user, pattern_map, flags=()):
    set_anatomy(user, create_anatomy(), flags)
    user.session.set_patterns(replace(pattern_map, quality=flags))
    user.panel.sceneExam.commit()
    user.open_tab("Classify")
