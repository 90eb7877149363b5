"""A map's figures in the panel, and the brush that they follow."""

import json
from dataclasses import replace

import ild_examples
import numpy as np
import pytest
import slicer
from harness.pythonqt import unwrap_value
from ild_examples import LOWER_LOBE_LPS, UPPER_LOBE_LPS, show_map
from ild_reading import LPS_TO_RAS, Radiologist, read_cells

import lungcad_core as lc
from lungcad_core import patterns
from lungcad_core.ild.editing import edit_map
from lungcad_core.imaging.description import Flag
from lungcad_core.simulation.phantom import DISEASE
from lungcad_slicer import segments

pattern_map = ild_examples.pattern_map
CONSOLIDATION_LPS = np.array(DISEASE[patterns.CONSOLIDATION][0])


@pytest.fixture
def user(app, volume, pattern_map):
    radiologist = Radiologist(app)
    flag = Flag("dense_lung", "Look at the left base.")
    show_map(radiologist, replace(pattern_map, notes=(flag.message,)), (flag,))
    return radiologist


def read_figures(user):
    tables = user.ui.summaryTable, user.ui.mapTable, user.ui.densityTable, user.ui.zoneTable
    return [*map(read_cells, tables), user.ui.densityLabel.text, unwrap_value(user.ui.chartLabel).pixmap().toImage()]


def read_scene_labels(user):
    return segments.getSegmentLabels(user.panel.ct, slicer.util.getNode("Lung patterns"), patterns.PATTERNS)


def is_tinted(view, lps):
    view.node.JumpSliceByOffsetting(*lps * LPS_TO_RAS)
    position = view.convert_ras_to_position(lps * LPS_TO_RAS)
    return np.ptp(view.render_pixels()[position.y(), position.x()]) > 10


def test_flags_lead_and_then_distribution_and_normalised_densitometry(user, pattern_map):
    assert [text for text in user.list_visible_texts() if "left base" in text] == ["⚠ Look at the left base."]
    summary = {row[0]: row[1:] for row in read_cells(user.ui.summaryTable)}
    assert (summary["Fibrosis"][2], summary["Emphysema"][2]) == ("Lower", "Upper")
    assert summary["Fibrosis"][0] == f"{pattern_map.regions['lungs'].fibrosis_percent:.0f}"
    lungs = pattern_map.regions["lungs"]
    (normalised, raw) = user.ui.densityLabel.text.splitlines()
    assert f"{lungs.normalised_perc15_hu:.0f} HU" in normalised and f"{lungs.laa950_percent:.1f}%" in raw


def test_the_figures_follow_each_stroke_and_each_undo(user, app, phantom, pattern_map):
    initial_figures = read_figures(user)
    user.press_keys("E")
    user.paint_stroke(UPPER_LOBE_LPS, UPPER_LOBE_LPS)
    first_figures = read_figures(user)
    assert is_tinted(app.views["Red"], CONSOLIDATION_LPS)
    user.paint_stroke(CONSOLIDATION_LPS - (0, 15, 0), CONSOLIDATION_LPS + np.array([0, 15, 0]))
    second_figures = read_figures(user)
    changed_voxels = user.session.patterns.zones != pattern_map.lobes
    assert all(
        now != previous_figures for now, previous_figures in zip(second_figures[1::4], first_figures[1::4], strict=True)
    )
    assert changed_voxels[28].sum() * 0.8**2 == pytest.approx(30 * 20 + np.pi * 10**2, rel=0.1)
    assert not is_tinted(app.views["Red"], CONSOLIDATION_LPS) and "corrected by hand" in user.ui.notesLabel.text

    app.select_item(user.ui.brushBox, "Left upper lobe")
    user.paint_stroke(LOWER_LOBE_LPS + np.array([0, 0, 35]), LOWER_LOBE_LPS, "Green")
    user.paint_stroke(UPPER_LOBE_LPS - (0, 30, 0), UPPER_LOBE_LPS - (0, 40, 0))
    assert "changed nothing" in user.status
    result = user.session.patterns
    expected = edit_map(phantom.scan, pattern_map, result.zones)
    assert result.zones[phantom.scan.voxel_at(LOWER_LOBE_LPS)] == 4 and np.array_equal(
        read_scene_labels(user), expected.labels
    )
    assert result.regions == expected.regions

    for key, previous_figures in (("Z", second_figures), ("Ctrl+Z", first_figures), ("Z", initial_figures)):
        app.press_key(key)
        assert read_figures(user) == previous_figures
    assert np.array_equal(read_scene_labels(user), pattern_map.labels) and not user.ui.undoButton.enabled
    user.open_tab("Place")
    user.paint_stroke(UPPER_LOBE_LPS, UPPER_LOBE_LPS)
    user.open_tab("Classify")
    assert read_figures(user) == initial_figures and not slicer.util.getNodesByClass("vtkMRMLMarkupsFiducialNode")


def test_corrections_are_saved_exported_and_never_mixed_with_other_edits(
    user, app, pattern_map, in_process_jobs, tmp_path
):
    user.press_keys("E")
    user.paint_stroke(CONSOLIDATION_LPS, CONSOLIDATION_LPS)
    previous_figures = read_figures(user)
    app.save_scene(tmp_path / "case.mrb")
    app.close_scene()
    app.load_scene(tmp_path / "case.mrb")
    assert read_figures(user) == previous_figures and not user.ui.brushButton.checked

    app.click_widget(user.ui.brushButton)
    user.paint_stroke(UPPER_LOBE_LPS, UPPER_LOBE_LPS)
    zones = user.session.patterns.zones
    user.click_and_wait(user.ui.exportButton, tmp_path)
    result = json.loads((tmp_path / "lungcad-ild-1/result.json").read_bytes())["patterns"]
    assert result["percent"] == edit_map(user.panel.ct.scan, pattern_map, zones).percent != pattern_map.percent
    assert result["anatomy"]["edited"]

    slicer.util.getNode("Lung patterns").GetSegmentation().ClearSegment("normal")
    user.paint_stroke(LOWER_LOBE_LPS, LOWER_LOBE_LPS)
    assert "Map again" in user.status
    user.panel.sceneExam.patternNodes.takeUserSegments()
    assert user.panel.sceneExam.patternNodes.sourceNode is slicer.util.getNode("Lobes")  # for the next map


def test_the_overlay_omits_listed_nodules_and_a_saved_map_keeps_their_labels(user, app, phantom, pattern_map, tmp_path):
    box = tuple(slice(index - 2, index + 3) for index in phantom.scan.voxel_at(CONSOLIDATION_LPS))
    mask = np.zeros(phantom.scan.hu.shape, bool)
    mask[box] = True
    user.session.add_detections([lc.assess_outline(phantom.scan, mask)])
    user.panel.sceneExam.commit()
    assert pattern_map.labels[box].all() and not read_scene_labels(user)[box].any()
    user.press_keys("E")
    app.select_item(user.ui.brushBox, "Reticular")
    user.paint_stroke(CONSOLIDATION_LPS, CONSOLIDATION_LPS)
    painted_labels = user.session.patterns.labels
    assert np.array_equal(read_scene_labels(user), user.session.exam.patterns.render_labels())
    assert not read_scene_labels(user)[box].any()

    app.save_scene(tmp_path / "case.mrb")
    app.close_scene()
    app.load_scene(tmp_path / "case.mrb")
    assert np.array_equal(user.session.patterns.labels, painted_labels) and not read_scene_labels(user)[box].any()
    user.session.reject_nodule(0)
    user.panel.sceneExam.commit()
    app.process_events()
    assert np.array_equal(read_scene_labels(user), painted_labels) and user.ui.mapTable.visible


def test_a_repainted_pattern_changes_the_figures_and_becomes_an_roi(user, app, pattern_map, tmp_path):
    initial_figures = read_figures(user)
    user.press_keys("E")
    app.select_item(user.ui.brushBox, "Honeycombing")
    user.paint_stroke(LOWER_LOBE_LPS, LOWER_LOBE_LPS)
    user.press_keys("Z")
    assert read_figures(user) == initial_figures and not user.ui.addRoisButton.visible
    user.paint_stroke(UPPER_LOBE_LPS, UPPER_LOBE_LPS + np.array([0, 20, 0]))
    assert read_scene_labels(user)[user.session.scan.voxel_at(UPPER_LOBE_LPS)] == patterns.HONEYCOMBING
    assert user.session.exam.patterns.percent["honeycombing"] > pattern_map.percent["honeycombing"]
    assert read_cells(user.ui.mapTable) != initial_figures[1]
    app.click_widget(user.ui.addRoisButton)
    assert "need a collection" in user.status

    app.save_scene(tmp_path / "case.mrb")
    app.close_scene()
    app.load_scene(tmp_path / "case.mrb")
    user.create_collection(tmp_path / "site")
    user.open_tab("Classify")
    app.click_widget(user.ui.addRoisButton)
    (roi,) = user.collection.rois()
    assert roi.lobe == "RUL" and np.allclose(roi.point_lps, UPPER_LOBE_LPS + np.array([0, 10, 0]), atol=8)
    assert not user.collection.history()
