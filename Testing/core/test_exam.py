"""The one pipeline, and the interfaces that render its result."""

import json
import re
from dataclasses import FrozenInstanceError, replace
from types import SimpleNamespace

import numpy as np
import pytest
from dicom_writer import write_volume

import lungcad_core as lc
from lungcad_core.cli._results import write_and_print_exam
from lungcad_core.ild.lesion_exclusion import exclude_lesions

OUTSIDE = (900, 0, 0)


@pytest.fixture(scope="module")
def exam(phantom):
    large, small = phantom.nodules_lps
    points = [OUTSIDE, ("Small", small), large]
    patient = lc.Patient(setting="first-screen")
    return lc.analyse(phantom.scan, patient, points=points, search=False, corrections={1: {"lobe": "LLL"}})


def test_the_most_worrying_nodule_comes_first_with_its_name_and_its_guidance(exam):
    assert [nodule.name for nodule in exam.nodules] == ["Nodule 3", "Small"]
    assert exam.nodules[0].suspicion > exam.nodules[1].suspicion
    for nodule, guidance in zip(exam.nodules, exam.guidance, strict=True):
        assert guidance.facts.long_axis_mm == pytest.approx(nodule.long_axis_mm, abs=0.051)
    assert [guidance.facts.lobe for guidance in exam.guidance] == [exam.nodule_lobes[0], "LLL"]
    with pytest.raises(FrozenInstanceError):
        exam.nodules = ()


def test_a_point_outside_the_scan_costs_only_itself(exam):
    (refused_point,) = exam.refused
    assert (
        refused_point["name"] == "Nodule 1"
        and "outside the scan" in refused_point["message"]
        and len(exam.nodules) == 2
    )


def test_the_map_is_the_one_step_map_without_the_nodules(exam):
    lesions = [(nodule.box, nodule.mask) for nodule in exam.nodules]
    patterns = lc.map_patterns(exam.scan)
    assert np.array_equal(exam.patterns.labels, patterns.labels)
    assert exam.patterns.percent == pytest.approx(exclude_lesions(exam.scan, patterns, lesions).percent)
    assert exam.patterns.percent["consolidation"] < patterns.percent["consolidation"]


def test_the_text_has_findings_and_an_impression(exam):
    findings, impression = exam.text.split("IMPRESSION")
    nodule = exam.nodules[0]
    assert f"{nodule.long_axis_mm:.1f} x {nodule.short_axis_mm:.1f} mm" in findings and "not searched" in findings
    assert impression.startswith(f"\n1. {nodule.mean_diameter_mm:.1f} mm ") and "Small: " in findings
    assert "left lower lobe" in findings and "2. One other nodule, of " in impression
    assert "Lung-RADS" in impression and "(unconfirmed): 4B" in impression and "benign" not in exam.text
    assert f"{exam.patterns.regions['lungs'].fibrosis_percent:.1f}%" in impression


@pytest.mark.parametrize(
    "options", [{"points": (1, 2, 3)}, {"points": [(1, 2)]}, {"only": "ild"}, {"corrections": {0: {"lobe": "RUL"}}}]
)
def test_a_faulty_call_is_one_message(phantom, options):
    with pytest.raises(lc.LungCADError):
        lc.analyse(phantom.scan, **options)


def test_a_size_reads_the_same_wherever_it_is_shown(exam, tmp_path, capsys):
    nodule = replace(exam.nodules[0], long_axis_mm=6.05, short_axis_mm=5.75)
    guidance = lc.advise_nodules(exam.scan, [nodule], lc.Patient(setting="first-screen"), lobes=exam.patterns.lobes)
    write_and_print_exam(lc.Exam(exam.scan, (nodule,), guidance=tuple(guidance)), tmp_path, as_json=False)
    output = capsys.readouterr().out + (tmp_path / "report.html").read_text("utf-8")
    assert set(re.findall(r"(?<!\S)(\S+) [x×] (\d+\.\d)", output.replace(">", " "))) == {("6.1", "5.8")}
    assert set(re.findall(r"mean (?:diameter )?(\d+\.\d)", output)) == {"6.0"}
    assert "6.1,5.8,6.0" in (tmp_path / "nodules.csv").read_text("utf-8")


def test_a_flag_heads_every_rendering(exam, tmp_path, capsys):
    flag = {"code": "made_up", "message": "It is <upside> down."}
    write_and_print_exam(replace(exam, refused=(), quality=(SimpleNamespace(**flag),)), tmp_path, as_json=False)
    assert capsys.readouterr().out.startswith("Quality: It is <upside> down.")
    lc.write_outputs(exam.scan, tmp_path, nodules=exam.nodules, overwrite=True)
    result = json.loads((tmp_path / "result.json").read_bytes())
    report = (tmp_path / "report.html").read_text("utf-8")
    assert result["quality"] == [flag] and flag["message"] in result["text"]
    assert report.index("It is &lt;upside&gt; down.") < report.index("FINDINGS")


def test_the_command_gives_the_whole_exam(lungcad, exam, phantom, tmp_path):
    points = [f"--at={','.join(map(str, point))}" for point in phantom.nodules_lps[::-1]]
    path = write_volume(tmp_path / "scan.nrrd", phantom.scan)
    result = lungcad("analyse", path, *points, "--no-search", "--out", tmp_path / "out", "--json")
    assert [nodule["name"] for nodule in result["nodules"]] == ["Nodule 2", "Nodule 1"]
    assert result["patterns"]["percent"] == pytest.approx(exam.patterns.percent) and result["quality"] == []
    assert result.items() <= json.loads((tmp_path / "out/result.json").read_bytes()).items()
    assert [nodule["name"] for nodule in lungcad("nodule", path, *points, "--json")["nodules"]] == [
        "Nodule 1",
        "Nodule 2",
    ]
