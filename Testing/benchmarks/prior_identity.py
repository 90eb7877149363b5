"""Whether the anatomy tells patients apart. Run: python -m Testing.benchmarks.prior_identity SCAN...

Each SCAN is of another patient. Each is paired with the next, and with a simulated prior of its own.
"""

import sys
from itertools import cycle, pairwise

import lungcad_core as lc
from lungcad_core.imaging.registration import register_scans
from Testing.benchmarks.follow_up_accuracy import format_proportion
from Testing.core.simulated_priors import SimulatedPrior, average_slices, crop_slices

ACQUISITIONS = (
    lambda scan: average_slices(scan, round(6 / scan.steps_mm[0])),
    lambda scan: crop_slices(scan, slice(None, None, round(10 / scan.steps_mm[0]))),
    lambda scan: crop_slices(scan, slice(2 * len(scan.hu) // 3, None)),
    lambda scan: crop_slices(scan, slice(len(scan.hu) // 2)),
)
"""Thick slices, gapped slices, the upper third and the lower half."""


def main(paths):
    refusals = {"own": [], "another patient's": []}
    scans = (lc.load_scan(path).axial for path in paths)
    for (scan, other_scan), acquire in zip(pairwise(scans), cycle(ACQUISITIONS)):
        priors = acquire(SimulatedPrior(scan, breath_mm=40).create_scan(stride=2)), other_scan
        for (name, refused), prior in zip(refusals.items(), priors, strict=True):
            registration = register_scans(scan, prior)
            refused.append(registration.same_lungs is False)
            print(f"{name}: {sum(registration.agreements)} of {len(registration.agreements)} points agree", flush=True)
    for name, refused in refusals.items():
        print(f"Refused, {name}:", format_proportion(refused))


if __name__ == "__main__":
    main(sys.argv[1:])
