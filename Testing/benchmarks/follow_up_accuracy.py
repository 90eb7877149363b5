"""Follow nodules on simulated priors. Run: python -m Testing.benchmarks.follow_up_accuracy SERIES NODULES.csv

SERIES is LIDC-IDRI-0003, and NODULES.csv the readers' table of the test data.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

import lungcad_core as lc
from lungcad_core.imaging.registration import register_scans
from lungcad_core.nodule.follow_up.change import Change
from lungcad_core.nodule.follow_up.pairing import find_match
from Testing.core.simulated_priors import TABLE_MM, SimulatedPrior

SIZES = (1.0, 0.85, 0.7, 0.0)
PRIOR_COUNT = 12
DAYS = 200


def format_proportion(hits):
    low, high = binomtest(sum(hits), len(hits)).proportion_ci()
    return f"{sum(hits)} of {len(hits)} ({low:.0%} to {high:.0%})"


def format_median(values):
    medians = np.median(np.random.default_rng(0).choice(values, (2000, len(values))), 1)
    low, high = np.percentile(medians, [2.5, 97.5])
    return f"median {np.median(values):.1f} ({low:.1f} to {high:.1f}), worst {max(values):.1f}, n = {len(values)}"


def main(series, table):
    scan = lc.load_scan(series)
    with Path(table).open() as file:
        rows = [row for row in csv.DictReader(file) if row["scan"] == "LIDC-IDRI-0003" and row["readers"] == "4"]
    nodules = [lc.assess_nodule(scan, [float(row[f"{axis}_mm"]) for axis in "LPS"]) for row in rows]
    errors = []
    table_errors = []
    matched = []
    absent = []
    unchanged = []
    doubling = []
    for seed in range(PRIOR_COUNT):
        sizes = [SIZES[(seed + index) % 4] for index in range(len(nodules))]
        changes = [
            (nodule.centre_lps, nodule.long_axis_mm / 2, size) for nodule, size in zip(nodules, sizes, strict=True)
        ]
        truth = SimulatedPrior(scan, changes, seed, breath_mm=10 + 10 * (seed // 3))
        registration = register_scans(scan, truth.create_scan())
        for nodule, size in zip(nodules, sizes, strict=True):
            expected_lps = truth.map_to_prior(np.array(nodule.centre_lps))
            errors.append(
                np.linalg.norm(
                    registration.locate_on_prior(nodule.centre_lps, nodule.long_axis_mm / 2).point_lps - expected_lps
                )
            )
            table_errors.append(np.linalg.norm(nodule.centre_lps + TABLE_MM - expected_lps))
            change = Change(nodule, find_match(registration, nodule), DAYS)
            if not size:
                absent.append(change.match.prior is None)
                continue
            matched.append(bool(change.match.prior and np.linalg.norm(change.match.point_lps - expected_lps) < 3))
            if matched[-1] and size == 1:
                unchanged.append(abs(change.volume_change_percent))
            elif matched[-1]:
                doubling.append(100 * abs((change.doubling_days or np.inf) / (DAYS * np.log(2) / np.log(size**-3)) - 1))

    print("Error in position, mm:", format_median(errors))
    print("  with only the true table shift undone:", format_median(table_errors))
    print("Nodules that were there, matched within 3 mm:", format_proportion(matched))
    print("Nodules that were not there, left unmatched:", format_proportion(absent))
    print("Volume change of an unchanged nodule, %:", format_median(unchanged))
    print("Error in doubling time, %:", format_median(doubling))


if __name__ == "__main__":
    main(*sys.argv[1:])
