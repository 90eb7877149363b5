"""From Analyse to the copied text, by mouse and keyboard."""

from dataclasses import replace

import numpy as np
import pytest
from core.dicom_writer import write_series
from core.simulated_priors import crop_slices, erase_nodule
from nodule_reading import TO_RAS, Reader, count_coloured_pixels
from NoduleClassifierLib.mip_slab import MipSlab

import lungcad_core as lc
from lungcad_core.exam.opacity import measure_opacity
from lungcad_core.exam.session_state import OpacityRecord
from lungcad_slicer import binding, ct
from lungcad_slicer.panel import Panel

SHIFT_MM = np.array([12.0, -8.0, 300.0])


@pytest.fixture
def findable(monkeypatch, phantom, in_process_jobs):
    """The points at which detection finds a nodule, if the scan has one there. No opacity is found, and no map made."""
    points = list(phantom.nodules_lps)

    def find_nodules(scan, anatomy, models, *_):
        positions = np.add(points, SHIFT_MM * (scan.origins_lps[0, 2] > SHIFT_MM[2]))
        dense_positions = [position for position in positions if scan.hu[scan.voxel_at(position)] > -200]
        nodules = (lc.assess_nodule(scan, position, models.nodule) for position in dense_positions)
        return [replace(nodule, detected=True) for nodule in nodules]

    run_stages = Panel.runStages

    def run_without_map(panel, stages, *arguments, **options):
        run_stages(panel, [stage for stage in stages if stage != "patterns"], *arguments, **options)

    monkeypatch.setattr("lungcad_core.nodule.detection.search.find_nodules", find_nodules)
    monkeypatch.setattr(
        "lungcad_core.exam.reconciliation.reconcile_findings", lambda scan, anatomy, nodules, models: (nodules, [])
    )
    monkeypatch.setattr(Panel, "runStages", run_without_map)
    return points


def get_centre_ras(view):
    return view.convert_position_to_ras(view.rect().center())


def test_an_exam_is_read_with_the_keyboard(app, findable, reader, nodules_ras, tmp_path):
    ui = reader.ui
    reader.analyse_exam()
    assert (reader.read_column("No."), reader.read_column("Lobe")[0][0]) == (["1", "2"], "R")
    assert float(reader.cells[0]["mm"]) > float(reader.cells[1]["mm"]) and reader.status.startswith("2 to review")
    for key, row in (("Space", 1), ("Space", 0), ("Shift+Space", 1), ("Space", 0)):
        app.press_key(key)
        assert ui.findingTable.currentRow() == row
        assert all(np.allclose(get_centre_ras(view), nodules_ras[row], atol=5) for view in app.views.values())
    assert reader.copy_report().count("not confirmed by a reader") == 2 and reader.tab_title == "Result"
    app.select_item(ui.settingBox, "First screening CT")
    assert ui.categoryLabel.text == "Lung-RADS v2022: 4B (unconfirmed)" and reader.read_column("Category")[0] == "4B"

    app.press_key("A")
    assert (ui.findingTable.currentRow(), reader.tab_title) == (1, "Finding") and "unconfirmed" in reader.copy_report()
    app.press_key("X")
    assert (reader.read_column("No."), reader.tab_title, ui.categoryLabel.text) == (
        ["✓1", "2"],
        "Result",
        "Lung-RADS v2022: 4B",
    )
    text = reader.copy_report()
    result = reader.export_exam(tmp_path)
    assert text == result["text"] and "Nodule 2" not in text and "confirmed" not in text
    assert result["nodules"][0]["guidelines"]["patient"]["nodule_count"] == 1
    assert app.panel.widget().minimumSizeHint().width() <= 380

    app.select_item(ui.guidelineBox, "Lung-RADS by volume")
    assert ui.categoryLabel.text.startswith("Lung-RADS v2022 by volume: ")
    app.select_item(ui.guidelineBox, "BTS")
    assert ui.categoryLabel.text == "No category" and "BTS 2015 gives no result" in ui.impressionLabel.text


def test_rejections_outlive_another_search_and_a_saved_scene(app, findable, reader, nodules_ras, tmp_path):
    reader.analyse_exam()
    app.press_key("X")
    app.click_widget(reader.ui.deleteButton)
    app.press_key("C")
    app.select_item(reader.ui.settingBox, "First screening CT")
    for between in (lambda: None, lambda: reader.reopen_scene(tmp_path / "scene.mrb")):
        between()
        reader.analyse_exam()
        assert len(reader.rows) == 2 and reader.nodules == [] and "nothing that is not listed" in reader.status
        assert reader.ui.categoryLabel.text == "Lung-RADS v2022: 1" and "No pulmonary nodule" in reader.copy_report()
    app.click_cell(reader.ui.findingTable, 0)
    app.press_key("A")
    reader.click_nodules(nodules_ras[1])
    assert [(item.name, item.accepted) for item in reader.nodules] == [("Nodule 1", True), ("Nodule 2", False)]
    assert len(reader.rows) == 2 and reader.read_segment(0).any()

    binding.removeNode(reader.exam.nodes.getNode("outlines"))
    app.process_events()
    assert reader.rows == [] and reader.copy_report() == "" and reader.ui.analyseButton.text == "Analyse"


def test_a_search_that_ends_after_a_change_of_ct_stays_with_its_own(app, findable, reader, phantom, monkeypatch):
    reader.panel.runAfterLungCheck(lambda: None)
    app.wait_until(lambda: reader.panel.job is None)
    pending_jobs = []
    with monkeypatch.context() as patch:
        patch.setattr(Panel, "startJob", lambda *arguments: pending_jobs.append(arguments))
        reader.analyse_exam()
    ct.addVolume(crop_slices(phantom.scan, slice(20)), "Other")
    app.process_events()
    Panel.startJob(*pending_jobs.pop())
    app.wait_until(lambda: reader.panel.job is None)
    assert reader.rows == [] and reader.status == "The analysis of Chest has ended."
    app.select_item(reader.panel.header.volumeSelector, "Chest")
    assert len(reader.rows) == 2 and reader.status.startswith("2 to review")


def test_a_click_in_the_mip_adds_what_was_missed(app, findable, reader, nodules_ras):
    findable.pop()
    reader.analyse_exam()
    view = app.views["Red"]
    (nodule,) = reader.nodules
    view.fit()
    beside = nodules_ras[1] + [0, 0, 7.5]
    view.node.JumpSliceByOffsetting(*beside)
    position = view.convert_ras_to_position(beside)
    plain = int(view.render_pixels()[position.y(), position.x(), 0])
    app.press_key("M")
    assert reader.ui.mipButton.checked and view.render_pixels()[position.y(), position.x(), 0] > plain + 20
    assert 4 < np.linalg.norm(reader.panel.mipSlab.findClickedPoint(reader.panel.ct, beside) - beside * TO_RAS) < 6
    reader.click_nodules(beside)
    assert [item.confirmed for item in reader.nodules] == [False, True] and reader.nodules[0].name == nodule.name
    assert np.allclose(reader.nodules[1].centre_lps * TO_RAS, nodules_ras[1], atol=2)
    app.open_module("SegmentEditor")
    assert not any(item.node.GetSlabReconstructionEnabled() for item in app.views.values())


@pytest.mark.parametrize("step_mm", [0.5, 1.25, 2.5])
def test_the_mip_is_10_mm_thick_whatever_the_slices(app, step_mm):
    ramp = np.broadcast_to(20 * step_mm * np.arange(61)[:, None, None] - 1000, (61, 8, 8))  # 20 HU a millimetre
    ct.addVolume(lc.Scan.from_array(ramp.astype(np.int16), (0.7, 0.7, step_mm)), "Ramp")
    reslice = app.views["Red"].logic.GetBackgroundLayer().GetReslice()
    shown = []
    slab = MipSlab()
    for enabled in (True, False):
        slab.setEnabled(enabled)
        if enabled:  # Slicer's caption and slab lines show this number.
            assert app.views["Red"].node.GetSlabReconstructionThickness() == 10
        reslice.Update()
        shown.append(reslice.GetOutput().GetScalarComponentAsFloat(320, 240, 0, 0))
    assert (shown[0] - shown[1]) / 20 == pytest.approx(5, abs=0.7)


def test_corrections_can_be_undone_and_confirm_nothing(app, findable, reader, phantom):
    reader.analyse_exam()
    key = reader.exam.selectedKey
    ui = reader.ui
    detected_mask = reader.read_segment(0)
    app.click_widget(ui.growButton)
    grown = reader.read_segment(0)
    app.click_widget(ui.shrinkButton)
    assert grown.sum() > detected_mask.sum() and grown.sum() > reader.read_segment(0).sum()
    app.press_key("Z")
    assert (
        np.array_equal(reader.read_segment(0), grown)
        and ui.volumeLabel.text == f"{reader.nodules[0].volume_mm3:,.0f} mm³"
    )
    app.press_key("Ctrl+Z")
    assert np.array_equal(reader.read_segment(0), detected_mask) and not ui.undoButton.enabled
    app.click_widget(ui.splitButton)
    assert "no waist" in reader.status and not ui.undoButton.enabled

    plane, row, column = phantom.scan.voxel_at(phantom.nodules_lps[0])
    stalked = detected_mask.copy()
    stalked[plane, row, column : column + 20] = True
    reader.paint_segment(key, stalked)
    app.click_widget(ui.cutButton)
    assert (
        not reader.read_segment(0)[plane, row, column + 14 :].any()
        and reader.read_segment(0).sum() > 0.9 * detected_mask.sum()
    )
    width = int(detected_mask.any((0, 1)).sum())
    reader.paint_segment(key, detected_mask | np.roll(detected_mask, width - 2, 1))
    app.click_widget(ui.splitButton)
    assert len(reader.nodules) == 3 and not any(item.confirmed for item in reader.nodules)
    for _ in range(4):
        app.press_key("Z")
    assert len(reader.rows) == 2 and np.array_equal(reader.read_segment(0), detected_mask)


def test_age_sex_and_image_numbers_come_from_dicom(app, findable, phantom, tmp_path):
    findable.pop()
    scan = crop_slices(phantom.scan, slice(52, 68))
    (directory := tmp_path / "series").mkdir()
    write_series(directory, scan, SeriesNumber=7, InstanceNumber=lambda n: 100 - n, PatientAge="058Y", PatientSex="F")
    app.load_dicom(directory)
    reader = Reader(app)
    reader.analyse_exam()
    image = 100 - scan.voxel_at(reader.nodules[0].long_axis_lps[0])[0]
    assert reader.read_column("Se:Im") == [f"7:{image}"]
    reader.open_tab("Patient")
    ui = reader.ui
    assert (ui.ageBox.value, ui.sexBox.currentText, ui.countBox.value) == (58, "Female", 1)
    assert (ui.ageCaption.text, ui.countCaption.text) == ("Age, from DICOM", "Nodule count, from the list")
    app.type_text(ui.ageBox, "61")
    text = reader.copy_report()
    assert ui.ageCaption.text == "Age" and f"(series 7, image {image})" in text and "secret" not in text.lower()
    assert reader.export_exam(tmp_path)["nodules"][0]["guidelines"]["patient"]["age"] == 61


def test_both_scans_are_searched_and_their_pairs_shown(app, findable, phantom, nodules_ras, tmp_path):
    current_scan = crop_slices(phantom.scan, slice(36, 66))
    positions_ras = [*nodules_ras, (-232, -104, 120)]
    findable.append(positions_ras[2] * TO_RAS)
    prior_scan = erase_nodule(current_scan, phantom.nodules_lps[1])
    prior_scan.hu[
        np.linalg.norm(
            current_scan.point_at(np.moveaxis(np.indices(current_scan.hu.shape), 0, -1)) - findable[2], axis=-1
        )
        < 5
    ] = 20
    prior = ct.addVolume(replace(prior_scan, origins_lps=prior_scan.origins_lps + SHIFT_MM), "Last year")
    ct.addVolume(current_scan, "Chest")
    reader = Reader(app)
    ui = reader.ui
    changes = ["Stable", "New", "Gone"]
    app.select_item(ui.priorSelector, "Last year")
    reader.analyse_exam()
    assert sorted(reader.read_column("Change")) == sorted(changes) and reader.tab_title == "Prior"
    app.type_text(ui.daysBox, "365")
    assert reader.copy_report().count("(unconfirmed)") >= 3
    for change, position_ras in zip(changes, positions_ras, strict=True):
        app.click_cell(ui.findingTable, reader.read_column("Change").index(change))
        assert app.views["Green"].logic.GetBackgroundLayer().GetVolumeNode() is prior
        assert np.allclose(get_centre_ras(app.views["Yellow"]), position_ras, atol=5)
        assert np.allclose(get_centre_ras(app.views["Green"]), position_ras + SHIFT_MM * TO_RAS, atol=5)
        assert (count_coloured_pixels(app.views["Green"]) > 20, ui.chartLabel.visible) == (
            change != "New",
            change == "Stable",
        )
        if change == "Stable":  # Off the Prior page, A accepts the nodule but not a pair that is not on show.
            reader.open_tab("Finding")
            app.press_key("A")
            assert reader.tab_title == "Prior" and ui.matchLabel.text.startswith("Unconfirmed")
        app.press_key("A")
    text = reader.copy_report()
    assert "confirmed" not in text and "new since the prior." in text and "is no longer seen." in text

    reader.reopen_scene(tmp_path / "scene.mrb")
    assert reader.copy_report() == text
    for change, words in (("Gone", "no longer"), ("New", "new since")):
        app.click_cell(ui.findingTable, reader.read_column("Change").index(change))
        app.press_key("X")
        assert "Stable" in reader.copy_report() and words not in reader.copy_report()


def test_opacities_are_listed_drawn_reviewed_and_moved_either_way(app, reader, phantom, nodules_ras, tmp_path):
    ui = reader.ui
    reader.click_nodules(*nodules_ras)
    session = reader.exam.session
    box = (slice(10, 20), slice(250, 260), slice(80, 140))
    effusion = measure_opacity(
        phantom.scan, "effusion", reader.nodules[0].model, box, np.ones((10, 10, 60), bool), None
    )
    session.add_opacities([OpacityRecord("Effusion", effusion)])
    reader.exam.commit()
    app.click_cell(ui.findingTable, 2)
    assert [reader.cells[2][name] for name in ("Lobe", "Type", "mm³")] == ["Right", "Effusion", "10 ml"]
    assert "effusion" in ui.opacityLabel.text and not ui.moveButton.visible
    assert count_coloured_pixels(app.views["Red"]) > 100

    reader.paint_segment("Effusion", np.zeros(phantom.scan.hu.shape, bool), "opacities")
    assert "cannot be edited" in reader.status and count_coloured_pixels(app.views["Red"]) > 100
    app.click_cell(ui.findingTable, 1)
    app.click_widget(ui.moveButton)
    assert reader.read_column("Type")[1:] == ["Effusion", "Consol."] and len(reader.nodules) == 1
    reader.reopen_scene(tmp_path / "scene.mrb")
    assert reader.exam.selectedRow.opacity.kind == "consolidation"
    app.click_widget(ui.moveButton)
    assert len(reader.nodules) == 2 and len(reader.rows) == 3 and reader.exam.selectedRow.record

    app.click_cell(ui.findingTable, 2)
    app.press_key("X")
    assert reader.exam.session.exam.opacities == () and reader.exam.nodes.getNode("opacities") is None
    app.press_key("Z")
    app.press_key("A")
    assert reader.read_column("No.")[2] == "✓"
