"""What both panels share: the choice of CT and of device, and the nodes that are never saved."""

from dataclasses import replace

import pytest
import slicer
from ild_examples import create_anatomy, set_anatomy
from ild_reading import Radiologist

from lungcad_slicer.ct import addVolume
from lungcad_slicer.exam_store import getExamStore
from lungcad_slicer.worker import ModelProvider


@pytest.mark.parametrize("module", ["NoduleClassifier", "ILDClassifier"])
def test_a_reopened_scene_is_on_the_ct_that_it_was_saved_on(app, phantom, tmp_path, module):
    panel = app.open_module(module).panel
    for number, name in enumerate(("First", "Second", "Third")):
        addVolume(
            replace(phantom.scan, hu=phantom.scan.hu[60:64] + number, origins_lps=phantom.scan.origins_lps[60:64]), name
        )
    app.process_events()
    app.select_item(panel.header.volumeSelector, "Second")
    app.save_scene(tmp_path / "scene.mrb")
    app.close_scene()
    app.load_scene(tmp_path / "scene.mrb")
    assert panel.ct.volume.GetName() == panel.header.volumeSelector.currentNode().GetName() == "Second"


def test_a_saved_scene_holds_no_trace_of_squares_or_clicks(app, volume, tmp_path):
    user = Radiologist(app)
    set_anatomy(user, create_anatomy())
    user.create_collection(tmp_path / "site")
    user.click_points((100, 130, 160))
    app.press_key("N")
    assert user.get_roi_centres() and user.panel.clickTool.active
    slicer.mrmlScene.SetSaveToXMLString(True)
    slicer.mrmlScene.Commit()
    slicer.mrmlScene.SetSaveToXMLString(False)
    saved = slicer.mrmlScene.GetSceneXMLString()
    assert "<SubjectHierarchyItem" in saved and 'name="ROI' not in saved and "LungCAD click" not in saved


def test_a_failing_gpu_is_named_and_the_cpu_can_be_chosen(reader, app, nodules_ras, monkeypatch):
    model = getExamStore().updateModels().nodule
    requested_devices = []

    def load_model(source, task, device):
        requested_devices.append(device)
        if device != "cpu":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return model

    monkeypatch.setattr(getExamStore(), "modelProvider", ModelProvider())
    monkeypatch.setattr("lungcad_core.learning.model_set.load_model", load_model)
    app.click_widget(reader.ui.addButton)
    assert "Choose CPU" in reader.status and "no kernel image" in reader.status
    app.click_widget(reader.panel.header.settingsButton)
    app.select_item(reader.panel.header.deviceBox, "CPU")
    reader.click_nodules(nodules_ras[0])
    assert len(reader.rows) == 1 and requested_devices == ["auto", "cpu"]
    assert Radiologist(app).panel.header.deviceBox.currentText == "CPU"
