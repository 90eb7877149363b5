"""Both scans searched: which nodules are pairs, which are new, and which have gone."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from simulated_priors import TABLE_MM, crop_slices, erase_nodule

import lungcad_core as lc
from lungcad_core.imaging.registration import register_scans
from lungcad_core.nodule.detection import search
from lungcad_core.nodule.follow_up import pairing
from lungcad_core.nodule.follow_up.change import Change
from lungcad_core.nodule.follow_up.pairing import find_match


@pytest.fixture(scope="module")
def scans(phantom):
    """The large nodule on both, and the small one on only the first. The second lies elsewhere on the table."""
    both = crop_slices(phantom.scan, slice(35, 68))
    without_small = erase_nodule(both, phantom.nodules_lps[1])
    return both, replace(without_small, origins_lps=without_small.origins_lps + TABLE_MM)


def find_nodule_index(exam, point_lps):
    (index,) = [index for index, nodule in enumerate(exam.nodules) if math.dist(nodule.centre_lps, point_lps) < 4]
    return index


def test_a_nodule_that_the_prior_lacks_is_proposed_as_new(scans, phantom):
    exam = lc.analyse(scans[0], lc.Patient(setting="repeat-screen"), scans[1], only="nodules", days=365)
    old, new = (find_nodule_index(exam, point) for point in phantom.nodules_lps)
    changes = exam.follow_up.changes
    assert (changes[old].growth, changes[new].growth, changes[new].match.confirmed) == ("stable", "new", False)
    assert "Solid, new" in exam.guidance[new].advice[0].row and "new since the prior (unconfirmed)" in exam.impression
    reviewed = exam.reviewed(accept=[new], reject=set(range(len(changes))) - {new})
    assert reviewed.category.confirmed and "new since the prior." in reviewed.impression and not reviewed.follow_up.gone

    registration = register_scans(*scans)
    nodule = exam.nodules[new]
    assert find_match(registration, nodule).status == "not found"
    blurred = replace(registration, prior=replace(scans[1], details=lc.ScanDetails(thickness_mm=7)))
    assert find_match(blurred, nodule, traces=()).status == "not found"
    competitor = (nodule, changes[old].match)
    assert find_match(registration, exam.nodules[old], traces=(), others=[competitor]).status == "not found"
    unlikely = replace(nodule, confidence=0.15)
    match = find_match(registration, unlikely, traces=())
    assert (match.status, match.limitation, Change(unlikely, match, 365).growth) == ("not found", "confidence", None)
    assert match.accepted().status == "new"


def test_the_priors_nodules_are_listed_though_missed_now_or_proposed_as_gone(scans, phantom, monkeypatch):
    find_nodules = search.find_nodules

    def find_only_on_prior(scan, *arguments):
        return find_nodules(scan, *arguments) if np.array_equal(scan.origins_lps, scans[0].origins_lps) else []

    monkeypatch.setattr(search, "find_nodules", find_only_on_prior)
    exam = lc.analyse(scans[1], prior=scans[0], only="nodules")
    large, small = np.add(phantom.nodules_lps, TABLE_MM)
    large_index = find_nodule_index(exam, large)
    assert exam.follow_up.changes[large_index].match.status == "matched" and not exam.nodules[large_index].confirmed
    (trace,) = [trace for trace in exam.follow_up.gone if math.dist(trace.prior.centre_lps, phantom.nodules_lps[1]) < 4]
    assert trace.status == "gone" and math.dist(trace.point_lps, small) < 3
    assert "is no longer seen (unconfirmed)." in exam.findings and "no longer seen" in exam.impression
    assert json.loads(json.dumps(exam.to_dict()))["prior"]["searched"]


def test_a_doubtful_outline_is_a_partner_only_if_it_is_smaller(phantom, monkeypatch):
    nodule = lc.assess_nodule(phantom.scan, phantom.nodules_lps[1])
    for confidence, long_axis_mm, is_match in ((0.01, 40, False), (0.01, 4, True), (0.9, 40, True)):
        candidate = replace(nodule, confidence=confidence, long_axis_mm=long_axis_mm)
        monkeypatch.setattr(pairing, "assess_nodule", lambda *_, candidate=candidate: candidate)
        assert (pairing.find_corresponding_nodule(phantom.scan, nodule.centre_lps, nodule) is candidate) == is_match
