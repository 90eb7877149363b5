"""Placing ROIs: clicks, drags, the lobe rule and the squares in the views."""

from dataclasses import replace

import ild_examples
import numpy as np
import pytest
import slicer
import vtk
from ild_examples import LOWER_LOBE_LPS, UPPER_LOBE_LPS, set_anatomy, show_map
from ild_reading import LPS_TO_RAS, read_cells
from nodule_reading import apply_transform, count_coloured_pixels

from lungcad_core.ild.rois import cut_roi
from lungcad_slicer.ct import addVolume

anatomy = ild_examples.anatomy
pattern_map = ild_examples.pattern_map
user = ild_examples.user


def test_a_click_in_any_view_drops_an_exact_axial_square(user, app, phantom):
    hits = user.click_points(UPPER_LOBE_LPS) + user.click_points(LOWER_LOBE_LPS, view="Green")
    assert [roi.lobe for roi in user.collection.rois()] == ["RUL", "LLL"]
    assert [row[0][0] for row in read_cells(user.ui.lobeTable)] == list("✓○○○✓")
    for roi, hit in zip(user.collection.rois(), hits, strict=True):
        assert np.array_equal(user.collection.context(roi), cut_roi(phantom.scan, hit))
        bounds = [0.0] * 6
        user.panel.roiMarkups.nodes[roi.id].GetRASBounds(bounds)
        edges = phantom.scan.point_at(np.add(roi.corner, [[-0.5, -0.5, -0.5], [0.5, 29.5, 29.5]])) * LPS_TO_RAS
        assert np.allclose(bounds, np.sort(edges, 0).T.ravel(), atol=1e-4)
    view = app.views["Red"]
    assert count_coloured_pixels(view) > 100
    view.node.JumpSliceByOffsetting(*(LOWER_LOBE_LPS + np.array([0, 0, 2.5])) * LPS_TO_RAS)
    assert count_coloured_pixels(view) == 0


def test_a_square_follows_a_transform_and_keeps_its_pixels(user, app, volume, phantom):
    rotation = vtk.vtkTransform()
    rotation.Translate(10, -15, 5)
    rotation.RotateZ(8)
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    node.SetMatrixTransformToParent(rotation.GetMatrix())
    volume.SetAndObserveTransformNodeID(node.GetID())
    world_ras = np.array(rotation.TransformPoint(UPPER_LOBE_LPS * LPS_TO_RAS))
    user.click_points(world_ras * LPS_TO_RAS)
    (roi,) = user.collection.rois()
    assert np.allclose(roi.point_lps, UPPER_LOBE_LPS, atol=1.3) and np.allclose(
        user.get_roi_centres()[roi.id], world_ras, atol=1.5
    )


def test_dragging_moves_an_roi_and_asks_before_voiding_labels(user, app):
    user.click_points(UPPER_LOBE_LPS)
    (roi,) = user.collection.rois()
    app.select_item(user.ui.lobeBox, "Right middle")
    start = user.get_roi_centres()[roi.id]
    app.drag_mouse(start, start + np.array([0, 8, 0]))
    moved = user.collection.roi(roi.id)
    assert moved.lobe == "RML" and np.allclose(np.subtract(moved.corner, roi.corner), (0, -10, 0), atol=1)
    user.collection.label(roi.id, "A", "normal")
    for is_confirmed in (False, True):
        app.dialogs.answers.append(is_confirmed)
        app.drag_mouse(user.get_roi_centres()[roi.id], start)
        assert (bool(user.collection.labels("A")), user.collection.roi(roi.id) == moved) == (
            not is_confirmed,
            not is_confirmed,
        )
        assert np.allclose(user.get_roi_centres()[roi.id], start + np.array([0, 0 if is_confirmed else 8, 0]), atol=1)
    assert user.panel.roiMarkups.nodes[roi.id].GetSize() == pytest.approx((24, 24, 2.5))


def test_a_square_that_is_resized_or_deleted_in_slicer_comes_back(user, app):
    user.click_points(UPPER_LOBE_LPS)
    before = user.get_roi_centres()
    ((key, node),) = user.panel.roiMarkups.nodes.items()
    assert not node.GetDisplayNode().GetHandlesInteractive()
    node.SetSize(40, 40, 40)
    node.InvokeEvent(node.PointEndInteractionEvent)
    app.process_events()
    assert node.GetSize() == pytest.approx((24, 24, 2.5))
    for remove in (slicer.mrmlScene.RemoveNode, lambda node: node.RemoveAllControlPoints()):
        remove(user.panel.roiMarkups.nodes[key])
        app.process_events()
        assert user.panel.roiMarkups.nodes[key].GetScene() and np.allclose(user.get_roi_centres()[key], before[key])


def test_the_lobe_rule_flags_and_removal(user, app):
    nearby_lps = UPPER_LOBE_LPS + np.array([0, -35, 0])
    user.click_points(UPPER_LOBE_LPS, nearby_lps)
    assert "RUL has its ROI" in user.last_status and len(user.collection.rois()) == 1
    app.click_cell(user.ui.lobeTable, 1)
    user.click_points(nearby_lps)
    user.expand_section(user.ui.collectionSection)
    app.click_widget(user.ui.ruleBox)
    user.click_points(np.array([100, 185, 160]))
    assert [roi.lobe for roi in user.collection.rois()] == ["RUL", "RML", "RUL"]
    assert "pleura" in read_cells(user.ui.lobeTable)[1][1]
    user.collection.label(user.collection.rois()[2].id, "A", "normal")
    user.click_and_wait(user.ui.removeButton, False)
    user.click_and_wait(user.ui.removeButton, True)
    assert len(user.collection.rois()) == len(user.get_roi_centres()) == 2


def test_scans_without_tags_can_be_given_one_patient_and_keep_the_site(user, app, phantom):
    user.click_points(UPPER_LOBE_LPS)
    app.type_text(user.ui.patientEdit, "case 7")
    app.type_text(user.ui.siteEdit, "North")
    addVolume(replace(phantom.scan, hu=phantom.scan.hu[60:68] + 1), "Part")
    app.process_events()
    assert user.ui.patientEdit.text == "" and not user.get_roi_centres()
    app.type_text(user.ui.patientEdit, "Case 7")
    set_anatomy(user, None)
    user.click_points(np.array([100, 130, 10]))
    assert "cannot tell the lobe" in user.last_status
    first, second = user.collection.rois()
    assert first.patient == second.patient and first.scan != second.scan and first.site == second.site == "North"

    user.enter_reader("A")
    for _ in range(2):  # the views follow the ROI from case to case
        assert user.panel.ct.scan.fingerprint == user.panel.labelTab.queue.current.scan
        assert list(user.get_roi_centres()) == ["current"]
        user.press_keys("1")


def test_hardening_the_map_or_a_square_alone_moves_neither(user, app, volume, pattern_map):
    user.click_points(UPPER_LOBE_LPS)
    transform = apply_transform(volume, [20, -10, 5])
    ((key, centre_ras),) = user.get_roi_centres().items()
    app.open_module("SegmentEditor")
    user.panel.roiMarkups.nodes[key].HardenTransform()
    volume.Modified()
    user.open_module()
    assert (
        np.allclose(user.get_roi_centres()[key], centre_ras)
        and user.panel.roiMarkups.nodes[key].GetDisplayNode().GetVisibility2D()
    )

    show_map(user, pattern_map)
    node = slicer.util.getNode("Lung patterns")
    node.HardenTransform()
    volume.Modified()
    app.process_events()
    assert node.GetParentTransformNode() is transform
    assert np.array_equal(user.session.patterns.labels, pattern_map.labels)


def test_a_zoomed_view_is_centred_on_an_roi_that_is_outside_it(user, app):
    user.click_points(UPPER_LOBE_LPS, LOWER_LOBE_LPS)
    view = app.views["Red"]
    view.set_field_of_view(60)

    def is_in_view(roi):
        return view.rect().contains(view.convert_ras_to_position(roi.point_lps * LPS_TO_RAS))

    for row, roi in zip((0, 4), user.collection.rois(), strict=True):
        app.click_cell(user.ui.lobeTable, row)
        assert is_in_view(roi)
    user.enter_reader("A")
    for _ in range(2):
        assert is_in_view(user.panel.labelTab.queue.current)
        user.press_keys("1")


def test_a_fixed_pixel_size_is_set_before_the_first_roi_and_sizes_the_square(user, app):
    user.expand_section(user.ui.collectionSection)
    app.click_widget(user.ui.fixedPixelBox)
    user.ui.pixelSizeBox.value = 0.5
    user.click_points(UPPER_LOBE_LPS)
    (roi,) = user.collection.rois()
    assert roi.pixel_mm == (0.5, 0.5) and not user.ui.fixedPixelBox.enabled and "15 mm wide" in user.ui.countLabel.text
    assert user.panel.roiMarkups.nodes[roi.id].GetSize() == pytest.approx((15, 15, 2.5))
