"""Working through many scans, and looking around an ROI while labelling it."""

import sys
from dataclasses import replace

import harness
import ild_examples
import numpy as np
import pydicom
import pytest
import slicer
from ild_examples import set_anatomy
from ild_reading import LPS_TO_RAS, Radiologist, read_cells

import lungcad_core as lc
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.ild.rois import ROI_SPAN, cut_roi

sys.path.append(str(harness.TESTING / "core"))
from dicom_writer import write_series, write_volume

anatomy = ild_examples.anatomy
user = ild_examples.user
LOBE_LABELS = np.broadcast_to(np.arange(1, 6, dtype=np.uint8)[:, None, None], (5, 96, 96))
ANATOMY = Anatomy(np.minimum(LOBE_LABELS, 1), LOBE_LABELS, np.zeros_like(LOBE_LABELS))


def create_lung_scan(seed):
    return lc.Scan.from_array(np.random.default_rng(seed).normal(-850, 30, LOBE_LABELS.shape), (0.7, 0.7, 2))


@pytest.fixture
def user_without_ct(app, tmp_path):
    radiologist = Radiologist(app)
    radiologist.create_collection(tmp_path / "site")
    return radiologist


def propose_rois(user):
    set_anatomy(user, ANATOMY)
    user.click_and_wait(user.ui.proposeButton)


def list_volume_names():
    return [node.GetName() for node in slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode")]


def test_a_folder_is_worked_through_and_a_reader_can_open_an_rois_scan(user_without_ct, app, tmp_path):
    user = user_without_ct
    directory = tmp_path / "scans"
    directory.mkdir()
    (directory / "b.nrrd").write_text("no scan")
    for seed, name in enumerate(("a UIP", "c", "d")):
        write_volume(directory / f"{name}.nrrd", create_lung_scan(seed))
    user.click_and_wait(user.ui.folderButton, directory)
    assert user.status == "Press Next scan." and "4 of 4" in user.ui.worklistSection.text
    app.click_widget(user.ui.nextButton)
    assert list_volume_names() == ["Scan 1"]
    propose_rois(user)
    app.click_widget(user.ui.nextButton)
    propose_rois(user)
    app.click_widget(user.ui.removeButton)
    app.click_cell(user.ui.scanTable, 3)
    app.click_widget(user.ui.asideButton)
    assert [row[1] for row in read_cells(user.ui.scanTable)] == ["✓", "Cannot be read", "RUL", "Set aside"]
    assert list_volume_names() == ["Scan 4"] and user.ui.progressSection.text == "Progress: 9 ROIs"

    app.close_scene()
    app.reload_module("ILDClassifier")
    user.open_module()
    user.enter_reader("A")
    assert user.panel.ct is None
    user.press_keys("O")
    assert user.panel.ct.scan.fingerprint == user.panel.labelTab.queue.current.scan and len(list_volume_names()) == 1
    assert not user.ui.scanButton.visible and not any("UIP" in text for text in user.list_visible_texts())


def test_the_database_gives_each_studys_longest_ct_with_its_patient_and_true_positions(user_without_ct, app, tmp_path):
    user = user_without_ct
    uneven = replace(create_lung_scan(0), origins_lps=np.outer([0, 2, 4, 12, 14], [0, 0, 1.0]))
    app.click_widget(user.ui.databaseButton)
    assert "holds no CT" in user.status
    short = replace(uneven, hu=uneven.hu[:2] + 1, origins_lps=uneven.origins_lps[:2])
    for name, scan, study, modality in (
        ("thin", uneven, "1.1", "CT"),
        ("short", short, "1.1", "CT"),
        ("later", create_lung_scan(1), "1.2", "CT"),
        ("pet", create_lung_scan(2), "1.3", "PT"),
    ):
        tags = {"PatientID": "P7", "PatientName": "Doe", "SeriesDescription": name, "Modality": modality}
        for file in write_series(tmp_path / name, scan, StudyInstanceUID=study, **tags).iterdir():
            slicer.dicomDatabase.files[pydicom.dcmread(file).SOPInstanceUID] = str(file)
    app.click_widget(user.ui.databaseButton)
    assert [row[0] for row in read_cells(user.ui.scanTable)] == ["1  Doe, thin", "2  Doe, later"]
    for _ in range(2):
        app.click_widget(user.ui.nextButton)
        propose_rois(user)
        assert not user.ui.patientEdit.visible
    assert [roi.point_lps[2] for roi in user.collection.rois(uneven)] == pytest.approx([0, 2, 4, 12, 14], abs=1e-3)
    assert len({roi.patient for roi in user.collection.rois()}) == 1 and not user.ui.nextButton.enabled
    assert not slicer.util.getNodesByClass("vtkMRMLGridTransformNode")


def test_proposals_can_be_where_the_chosen_model_is_least_sure(user_without_ct, app, tmp_path, in_process_jobs):
    write_volume(tmp_path / "a.nrrd", create_lung_scan(0))
    app.load_volume(str(tmp_path / "a.nrrd"))
    app.select_item(user_without_ct.ui.proposalBox, "Where the model is least sure")
    propose_rois(user_without_ct)
    corners = {}
    for least_sure in (False, True):
        with lc.RoiCollection.open(tmp_path / f"{least_sure}.lungcad", create=True) as other:
            other.propose(user_without_ct.panel.ct.scan, least_sure=least_sure, session=user_without_ct.session)
            corners[least_sure] = [roi.corner for roi in other.rois()]
    assert [roi.corner for roi in user_without_ct.collection.rois()] == corners[True] != corners[False]


def test_a_reader_changes_the_window_and_the_slice_but_labels_the_roi(user, app, volume, phantom):
    point = phantom.nodules_lps[0] + np.array([8, 8, 0])
    view = app.views["Red"]
    roi_ids = [user.collection.add(phantom.scan, point_lps, "") for point_lps in (point, point + np.array([0, 1, 0]))]
    user.enter_reader("A")

    def is_showing(slices, width, level):
        point_lps = np.add(user.panel.labelTab.queue.current.point_lps, (0, 0, 2.5 * slices))
        grey = np.interp(
            cut_roi(phantom.scan, point_lps)[ROI_SPAN, ROI_SPAN], (level - width / 2, level + width / 2), (0, 255)
        )
        display = volume.GetDisplayNode()
        view_state = view.node.GetSliceOffset(), display.GetWindow(), display.GetLevel()
        return np.abs(user.read_roi_image() - grey).mean() < 4 and view_state == pytest.approx(
            (point_lps[2], width, level)
        )

    assert is_showing(0, 1500, -600)
    user.press_keys("UUUDW")
    assert is_showing(2, 700, -800) and "+5.0 mm" in user.ui.sliceCaption.text
    view.logic.SetSliceOffset((point * LPS_TO_RAS)[2] - 7.5)
    volume.GetDisplayNode().SetWindowLevel(1200, -500)
    app.process_events()
    assert is_showing(-3, 1200, -500) and user.ui.sliceSlider.value == -3 and "1200" in user.ui.windowBox.currentText
    app.select_item(user.ui.windowBox, "Soft tissue (W)")
    user.press_keys("3")
    assert is_showing(0, 400, 40) and set(user.collection.labels("A")) < set(roi_ids)
    soft_tissue_image = user.read_roi_image()
    app.close_scene()
    user.press_keys("W")
    assert user.read_roi_image().mean() > soft_tissue_image.mean() + 40


def test_a_reader_without_the_scan_scrolls_through_the_stored_slices(user_without_ct, app, phantom, tmp_path):
    user = user_without_ct
    user.collection.add(phantom.scan, phantom.nodules_lps[0], "RUL")
    write_volume(tmp_path / "other.nrrd", create_lung_scan(0))
    other_volume = app.load_volume(str(tmp_path / "other.nrrd"))
    user.enter_reader("A")
    view = app.views["Red"]

    def is_showing(offset):
        hu = cut_roi(phantom.scan, phantom.nodules_lps[0] + np.array([0, 0, 2.5 * offset]))[ROI_SPAN, ROI_SPAN]
        return np.abs(user.read_roi_image() - np.interp(hu, (-1350, 150), (0, 255))).mean() < 4

    assert is_showing(0) and user.ui.locatorLabel.visible and user.panel.ct is None
    pixels = view.render_pixels()
    assert pixels[view.height() // 2, view.width() // 2].min() > 200  # the nodule
    user.press_keys("UUUUU")
    assert is_showing(3) and not is_showing(0) and "+7.5 mm" in user.ui.sliceCaption.text
    view.logic.SetSliceOffset(view.node.GetSliceOffset() - 12.5)
    app.process_events()
    assert is_showing(-2)
    user.open_tab("Place")
    assert user.panel.ct.volume is other_volume and list_volume_names() == [other_volume.GetName()]
