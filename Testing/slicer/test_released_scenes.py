"""Scenes saved with each release open whole, and the manual's examples for Slicer's console run."""

import json
import shutil

import pytest
import slicer
from released_files import STORED, assert_contains, list_examples
from released_scenes import query_ild_scene, query_nodule_scene

from lungcad_core.samples import demo_scan_path
from lungcad_slicer.exam_store import getExamStore
from lungcad_slicer.worker import ModelProvider

REPEAT_SCREEN_CATEGORIES = {".": "4B", "0.2.0": "3"}
"""Each release gave one stable nodule no category for lack of the previous one, which now comes from the prior: 4B for
a solid nodule of 18.8 mm, which stays, and 4A for one of 10.0 mm, which steps down."""


@pytest.mark.parametrize("release_directory", [".", "0.2.0"], ids=["0.1.0", "0.2.0"])
@pytest.mark.parametrize(
    ("name", "query_scene"), [("nodule-scene", query_nodule_scene), ("ild-scene", query_ild_scene)]
)
def test_a_scene_opens_whole(app, tmp_path, monkeypatch, release_directory, name, query_scene):
    directory = shutil.copytree(STORED / release_directory, tmp_path / "site")
    monkeypatch.chdir(directory)  # The scenes name their model and collection from there.
    if (release_directory, name) == ("0.2.0", "nodule-scene"):
        # One nodule was saved before its distances were measured, so its answers are those of that release's anatomy.
        monkeypatch.setattr(getExamStore(), "modelProvider", ModelProvider())
        model_paths = {role: str(directory / f"models/{role}.safetensors") for role in ("lungs", "lobes")}
        getExamStore().modelProvider.get_models({"device": "auto"} | model_paths)
    expected = json.loads((directory / "answers" / f"{name}.json").read_bytes())
    for nodule in expected.get("nodules", ()):
        lung_rads = nodule["guidelines"]["advice"][0]
        if lung_rads["missing"] == ["previous category"]:
            lung_rads |= {"missing": [], "result": REPEAT_SCREEN_CATEGORIES[release_directory]}
    assert_contains(query_scene(app, directory / f"{name}.mrb", tmp_path), expected, tolerance=1e-3)


@pytest.mark.parametrize("code", list_examples(console=True))
def test_a_console_example_runs(app, data, code):
    app.load_volume(str(demo_scan_path())).SetName("LIDC-IDRI-0001")
    exec(code, {"slicer": slicer, "getNode": slicer.util.getNode})
    app.process_events()
    assert slicer.util.getNodesByClass("vtkMRMLSegmentationNode")
