"""Blind labelling and consensus, and the files of a collection."""

import ild_examples
import numpy as np
import slicer
from harness.pythonqt import unwrap_value
from ild_examples import UPPER_LOBE_LPS, show_map
from nodule_reading import count_coloured_pixels
from PySide6 import QtCore, QtGui, QtWidgets
from PySide6.QtTest import QTest

import lungcad_core as lc

anatomy = ild_examples.anatomy
pattern_map = ild_examples.pattern_map
user = ild_examples.user


def test_a_reader_sees_neither_other_readers_nor_the_model(user, app, pattern_map):
    app.click_widget(user.ui.proposeButton)
    user.enter_reader("Ben")
    initial_texts = user.list_visible_texts()
    for roi in user.collection.rois():
        user.collection.label(roi, "Annabel", "honeycombing")
    show_map(user, pattern_map)
    user.click_points(user.collection.rois()[0].point_lps)
    assert count_coloured_pixels(app.views["Red"]) > 5000
    user.open_tab("Place")
    assert 0 < count_coloured_pixels(app.views["Red"]) < 1000  # the squares alone
    user.open_tab("Label")
    assert user.list_visible_texts() == initial_texts
    app.open_module("SegmentEditor")
    assert 0 < count_coloured_pixels(app.views["Red"]) < 1000  # the square alone
    assert not {"Lung patterns", "Lobes"} & set(app.data_tree.names)
    slicer.mrmlScene.SetSaveToXMLString(True)
    slicer.mrmlScene.Commit()
    slicer.mrmlScene.SetSaveToXMLString(False)
    assert "Lung patterns" in slicer.mrmlScene.GetSceneXMLString()
    assert "Annabel" not in slicer.mrmlScene.GetSceneXMLString()
    user.open_module()
    user.open_tab("Classify")
    assert count_coloured_pixels(app.views["Red"]) > 5000 and "Lung patterns" in app.data_tree.names


def test_keys_label_once_and_only_under_the_name_that_is_shown(user, app):
    app.click_widget(user.ui.proposeButton)
    user.press_keys("1")
    user.open_tab("Label")
    user.press_keys("1")
    assert not user.collection.history() and "Type your name" in user.status
    user.enter_reader("<b>A</b>")
    ids = [roi.id for roi in user.panel.labelTab.queue.pending]
    user.press_keys([*"206Z7", "Ctrl+Z", "8"])
    auto_repeat_event = QtGui.QKeyEvent(QtCore.QEvent.KeyPress, QtCore.Qt.Key_1, QtCore.Qt.NoModifier, "1", True)
    QtWidgets.QApplication.sendEvent(app.window.windowHandle(), auto_repeat_event)
    with lc.RoiCollection.open(user.collection.path) as other:
        assert other.labels("<b>A</b>") == {ids[0]: "ground_glass", ids[2]: "unusable"}
    assert (user.ui.doneBar.value, user.ui.doneBar.maximum) == (2, 5)

    field = unwrap_value(user.panel.ui.readerEdit)
    field.setFocus()
    QTest.keyClicks(field, "2")
    assert not user.panel.labelTab.widget.visible and len(user.collection.history()) == 6
    app.press_key("Return")
    assert (user.ui.doneBar.value, user.ui.undoButton.enabled) == (0, False)
    app.open_module("NoduleClassifier")
    user.press_keys("1")
    assert len(user.collection.history()) == 6


def test_the_magnified_view_is_the_rois_own_pixels(user, phantom):
    user.click_points(np.array(phantom.nodules_lps[0]) + np.array([12, 12, 0]))
    user.enter_reader("A")
    (roi,) = user.collection.rois()
    pixels = user.collection.build_roi_set([roi], [""]).hu[0]
    assert pixels[:5, :5].mean() > -100 and np.abs(user.read_roi_image() - (pixels + 1350) / 1500 * 255).mean() < 2


def test_files_are_never_replaced_and_a_foreign_one_changes_nothing(user, app, tmp_path):
    user.click_points(UPPER_LOBE_LPS)
    user.click_and_wait(user.panel.ui.newButton, tmp_path / "site.lungcad")
    assert "never replaced" in user.status
    (tmp_path / "points.csv").write_text("R;A;S;lobe;reader;pattern\n-235;-150;85;LLL;Eve;GGO\n")
    user.click_and_wait(user.panel.ui.openButton, tmp_path / "points.csv")
    assert "not a LungCAD" in user.status
    user.expand_section(user.ui.collectionSection)
    user.click_and_wait(user.ui.importButton, tmp_path / "points.csv")
    assert len(user.get_roi_centres()) == 2 and list(user.collection.labels("Eve").values()) == ["ground_glass"]
    user.enter_reader("Eve", "Consensus")
    user.click_and_wait(user.ui.exportButton, tmp_path)
    (tmp_path / "lungcad-rois-1/rois.csv").write_text("typed")
    user.click_and_wait(user.ui.exportButton, tmp_path)
    assert (tmp_path / "lungcad-rois-1/rois.csv").read_text() == "typed"
    assert (tmp_path / "lungcad-rois-2/rois.npz").is_file()


def test_the_collection_is_opened_again_but_the_reader_must_say_who_they_are(user, app):
    user.click_points(UPPER_LOBE_LPS)
    user.enter_reader("A")
    path = user.collection.path
    app.close_scene()
    assert user.ui.pictureLabel.visible and "Press a number" in user.status
    app.reload_module("ILDClassifier")
    user.open_module()
    assert (user.collection.path, user.panel.reader) == (path, "")


def test_a_consensus_or_an_import_is_never_put_down_to_whoever_labelled_last(user, app, tmp_path):
    roi = user.collection.add(user.panel.ct.scan, UPPER_LOBE_LPS, "RUL")
    for name, key in (("Anna", "1"), ("Ben", "2")):
        user.enter_reader(name)
        user.press_keys(key)
    user.open_tab("Consensus")
    user.press_keys("3")
    assert len(user.collection.history()) == 2 and "Type your name" in user.status
    user.enter_reader("Chair", "Consensus")
    user.press_keys("3")
    assert user.collection.get_reading(roi).adjudication.reader == "Chair"
    user.open_tab("Label")
    assert user.panel.reader == "Ben"
    user.open_tab("Place")
    (tmp_path / "labels.csv").write_text(f"roi,pattern\n{roi},reticular")
    user.expand_section(user.ui.collectionSection)
    user.click_and_wait(user.ui.importButton, tmp_path / "labels.csv", False)
    assert user.collection.labels("Ben") == {roi: "ground_glass"} and "no reader" in user.status


def test_every_tab_fits_a_small_screen(user, app, pattern_map):
    app.resize_window(1366, 768)
    app.open_module("SegmentEditor")
    user.open_module()
    app.click_widget(user.ui.proposeButton)
    app.type_text(user.ui.scannerEdit, "A scanner with a long name " * 3)
    for roi, (first, second) in zip(user.collection.rois(), ((0, 1), (2, 3), (4, 5), (6, 7), (0, 0)), strict=True):
        answers = list(user.panel.labelTab.answerButtons)
        user.collection.label(roi, "A" * 60, answers[first])
        user.collection.label(roi, "B" * 60, answers[second])
    show_map(user, pattern_map)
    user.click_points(UPPER_LOBE_LPS)
    user.enter_reader("C")
    panel = user.panel
    required_widgets = {
        "Place": [panel.placeTab.ui.proposeButton, panel.placeTab.ui.lobeTable],
        "Label": [*panel.labelTab.answerButtons.values(), panel.labelTab.ui.undoButton, panel.labelTab.ui.pictureLabel],
        "Consensus": [*panel.consensusTab.answerButtons.values(), panel.consensusTab.ui.opinionsLabel],
        "Train": [panel.trainTab.ui.trainButton],
        "Classify": [panel.classifyTab.summary.analyseButton, panel.classifyTab.ui.probabilityTable],
    }
    for title in required_widgets:
        user.open_tab(title)
        if title == "Consensus":
            user.enter_reader("C", title)
        assert app.panel.widget().minimumSizeHint().width() <= 380, title
        assert all(map(app.is_on_screen, required_widgets[title])), title
