"""One exam in both modules, in the 3D view and beside the prior."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import exam_workflow
import harness
import numpy as np
import pytest
import run_in_slicer
import SimpleITK as sitk
import slicer
from nodule_reading import TO_RAS, Reader
from released_files import STORED

import lungcad_core as lc
from lungcad_slicer import binding, layouts, view_3d
from lungcad_slicer.ct import addVolume
from lungcad_slicer.panel import openModuleAt


def get_centre_ras(view):
    return view.convert_position_to_ras(view.rect().center())


def test_every_interface_gives_the_same_text_and_the_desktop_workflow_runs(
    app, in_process_jobs, lungcad, monkeypatch, tmp_path
):
    monkeypatch.setattr(view_3d, "DELAY_MS", 0)
    scan_path = tmp_path / "scan.nrrd"
    sitk.WriteImage(sitk.ReadImage(exam_workflow.SCAN_PATH)[:, :, 18:35], scan_path)  # The slices with both nodules.
    monkeypatch.setattr(exam_workflow, "SCAN_PATH", scan_path)
    text = exam_workflow.analyse_scan()
    lungcad("batch", scan_path, "--out", tmp_path / "cohort", "--jobs", 1)
    batch_result = json.loads(next(tmp_path.glob("cohort/*/result.json")).read_bytes())
    assert text == lc.analyse(lc.load_scan(scan_path)).text == batch_result["text"]

    exam_workflow.show_3d_view()
    reader = Reader(app)
    overlay = reader.exam.patternNodes.getNode("labels").GetDisplayNode()
    for module_name in ("ILDClassifier", "NoduleClassifier"):
        app.open_module(module_name)
        assert overlay.GetVisibility2D() == (module_name == "ILDClassifier")
    app.view_3d.render_pixels()
    assert {"ground_glass", "right", "left"} <= reader.exam.surfaceNodes.keys()
    nodule_rows = [row for row in reader.exam.rows.values() if row.record and row.key != reader.exam.selectedKey]
    front_row = min(nodule_rows, key=lambda row: row.positionLps[1])
    app.click_in_3d(front_row.positionLps * TO_RAS)
    assert reader.exam.selectedRow is front_row
    assert np.allclose(get_centre_ras(app.views["Red"]), front_row.positionLps * TO_RAS, atol=3)
    display_nodes = [node.GetDisplayNode() for node, _ in reader.exam.surfaceNodes.values()]
    for is_blind in (True, False):
        binding.startWatcher().blind = is_blind
        binding.startWatcher().update()
        assert {(node.GetVisibility2D(), node.GetVisibility3D()) for node in display_nodes} == {(False, not is_blind)}
    exam_workflow.review_and_compare(tmp_path / "scene.mrb")


def test_a_desktop_run_fails_on_critical_messages_and_tracebacks():
    harmless = f"[CRITICAL][Stream] 09.01 (unknown:0) - UserWarning\n[WARNING][Python] - {run_in_slicer.END_MARKER}\n"
    assert run_in_slicer.find_log_errors(harmless) == []
    for line in ("[CRITICAL][Qt] - Failed to access item", "[CRITICAL][Stream] - Traceback (most recent call last):"):
        assert run_in_slicer.find_log_errors(harmless + line) == [line]
    assert run_in_slicer.find_log_errors("")


def test_either_module_opens_the_other_at_a_finding(app, reader, nodules_ras):
    reader.click_nodules(*nodules_ras)
    first_key, second_key = reader.exam.rows
    openModuleAt("ILDClassifier", first_key)
    ild_panel = slicer.util.getModuleWidget("ILDClassifier").panel
    assert ild_panel.entered and ild_panel.sceneExam is reader.exam and reader.exam.selectedKey == first_key
    assert np.allclose(get_centre_ras(app.views["Red"]), nodules_ras[0], atol=3)
    openModuleAt("NoduleClassifier", second_key)
    assert reader.ui.nameEdit.text == "Nodule 2" and reader.ui.findingTable.currentRow() == 1
    app.click_widget(reader.ui.patternsButton)
    assert ild_panel.entered


def test_w_switches_the_window_and_l_the_layout(app, reader, volume):
    display_node = volume.GetDisplayNode()
    for expected in ((400, 40), (1500, -600)):
        app.press_key("W")
        assert (display_node.GetWindow(), display_node.GetLevel()) == expected
    app.press_key("L")
    assert app.view_3d.isVisible() and app.views["Red"].width() > 2 * app.views["Green"].width()
    app.press_key("L")
    assert layouts.getLayoutNode().GetViewArrangement() == slicer.vtkMRMLLayoutNode.SlicerLayoutFourUpView


@pytest.fixture
def reviewed_reader(app):
    """At a reviewed exam with a prior and four quality flags."""
    reader = Reader(app)
    app.load_scene(STORED / "0.2.0/nodule-scene.mrb")
    app.select_item(reader.panel.header.volumeSelector, "Chest")
    app.click_cell(reader.ui.findingTable, 0)
    return reader


def test_the_prior_scrolls_with_the_current_scan(app, reviewed_reader):
    app.press_key("L")
    reviewed_reader.open_tab("Prior")
    prior_view = app.views["Green"]
    current_view = app.views["Yellow"]
    assert not app.views["Red"].isVisible() and prior_view.height() > 700
    offset = get_centre_ras(prior_view) - get_centre_ras(current_view)
    assert offset[2] == pytest.approx(300, abs=1)
    for view, step_mm in ((current_view, 20), (prior_view, -35)):
        expected_offset = view.node.GetSliceOffset() + step_mm
        view.logic.SetSliceOffset(expected_offset)
        app.process_events()
        assert view.node.GetSliceOffset() == pytest.approx(expected_offset)
        assert np.allclose(get_centre_ras(prior_view) - get_centre_ras(current_view), offset, atol=1)
    reviewed_reader.open_tab("Finding")
    assert app.views["Red"].isVisible() and app.view_3d.isVisible()


def test_the_keys_buttons_and_answers_fit_a_small_screen(app, reviewed_reader):
    app.resize_window(1366, 768)
    app.open_module("SegmentEditor")
    panel_height = app.panel.height()
    reviewed_reader.open_panel()
    ui = reviewed_reader.ui
    always_shown = (ui.analyseButton, ui.findingTable, ui.acceptButton, reviewed_reader.panel.header.statusLabel)
    tabs = {"Finding": [ui.suspicionLabel], "Prior": [ui.changeLabel], "Result": [ui.categoryLabel, ui.copyButton]}
    for title, widgets in tabs.items():
        reviewed_reader.open_tab(title)
        assert [widget.name for widget in (*always_shown, *widgets) if not app.is_on_screen(widget)] == []
    app.open_module("SegmentEditor")
    assert app.panel.height() == panel_height  # The Data Probe is expanded again.


def test_deleting_another_segmentation_hides_no_outline(app, reader, nodules_ras):
    other_node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode")
    reader.click_nodules(nodules_ras[0])
    slicer.mrmlScene.RemoveNode(other_node)
    app.process_events()
    assert reader.exam.nodes.getNode("outlines").GetDisplayNode().GetSegmentVisibility(reader.exam.selectedKey)


def test_the_previous_category_is_proposed_from_the_prior_and_can_be_given(app, reviewed_reader):
    ui = reviewed_reader.ui
    reviewed_reader.open_tab("Result")
    assert ui.previousCategoryBox.currentText == "4B, from the prior"
    app.select_item(ui.previousCategoryBox, "3")
    assert reviewed_reader.exam.session.patient.previous_category == "3"
    app.select_item(ui.settingBox, "First screening CT")
    assert not ui.previousCategoryBox.visible


def test_deleting_the_chosen_prior_selects_no_other_volume(app, phantom):
    scan = replace(phantom.scan, hu=phantom.scan.hu[60:64], origins_lps=phantom.scan.origins_lps[60:64])
    chosen_volume, *_ = (addVolume(scan, name) for name in ("Chosen", "Stranger", "Chest"))
    reader = Reader(app)
    app.select_item(reader.ui.priorSelector, "Chosen")
    slicer.mrmlScene.RemoveNode(chosen_volume)
    app.process_events()
    assert reader.ui.priorSelector.currentNode() is None


@pytest.mark.parametrize("module_name", ["NoduleClassifier", "ILDClassifier"])
def test_the_widget_is_built_without_a_main_window(app, module_name):
    with app.remove_main_window():
        assert slicer.util.getModule(module_name).widgetRepresentation().self().panel
        app.process_events()


def test_reviewing_a_saved_exam_in_both_modules_does_not_import_torch():
    code = """
import sys, harness
with harness.get_application().run_session(harness.list_module_directories()) as app:
    from lungcad_slicer import jobs, quality
    jobs.startWorker = lambda: None
    quality.DELAY_MS = 10**9
    from nodule_reading import Reader
    reader = Reader(app)
    app.load_scene(sys.argv[1])
    app.select_item(reader.panel.header.volumeSelector, "Chest")
    app.press_key("X")
    reader.open_tab("Result")
    app.open_module("ILDClassifier")
    print(bool(reader.ui.impressionLabel.text), sorted({"torch", "matplotlib", "sklearn"} & sys.modules.keys()))
"""
    environment = os.environ | {"PYTHONPATH": str(harness.TESTING / "slicer")}
    command = [sys.executable, "-c", code, STORED / "0.2.0/nodule-scene.mrb"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.stdout.strip() == "True []", process.stderr
