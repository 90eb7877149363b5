"""Follow-up against priors simulated from a real series, with a known deformation and growth."""

import json
from dataclasses import replace

import numpy as np
import pytest
from dicom_writer import write_volume
from scipy import ndimage
from simulated_priors import SimulatedPrior, average_slices, crop_slices

import lungcad_core as lc
from lungcad_core.ild.change import compare_patterns
from lungcad_core.imaging import registration
from lungcad_core.imaging.checks.priors import DoubtfulPriorError, check_headers, check_prior
from lungcad_core.imaging.resampling.resolution import Resolution, downsample_region
from lungcad_core.nodule.doubling_time import compute_doubling_days
from lungcad_core.nodule.follow_up.change import Change, follow_nodules
from lungcad_core.nodule.follow_up.pairing import Match
from lungcad_core.nodule.guidelines import NEW, Patient, lung_rads, propose

SIZES = (1.0, 0.0, 0.75)
"""Of the three nodules on the prior: unchanged, absent and smaller."""


@pytest.fixture(scope="module")
def nodules(series, series_nodules):
    return [lc.assess_nodule(series, row["point_lps"]) for row in series_nodules]


@pytest.fixture(scope="module")
def truth(series, nodules):
    changes = [(nodule.centre_lps, nodule.long_axis_mm / 2, size) for nodule, size in zip(nodules, SIZES, strict=True)]
    return SimulatedPrior(series, changes)


@pytest.fixture(scope="module")
def prior(truth):
    return truth.create_scan()


@pytest.fixture(scope="module")
def follow_up(series, nodules, prior):
    return follow_nodules(series, nodules, prior)


def test_each_position_is_found_on_the_prior(follow_up, truth):
    assert follow_up.interval.days == 200
    for change in follow_up.changes:
        assert np.linalg.norm(change.match.point_lps - truth.map_to_prior(np.array(change.nodule.centre_lps))) < 2.5
        assert not change.match.confirmed


def test_growth_is_measured_and_an_unchanged_nodule_is_stable(follow_up):
    same, _, grown = follow_up.changes
    assert abs(same.volume_change_percent) < 25
    assert same.doubling_days is None
    assert grown.growth == "growing"
    assert grown.doubling_days == pytest.approx(200 * np.log(2) / np.log(0.75**-3), rel=0.3)


def test_only_the_reader_can_call_a_nodule_new(follow_up):
    absent = follow_up.changes[1]
    assert (absent.match.status, absent.match.limitation) == ("not found", None)
    assert (absent.growth, absent.earlier) == (None, None)
    new = follow_up.corrected(1, absent.match.as_new()).changes[1]
    assert (new.growth, new.earlier, new.match.confirmed) == ("new", NEW, True)


def test_a_prior_of_part_of_the_chest_matches_only_what_it_shows(series, nodules, prior, truth):
    expected_lps = truth.map_to_prior(np.array(nodules[2].centre_lps))
    plane = prior.voxel_at(expected_lps)[0]
    covering, distant = (
        follow_nodules(series, nodules[2:], crop_slices(prior, part))
        for part in (slice(plane - 12, plane + 20), slice(110, None))
    )
    assert np.linalg.norm(covering.changes[0].match.point_lps - expected_lps) < 2.5
    assert (distant.changes[0].match.status, distant.changes[0].growth) == ("not located", None)


def test_another_persons_lungs_are_refused_whatever_the_id(series, nodules, demo_scan, monkeypatch):
    alignment = registration.compute_alignment(series, demo_scan)
    monkeypatch.setattr(registration, "compute_alignment", lambda *_: alignment)  # The headers do not affect it.
    for patient_id in ("ANONYMOUS", "", "One ID for all"):
        scan = with_header(series, patient_id, "20200101")
        other_patient_scan = with_header(demo_scan, patient_id, "20190101")
        with pytest.raises(DoubtfulPriorError, match="another patient"):
            follow_nodules(scan, nodules, other_patient_scan)
    with pytest.raises(DoubtfulPriorError, match="another patient"):
        compare_patterns(scan, None, other_patient_scan)
    insisted = follow_nodules(scan, nodules, other_patient_scan, insist=True)
    assert "insistence" in insisted.interval.notes[0]
    assert {change.match.status for change in insisted.changes} == {"not located"}


@pytest.mark.parametrize("patient", ["ANONYMOUS", "Anonymized", "anon", "Unknown", "000000", "NO_ID", "N/A"])
def test_a_placeholder_is_no_patient_id(phantom, patient):
    scan = crop_slices(phantom.scan, slice(50, 51))
    notes = check_prior(with_header(scan, "A", "20200101"), with_header(scan, patient, "20190101")).notes
    assert "Nothing shows that the scans are of one patient" in notes[0]


def test_the_same_patient_passes_on_gapped_slices(series, prior):
    interval = check_prior(
        with_header(crop_slices(series, slice(2, None, 4)), "", ""),
        with_header(crop_slices(prior, slice(None, None, 4)), "", ""),
    )
    assert "patient" not in " ".join(interval.notes)


@pytest.mark.parametrize("first", [0, 1])
def test_a_prior_with_thick_slices_makes_no_growth_and_hides_none(series, nodules, prior, truth, follow_up, first):
    thick = average_slices(prior, 2, first)
    for index, expected in ((0, "stable"), (2, "growing")):
        match = Match.at(thick, truth.map_to_prior(np.array(nodules[index].centre_lps)))
        change = replace(follow_up, prior=thick).corrected(index, match).changes[index]
        assert change.growth == expected and "slices of 5 mm" in change.summary
        facts = propose(change.nodule, earlier=change.earlier, prior_category="3")
        assert (lung_rads(facts, Patient("repeat-screen")).result == "4B") == (expected == "growing")


@pytest.mark.parametrize("thick_now", [False, True])
@pytest.mark.parametrize(("count", "first"), [(2, 0), (2, 1), (3, 0), (3, 2)])
def test_slice_thickness_alone_changes_nothing(series, nodules, count, first, thick_now):
    for nodule in nodules:
        plane = series.voxel_at(nodule.centre_lps)[0]
        thin = crop_slices(series, slice(plane - 12, plane + 13))
        prior, scan = (average_slices(thin, count, first), thin)[:: -1 if thick_now else 1]
        now = lc.assess_nodule(scan, nodule.centre_lps)
        change = Change(now, Match.at(prior, nodule.centre_lps).with_comparison(scan, now, prior), 200)
        assert (change.growth, change.doubling_days) == ("stable", None)
        facts = propose(now, earlier=change.earlier, prior_category="2")
        assert lung_rads(facts, Patient("repeat-screen")).result == "2"


def test_a_comparison_lapses_when_the_nodule_is_outlined_anew(series, nodules):
    thick = average_slices(series, 2)
    match = Match.at(thick, nodules[2].centre_lps).with_comparison(series, nodules[2], thick)
    measured, redrawn = (Change(nodule, match, 200) for nodule in (nodules[2], replace(nodules[2], long_axis_mm=40)))
    assert (measured.growth, redrawn.growth) == ("stable", "growing")
    assert redrawn.uncertainty_mm > 1.9 * measured.uncertainty_mm


def test_a_coarsened_scan_keeps_its_position_and_its_tissue():
    hu = np.full((60, 80, 80), -900, np.int16)
    hu[27:34, 30:42, 41:50] = 0
    scan = lc.Scan.from_array(hu, (0.6, 0.6, 1), 1)
    centre = scan.point_at((30, 35.5, 45))
    coarse = downsample_region(scan, Resolution(0.9, 5, 2.5), centre, 20, offset_mm=1)
    assert Resolution.from_scan(coarse) == pytest.approx((0.9, 5, 2.5))
    tissue = (coarse.hu + 900) / 900
    assert tissue.sum() * 0.9 * 0.9 * 2.5 == pytest.approx(7 * 12 * 9 * 0.36, rel=0.01)
    assert coarse.point_at(ndimage.center_of_mass(tissue)) == pytest.approx(centre, abs=0.15)


@pytest.mark.parametrize(
    ("before", "now", "days", "expected"),
    [
        (100, 200, 365, 365.0),
        (100, 125, 90, 279.6),
        (150, 250, 365, 495.3),
        (4**3, 5.5**3, 180, 130.6),
        (100, 120, 90, None),
        (100, 100, 90, None),
        (100, 80, 90, None),
    ],
)
def test_doubling_time(before, now, days, expected):
    assert compute_doubling_days(before, now, days) == pytest.approx(expected, abs=0.05)


def test_without_volumes_the_doubling_time_is_from_diameters(nodules):
    before, now = (replace(nodules[0], long_axis_mm=mm, short_axis_mm=mm, volume_mm3=None) for mm in (4, 6))
    change = Change(now, Match("matched", prior=before), 180)
    assert change.doubling_days == pytest.approx(180 * np.log(2) / (3 * np.log(1.5)))
    assert "by diameter" in change.summary


@pytest.mark.parametrize(("dense_mm", "category"), [(3.0, "4B"), (8.5, "2")])
def test_a_nodule_turns_solid_by_its_density_and_not_by_its_label(nodules, dense_mm, category):
    now = replace(nodules[0], long_axis_mm=9, short_axis_mm=9, type="solid", dense_part_mm=9, spiculated=False)
    change = Change(now, Match("matched", prior=replace(now, type="part-solid", dense_part_mm=dense_mm)), 365)
    facts = propose(now, earlier=change.earlier, prior_category="2")
    assert lung_rads(facts, Patient("repeat-screen")).result == category
    assert change.growth == ("denser" if category == "4B" else "stable")
    assert ("Stable" in change.summary) == (category == "2")


def with_header(scan, patient, date):
    return replace(scan, details=replace(scan.details, patient_id=patient, study_date=date))


@pytest.mark.parametrize(
    ("patient", "date", "doubt"), [("B", "20190101", "another patient"), ("A", "20200102", "later")]
)
def test_a_doubtful_prior_is_refused_unless_the_user_insists(phantom, patient, date, doubt):
    scan = with_header(phantom.scan, "A", "20200101")
    prior = with_header(phantom.scan, patient, date)
    with pytest.raises(DoubtfulPriorError, match=doubt):
        check_prior(scan, prior)
    interval = check_headers(scan, prior, insist=True)
    assert doubt in interval.notes[0]
    assert interval.days == (365 if patient == "B" else None)


@pytest.mark.parametrize(
    ("date", "prior_date", "expected_days"),
    [
        ("20200301", "19000101", None),
        ("20200301", "19700101", None),
        ("20080301", "20000101", None),
        ("20200301", "19540617", None),
        ("19000101", "20190301", None),
        ("99991231", "20190301", None),
        ("20010101", "20000101", 366),
        ("20200301", "20100301", 3653),
    ],
)
def test_an_implausible_interval_is_unknown(date, prior_date, expected_days):
    scan = lc.Scan.from_array(np.tile([-1000, 0], (2, 8, 4)), (1, 1, 1))
    assert check_headers(with_header(scan, "A", date), with_header(scan, "A", prior_date)).days == expected_days


def test_the_scan_as_its_own_prior_is_pointed_out(phantom):
    other = replace(phantom.scan, hu=phantom.scan.hu + 1)
    notes = [" ".join(check_headers(phantom.scan, prior, days=365).notes) for prior in (phantom.scan, other)]
    assert ["the same images" in text for text in notes] == [True, False]


def test_the_command_follows_up_and_applies_lung_rads(lungcad, series_folder, series_nodules, prior, tmp_path):
    points = [part for row in series_nodules[1:] for part in ("--at", "{},{},{}".format(*row["point_lps"]))]
    arguments = ["--prior", write_volume(tmp_path / "prior.nrrd", prior), "--days", 200, "--match", "1:new"]
    arguments += ["--setting", "repeat-screen", "--correct", "1:spiculated=no", "--correct", "2:spiculated=no"]
    arguments += ["--correct", "1:type=solid", "--correct", "2:type=solid", "--age", 60, "--out", tmp_path / "out"]
    result = lungcad("nodule", series_folder, *points, *arguments, "--json")
    new, grown = result["nodules"]
    assert (new["follow_up"]["growth"], grown["follow_up"]["growth"]) == ("new", "growing")
    for nodule, row, side in ((new, "Solid, new", "L"), (grown, "Solid, growing", "R")):
        guidance = nodule["guidelines"]
        assert (guidance["advice"][0]["result"], guidance["confirmed"]) == ("4B", False)
        assert guidance["advice"][0]["row"].startswith(row)
        assert guidance["facts"]["lobe"][0] == side
        assert "nodule count" in guidance["advice"][1]["missing"]
    report = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert all(text in report for text in ("200 days before", "Unconfirmed", "<figcaption>Prior", "Solid, growing"))
    assert "LIDC-IDRI-0003" not in report + json.dumps(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--correct", "2:lobe=RUL"], "names no point"),
        (["--correct", "suspicion=1"], "Cannot correct"),
        (["--correct", "lobe=top"], "Choose from: RUL"),
        (["--match", "new"], "Add --prior"),
        (["--nodule-count", 0], "from 1"),
    ],
)
def test_the_command_names_a_bad_input(lungcad, arguments, message):
    assert message in lungcad("nodule", "unread.nii", "--at", "1,2,3", *arguments, fails=True)


def test_new_ground_glass_shows_in_its_lobe(lungcad, phantom, tmp_path):
    before = crop_slices(phantom.scan, slice(None, None, 4))
    lobes = lc.estimate_lobes(before, phantom.lungs[::4])
    now = replace(before, hu=np.where((lobes == 5) & (before.hu < -700), before.hu + 290, before.hu))
    files = write_volume(tmp_path / "now.nrrd", now), write_volume(tmp_path / "before.nrrd", before)
    result = lungcad("ild", files[0], "--prior", files[1], "--days", 90, "--out", tmp_path, "--json")
    change = result["patterns"]["change"]
    assert change["regions"]["LLL"]["ground_glass"]["change"] > 40
    assert abs(change["regions"]["RUL"]["ground_glass"]["change"]) < 3
    assert "LLL,ground_glass" in (tmp_path / "change.csv").read_text(encoding="utf-8-sig")
    assert "90 days before" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_part_of_the_lungs_is_not_compared_with_the_whole(phantom):
    whole = crop_slices(phantom.scan, slice(None, None, 4))
    part = crop_slices(phantom.scan, slice(50, 53))
    with pytest.raises(DoubtfulPriorError, match="whole"):
        compare_patterns(whole, lc.map_patterns(whole), part)
