"""What the ILD Classifier makes for use elsewhere: the papers' models, and DICOM."""

import shutil

import highdicom
import numpy as np
import pytest
from ild_reading import Radiologist

import lungcad_core as lc
from lungcad_core.ild.simulated_rois import simulated_rois


@pytest.fixture(scope="module")
def examples():
    return simulated_rois(60)


@pytest.mark.parametrize("method", ["CNN", "SVM"])
def test_a_papers_model_is_trained_and_answers_a_click(
    app, volume, tmp_path, monkeypatch, in_process_jobs, examples, method
):
    user = Radiologist(app)
    from ILDClassifierLib import train_tab

    monkeypatch.setattr(train_tab, "EFFORT", 0.02)
    user.create_collection(tmp_path / "site")
    for context, pixel_mm, label in zip(examples.context, examples.pixel_mm, examples.labels, strict=True):
        scan = lc.Scan.from_array(context, (*pixel_mm, 1))
        user.collection.adjudicate(user.collection.add(scan, scan.point_at([0, 48, 48]), "RUL"), "A", label)
    user.open_tab("Train")
    app.select_item(user.ui.methodBox, f"The paper's {method}")
    user.click_and_wait(user.ui.trainButton)
    (path,) = tmp_path.glob("*.safetensors")
    assert lc.load_model(path).card.method == method.lower()
    user.open_tab("Classify")
    app.select_item(user.ui.modelBox, path.name)
    hit = user.click_points((100.0, 130, 160))[0]
    assert f"{lc.classify_roi(user.panel.ct.scan, hit, path).probabilities['normal']:.0%}" in user.list_visible_texts()


def test_a_map_of_a_dicom_series_is_exported_as_dicom(app, series, in_process_jobs, tmp_path):
    (tmp_path / "slab").mkdir()
    for file in series.details.files[66:74]:
        shutil.copy(file, tmp_path / "slab")
    app.load_dicom(tmp_path / "slab")
    user = Radiologist(app)
    user.click_and_wait(user.ui.mapButton)
    app.click_widget(user.ui.dicomBox)
    user.click_and_wait(user.ui.exportButton, str(tmp_path))
    segmentation = highdicom.seg.segread(next(tmp_path.rglob("patterns.seg.dcm")))
    assert segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID == series.series_uid
    assert segmentation.number_of_segments == np.count_nonzero(np.unique(user.session.patterns.labels))
