"""The Nodule Classifier, driven by mouse and keyboard."""

import json
import shutil
import tracemalloc
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import slicer
from harness.user import RIGHT
from nodule_reading import TO_RAS, Reader, count_coloured_pixels, list_scene_nodes
from scipy import ndimage

import lungcad_core as lc
from lungcad_core.imaging.volume_files.images import read_volume
from lungcad_core.learning.model_file import find_model, read_model, write_model
from lungcad_core.samples import DEMO_NODULE_LPS
from lungcad_slicer.binding import getIjkToRas
from lungcad_slicer.exam_store import getExamStore
from lungcad_slicer.worker import ModelProvider


def export_to_directory(app, reader, directory):
    app.dialogs.answers.append(directory)
    app.click_widget(reader.ui.exportButton)
    return directory / reader.status.rpartition("/")[2]


def find_air_ras(volume):
    """A point of the views' middle slice that lies outside the patient."""
    slices, rows, _ = slicer.util.arrayFromVolume(volume).shape
    return getIjkToRas(volume)[:3] @ [3, rows // 8, slices // 2, 1]


def test_clicks_on_real_dicom_give_the_command_lines_numbers(app, series, series_nodules, lungcad, tmp_path):
    slice_indices = [series.voxel_at(row["point_lps"])[0] for row in series_nodules]
    (series_folder := tmp_path / "series").mkdir()
    for file in series.details.files[min(slice_indices) - 8 : max(slice_indices) + 9]:
        shutil.copy(file, series_folder)
    reader = Reader(app)
    volume = app.load_dicom(series_folder)
    assert reader.panel.header.scanLabel.text == "GE MEDICAL SYSTEMS LightSpeed16 · STANDARD · 2.5 mm slices"
    assert (volume.GetDisplayNode().GetWindow(), volume.GetDisplayNode().GetLevel()) == (1500, -600)
    points = zip([row["point_lps"] * TO_RAS for row in series_nodules], ("Red", "Green", "Yellow"), strict=True)
    points_lps = [point_lps for point, view in points for point_lps in reader.click_nodules(point, view=view)]

    point_options = [f"--at={','.join(map(str, point_lps))}" for point_lps in points_lps]
    lungcad("nodule", series_folder, *point_options, "--out", tmp_path / "cli")
    directories = (export_to_directory(app, reader, tmp_path), tmp_path / "cli")
    panel_result, cli_result = (json.loads((directory / "result.json").read_text()) for directory in directories)
    assert panel_result["scan"]["series_uid"] == cli_result["scan"]["series_uid"]
    assert len(panel_result["nodules"]) == 3
    for row, nodule, other in zip(reader.rows, panel_result["nodules"], cli_result["nodules"], strict=True):
        for name in ("suspicion", "long_axis_mm", "short_axis_mm", "volume_mm3", "mean_hu", "centre_lps"):
            assert nodule[name] == pytest.approx(other[name], abs=1e-3, rel=1e-5), name
        assert row[1::2] == [f"{other['mean_diameter_mm']:.1f}", f"{other['suspicion']:.0%} {other['reading']}"]
    panel_result, cli_result = (read_volume(directory / "nodules.seg.nrrd").values for directory in directories)
    assert np.array_equal(panel_result, cli_result) and np.array_equal(reader.read_segment(1), cli_result == 2)


def test_a_click_shows_outline_axes_and_card(app, reader, phantom, nodules_ras):
    assert "Press N" in reader.status and not reader.ui.card.visible and count_coloured_pixels(app.views["Red"]) == 0
    (point_lps,) = reader.click_nodules(nodules_ras[0])
    expected = lc.assess_nodule(phantom.scan, point_lps)
    assert np.array_equal(reader.read_segment(0), expected.mask_on(phantom.scan))
    assert (
        reader.ui.axesLabel.text
        == f"{expected.long_axis_mm:.1f} × {expected.short_axis_mm:.1f} mm, {expected.measurement_plane}"
    )
    assert reader.ui.suspicionLabel.text == f"High suspicion: {expected.suspicion:.0%} (confidence over 99%)"
    axis = slicer.util.arrayFromMarkupsControlPoints(reader.exam.nodes.getNode("longAxis"), world=True)
    assert np.allclose(axis * TO_RAS, expected.long_axis_lps, atol=1e-3)
    assert all(count_coloured_pixels(view) > 20 for view in app.views.values())
    assert app.panel.widget().minimumSizeHint().width() <= 380


def test_a_click_does_not_copy_the_volume(app, reader, volume, nodules_ras):
    reader.click_nodules(nodules_ras[0])
    large = np.pad(slicer.util.arrayFromVolume(volume), [(0, 200), (0, 200), (0, 200)], constant_values=-1000)
    slicer.util.updateVolumeFromArray(volume, large)
    app.process_events()
    tracemalloc.start()
    reader.click_nodules(nodules_ras[1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    outlines = reader.exam.nodes.getNode("outlines").GetSegmentation()
    assert len(reader.rows) == 1 and peak < large.size / 2
    assert outlines.GetLayerDataObject(0).GetNumberOfPoints() == reader.nodules[0].mask.size


def test_a_click_on_no_nodule_says_so_and_leaves_nothing(app, reader, volume, nodules_ras):
    reader.click_nodules(find_air_ras(volume))
    assert "No nodule" in reader.last_status and reader.rows == [] and list_scene_nodes() == set()
    reader.click_nodules(find_air_ras(volume), nodules_ras[0], find_air_ras(volume), nodules_ras[1], nodules_ras[0] + 1)
    assert [row[0] for row in reader.rows] == ["1", "2"]
    assert reader.last_status == "That nodule is listed already, as Nodule 1."
    assert reader.exam.nodes.getNode("markers").GetNumberOfControlPoints() == 2


def test_clicking_ends_on_a_right_click_or_on_leaving_the_module(app, reader, nodules_ras):
    interaction = slicer.app.applicationLogic().GetInteractionNode()
    for finish in (lambda: app.click_at(nodules_ras[0], button=RIGHT), lambda: app.open_module("SegmentEditor")):
        app.click_widget(reader.ui.addButton)
        assert reader.ui.addButton.checked and interaction.GetCurrentInteractionMode() == interaction.Place
        finish()
        assert not reader.ui.addButton.checked and interaction.GetCurrentInteractionMode() != interaction.Place
    app.press_key("N")
    assert list_scene_nodes() == set() and not interaction.GetPlaceModePersistence()


def test_a_row_jumps_the_views_and_a_nodule_can_be_renamed_and_deleted(app, reader, nodules_ras):
    reader.click_nodules(*nodules_ras[:2])
    app.click_cell(reader.ui.findingTable, 0)
    for view in app.views.values():
        assert np.allclose(view.convert_position_to_ras(view.rect().center()), reader.get_marker_ras(0), atol=2)
    app.type_text(reader.ui.nameEdit, "<b>Ñ =1+1")
    outlines = reader.exam.nodes.getNode("outlines").GetSegmentation()
    assert reader.rows[0][0] == "<b>Ñ =1…" and outlines.GetNthSegment(0).GetName() == "<b>Ñ =1+1"
    app.click_widget(reader.ui.deleteButton)
    assert [row[0] for row in reader.rows] == ["2"] and outlines.GetNumberOfSegments() == 1
    reader.exam.nodes.getNode("markers").RemoveNthControlPoint(0)  # as a view's context menu does
    app.process_events()
    assert reader.rows == [] and list_scene_nodes() == set() and not reader.ui.card.visible
    reader.click_nodules(nodules_ras[0])
    assert len(reader.rows) == 1


def test_a_click_on_a_marker_selects_its_nodule(app, reader, nodules_ras):
    reader.click_nodules(*nodules_ras[:2])
    app.click_at(reader.get_marker_ras(0))
    assert (reader.ui.nameEdit.text, reader.ui.findingTable.currentRow()) == ("Nodule 1", 0)


def test_a_dragged_marker_is_assessed_again_or_goes_back(app, reader, volume, phantom, nodules_ras):
    reader.click_nodules(nodules_ras[0])
    app.select_item(reader.ui.ratingBox, "4: moderately suspicious")
    home = reader.get_marker_ras(0)
    app.drag_mouse(home, [*find_air_ras(volume)[:2], home[2]])
    assert "No nodule" in reader.status and np.allclose(reader.get_marker_ras(0), home)
    app.drag_mouse(home, home + np.array([2, 0, 0]))
    assert reader.nodules[0].reader_rating == 4 and not app.dialogs.shown

    # Scrolling cannot be done during a drag here, so turn the view until it cuts both nodules.
    along = nodules_ras[1] - reader.get_marker_ras(0)
    app.views["Red"].node.SetSliceToRASByNTP(
        *np.cross(along, [0.1, 1, 0]), *along, *(reader.get_marker_ras(0) + along / 2), 0
    )
    for agree, centre, rating in ((False, nodules_ras[0], 4), (True, nodules_ras[1], None)):
        app.dialogs.answers.append(agree)
        app.drag_mouse(reader.get_marker_ras(0), nodules_ras[1])
        assert np.allclose(reader.nodules[0].centre_lps * TO_RAS, centre, atol=3)
        assert reader.nodules[0].reader_rating == rating and len(reader.rows) == 1


def test_an_edited_outline_is_measured_again_and_keeps_the_review(app, reader, volume, phantom, nodules_ras):
    reader.click_nodules(*nodules_ras[:2])
    app.select_item(reader.ui.typeBox, "Part-solid")
    untouched = reader.nodules[0].to_dict()
    key = reader.exam.selectedKey
    grown = ndimage.binary_dilation(reader.read_segment(1))
    app.click_widget(reader.ui.editButton)
    editing = slicer.util.getModuleWidget("SegmentEditor").editing
    assert editing == {"segmentation": reader.exam.nodes.getNode("outlines"), "volume": volume, "segment": key}
    reader.paint_segment(key, grown)
    assert not reader.exam.nodes.getNode("longAxis").GetDisplayVisibility()
    reader.open_panel()
    expected = lc.assess_outline(phantom.scan, grown)
    assert reader.status == "Nodule 2 was measured and scored from your outline."
    assert reader.ui.volumeLabel.text == f"{expected.volume_mm3:,.0f} mm³"
    assert (reader.nodules[1].suspicion, reader.nodules[1].type) == (pytest.approx(expected.suspicion), "part-solid")
    assert reader.nodules[0].to_dict() == untouched and reader.exam.nodes.getNode("longAxis").GetDisplayVisibility()
    app.dialogs.answers.append(False)
    app.click_widget(reader.ui.deleteButton)
    assert len(reader.rows) == 2


def test_an_erased_outline_shows_no_numbers_until_it_is_drawn_again(app, reader, nodules_ras):
    reader.click_nodules(nodules_ras[0])
    outline = reader.read_segment(0)
    key = reader.exam.selectedKey
    reader.paint_segment(key, np.zeros_like(outline))
    assert reader.rows == [["1", "", "", ""]] and not reader.ui.results.visible
    app.click_widget(reader.ui.exportButton)
    assert reader.status.startswith("Nodule 1: ") and not app.dialogs.shown
    app.press_key("Z")
    assert np.array_equal(reader.read_segment(0), outline) and reader.ui.results.visible
    reader.paint_segment(key, np.zeros_like(outline))
    reader.paint_segment(key, outline)
    assert reader.rows[0][1] and reader.ui.results.visible


def test_a_nodule_can_be_drawn_by_hand(app, reader, phantom):
    ball = lc.assess_nodule(phantom.scan, phantom.nodules_lps[1]).mask_on(phantom.scan)
    reader.ui.modelSection.collapsed = False
    for draw in (False, True):
        app.click_widget(reader.ui.drawButton)
        if draw:
            reader.paint_segment(slicer.util.getModuleWidget("SegmentEditor").editing["segment"], ball)
        reader.open_panel()
        assert len(reader.rows) == draw
    assert reader.nodules[0].to_dict() == lc.assess_outline(phantom.scan, ball).to_dict() | {"name": "Nodule 1"}
    assert reader.exam.nodes.getNode("outlines").GetSegmentation().GetNumberOfSegments() == 1


def test_export_holds_the_review_and_replaces_nothing(app, reader, nodules_ras, tmp_path):
    reader.click_nodules(nodules_ras[0])
    spiculated = reader.nodules[0].spiculated
    app.click_widget(reader.ui.spiculatedBox)
    app.select_item(reader.ui.ratingBox, "2: moderately unlikely")
    first = export_to_directory(app, reader, tmp_path)
    assert {file.name for file in first.glob("[!.]*")} == {
        "result.json",
        "nodules.csv",
        "nodules.seg.nrrd",
        "report.html",
    }
    app.click_widget(reader.ui.reportButton)
    assert app.dialogs.opened == [first / "report.html"]
    app.select_item(reader.ui.ratingBox, "Not rated")
    assert not reader.ui.reportButton.visible
    second = export_to_directory(app, reader, tmp_path)
    rated, unrated = (
        json.loads((directory / "result.json").read_text())["nodules"][0] for directory in (first, second)
    )
    assert (rated["spiculated"], rated["reader_rating"], unrated["reader_rating"]) == (not spiculated, 2, None)
    export_to_directory(app, reader, first / "result.json")
    assert "Cannot write" in reader.status


def test_a_model_file_can_be_chosen_and_a_wrong_one_changes_nothing(app, reader, nodules_ras, tmp_path):
    card, arrays = read_model(find_model("nodule"))
    slope, offset = card.settings["volume"]["calibration"]
    settings = card.settings | {"volume": card.settings["volume"] | {"calibration": [slope, offset - 2]}}
    write_model(tmp_path / "site.safetensors", replace(card, name="site", settings=settings), arrays)
    (tmp_path / "notes.safetensors").write_text("Not a model")
    reader.click_nodules(nodules_ras[0])
    before = reader.nodules[0].suspicion
    reader.ui.modelSection.collapsed = False
    assert card.checked_on in reader.ui.evidenceLabel.text
    for answer in ("", tmp_path / "notes.safetensors"):
        app.dialogs.answers.append(answer)
        app.select_item(reader.ui.modelBox, "Open a model file…")
        assert reader.ui.modelBox.currentText == "nodule"
    assert "not a LungCAD model" in reader.status
    app.dialogs.answers.append(tmp_path / "site.safetensors")
    app.select_item(reader.ui.modelBox, "Open a model file…")
    assert reader.nodules[0].suspicion < before and "Model site" in reader.ui.sourceLabel.text
    app.select_item(reader.ui.modelBox, "nodule")
    assert reader.nodules[0].suspicion == pytest.approx(before)


def test_the_wait_for_the_model_is_announced_first(app, reader, monkeypatch):
    model = getExamStore().updateModels().nodule
    statuses = []
    monkeypatch.setattr(getExamStore(), "modelProvider", ModelProvider())
    monkeypatch.setattr(
        "lungcad_core.learning.model_set.load_model", lambda *_: statuses.append(reader.status) or model
    )
    app.click_widget(reader.ui.addButton)
    assert statuses[0].startswith("Loading the model") and reader.status.startswith("Click each nodule")


def test_the_sample_button_opens_the_demo_scan_at_its_nodule(app, in_process_jobs, data):
    reader = Reader(app)
    assert not reader.ui.addButton.enabled and "sample" in reader.status
    app.click_widget(reader.panel.header.sampleButton)
    app.wait_until(lambda: reader.panel.job is None)
    assert app.views["Red"].node.GetSliceOffset() == pytest.approx(DEMO_NODULE_LPS[2], abs=0.01)
    reader.click_nodules(DEMO_NODULE_LPS * TO_RAS)
    assert reader.nodules[0].reading == "high"


def test_without_a_network_the_sample_is_the_phantom_and_says_so(app, in_process_jobs, monkeypatch, tmp_path):
    monkeypatch.setenv("LUNGCAD_CACHE", str(tmp_path))
    monkeypatch.setattr("pooch.retrieve", Mock(side_effect=ConnectionError))
    reader = Reader(app)
    app.click_widget(reader.panel.header.sampleButton)
    app.wait_until(lambda: reader.panel.job is None)
    assert "this is a generated chest" in reader.status and reader.ui.addButton.enabled


def test_reload_leaves_one_working_panel(app, reader, nodules_ras):
    reader.click_nodules(nodules_ras[0])
    app.reload_module("NoduleClassifier")
    reader.open_panel()
    reader.click_nodules(nodules_ras[1])
    assert [row[0] for row in reader.rows] == ["1", "2"]
