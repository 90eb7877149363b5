"""Each abnormal region becomes one finding. The anatomy and the detections are given, so no search runs."""

import json

import numpy as np
import pytest
from released_files import STORED

import lungcad_core as lc
from lungcad_core.anatomy.inspection import Inspection
from lungcad_core.anatomy.names import AIRLESS_LUNG, PLEURAL_AIR, PLEURAL_FLUID, SIDE_SHIFT
from lungcad_core.exam import session_base
from lungcad_core.exam.jobs import apply_job_result, create_job, run_job
from lungcad_core.nodule.detection import search
from lungcad_core.reporting.case_row import build_case_row

RELEASED_RESULT = STORED / "0.2.0/results/result.json"
SPACING_MM = (2, 2, 2.5)
SHAPE = (64, 90, 130)
PATIENT = lc.Patient(setting="first-screen")
PATCH_CENTRES = ((50, 60, 40), (70, 120, 120), (190, 60, 45), (205, 110, 115))


class Chest:
    """Two box-shaped lungs of -860 HU, each of two lobes, into which a test paints lesions."""

    def __init__(self):
        self.scan = lc.Scan.from_array(np.full(SHAPE, 30, np.int16), SPACING_MM, SPACING_MM[2])
        self.points = self.scan.point_at(np.moveaxis(np.indices(SHAPE), 0, -1))
        self.lungs = np.zeros(SHAPE, np.uint8)
        self.lungs[3:-3, 8:-8, 6:58] = 1
        self.lungs[3:-3, 8:-8, 72:-6] = 2
        self.scan.hu[self.lungs > 0] = -860
        self.compartments = np.zeros(SHAPE, np.uint8)
        self.detected_masks = []
        self.free_air = None

    def paint_ellipsoid(self, centre_lps, radii_mm, hu, detected=False):
        mask = (np.linalg.norm((self.points - centre_lps) / radii_mm, axis=-1) < 1) & (self.lungs > 0)
        self.scan.hu[mask] = hu
        if hu > -300:
            self.compartments[mask] = self.lungs[mask] << SIDE_SHIFT | AIRLESS_LUNG
        if detected:
            self.detected_masks.append(mask)
        return mask

    def paint_pleura(self, side, rows, compartment):
        mask = self.lungs == side
        mask[:, np.setdiff1d(np.arange(SHAPE[1]), rows)] = False
        self.scan.hu[mask] = 10 if compartment == PLEURAL_FLUID else -1000
        self.compartments[mask] = side << SIDE_SHIFT | compartment
        self.lungs[mask] = 0
        return mask

    def create_session(self, monkeypatch, **options):
        is_upper = np.arange(SHAPE[0])[:, None, None] >= SHAPE[0] // 2
        lobes = np.select([self.lungs == 1, self.lungs == 2], [3 - 2 * is_upper, 5 - is_upper]).astype(np.uint8)
        anatomy = lc.Anatomy(self.lungs, lobes, compartments=self.compartments)
        detections = [lc.assess_outline(self.scan, mask) for mask in self.detected_masks]
        monkeypatch.setattr(
            session_base, "inspect_anatomy", lambda scan, *_: Inspection(scan, anatomy, (), True, self.free_air)
        )
        monkeypatch.setattr(search, "find_nodules", lambda *_: detections)
        return lc.ExamSession(self.scan.with_orientation("LPS"), PATIENT, **options)

    def run_search(self, monkeypatch):
        session = self.create_session(monkeypatch)
        session.search_nodules()
        return session


@pytest.fixture
def chest():
    return Chest()


@pytest.fixture
def pneumonia(chest):
    """Four ground-glass patches, of which the search marks one."""
    for index, centre_lps in enumerate(PATCH_CENTRES):
        chest.paint_ellipsoid(centre_lps, 19, -550, detected=index == 0)
    return chest


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def test_clear_lungs_with_dependent_density_give_no_finding(chest, monkeypatch):
    gradient_hu = np.linspace(0, 260, SHAPE[1]).astype(np.int16)[:, None]
    chest.scan.hu[...] += gradient_hu * (chest.lungs > 0)
    exam = chest.run_search(monkeypatch).exam
    assert (exam.nodules, exam.opacities, exam.category.label) == ((), (), "1")


@pytest.mark.parametrize("has_cavity", [False, True])
def test_an_undetected_mass_is_listed_apart_from_its_collapse(chest, monkeypatch, has_cavity):
    collapse = chest.paint_ellipsoid((60, 140, 60), (42, 14, 42), 20)
    tumour = chest.paint_ellipsoid((60, 100, 60), 34, 35)
    if has_cavity:
        chest.paint_ellipsoid((60, 100, 60), 14, -950)
    chest.paint_ellipsoid((45, 90, 50), 4, 35, detected=True)
    exam = chest.run_search(monkeypatch).exam
    (mass,) = exam.nodules
    assert compute_dice(mass.mask_on(exam.scan), tumour) > 0.8
    (consolidation,) = exam.opacities
    assert (consolidation.kind, consolidation.side, exam.category.label) == ("consolidation", "right", "4B")
    assert json.loads(json.dumps(exam.to_dict()))["opacities"][0]["kind"] == "consolidation"
    mask = consolidation.mask_on(exam.scan)
    assert collapse[mask].mean() > 0.8 and not (mask & mass.mask_on(exam.scan)).any()


def test_patches_are_grouped_and_leave_the_nodule_list(pneumonia, monkeypatch):
    exam = pneumonia.run_search(monkeypatch).exam
    (opacity,) = exam.opacities
    assert (exam.nodules, opacity.kind, opacity.side, opacity.region_count) == ((), "multifocal", "both", 4)
    assert opacity.volume_ml == pytest.approx(4 * 4 / 3 * np.pi * 1.9**3, rel=0.2)
    assert exam.category.label == "0" and "infectious" in exam.impression


def test_a_rounded_solid_lesion_among_patches_stays_listed(pneumonia, monkeypatch):
    tumour = pneumonia.paint_ellipsoid(PATCH_CENTRES[2], 11, 35, detected=True)
    exam = pneumonia.run_search(monkeypatch).exam
    (nodule,) = exam.nodules
    assert np.array_equal(nodule.mask_on(exam.scan), tumour) and exam.category.label == "4B"
    assert not exam.opacities[0].mask_on(exam.scan)[tumour].any()


def test_one_ground_glass_nodule_is_no_infection(chest, monkeypatch):
    chest.paint_ellipsoid(PATCH_CENTRES[0], 28, -550, detected=True)
    exam = chest.run_search(monkeypatch).exam
    assert (len(exam.nodules), exam.opacities) == (1, ())


def test_a_small_band_is_a_finding_but_no_infection(chest, monkeypatch):
    chest.paint_ellipsoid((60, 100, 60), (32, 8, 9), 20)
    session = chest.run_search(monkeypatch)
    (band,) = session.exam.opacities
    assert not band.suggests_infection and "No nodule was identified" not in session.exam.text
    (key,) = session.move_to_nodules(0)
    assert session.exam.opacities == () and session.records[key].nodule.long_axis_mm > 45


def test_the_reader_moves_a_finding_either_way(pneumonia, monkeypatch):
    session = pneumonia.run_search(monkeypatch)
    initial_text = session.exam.text
    session.move_to_nodules(0)
    assert (len(session.exam.nodules), session.exam.opacities) == (1, ())
    session.move_to_opacities(0)
    assert (session.exam.nodules, session.exam.opacities[0].confirmed, session.exam.category.label) == ((), True, "0")
    session.search_nodules()
    assert (session.exam.nodules, len(session.exam.opacities)) == ((), 1)
    session.undo()
    session.undo()
    assert session.exam.text == initial_text


def test_rejecting_an_opacity_hides_none_of_its_detections(pneumonia, monkeypatch):
    session = pneumonia.run_search(monkeypatch)
    session.reject_opacity(0)
    assert (len(session.exam.nodules), session.exam.opacities) == (1, ())


def test_pleural_findings_reach_every_output(pneumonia, monkeypatch, tmp_path):
    fluid = pneumonia.paint_pleura(1, range(74, 90), PLEURAL_FLUID)
    pneumonia.paint_pleura(2, range(14), PLEURAL_AIR)
    session = pneumonia.create_session(monkeypatch, interactive=True)
    apply_job_result(session, run_job(create_job(session, "nodules"), session.models))
    exam = lc.ExamSession.from_dict(json.loads(json.dumps(session.to_dict())), session.scan).exam
    opacities = {opacity.kind: opacity for opacity in exam.opacities}
    assert (opacities["effusion"].side, opacities["pneumothorax"].side) == ("right", "left")
    assert np.array_equal(opacities["effusion"].mask_on(exam.scan), fluid)
    assert exam.category.code == "0S"

    lc.write_exam(exam, tmp_path)
    result = json.loads((tmp_path / "result.json").read_bytes())
    report = (tmp_path / "report.html").read_text("utf-8")
    assert report.count('id="opacity-') == 3 and "Right pleural effusion" in report and "0S" in report
    assert b"Segment2_Name" in (tmp_path / "opacities.seg.nrrd").read_bytes()
    row = build_case_row(result | {"patterns": json.loads(RELEASED_RESULT.read_bytes())["patterns"]})
    assert row["right_effusion_ml"] == pytest.approx(fluid.sum() * np.prod(SPACING_MM) / 1000, abs=0.1)
    assert (row["left_effusion_ml"], row["possible_infection"], row["category_modifier"]) == (0, True, "S")


def test_without_compartments_a_slab_of_wall_is_no_finding_but_a_mass_and_free_air_are(chest, monkeypatch):
    chest.paint_ellipsoid((12, 100, 60), (13, 30, 30), 40)
    tumour = chest.paint_ellipsoid((200, 100, 60), 14, 35)
    chest.free_air = chest.paint_pleura(2, range(14), PLEURAL_AIR)
    chest.compartments = None
    exam = chest.run_search(monkeypatch).exam
    (nodule,) = exam.nodules
    assert compute_dice(nodule.mask_on(exam.scan), tumour) > 0.7
    assert [(opacity.kind, opacity.side) for opacity in exam.opacities] == [("pneumothorax", "left")]
