"""False change in pairs of an unchanged chest. Run: python -m Testing.benchmarks.unchanged_pairs PAIR...

Each PAIR is SCAN,PRIOR: two series of one acquisition or session. PRIOR may be "noise" or "5mm", for a copy of SCAN
with 40 HU of added noise or averaged to 5 mm slices. Each pair is compared in both directions, as repeat screens.
"""

import sys
from dataclasses import replace

import numpy as np

import lungcad_core as lc
from lungcad_core.exam.report_text import PROGRESSION_VALUES
from lungcad_core.imaging.registration import register_scans
from lungcad_core.learning.model_set import ModelSet
from lungcad_core.nodule.follow_up.change import Change, FollowUp, match_nodules
from lungcad_core.nodule.follow_up.pairing import trace_prior_nodule
from lungcad_core.nodule.guidelines import lung_rads, propose
from lungcad_core.nodule.result import TYPES
from Testing.core.simulated_priors import average_slices

NOISE_HU = 40
DAYS = 365


def load_prior(scan, source):
    if source == "5mm":
        return average_slices(scan, round(5 / scan.steps_mm[0]))
    if source == "noise":
        noise = NOISE_HU * np.random.default_rng(0).standard_normal(scan.hu.shape, np.float32)
        return replace(scan, hu=(scan.hu + noise.round()).astype(np.int16))
    return lc.load_scan(source)


def search_scan(scan, models):
    session = lc.ExamSession(scan, lc.Patient("first-screen"), models=models)
    session.search_nodules()
    return session.exam


def compare_exams(exam, prior_exam, models):
    """Print each nodule's change. Return the numbers of nodules, false claims, and false claims by the baseline, which
    calls every unmatched nodule new or gone, and every denser type or increase of over 1.5 mm growth."""
    registration = register_scans(exam.scan, prior_exam.scan)
    traces = tuple(trace_prior_nodule(registration, nodule, models.nodule) for nodule in prior_exam.nodules)
    matches = match_nodules(registration, exam.nodules, [None] * len(exam.nodules), models.nodule, traces)
    changes = tuple(Change(nodule, match, DAYS) for nodule, match in zip(exam.nodules, matches, strict=True))
    follow_up = FollowUp(prior_exam.scan, None, changes, traces=traces)
    false_count = sum(trace.status == "gone" for trace in follow_up.gone)
    baseline_count = false_count + len(follow_up.inconclusive)
    for change in changes:
        nodule = change.nodule
        advice = lung_rads(propose(nodule, earlier=change.earlier), lc.Patient("repeat-screen"))
        false_count += change.growth in PROGRESSION_VALUES
        if prior := change.match.prior:
            is_larger = round(nodule.mean_diameter_mm - prior.mean_diameter_mm, 1) > 1.5
            baseline_count += is_larger or TYPES.index(nodule.type) > TYPES.index(prior.type)
        else:
            baseline_count += change.match.status != "not located"
        print(f"    {nodule.mean_diameter_mm} mm {nodule.type}, category {advice.result}: {change.summary}")
    for trace in (*follow_up.gone, *follow_up.inconclusive):
        print(f"    The prior's {trace.prior.mean_diameter_mm} mm nodule: {trace.status} ({trace.limitation})")
    return len(changes) + len(follow_up.gone) + len(follow_up.inconclusive), false_count, baseline_count


def main(pairs):
    models = ModelSet()
    exams = {}
    totals = np.zeros(3, int)
    for pair in pairs:
        path, source = pair.split(",")
        if path not in exams:
            exams = {path: search_scan(lc.load_scan(path), models)}
        first = exams[path]
        second = search_scan(load_prior(first.scan, source), models)
        print(f"{pair}: alone, categories {[exam.category and exam.category.code for exam in (first, second)]}")
        for exam, prior_exam in ((first, second), (second, first)):
            counts = compare_exams(exam, prior_exam, models)
            print("  {} nodules, {} false claims; baseline {}".format(*counts), flush=True)
            totals += counts
    print("In all: {} nodules, {} falsely new, gone, growing or denser; baseline {}".format(*totals))


if __name__ == "__main__":
    main(sys.argv[1:])
