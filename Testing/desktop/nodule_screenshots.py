"""The pictures of the nodule tutorial, for `take_screenshots.py`."""

import math

import slicer
from driver import click_and_wait, open_panel, press_keys, save_screenshot, select_item, wait_until


def review_findings(panel):
    """Accept the sample's tumour, and reject all else."""
    from lungcad_core.samples import DEMO_NODULE_LPS

    while panel.sceneExam.unreviewedKeys:
        row = panel.selectedRow
        press_keys("A" if row.record and math.dist(row.positionLps, DEMO_NODULE_LPS) < 15 else "X")


def open_tab(panel, title):
    tab_bar = panel.tabBar
    tab_bar.currentIndex = [tab_bar.tabText(index) for index in range(tab_bar.count)].index(title)


def capture_analysis():
    panel = open_panel("NoduleClassifier")
    click_and_wait(panel, panel.header.sampleButton)
    wait_until(lambda: panel.quality.done)
    save_screenshot("nodule-start")
    press_keys("L")
    click_and_wait(panel, panel.ui.analyseButton)
    wait_until(lambda: {"airways", "emphysema", *panel.sceneExam.rows} <= panel.sceneExam.surfaceNodes.keys())
    save_screenshot("nodule-result")
    review_findings(panel)


def capture_comparison():
    from NoduleClassifierLib.comparison_views import zoomForReading
    from simulated_priors import SimulatedPrior

    from lungcad_slicer.ct import addVolume

    panel = open_panel("NoduleClassifier")
    ct = panel.ct
    (record,) = panel.sceneExam.session.state.listed_records
    prior = SimulatedPrior(ct.scan, [(record.nodule.centre_lps, record.nodule.long_axis_mm / 2, 0.7)])
    prior_volume = addVolume(prior.create_scan(), "Simulated prior")
    slicer.util.setSliceViewerLayers(background=ct.volume, fit=True)
    wait_until(lambda: panel.ct is ct)
    panel.showFinding(record.key)
    zoomForReading(ct)
    panel.ui.priorSelector.setCurrentNode(prior_volume)
    click_and_wait(panel, panel.ui.compareButton)
    panel.showFinding(record.key)
    panel.ui.daysBox.value = 365
    save_screenshot("nodule-prior")
    panel.showNextUnreviewed([])
    review_findings(panel)


def capture_guidelines():
    panel = open_panel("NoduleClassifier")
    ui = panel.ui
    select_item(ui.settingBox, "Repeat screening CT")
    panel.showFinding(next(iter(panel.sceneExam.rows)))
    open_tab(panel, "Patient")
    ui.ageBox.value = 64
    answers = {"sex": "Female", "smoker": "Now or ever", "cancer": "None", "familyHistory": "No", "emphysema": "No"}
    for name, answer in answers.items():
        select_item(getattr(ui, f"{name}Box"), answer)
    open_tab(panel, "Guidelines")
    ui.confirmBox.click()
    panel.showFinding(panel.sceneExam.selectedKey)
    save_screenshot("nodule-guidelines")
    press_keys("MC")
    save_screenshot("nodule-exam")
