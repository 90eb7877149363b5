"""Guidelines, follow-up and DICOM export, through the Nodule Classifier's panel."""

import shutil
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import slicer
from core.simulated_priors import erase_nodule
from harness.in_process_job import InProcessJob
from nodule_reading import TO_RAS, Reader, count_coloured_pixels, list_scene_nodes

import lungcad_core as lc
from lungcad_core.nodule import guidelines
from lungcad_slicer import binding, ct

SHIFT_MM = np.array([12.0, -8.0, 300.0])


def get_background_volume(name):
    return next(volume for view, volume in binding.getBackgroundVolumes() if view.GetLayoutName() == name)


@pytest.fixture
def prior(app, phantom, volume):
    """The chest elsewhere on the table, before its second nodule was there."""
    scan = erase_nodule(phantom.scan, phantom.nodules_lps[1])
    prior_volume = ct.addVolume(replace(scan, origins_lps=scan.origins_lps + SHIFT_MM), "Last year")
    slicer.util.setSliceViewerLayers(background=volume, fit=True)
    app.process_events()
    return prior_volume


def test_advice_is_unconfirmed_until_the_facts_are_checked(app, reader, nodules_ras, tmp_path):
    ui = reader.ui
    reader.click_nodules(nodules_ras[1])
    (clicked,) = reader.export_exam(tmp_path)["nodules"]
    assert "guidelines" not in clicked and clicked["pleura_mm"] > 0 and clicked["fissure_mm"] is not None
    reader.open_tab("Result")
    app.select_item(ui.settingBox, "First screening CT")
    reader.open_tab("Patient")
    app.type_text(ui.ageBox, "61")
    app.select_item(ui.sexBox, "Female")
    reader.open_tab("Guidelines")
    assert "Unconfirmed" in ui.adviceLabel.text and ui.lobeBox.currentText[0] == "L"
    assert not reader.export_exam(tmp_path)["category"]["confirmed"]

    app.type_text(ui.shortBox, "5.9")
    app.type_text(ui.longBox, "7.4")
    app.select_item(ui.factTypeBox, "Solid")
    app.select_item(ui.lobeBox, "LUL")
    app.click_widget(ui.confirmBox)
    assert "3: CT in 6 months" in ui.adviceLabel.text and "6 to under 8 mm (6.7 mm)" in ui.adviceLabel.text
    assert "Needs: family history, emphysema, nodule count" in ui.adviceLabel.text

    reader.open_tab("Patient")
    app.select_item(ui.familyHistoryBox, "No")
    app.select_item(ui.emphysemaBox, "Yes")
    app.type_text(ui.countBox, "2")
    exported = reader.export_exam(tmp_path)["nodules"][0]["guidelines"]
    facts = guidelines.Facts(7.4, 5.9, "solid", spiculated=False, lobe="LUL")
    expected = guidelines.brock(facts, guidelines.Patient(None, 61, "female", 2, None, False, True))
    assert exported["confirmed"] and exported["advice"][1]["risk"] == expected.risk

    reader.open_tab("Guidelines")
    app.type_text(ui.shortBox, "9")
    assert "longer than the long axis" in reader.status and ui.shortBox.value == 5.9
    app.click_widget(ui.factSpiculatedBox)
    assert (ui.confirmBox.checked, ui.spiculatedBox.checked) == (False, True)


def test_a_prior_is_matched_confirmed_corrected_and_saved(
    app, in_process_jobs, prior, reader, volume, nodules_ras, tmp_path
):
    ui = reader.ui
    reader.click_nodules(*nodules_ras)
    nodes = list_scene_nodes()
    reader.compare_with("Last year")
    assert (get_background_volume("Green"), get_background_volume("Yellow"), reader.panel.ct.volume) == (
        prior,
        volume,
        volume,
    )
    assert "does not make it new" in ui.changeLabel.text and not ui.matchButton.enabled
    app.click_widget(ui.newButton)

    app.click_cell(ui.findingTable, 0)
    prior_ras = nodules_ras[0] + SHIFT_MM * TO_RAS
    assert ui.changeLabel.text.startswith("Stable") and ui.matchLabel.text.startswith("Unconfirmed")
    assert (
        abs(app.views["Green"].node.GetSliceOffset() - prior_ras[2]) < 4
        and count_coloured_pixels(app.views["Green"]) > 50
    )
    app.type_text(ui.daysBox, "365")
    app.click_widget(ui.pickButton)
    app.click_at(prior_ras + np.array([0, 0, 200]), "Green")
    assert "outside" in reader.status and ui.pickButton.checked
    app.click_at(prior_ras, "Green")
    assert ui.matchLabel.text.startswith("You have confirmed") and not ui.pickButton.checked
    assert reader.panel.selectedRow.change.match.comparison

    reader.open_tab("Result")
    assert (get_background_volume("Green"), app.views["Green"].node.GetOrientation(), list_scene_nodes()) == (
        volume,
        "Coronal",
        nodes,
    )
    app.select_item(ui.settingBox, "Repeat screening CT")
    app.click_cell(ui.findingTable, 1)
    reader.open_tab("Guidelines")
    app.click_widget(ui.confirmBox)
    assert "Solid, new" in ui.adviceLabel.text
    before = reader.export_exam(tmp_path)
    assert [(nodule["follow_up"]["growth"], nodule["follow_up"]["days"]) for nodule in before["nodules"]] == [
        ("stable", 365),
        ("new", 365),
    ]

    reader.open_tab("Prior")
    app.save_scene(tmp_path / "scene.mrb")
    app.close_scene()
    app.load_scene(tmp_path / "scene.mrb")
    app.select_item(reader.panel.header.volumeSelector, "Chest")
    assert reader.export_exam(tmp_path)["nodules"] == before["nodules"]

    reader.open_tab("Prior")
    slicer.mrmlScene.RemoveNode(reader.exam.priorCT.volume)
    app.process_events()
    assert get_background_volume("Green") is reader.panel.ct.volume
    reader.open_tab("Guidelines")
    assert "Needs: comparison with the prior scan" in ui.adviceLabel.text


def test_the_panel_works_while_a_prior_is_aligned_which_can_be_cancelled(
    app, in_process_jobs, prior, reader, nodules_ras, monkeypatch
):
    monkeypatch.setattr(InProcessJob, "is_paused", True)
    ui = reader.ui
    header = reader.panel.header
    reader.click_nodules(nodules_ras[0])
    app.select_item(ui.priorSelector, "Last year")
    app.click_widget(ui.compareButton)
    assert header.progressBar.visible and not ui.comparison.visible
    app.click_widget(header.cancelButton)
    app.click_cell(ui.findingTable, 0)
    assert reader.panel.job is None and not ui.comparison.visible

    app.click_widget(ui.compareButton)
    reader.click_nodules(nodules_ras[1])
    assert reader.panel.job and len(reader.rows) == 2
    InProcessJob.is_paused = False
    app.wait_until(lambda: all(row.change for row in reader.exam.rows.values()))
    assert ui.comparison.visible and len(reader.rows) == 2


def test_another_patients_prior_needs_the_readers_word(app, in_process_jobs, prior, nodules_ras, monkeypatch):
    monkeypatch.setattr(ct, "_readDetails", lambda volume: lc.ScanDetails(patient_id=volume.GetName()))
    reader = Reader(app)
    reader.click_nodules(nodules_ras[0])
    reader.compare_with("Chest")
    assert "That is this CT" in reader.status
    app.dialogs.answers.append(False)
    reader.compare_with("Last year")
    assert "another patient" in reader.status and reader.exam.priorCT is None
    app.dialogs.answers.append(True)
    reader.compare_with("Last year")
    assert "insistence" in reader.ui.priorNotesLabel.text
    app.click_widget(reader.ui.matchButton)
    assert reader.exam.session.get_facts(reader.exam.selectedKey).earlier.mean_mm == pytest.approx(18, abs=2)

    app.select_item(reader.panel.header.volumeSelector, "Last year")
    assert [get_background_volume(name) for name in app.views] == [prior] * 3 and reader.rows == []


def test_a_prior_with_other_vessels_needs_the_readers_word(app, in_process_jobs, series, series_nodules, demo_scan):
    stranger = ct.addVolume(demo_scan, "Stranger")
    ct.addVolume(series, "Chest")
    reader = Reader(app)
    reader.panel.addNoduleAt(series_nodules[2]["point_lps"] * TO_RAS)
    app.dialogs.answers.append(False)
    reader.compare_with(stranger.GetName())
    assert "do not match" in app.dialogs.shown[-1] and reader.exam.priorCT is None
    app.dialogs.answers.append(True)
    reader.compare_with(stranger.GetName())
    app.type_text(reader.ui.daysBox, "100")
    assert "do not match" in reader.ui.priorNotesLabel.text


def test_every_page_fits_the_panel(app, reader, nodules_ras):
    reader.click_nodules(nodules_ras[0])
    for page in ("Prior", "Patient", "Guidelines", "Result"):
        reader.open_tab(page)
        assert app.panel.widget().minimumSizeHint().width() <= 380
    assert not reader.ui.dicomBox.enabled


def test_dicom_is_exported_only_when_asked_for(app, series, series_nodules, tmp_path):
    plane = series.voxel_at(series_nodules[2]["point_lps"])[0]
    directory = tmp_path / "part"
    directory.mkdir()
    for file in series.details.files[plane - 7 : plane + 8]:
        shutil.copy(file, directory)
    series = lc.load_scan(directory)
    app.load_dicom(directory)
    reader = Reader(app)
    reader.click_nodules(series_nodules[2]["point_lps"] * TO_RAS)
    assert not [name for name in reader.export_exam(tmp_path)["files"] if name.endswith(".dcm")]
    app.click_widget(reader.ui.dicomBox)
    assert "nodules.sr.dcm" in reader.export_exam(tmp_path)["files"]
    seg = pydicom.dcmread(tmp_path / "lungcad-nodules-2/nodules.seg.dcm")
    expected = reader.nodules[0].mask_on(series)
    assert seg.PatientID == series.details.patient_id and seg.pixel_array.sum() == expected.sum()
    for pixels, frame in zip(seg.pixel_array, seg.PerFrameFunctionalGroupsSequence, strict=True):
        assert np.array_equal(pixels, expected[series.voxel_at(frame.PlanePositionSequence[0].ImagePositionPatient)[0]])
