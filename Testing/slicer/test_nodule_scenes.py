"""Nodules through saved scenes, other volumes and transforms: never lost, and never on the wrong scan."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import slicer
import vtk
from nodule_reading import TO_RAS, apply_transform, count_coloured_pixels, list_scene_nodes
from scipy import ndimage
from scipy.spatial.transform import Rotation

import lungcad_core as lc
from lungcad_slicer import binding
from lungcad_slicer.ct import CT, addVolume


@pytest.fixture
def other_scan(phantom):
    """The mirror image: another patient, in the same place."""
    return replace(phantom.scan, hu=phantom.scan.hu[:, :, ::-1].copy())


def list_nodule_dicts(reader):
    return [nodule.to_dict() for nodule in reader.nodules]


def test_everything_survives_saving_and_reopening(app, reader, volume, nodules_ras, tmp_path):
    reader.click_nodules(*nodules_ras[:2])
    app.type_text(reader.ui.nameEdit, 'Ré; "x": <1> | 50%3B')
    app.select_item(reader.ui.typeBox, "Non-solid")
    app.select_item(reader.ui.ratingBox, "5: highly suspicious")
    reader.paint_segment(reader.exam.selectedKey, ndimage.binary_dilation(reader.read_segment(1)))
    app.click_cell(reader.ui.findingTable, 0)
    before = list_nodule_dicts(reader)
    rows = reader.rows
    outline = reader.read_segment(1)
    app.click_widget(reader.ui.addButton)
    app.save_scene(tmp_path / "scene.mrb")
    app.close_scene()
    assert reader.rows == [] and reader.panel.ct is None and not reader.ui.addButton.checked

    app.load_scene(tmp_path / "scene.mrb")
    assert (list_nodule_dicts(reader), reader.rows, reader.ui.nameEdit.text) == (before, rows, "Nodule 1")
    assert np.array_equal(reader.read_segment(1), outline) and "measured" not in reader.status
    assert len(slicer.util.getNodesByClass("vtkMRMLMarkupsFiducialNode")) == 1
    app.click_widget(reader.ui.deleteButton)
    reader.click_nodules(nodules_ras[0])
    assert [row[1:] for row in reader.rows] == [rows[1][1:], rows[0][1:]] and np.array_equal(
        reader.read_segment(0), outline
    )


def test_an_edit_saved_before_it_was_measured_is_measured_on_reopening(app, reader, nodules_ras, tmp_path):
    reader.click_nodules(nodules_ras[0])
    grown = ndimage.binary_dilation(reader.read_segment(0))
    app.click_widget(reader.ui.editButton)
    reader.paint_segment(reader.exam.selectedKey, grown)
    app.save_scene(tmp_path / "scene.mrb")
    app.close_scene()
    app.load_scene(tmp_path / "scene.mrb")
    reader.open_panel()
    assert reader.nodules[0].mask.sum() == grown.sum()


def test_a_scene_added_to_another_keeps_each_scans_nodules(app, reader, other_scan, nodules_ras, tmp_path):
    reader.click_nodules(*nodules_ras[:2])
    before = list_nodule_dicts(reader)
    app.save_scene(tmp_path / "scene.mrb")
    app.close_scene()
    addVolume(other_scan, "Other")
    app.process_events()
    plane, row, column = other_scan.index_at(nodules_ras[0] * TO_RAS)
    reader.click_nodules(other_scan.point_at([plane, row, other_scan.hu.shape[2] - 1 - column]) * TO_RAS)
    others = list_nodule_dicts(reader)
    app.load_scene(tmp_path / "scene.mrb")
    for name, expected in (("Other", others), ("Chest", before)):
        app.select_item(reader.panel.header.volumeSelector, name)
        assert list_nodule_dicts(reader) == expected != []


def test_results_of_a_newer_version_are_left_untouched(app, reader, nodules_ras):
    reader.click_nodules(nodules_ras[0])
    record = reader.exam.nodes.recordNode
    newer = json.dumps({"format": 99, "nodules": "in a form yet to come"})
    record.SetParameter("nodules", newer)
    app.reload_module("NoduleClassifier")
    reader.open_panel()
    assert "newer LungCAD" in reader.status and not reader.ui.addButton.enabled and reader.rows == []
    assert record.GetParameter("nodules") == newer


def test_results_are_shown_only_with_their_own_scan(app, reader, volume, other_scan, nodules_ras):
    reader.click_nodules(nodules_ras[0])
    rows = reader.rows
    other = addVolume(other_scan, "Other")
    app.process_events()
    for view in app.views.values():
        view.node.JumpSliceByOffsetting(*nodules_ras[0])
    assert reader.panel.ct.volume is other and reader.rows == []
    assert [count_coloured_pixels(view) for view in app.views.values()] == [0, 0, 0]
    app.select_item(reader.panel.header.volumeSelector, "Chest")
    app.click_cell(reader.ui.findingTable, 0)
    assert reader.rows == rows and count_coloured_pixels(app.views["Red"]) > 20

    app.views["Green"].logic.GetSliceCompositeNode().SetBackgroundVolumeID(other.GetID())
    reader.click_nodules(nodules_ras[1], view="Green")
    assert reader.rows == rows and count_coloured_pixels(app.views["Green"]) == 0 < count_coloured_pixels(
        app.views["Yellow"]
    )
    app.open_module("SegmentEditor")
    app.views["Red"].logic.GetSliceCompositeNode().SetBackgroundVolumeID(other.GetID())
    assert count_coloured_pixels(app.views["Red"]) == 0


def test_results_are_set_aside_while_the_volume_holds_another_image(app, reader, volume, other_scan, nodules_ras):
    reader.click_nodules(nodules_ras[0])
    rows = reader.rows
    original = slicer.util.arrayFromVolume(volume).copy()
    slicer.util.updateVolumeFromArray(volume, other_scan.hu)
    app.process_events()
    assert reader.rows == [] and count_coloured_pixels(app.views["Red"]) == 0
    slicer.util.updateVolumeFromArray(volume, original)
    app.process_events()
    assert reader.rows == rows and count_coloured_pixels(app.views["Red"]) > 20


@pytest.mark.parametrize(("role", "left"), [("markers", 1), ("longAxis", 1), ("outlines", 0), ("volume", 0)])
def test_the_panel_outlives_the_deletion_of_its_nodes(app, reader, volume, phantom, nodules_ras, role, left):
    reader.click_nodules(nodules_ras[0])
    binding.removeNode(volume if role == "volume" else reader.exam.nodes.getNode(role))
    app.process_events()
    assert len(reader.rows) == left
    if role == "volume":
        addVolume(phantom.scan, "Again")
        app.process_events()
    reader.click_nodules(nodules_ras[1])
    assert len(reader.rows) == left + 1 == reader.exam.nodes.getNode("markers").GetNumberOfControlPoints()


def test_an_image_that_is_not_ct_is_refused_and_keeps_its_window(app, reader, volume, phantom):
    picture = slicer.util.addVolumeFromArray((phantom.scan.hu.clip(-1000, 20) // 4 + 250).astype(np.uint8))
    slicer.util.setSliceViewerLayers(background=picture)
    app.process_events()
    assert "not HU" in reader.status and not reader.ui.addButton.enabled
    assert picture.GetDisplayNode().GetAutoWindowLevel() and list_scene_nodes() == set()


def test_a_transform_moves_the_results_and_changes_no_number(app, reader, volume, phantom, nodules_ras):
    reader.click_nodules(nodules_ras[0])
    home = reader.get_marker_ras(0)
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("zx", [25, 10], degrees=True).as_matrix()
    matrix[:3, 3] = [40, -25, 60]
    transform = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    transform.SetMatrixTransformToParent(slicer.util.vtkMatrixFromArray(matrix))
    volume.SetAndObserveTransformNodeID(transform.GetID())
    app.views["Red"].fit()
    app.process_events()
    assert np.allclose(reader.get_marker_ras(0), matrix[:3] @ [*home, 1])
    (hit,) = reader.click_nodules(matrix[:3] @ [*nodules_ras[1], 1])
    expected = lc.assess_nodule(phantom.scan, np.linalg.solve(matrix, [*hit * TO_RAS, 1])[:3] * TO_RAS)
    assert reader.nodules[1].to_dict() == expected.to_dict() | {"name": "Nodule 2"}

    app.select_item(reader.ui.ratingBox, "3: indeterminate")
    markers = [reader.get_marker_ras(0), reader.get_marker_ras(1)]
    volume.HardenTransform()
    app.process_events()
    assert np.allclose([reader.get_marker_ras(0), reader.get_marker_ras(1)], markers, atol=0.01)
    assert np.array_equal(reader.read_segment(1), expected.mask_on(phantom.scan))
    assert (reader.nodules[1].volume_mm3, reader.nodules[1].reader_rating) == (
        pytest.approx(expected.volume_mm3, 1e-4),
        3,
    )
    assert count_coloured_pixels(app.views["Red"]) > 20


def test_the_dicom_modules_correction_of_uneven_slices_is_true_geometry(app, reader, volume, nodules_ras):
    """Slicer loads uneven or tilted slices on an even grid, under a transform that moves each to its place."""
    even = reader.panel.ct.scan
    slices, rows, columns = even.hu.shape
    shifts = np.outer(np.arange(slices), [0, 0.2, 0.25 * even.steps_mm[0]])  # tilted, and a quarter farther apart
    grid = vtk.vtkImageData(origin=volume.GetOrigin(), dimensions=(2, 2, slices))
    grid.SetSpacing(np.multiply(volume.GetSpacing(), [columns, rows, 1]))
    grid.AllocateScalars(vtk.VTK_DOUBLE, 3)
    directions = vtk.vtkMatrix4x4()
    warp = slicer.vtkOrientedGridTransform()
    volume.GetIJKToRASDirectionMatrix(directions)
    warp.SetGridDirectionMatrix(directions)
    warp.SetDisplacementGridData(grid)
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLGridTransformNode")
    node.SetAndObserveTransformToParent(warp)
    slicer.util.arrayFromGridTransform(node)[:] = shifts[:, None, None]
    volume.SetAndObserveTransformNodeID(node.GetID())
    app.process_events()

    true = replace(even, origins_lps=even.origins_lps + shifts * TO_RAS)
    assert np.allclose(CT(volume).scan.origins_lps, true.origins_lps, atol=1e-3)
    (hit,) = reader.click_nodules(true.point_at(even.index_at(nodules_ras[0] * TO_RAS)) * TO_RAS)
    expected = lc.assess_nodule(true, hit)
    assert reader.nodules[0].volume_mm3 == pytest.approx(expected.volume_mm3, 1e-3)
    assert np.allclose(reader.get_marker_ras(0) * TO_RAS, np.mean(expected.long_axis_lps, axis=0), atol=0.01)
    reader.exam.nodes.getNode("outlines").HardenTransform()
    volume.Modified()
    app.process_events()
    assert np.allclose(reader.nodules[0].centre_lps, expected.centre_lps, atol=1)
    assert reader.nodules[0].volume_mm3 == pytest.approx(expected.volume_mm3, 0.1)


def test_dicom_details_stay_with_a_scene_that_leaves_its_database(app, series_folder):
    volume = app.load_dicom(series_folder)
    details = CT(volume).scan.details
    assert len(details.files) == 140 and details.patient_id not in volume.GetAttribute("LungCAD.details")
    slicer.dicomDatabase.files.clear()
    assert CT(volume).scan.details == replace(details, files=(), patient_id="", study_date="")


def test_a_script_can_add_nodules_that_the_panel_then_shows(app, reader, volume, phantom):
    from NoduleClassifier import NoduleClassifierLogic

    findings = NoduleClassifierLogic().findings(volume)
    findings.sceneExam.session.rename_nodule(findings.add(phantom.nodules_lps[0]), "Scripted")
    findings.sceneExam.commit()
    app.process_events()
    assert [row[0] for row in reader.rows] == [nodule.name for nodule in findings.nodules()] == ["Scripted"]


@pytest.mark.parametrize("role", ["outlines", "markers"])
@pytest.mark.parametrize("hardened", [True, False])
def test_a_node_taken_off_its_cts_transform_changes_no_result(app, reader, volume, nodules_ras, role, hardened):
    reader.click_nodules(nodules_ras[0])
    before = list_nodule_dicts(reader)
    outline = reader.read_segment(0)
    transform = apply_transform(
        volume, nodules_ras[1] - nodules_ras[0]
    )  # applied twice, it would lead to the other nodule
    marker = reader.get_marker_ras(0)
    node = reader.exam.nodes.getNode(role)
    app.open_module("SegmentEditor")
    node.HardenTransform() if hardened else node.SetAndObserveTransformNodeID(None)
    transform.Modified()
    volume.Modified()
    reader.open_panel()
    assert list_nodule_dicts(reader) == before and np.array_equal(reader.read_segment(0), outline)
    assert np.allclose(reader.get_marker_ras(0), marker, atol=0.01)
    assert reader.exam.nodes.getNode(role).GetParentTransformNode() is transform


@pytest.mark.parametrize("first", ["outlines", "volume"])
def test_an_edit_that_is_not_yet_measured_outlives_hardening(app, reader, volume, nodules_ras, first):
    reader.click_nodules(nodules_ras[0])
    grown = ndimage.binary_dilation(reader.read_segment(0))
    apply_transform(volume, [20, -10, 5], [[0.9, 0.3, 0], [-0.2, 1, 0.1], [0, 0, 1.1]])
    app.click_widget(reader.ui.editButton)
    reader.paint_segment(reader.exam.selectedKey, grown)
    nodes = [reader.exam.nodes.getNode("outlines"), volume]
    for node in nodes if first == "outlines" else nodes[::-1]:
        node.HardenTransform()
    reader.open_panel()
    assert np.array_equal(reader.nodules[0].mask_on(reader.panel.ct.scan), grown)


def test_a_series_with_a_missing_slice_keeps_its_true_geometry_without_the_correction(app, series, tmp_path):
    """The correction can be turned off, and is lost when the volume is put under another transform."""
    for file in (*series.details.files[75:80], *series.details.files[81:90]):
        shutil.copy(file, tmp_path)
    volume = app.load_dicom(tmp_path)
    assert np.allclose(CT(volume).scan.origins_lps, lc.load_scan(tmp_path).origins_lps, atol=1e-3)
    slicer.util.updateVolumeFromArray(volume, slicer.util.arrayFromVolume(volume)[[0, *range(13)]])
    assert CT(volume).scan.evenly_spaced  # as after hardening the correction, these are no longer the files' slices


def test_a_thickness_that_is_not_recorded_can_be_stated(app, reader, phantom, tmp_path):
    box = reader.panel.header.thicknessBox
    scan = phantom.scan
    assert not box.visible
    addVolume(replace(scan, hu=scan.hu[::3], origins_lps=scan.origins_lps[::3], details=lc.ScanDetails()), "Thick")
    app.process_events()
    reader.click_nodules(phantom.nodules_lps[0] * TO_RAS)
    assert reader.nodules[0].volume_mm3 is None
    app.type_text(box, "7.5")
    assert reader.nodules[0].volume_mm3 > 1000 and count_coloured_pixels(app.views["Red"]) > 20
    app.save_scene(tmp_path / "scene.mrb")
    app.close_scene()
    app.load_scene(tmp_path / "scene.mrb")
    app.select_item(reader.panel.header.volumeSelector, "Thick")
    assert box.value == reader.export_exam(tmp_path)["scan"]["thickness_mm"] == 7.5
    app.type_text(box, "1")
    assert reader.nodules[0].volume_mm3 is None


def test_a_name_stays_text_in_a_question(app, reader, nodules_ras):
    reader.click_nodules(nodules_ras[0])
    app.type_text(reader.ui.nameEdit, "<b>A</b>")
    app.select_item(reader.ui.ratingBox, "3: indeterminate")
    app.dialogs.answers.append(False)
    app.click_widget(reader.ui.deleteButton)
    assert "<b>A</b>" in app.dialogs.shown[-1] and len(reader.rows) == 1
