"""From the nodules to the patient: the dominant one, the category, the reader's decisions, and the text."""

import json
from dataclasses import replace

import pytest
from dicom_writer import write_series

import lungcad_core as lc
from lungcad_core.imaging.description import Flag
from lungcad_core.nodule.guidelines import advise, propose

SCREENED = lc.Patient(setting="first-screen")
INCIDENTAL = lc.Patient(setting="incidental", age=60, cancer="none", immunosuppressed=False, high_risk=False)


@pytest.fixture(scope="module")
def create_exam(phantom):
    """A searched exam of nodules that are each (size, type, suspicion)."""
    template = lc.assess_nodule(phantom.scan, phantom.nodules_lps[1])
    template = replace(
        template, detected=True, confidence=0.8, spiculated=False, calcified=False, proposed_appearance=None
    )

    def create_searched_exam(patient, *descriptions):
        nodules = tuple(
            replace(template, long_axis_mm=mm, short_axis_mm=mm, type=type, suspicion=suspicion, name=f"N{mm}")
            for mm, type, suspicion in descriptions
        )
        exam = lc.Exam(phantom.scan, nodules, not_searched=None, patient=patient)
        lobes = [{"lobe": "LLL"}] * len(nodules)
        return replace(exam, guidance=tuple(lc.advise_nodules(exam.scan, nodules, exam.propose_patient(), None, lobes)))

    return create_searched_exam


def test_the_guideline_and_not_the_score_picks_the_dominant_nodule(create_exam):
    exam = create_exam(SCREENED, (20, "non-solid", 0.4), (9, "solid", 0.1), (4, "solid", 0.2))
    assert exam.dominant == 1 and exam.sort_by_priority().dominant == 0
    assert (exam.category.guideline, exam.category.label, exam.category.confirmed) == ("Lung-RADS v2022", "4A", False)
    result = json.loads(json.dumps(exam.to_dict()))
    assert result["dominant"] == 1 and result["category"]["advice"].startswith("CT in 3 months")
    assert result["findings"] == exam.findings in exam.text and result["impression"] == exam.impression in exam.text
    first, second, third = exam.impression.splitlines()
    assert first.startswith("1. 9.0 mm solid nodule in the left lower lobe") and "Not confirmed by a reader" in first
    assert second == "2. Two other nodules, up to 20.0 mm. Not confirmed by a reader."
    assert third.startswith("3. Lung-RADS v2022 (unconfirmed): 4A. Recommendation: CT in 3 months")


def test_accepting_and_rejecting_change_the_count_the_advice_and_the_words(create_exam):
    exam = create_exam(INCIDENTAL, (7, "solid", 0.3), (4, "solid", 0.1))
    assert exam.category.label == "CT at 3–6 months" and exam.guidance[0].patient.nodule_count == 2
    assert not exam.reviewed(accept=[0]).category.confirmed
    reviewed = exam.reviewed(accept=[0], reject=[1])
    assert (reviewed.category.label, reviewed.category.confirmed) == ("CT at 6–12 months", True)
    assert "confirmed" not in reviewed.text and "N4" not in reviewed.text
    assert exam.reviewed(reject=[0, 1]).category.label == "No follow-up"
    with pytest.raises(lc.LungCADError, match="index 2"):
        exam.reviewed(accept=[2])


def test_spiculation_is_only_possible_until_it_is_confirmed(create_exam):
    nodule = replace(create_exam(SCREENED, (9, "solid", 0.5)).nodules[0], spiculated=True)
    for confirmed, words, label in ((False, "mm possibly spiculated", "4A"), (True, "mm spiculated", "4X")):
        exam = replace(
            create_exam(SCREENED), nodules=(nodule,), guidance=(advise(propose(nodule), SCREENED, confirmed),)
        )
        assert words in exam.impression and exam.category.label == label


def test_a_small_nodules_advice_never_stands_for_a_mass_or_an_open_question(create_exam):
    mass = create_exam(INCIDENTAL, (4, "solid", 0.9), (40, "solid", 0.5))
    assert mass.dominant == 1 and "PET/CT, tissue sampling or referral" in mass.category.advice
    unknown_risk = create_exam(replace(INCIDENTAL, high_risk=None), (4, "non-solid", 0.9), (7, "solid", 0.5))
    assert unknown_risk.guidance[0].advice[0].result and unknown_risk.category is None
    assert "no result for N7. Needs: risk group." in unknown_risk.impression


def test_only_a_search_of_the_whole_lungs_makes_an_exam_negative(create_exam):
    negative = create_exam(SCREENED)
    assert negative.dominant is None and negative.category.label == "1" and "No pulmonary nodule" in negative.impression
    for overrides in (
        {"not_searched": "No."},
        {"refused": ({"name": "A"},)},
        {"patient": None},
        {"patient": replace(INCIDENTAL, age=30)},
    ):
        assert replace(negative, **overrides).category is None
    assert replace(negative, quality=(Flag("partial_lungs", "Cut."),)).category.label == "0"


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"StudyDate": "20200606", "PatientSex": "F"}, (69, "female")),
        ({"PatientAge": "058Y", "PatientSex": "O"}, (58, None)),
        ({"PatientAge": "093Y", "PatientSex": "M"}, (None, "male")),
    ],
)
def test_age_and_sex_are_proposed_from_dicom(phantom, tmp_path, tags, expected):
    part = replace(phantom.scan, hu=phantom.scan.hu[40:43], origins_lps=phantom.scan.origins_lps[40:43])
    scan = lc.load_scan(write_series(tmp_path, part, **tags))
    proposed = lc.Exam(scan).propose_patient()
    assert (proposed.age, proposed.sex, proposed.nodule_count) == (*expected, None)
    assert lc.Exam(scan, patient=lc.Patient(age=40)).propose_patient().age == 40


def test_a_nodule_is_cited_by_series_and_image_and_the_patient_is_not_named(phantom, tmp_path, lungcad):
    part = replace(phantom.scan, hu=phantom.scan.hu[36:50], origins_lps=phantom.scan.origins_lps[36:50])
    write_series(tmp_path, part, SeriesNumber=7, InstanceNumber=lambda n: 100 - n, StudyDate="20200607", PatientSex="M")
    point = ",".join(map(str, phantom.nodules_lps[1]))
    result = lungcad("nodule", tmp_path, "--at", point, "--guideline", "bts", "--correct", "volume_mm3=200", "--json")
    (nodule,) = result["nodules"]
    assert nodule["measurement_plane"] == "axial"  # It is a sphere.
    image = 100 - part.voxel_at(nodule["long_axis_lps"][0])[0]
    assert (nodule["series_number"], nodule["image_number"]) == (7, image)
    assert f"(series 7, image {image})" in result["impression"] and result["category"]["guideline"] == "BTS 2015"
    assert nodule["guidelines"]["patient"]["age"] == 70 and nodule["guidelines"]["proposed"] == ["age", "sex"]
    assert not any(secret in json.dumps(result) for secret in ("Secret", "SECRET", "19500607", "20200607"))


def test_features_are_given_on_request(phantom, tmp_path, lungcad):
    part = replace(phantom.scan, hu=phantom.scan.hu[36:50], origins_lps=phantom.scan.origins_lps[36:50])
    write_series(tmp_path, part)
    arguments = "nodule", tmp_path, "--at", ",".join(map(str, phantom.nodules_lps[1])), "--features"
    assert "--out" in lungcad(*arguments, fails=True)
    (nodule,) = lungcad(*arguments, "--json", "--out", tmp_path / "out")["nodules"]
    assert nodule["radiomics"]["features"]["morph_vol"] == pytest.approx(nodule["volume_mm3"], rel=0.3)
    assert "ibsi_morph_vol" in (tmp_path / "out/nodules.csv").read_text(encoding="utf-8")
