"""The pattern map: the user's lobes, edits in other modules, a prior, and scripts."""

import json
import sys
from dataclasses import replace

import ild_examples
import numpy as np
import pytest
import slicer
from ild_examples import LOWER_LOBE_LPS, UPPER_LOBE_LPS, show_map
from ild_reading import Radiologist, read_cells
from nodule_reading import apply_transform, count_coloured_pixels

import lungcad_core as lc
from lungcad_core.anatomy.names import LOBES
from lungcad_core.imaging.volume_files.segmentations import Segment
from lungcad_core.patterns import HONEYCOMBING
from lungcad_slicer import segments
from lungcad_slicer.ct import CT, addVolume

anatomy = ild_examples.anatomy
pattern_map = ild_examples.pattern_map
user = ild_examples.user


def test_a_map_needs_no_collection_and_takes_the_users_lobes(app, volume, anatomy, in_process_jobs):
    user = Radiologist(app)
    assert user.panel.currentTab is user.panel.classifyTab and not user.panel.ui.collectionRow.visible
    user_node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", "Mine")
    names = ["right upper lobe", "right middle lobe", "right lower lobe", "left upper lobe", "left lower lobe", "liver"]
    segments.putLabels(CT(volume), user_node, anatomy.lobes, {name: Segment(name, (1, 1, 1)) for name in names})
    app.select_item(user.ui.lobeSelector, "Mine")
    for _ in range(2):
        app.click_widget(user.ui.mapButton)
    patterns = user.session.patterns
    volumes_l = np.bincount(anatomy.lobes[patterns.labels > 0])[1:] * 0.8 * 0.8 * 2.5 / 1e6
    assert read_cells(user.ui.mapTable)[-1][2:] == [f"{volume_l:.2f}" for volume_l in volumes_l]
    assert patterns.anatomy["lobes"] == "user"
    assert len(slicer.util.getNodesByClass("vtkMRMLSegmentationNode")) == 4
    addVolume(replace(user.panel.ct.scan, hu=user.panel.ct.scan.hu + 1), "Another patient")
    app.process_events()
    assert user.ui.lobeSelector.currentNode() is None and not user.ui.outcome.visible
    assert count_coloured_pixels(app.views["Red"]) == 0


def test_an_edited_map_is_neither_exported_with_old_figures_nor_thrown_away(
    user, app, volume, pattern_map, in_process_jobs
):
    show_map(user, pattern_map)
    node = slicer.util.getNode("Lung patterns")
    node.GetSegmentation().ClearSegment("normal")
    app.click_widget(user.ui.exportButton)
    assert "have been changed" in user.status
    apply_transform(volume, [20, -10, 5])
    volume.HardenTransform()
    app.process_events()
    app.click_widget(user.ui.mapButton)
    assert node.GetScene() and node.GetName() == "Lung patterns, edited" and not node.GetDisplayVisibility()
    slicer.mrmlScene.RemoveNode(user.panel.sceneExam.patternNodes.getNode("labels"))
    app.process_events()
    assert not user.ui.outcome.visible


@pytest.mark.parametrize("uses_user_lobes", [False, True])
def test_figures_are_hidden_after_a_lobe_edit_and_the_next_map_takes_the_edit(
    user, app, anatomy, pattern_map, in_process_jobs, uses_user_lobes
):
    show_map(user, pattern_map)
    node = slicer.util.getNode("Lobes")
    ct = user.panel.ct
    if uses_user_lobes:
        node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", "Mine")
        segments.putLabels(ct, node, anatomy.lobes, {name: Segment(name, (1, 1, 1)) for name in LOBES})
        app.select_item(user.ui.lobeSelector, "Mine")
        app.click_widget(user.ui.mapButton)
    app.open_module("SegmentEditor")
    user.open_module()
    assert user.ui.mapTable.visible

    app.open_module("SegmentEditor")
    lobes = anatomy.lobes.copy()
    lobes[48:56][lobes[48:56] == 4] = 5
    for value in (4, 5):
        segments.putSegment(ct, node, LOBES[value - 1], tuple(map(slice, (0, 0, 0), lobes.shape)), lobes == value)
    user.open_module()
    assert not user.ui.mapTable.visible and "Map again" in user.status
    app.click_widget(user.ui.mapButton)
    assert user.ui.mapTable.visible and np.array_equal(user.session.patterns.zones, lobes)


def test_the_next_map_takes_what_the_brush_has_corrected(app, phantom, in_process_jobs):
    addVolume(lc.Scan.from_array(phantom.scan.hu[62:66], (0.8, 0.8, 2.5)), "Slab")
    user = Radiologist(app)
    app.click_widget(user.ui.mapButton)
    initial_zones = user.session.patterns.zones
    user.press_keys("E")
    user.paint_stroke((100, 130, 5), (100, 100, 5))
    corrected_zones = user.session.patterns.zones
    app.select_item(user.ui.brushBox, "Honeycombing")
    user.paint_stroke((220, 150, 5), (220, 150, 5))
    app.click_widget(user.ui.mapButton)
    assert user.session.patterns.labels[user.session.scan.voxel_at((220, 150, 5))] == HONEYCOMBING
    assert np.array_equal(user.session.patterns.zones, corrected_zones) and (corrected_zones != initial_zones).any()
    assert not user.ui.brushButton.checked and len(slicer.util.getNodesByClass("vtkMRMLSegmentationNode")) <= 4


def test_a_prior_is_compared_after_asking_if_it_is_doubtful(
    user, app, volume, phantom, pattern_map, in_process_jobs, tmp_path
):
    prior_hu = phantom.scan.hu[40:70] + 300 * (phantom.lungs[40:70] == 1).astype(np.int16)
    addVolume(lc.Scan.from_array(prior_hu, (0.8, 0.8, 2.5)), "Earlier")
    app.process_events()
    app.select_item(user.panel.header.volumeSelector, "Chest")
    show_map(user, pattern_map)
    user.press_keys("E")
    user.paint_stroke(LOWER_LOBE_LPS, LOWER_LOBE_LPS)
    user.expand_section(user.ui.priorSection)
    app.select_item(user.ui.priorSelector, "Earlier")
    user.click_and_wait(user.ui.compareButton, True)
    assert "both lungs whole" in app.dialogs.shown[-1]
    user.click_and_wait(user.ui.exportButton, tmp_path)
    change = json.loads((tmp_path / "lungcad-ild-1/result.json").read_text())["patterns"]["change"]["regions"]
    points = change["right"]["normal"]["change"]
    assert "Only one scan's lungs or lobes were corrected" in user.ui.changeLabel.text
    assert points > 30 and read_cells(user.ui.changeTable)[0][2] == f"{points:+.0f}"
    user.paint_stroke(UPPER_LOBE_LPS, UPPER_LOBE_LPS)
    assert not user.ui.changeTable.visible  # It described the map before the stroke.
    user.press_keys("Z")
    assert user.ui.changeTable.visible


def test_a_script_can_map_without_the_panel(app, volume):
    result = sys.modules["ILDClassifier"].ILDClassifierLogic().mapLungs(volume)
    segment_mask = slicer.util.arrayFromSegmentBinaryLabelmap(slicer.util.getNode("Lung patterns"), "normal", volume)
    assert segment_mask.any() and np.array_equal(segment_mask > 0, result.labels == 1)
    assert Radiologist(app).ui.mapTable.visible


def test_one_real_slice_is_mapped_by_side(app, series, in_process_jobs):
    addVolume(lc.Scan.from_array(series.hu[70], (*series.pixel_mm, 2.5)), "Slice")
    user = Radiologist(app)
    app.click_widget(user.ui.mapButton)
    table = user.ui.mapTable
    assert [table.horizontalHeaderItem(column).text() for column in (1, 2, 3)] == ["All", "Right", "Left"]
    assert read_cells(table)[-1][0] == "Honeycombing" and "single slice" in user.panel.header.qualityLabel.text
    assert user.session.patterns.zones.max() == 2
