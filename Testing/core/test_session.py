"""`ExamSession`: stages, decisions, undo, serialization and jobs."""

import json
import math
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from dicom_writer import write_volume
from released_files import STORED
from simulated_priors import TABLE_MM, crop_slices, erase_nodule

import lungcad_core as lc
from lungcad_core.exam.decisions import find_discarded_review
from lungcad_core.exam.jobs import apply_job_result, create_job, restore_session, run_job
from lungcad_core.learning import models as model_loading

PATIENT = lc.Patient(setting="first-screen")


class CountingModel:
    """Forwards to `model`, and counts the calls of its methods."""

    def __init__(self, model):
        self.model = model
        self.card = model.card
        self.call_counts = Counter()

    def __getattr__(self, name):
        self.call_counts[name] += 1
        return getattr(self.model, name)


@pytest.fixture(scope="module")
def scan(phantom):
    return crop_slices(phantom.scan, slice(35, 68))


@pytest.fixture(scope="module")
def finished(scan):
    session = lc.ExamSession(scan, PATIENT, models=lc.ModelSet(lungs=CountingModel(lc.load_model("lungs"))))
    session.map_patterns()
    session.search_nodules()
    return session


@pytest.fixture
def session(finished):
    copy = restore_session(create_job(finished, None))
    copy.interactive = False
    return copy


def find_index(exam, point_lps):
    (index,) = [index for index, nodule in enumerate(exam.nodules) if math.dist(nodule.centre_lps, point_lps) < 4]
    return index


def run_stage(session, stage, **options):
    apply_job_result(session, run_job(create_job(session, stage, **options), session.models))


def test_the_stages_share_one_anatomy(finished):
    assert finished.models.lungs.call_counts["segment"] == 1


def test_analyse_and_batch_give_the_sessions_text(finished, scan, tmp_path):
    manifest = tmp_path / "manifest.csv"
    manifest.write_text(f"case_id,scan,setting\ncase,{write_volume(tmp_path / 'scan.nrrd', scan)},first-screen\n")
    lc.run_cohort([manifest], tmp_path / "out", jobs=1)
    assert json.loads((tmp_path / "out/case/result.json").read_bytes())["text"] == finished.exam.text


def test_the_device_reaches_every_model(scan, phantom, monkeypatch):
    devices = []
    load_file = model_loading._load
    monkeypatch.setattr(model_loading, "_load", lambda *key: devices.append(key[-1]) or load_file(*key))
    crop = crop_slices(scan, slice(0, 14))
    lungs = lc.segment_lungs(crop, lc.load_model("lungs", device="cpu")) > 0
    lc.analyse(crop, points=[crop.point_at(np.divide(crop.hu.shape, 2))], lung_mask=lungs, search=False, device="cpu")
    assert set(devices) == {"cpu"}


def test_mapping_again_preserves_repainted_patterns(session, phantom):
    session.paint_pattern([phantom.nodules_lps[0]], 25, "reticular")
    repainted = session.patterns
    session.map_patterns()
    assert session.patterns is not repainted and np.array_equal(session.patterns.labels, repainted.labels)
    assert np.array_equal(session.patterns.repainted, repainted.repainted)
    assert set(session.patterns.notes) == set(repainted.notes)


def test_each_decision_is_undone_in_turn(session, phantom):
    key = session.exam.nodule_keys[find_index(session.exam, phantom.nodules_lps[0])]
    decisions = [
        lambda: session.accept_nodule(key),
        lambda: session.rename_nodule(key, "Index lesion"),
        lambda: session.review_nodule(key, type="non-solid"),
        lambda: session.correct_facts(key, lobe="LLL"),
        lambda: session.correct_outline(key, "grow"),
        lambda: session.paint_map([phantom.nodules_lps[0]], 25),
        lambda: session.set_patient(lc.Patient(setting="incidental")),
        lambda: session.reject_nodule(key),
    ]
    results = []
    for decide in decisions:
        results.append(session.exam.to_dict())
        decide()
        assert session.exam.to_dict() != results[-1]
    for expected in reversed(results):
        session.undo()
        assert session.exam.to_dict() == expected
    with pytest.raises(lc.LungCADError, match="nothing to undo"):
        session.undo()


def test_a_rejected_nodule_survives_a_search_and_returns_at_a_click(session, phantom):
    point_lps = phantom.nodules_lps[0]
    names = [nodule.name for nodule in session.exam.nodules]
    session.reject_nodule(find_index(session.exam, point_lps))
    session.add_detections([record.measured for record in session.records.values()])
    assert len(session.exam.nodules) == len(names) - 1
    key = session.add_nodule(point_lps)
    assert session.add_nodule(point_lps) == key
    assert sorted(nodule.name for nodule in session.exam.nodules) == sorted(names)


@pytest.mark.parametrize("target", [99, -1, "Nodule_0", None])
def test_an_unknown_target_raises_and_changes_nothing(session, target):
    with pytest.raises(lc.LungCADError, match="No nodule has"):
        session.reject_nodule(target)
    assert not session.can_undo()


def test_an_invalid_correction_is_reverted(session):
    state = session.state
    with pytest.raises(lc.LungCADError):
        session.correct_facts(0, type="non-solid", long_axis_mm=-1)
    assert session.state is state


def test_a_jobs_result_preserves_the_decisions_made_meanwhile(finished, scan, phantom):
    session = lc.ExamSession(scan, PATIENT, interactive=True)
    session.set_inspection(finished.inspection)
    request = create_job(session, "nodules")
    key = session.add_nodule(phantom.nodules_lps[0])
    session.rename_nodule(key, "Clicked")
    apply_job_result(session, run_job(request, session.models))
    assert len(session.exam.nodules) == len(finished.exam.nodules)
    assert session.exam.nodules[find_index(session.exam, phantom.nodules_lps[0])].name == "Clicked"
    session.undo()
    session.undo()
    assert session.is_searched
    assert [nodule.to_dict() for nodule in session.exam.nodules] == [item.to_dict() for item in finished.exam.nodules]


def test_a_comparison_runs_as_a_job_and_is_restored(session, scan, phantom):
    prior = erase_nodule(scan, phantom.nodules_lps[1])
    prior = replace(prior, origins_lps=prior.origins_lps + TABLE_MM)
    session.set_prior(prior, days=365)
    assert session.pending_stages == ("prior",)
    run_stage(session, "prior")
    assert session.pending_stages == ()
    stable_index, new_index = (find_index(session.exam, point) for point in phantom.nodules_lps)
    assert session.get_change(stable_index).growth == "stable"
    assert session.get_change(new_index).growth == "new"
    session.confirm_match(new_index)
    restored = lc.ExamSession.from_dict(json.loads(json.dumps(session.to_dict())), scan, prior)
    restored.set_patterns(session.patterns)
    assert json.dumps(restored.exam.to_dict()) == json.dumps(session.exam.to_dict())


def test_a_stored_session_is_reviewed_without_torch(finished, scan, tmp_path):
    (tmp_path / "session.json").write_text(json.dumps(finished.to_dict()))
    script = """
import json, sys
import lungcad_core as lc
import lungcad_core.exam.jobs
session = lc.ExamSession.from_dict(json.load(open("session.json")), lc.load_scan("scan.nrrd"))
session.accept_nodule(0)
session.reject_nodule(1)
session.undo()
print(len(session.exam.nodules), session.exam.category.label, "torch" in sys.modules)
"""
    write_volume(tmp_path / "scan.nrrd", scan)
    output = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert output.stdout.split() == [str(len(finished.exam.nodules)), finished.exam.category.label, "False"]


def test_a_rerun_never_replaces_a_reviewed_result(session, finished, tmp_path):
    unreviewed = replace(finished.exam, patterns=None)
    session.reject_nodule(0)
    lc.write_exam(replace(session.exam, patterns=None), tmp_path)
    stored = (tmp_path / "result.json").read_bytes()
    with pytest.raises(lc.LungCADError, match=f"reviewed.*{unreviewed.nodules[0].name} rejected"):
        lc.write_exam(unreviewed, tmp_path)
    assert (tmp_path / "result.json").read_bytes() == stored
    session.accept_nodule(0)
    lc.write_exam(replace(session.exam, patterns=None), tmp_path)
    with pytest.raises(lc.LungCADError, match="accepted"):
        lc.write_exam(unreviewed.reviewed(reject=[0]), tmp_path)
    lc.write_exam(unreviewed, tmp_path, overwrite=True)


@pytest.mark.parametrize(
    "decide",
    [
        lambda session: session.rename_nodule(0, "Index lesion"),
        lambda session: session.review_nodule(0, reader_rating=5),
        lambda session: session.correct_facts(0, lobe="LLL"),
        lambda session: session.correct_outline(0, "shrink"),
        lambda session: session.move_to_opacities(0),
        lambda session: session.paint_map([session.exam.nodules[0].centre_lps], 25),
        lambda session: session.paint_pattern([session.exam.nodules[0].centre_lps], 25, "reticular"),
    ],
)
def test_every_kind_of_decision_counts_as_a_review(session, finished, decide):
    decide(session)
    reviewed = json.loads(json.dumps(session.exam.to_dict()))
    assert find_discarded_review(reviewed, finished.exam.to_dict())
    assert not find_discarded_review(reviewed, session.exam.to_dict())
    assert not find_discarded_review(finished.exam.to_dict(), reviewed)


def test_a_reviewed_result_of_an_earlier_release_is_protected(finished):
    reviewed = json.loads((STORED / "0.2.0/reviewed/result.json").read_bytes())
    assert find_discarded_review(reviewed, finished.exam.to_dict())
