"""Quality flags at the top of both panels, and in what they export."""

from dataclasses import replace

import numpy as np
import pytest
from ild_reading import Radiologist
from nodule_reading import TO_RAS, Reader

import lungcad_core as lc
from lungcad_slicer import quality
from lungcad_slicer.ct import addVolume


def read_flags(user):
    label = user.panel.header.qualityLabel
    return [line.removeprefix("⚠ ") for line in label.text.splitlines()] if label.visible else []


def test_a_click_does_not_wait_for_the_lungs_check_whose_flags_reach_both_panels(
    app, phantom, monkeypatch, in_process_jobs, tmp_path
):
    middle = round(phantom.scan.index_at(phantom.nodules_lps[0])[0])
    planes = slice(middle - 6, middle + 7)
    part = replace(phantom.scan, hu=phantom.scan.hu[planes], origins_lps=phantom.scan.origins_lps[planes])
    addVolume(part, "Part")
    reader = Reader(app)
    reader.panel.addNoduleAt(phantom.nodules_lps[0] * TO_RAS)
    assert len(reader.rows) == 1 and "Checking" in reader.panel.header.checkLabel.text

    monkeypatch.setattr(quality, "DELAY_MS", 0)
    app.open_module("SegmentEditor")
    reader.open_panel()
    app.wait_until(lambda: "Checking" not in reader.panel.header.checkLabel.text)
    expected = list(map(vars, lc.ExamSession(part).inspect_scan().flags))
    assert any(flag["code"].startswith("partial") for flag in expected)
    assert (
        read_flags(reader) == [flag["message"] for flag in expected]
        and reader.export_exam(tmp_path)["quality"] == expected
    )
    user = Radiologist(app)
    assert read_flags(user) == [flag["message"] for flag in expected] and not user.panel.header.checkLabel.text
    assert len(in_process_jobs) == 1


def test_a_turned_scan_is_put_right_and_the_reader_can_overrule_that(app, series, in_process_jobs):
    coarse = series.axial.hu[::4, ::-3, ::-3].copy()
    addVolume(lc.Scan.from_array(coarse, (*np.multiply(series.pixel_mm, 3), 4 * series.steps_mm[0])), "Turned")
    user = Radiologist(app)
    assert "read as RAS" in read_flags(user)[0]
    user.panel.runStages(["patterns"])
    app.wait_until(lambda: user.panel.job is None)
    zones = user.panel.sceneExam.session.patterns.zones
    assert np.nonzero(zones == 1)[2].mean() > coarse.shape[2] / 2  # The right lung is where the header has the left.
    assert user.panel.sceneExam.session.exam.quality[0].code == "orientation_corrected"

    app.click_widget(user.panel.header.settingsButton)
    app.select_item(user.panel.header.orientationBox, "Front and back swapped (LAS)")
    assert user.panel.ct.scan.details.orientation == "LAS" and user.panel.sceneExam.session.patterns is None
    panel = Reader(app).panel
    assert panel.ct.scan.details.orientation == "LAS" and panel.header.orientationBox.currentText.endswith("(LAS)")


@pytest.mark.parametrize("module", ["NoduleClassifier", "ILDClassifier"])
def test_a_rescaled_copy_is_refused(app, series, module):
    addVolume(replace(series, hu=(series.hu * 0.75).astype(np.int16)), "Rescaled")
    panel = app.open_module(module).panel
    assert panel.ct is None and "HU" in panel.header.statusLabel.text
