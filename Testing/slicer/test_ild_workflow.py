"""The whole work through clicks and keys: from an empty collection to a map by the site's model."""

import json
from dataclasses import replace

import ild_examples
import numpy as np
import pytest
import slicer
from ild_examples import UPPER_LOBE_LPS, set_anatomy
from ild_reading import Radiologist, read_cells
from ILDClassifierLib import train_tab

import lungcad_core as lc
from lungcad_core.anatomy.names import LOBES
from lungcad_core.learning.model_file import read_card
from lungcad_core.patterns import COLOURS
from lungcad_slicer.ct import addVolume

anatomy = ild_examples.anatomy
user = ild_examples.user


def test_from_placing_to_a_map_with_the_sites_own_model(user, app, phantom, anatomy, tmp_path, monkeypatch, request):
    monkeypatch.setattr(train_tab, "EFFORT", 0.002)
    path = user.collection.path
    slab = lc.Scan.from_array(phantom.scan.hu[62:66], (0.8, 0.8, 2.5))

    # Place.
    app.click_widget(user.ui.proposeButton)
    app.close_scene()
    assert read_cells(user.ui.lobeTable) == []
    addVolume(replace(phantom.scan, hu=phantom.scan.hu + 1), "Second")
    app.process_events()
    set_anatomy(user, anatomy)
    app.type_text(user.ui.scannerEdit, "Old scanner")
    user.click_points(UPPER_LOBE_LPS)
    app.click_widget(user.ui.proposeButton)
    roi_ids = [roi.id for roi in user.collection.rois()]
    assert [roi.lobe for roi in user.collection.rois()] == [*LOBES, *LOBES]
    assert [(row[0], row[-1]) for row in read_cells(user.ui.countTable)] == [
        ("Old scanner", "5"),
        ("Unknown scanner", "5"),
    ]

    # Label: Anna here, and Ben in a copy of his own. The first five ROIs are of the scan that is closed.
    user.enter_reader("Anna")
    order = list(user.panel.labelTab.queue.pending)
    user.label_rois(dict(zip(roi_ids, "1115511157", strict=True)))
    user.enter_reader("Ben")
    user.click_and_wait(user.panel.ui.copyButton, tmp_path / "stick/ben")
    user.click_and_wait(user.panel.ui.openButton, tmp_path / "stick/ben.lungcad")
    assert user.panel.reader == "Ben" and list(user.panel.labelTab.queue.pending) != order
    user.label_rois(dict(zip(roi_ids, "1115514157", strict=True)))
    assert "labelled every ROI" in user.status

    # Consensus.
    user.click_and_wait(user.panel.ui.openButton, path)
    user.enter_reader("Anna", "Consensus")
    user.click_and_wait(user.panel.ui.mergeButton, [tmp_path / "stick/ben.lungcad"])
    assert user.ui.opinionsLabel.text == "Anna: Normal  ·  Ben: Reticular" and len(user.collection.consensus()) == 9
    user.press_keys("1")
    assert user.collection.consensus()[roi_ids[6]] == "normal" and "Blind agreement 90%" in user.ui.agreementLabel.text
    assert f"{user.collection.agreement().kappa:.2f}" in user.ui.agreementSection.text

    # Train, in a child process that goes on while the scene is closed. Two patients are too few to win on.
    user.open_tab("Train")
    assert "train on: 9. Patients: 2" in user.ui.dataLabel.text
    app.click_widget(user.ui.trainButton)
    app.close_scene()
    addVolume(slab, "Slab")
    app.wait_until(lambda: user.panel.job is None)
    model = tmp_path / "site-tuned-1.safetensors"
    report = read_card(model).settings["cross_validation"]
    accuracies = [f"{value:.0%}" for value in (report["model"]["accuracy"], report["starter"]["accuracy"], 6 / 9)]
    assert [row[1] for row in read_cells(user.ui.accuracyTable)] == accuracies
    for table in (user.ui.modelTable, user.ui.starterTable):
        assert sum(int(cell) for row in read_cells(table) for cell in row if cell.isdigit()) == 9
    assert (
        user.ui.verdictLabel.text.startswith("Keep the starter")
        and user.panel.classifyTab.modelChooser.current == "ild"
    )
    user.expand_section(user.ui.detailsSection)
    app.click_widget(user.ui.useButton)

    # Classify.
    request.getfixturevalue("in_process_jobs")
    assert user.ui.modelBox.currentText == model.name
    (hit,) = user.click_points((100, 130, 5))
    probabilities = lc.classify_roi(slab, hit, model).probabilities
    assert [row[2] for row in read_cells(user.ui.probabilityTable)] == [
        f"{probability:.0%}" for probability in probabilities.values()
    ]
    user.click_and_wait(user.ui.mapButton)
    expected = lc.map_patterns(slab, model=model)
    table = read_cells(user.ui.mapTable)
    normal = [expected.regions[name].percent["normal"] for name in ("lungs", "right", "left")]
    assert list(map(float, table[0][1:])) == pytest.approx(normal, abs=0.51)
    assert "site-tuned-1" in user.ui.notesLabel.text
    user.collection.add(slab, hit, "RUL")
    user.open_tab("Place")
    roi_centres = user.get_roi_centres()

    # Save, start Slicer's module afresh, and reload.
    app.save_scene(tmp_path / "case.mrb")
    user.panel.setCollection(None)
    app.close_scene()
    app.reload_module("ILDClassifier")
    user.open_module()
    app.load_scene(tmp_path / "case.mrb")
    assert (read_cells(user.ui.mapTable), user.ui.modelBox.currentText, user.collection.path) == (
        table,
        model.name,
        path,
    )
    node = slicer.util.getNode("Lung patterns")
    volume = user.panel.ct.volume
    for value, (pattern, colour) in enumerate(COLOURS.items(), 1):
        assert node.GetSegmentation().GetSegment(pattern).GetColor() == pytest.approx(colour, abs=0.01)
        if (expected.labels == value).any():
            segment_mask = slicer.util.arrayFromSegmentBinaryLabelmap(node, pattern, volume)
            assert np.array_equal(user.panel.ct.scan.to_axial(segment_mask) > 0, expected.labels == value)
    user.click_and_wait(user.ui.exportButton, tmp_path)
    result = json.loads((tmp_path / "lungcad-ild-1/result.json").read_text())["patterns"]
    assert result["percent"] == pytest.approx(expected.percent) and result["model"]["name"] == "site-tuned-1"
    app.click_widget(user.ui.reportButton)
    assert app.dialogs.opened[0].is_file()
    user.open_tab("Place")
    assert (
        user.get_roi_centres().keys() == roi_centres.keys()
        and len(slicer.util.getNodesByClass("vtkMRMLMarkupsROINode")) == 1
    )
    assert all(np.allclose(user.get_roi_centres()[key], roi_centres[key], atol=1e-3) for key in roi_centres)


def test_a_model_that_wins_is_chosen(app, tmp_path, monkeypatch, in_process_jobs):
    """The ROIs' names are swapped, so the starter is wrong on all, and an SVM that learns them wins."""
    monkeypatch.setattr(train_tab, "EFFORT", 0.02)
    user = Radiologist(app)
    rng = np.random.default_rng(0)
    user.create_collection(tmp_path / "site")
    with user.collection.transaction():
        for hu, spread, name in [(-850, 30, "consolidation"), (30, 5, "normal")] * 5:
            scan = lc.Scan.from_array(rng.normal(hu, spread, (96, 96)), (0.7, 0.7, 1))
            user.collection.adjudicate(user.collection.add(scan, scan.point_at([0, 48, 48]), "RUL"), "A", name)
    user.open_tab("Train")
    app.select_item(user.ui.methodBox, "The paper's SVM")
    user.click_and_wait(user.ui.trainButton)
    assert user.ui.verdictLabel.text.startswith("Use the new model") and not user.ui.useButton.visible
    app.click_widget(user.ui.classifyButton)
    assert user.ui.modelBox.currentText == "site-svm-1.safetensors"


def test_training_can_be_cancelled_and_says_why_it_fails(user, app, tmp_path, request):
    app.click_widget(user.ui.proposeButton)
    user.open_tab("Train")
    assert not user.ui.trainButton.enabled
    for roi in user.collection.rois():
        user.collection.adjudicate(roi, "A", "normal")
    user.open_tab("Place")
    user.open_tab("Train")
    app.click_widget(user.ui.trainButton)
    app.click_widget(user.panel.header.cancelButton)
    assert user.status == "Cancelled."
    request.getfixturevalue("in_process_jobs")
    app.select_item(user.ui.methodBox, "The paper's SVM")
    user.click_and_wait(user.ui.trainButton)
    assert "normal" in user.status and not list(tmp_path.glob("*.safetensors")) and not user.ui.outcome.visible
