"""What report.html and a cohort's thumbnails show, and in what order."""

import base64
import io
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from released_files import STORED

import lungcad_core as lc
from lungcad_core.imaging.checks.priors import Interval
from lungcad_core.imaging.description import Flag
from lungcad_core.nodule.follow_up.change import Change, FollowUp
from lungcad_core.nodule.follow_up.pairing import Trace
from lungcad_core.patterns import COLOURS, CONSOLIDATION, EMPHYSEMA, NORMAL
from lungcad_core.reporting.case_row import build_case_row
from lungcad_core.reporting.chest_images import Chest
from lungcad_core.reporting.key_images import render_pattern_key_images, render_thumbnail

RING_COLOUR = (255, 90, 31)


@pytest.fixture(scope="module")
def chest():
    """A box of lung with a ball of 24 mm high on its left and at its back, and one of 8 mm low on its right."""
    scan = lc.Scan.from_array(np.full((60, 80, 100), -850), (2, 2, 3), 3)
    points = scan.point_at(np.moveaxis(np.indices(scan.hu.shape), 0, -1))
    balls = [
        np.linalg.norm(points - centre, axis=-1) < radius
        for centre, radius in (((40, 50, 30), 4.1), ((150, 120, 150), 12))
    ]
    scan.hu[balls[0] | balls[1]] = 30
    return scan, balls


def locate_colour(image, colour):
    """The mean place of a colour's hue, from 0 to 1 down and across."""
    pixels = np.asarray(image, float)
    tint = np.subtract(colour, np.mean(colour))
    hue = pixels - pixels.mean(2, keepdims=True)
    strength = np.linalg.norm(hue, axis=2)
    return np.argwhere((hue @ tint > 0.98 * strength * np.linalg.norm(tint)) & (strength > 30)).mean(0) / hue.shape[:2]


def write_report(exam, directory):
    lc.write_exam(exam, directory)
    return (directory / "report.html").read_text("utf-8")


def extract_key_images(page):
    matches = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)" alt="([^"]+)"', page)
    return [(Image.open(io.BytesIO(base64.b64decode(source))), caption) for source, caption in matches]


@pytest.fixture(scope="module")
def nodules(chest):
    """The small ball, which reads low, and the large one, which reads high."""
    scan, balls = chest
    return [
        replace(lc.assess_outline(scan, ball), suspicion=float(index), type="solid") for index, ball in enumerate(balls)
    ]


@pytest.fixture(scope="module")
def labels(chest):
    """Emphysema at the right front, half-way up, and the large ball as consolidation."""
    scan, (_, large) = chest
    labels = np.full(scan.hu.shape, NORMAL, np.uint8)
    labels[25:35, 10:30, 10:30] = EMPHYSEMA
    labels[large] = CONSOLIDATION
    return labels


@pytest.mark.parametrize("turned", [False, True])
def test_the_key_picture_rings_the_dominant_nodule_on_its_true_side(chest, tmp_path, turned):
    scan, balls = chest
    scan = scan.with_orientation("RAS") if turned else scan
    small, large = (replace(lc.assess_outline(scan, ball), suspicion=index) for index, ball in enumerate(balls))
    page = write_report(lc.Exam(scan, (small, large)), tmp_path)
    image, caption = extract_key_images(page)[0]
    position = locate_colour(image, RING_COLOUR)
    assert caption.startswith("Nodule 2") and position == pytest.approx(
        (0.25, 0.25) if turned else (0.75, 0.75), abs=0.03
    )
    assert min(image.getpixel(tuple(position[::-1] * image.size))) > 200


def test_the_answer_comes_first_and_each_caveat_once(chest, tmp_path):
    scan, balls = chest
    nodules = tuple(lc.assess_outline(scan, ball) for ball in balls)
    guidance = tuple(lc.advise_nodules(scan, nodules, lc.Patient("first-screen")))
    page = write_report(lc.Exam(scan, nodules, guidance=guidance, quality=(Flag("odd", "It is odd."),)), tmp_path)
    result = json.loads((tmp_path / "result.json").read_bytes())
    page = re.sub("(?s)<details>.*</details>", "", page)
    category = "{guideline}: {label} (unconfirmed)".format(**result["category"])
    first = result["impression"].splitlines()[0]
    order = ["It is odd.", category, first, "<img", "<h2>Nodules", "<h2>Methods", "no reader has checked"]
    assert sorted(order, key=page.index) == order
    for caveat in ("It is odd.", "no reader has checked", "too thick", "not a probability", "Checked on"):
        assert page.count(caveat) == 1, caveat


def test_a_thumbnail_shows_a_tumour_that_no_search_found_among_emphysema(chest, nodules, labels):
    image = render_thumbnail(lc.Exam(chest[0], (nodules[0],)), labels)
    assert locate_colour(image, COLOURS["consolidation"]) == pytest.approx((0.2, 0.85), abs=0.04)
    assert locate_colour(image, RING_COLOUR) == pytest.approx((0.35, 0.13), abs=0.04)


def test_a_false_positive_that_leads_hides_no_tumour(chest, nodules, labels, tmp_path):
    false_positive = replace(
        nodules[0], suspicion=1.0, detected=True, confidence=0.6, long_axis_mm=26, short_axis_mm=26
    )
    exam = lc.Exam(chest[0], (replace(nodules[1], suspicion=0.99), false_positive))
    (_, first), (tumour, second) = extract_key_images(write_report(exam, tmp_path))
    assert (first, second) == ("Nodule 2, confidence 60%", "Nodule 1")
    assert locate_colour(tumour, RING_COLOUR) == pytest.approx((0.75, 0.75), abs=0.03)
    middle = np.hsplit(np.asarray(render_thumbnail(exam, labels)), 3)[1]
    assert locate_colour(middle, RING_COLOUR) == pytest.approx((0.63, 0.72), abs=0.04)


def test_the_key_pictures_show_the_leading_pattern_and_then_the_worst(chest, labels):
    percent = dict.fromkeys(COLOURS, 0.0) | {"normal": 98.0, "emphysema": 1.9, "consolidation": 0.1}
    leading, worst = render_pattern_key_images(Chest.from_lungs(chest[0], labels), percent)
    assert leading.title == "Emphysema at its worst, axial"
    assert locate_colour(leading.pixels, COLOURS["emphysema"]) == pytest.approx((0.28, 0.24), abs=0.04)
    assert locate_colour(worst.pixels, COLOURS["consolidation"]) == pytest.approx((0.21, 0.72), abs=0.04)


def test_new_and_gone_nodules_are_named_pictured_and_counted(chest, nodules, tmp_path):
    (scan, balls) = chest
    (small, large) = nodules
    now, prior = (replace(scan, hu=np.where(ball, np.int16(-850), scan.hu)) for ball in balls)
    new = Change(large, lc.Match("new", large.centre_lps), 365)
    lost = replace(small, centre_lps=(100, 100, 90))
    traces = Trace(small, small.centre_lps), Trace(lost, None)
    exam = lc.Exam(
        now, (large,), follow_up=FollowUp(prior, Interval(365, ()), (new,), traces=traces), not_searched=None
    )
    page = write_report(exam, tmp_path)
    assert "New since the prior:</b> Nodule 1." in page and "1 of the prior's nodules" in page
    resolved_html, unlocated_html = page.split("<h4>No longer seen")[1].split("<h4>Not located")
    pictures = [
        Image.open(io.BytesIO(base64.b64decode(item))) for item in re.findall('png;base64,([^"]+)', resolved_html)
    ]
    assert [item.getpixel((110, 110)) > 200 for item in pictures] == [True, False]
    assert "Unconfirmed" in resolved_html and "may still be there" in unlocated_html

    patterns = json.loads((STORED / "results/result.json").read_bytes())["patterns"]
    patterns["regions"]["lungs"] |= dict.fromkeys(("normalised_laa950_percent", "normalised_perc15_hu"))
    row = build_case_row(exam.to_dict() | {"patterns": patterns | {"distribution": {}, "anatomy": {"airway_ml": None}}})
    assert (row["new_nodules"], row["gone_nodules"], row["dominant_growth"]) == (1, 1, "new")


def test_a_matched_nodule_is_beside_its_prior_on_the_first_screen(chest, nodules, tmp_path):
    scan = chest[0]
    (small, large) = nodules
    change = Change(large, lc.Match("matched", small.centre_lps, small), 365)
    page = write_report(lc.Exam(scan, (large,), follow_up=FollowUp(scan, Interval(365, ()), (change,))), tmp_path)
    image, caption = extract_key_images(page)[1]
    assert caption == "Nodule 1, on the prior" and locate_colour(image, RING_COLOUR) == pytest.approx(
        (0.32, 0.2), abs=0.03
    )
    assert "The prior was not searched" in page


def test_features_must_be_those_of_every_nodule(chest, nodules, tmp_path):
    with pytest.raises(lc.LungCADError, match="1 of 2 nodules"):
        lc.write_exam(lc.Exam(chest[0], tuple(nodules)), tmp_path, radiomics=[None])
