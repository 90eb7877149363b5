"""How often thicker slices make or hide growth. Run: python -m Testing.benchmarks.growth_uncertainty CUBE...

Each CUBE is an 8-bit NIfTI cube, from -1024 to 300 HU, with a nodule of a thin-slice scan in its centre.
Run it whenever the segmentation changes: `estimate_uncertainty` should cover 19 unchanged nodules in 20.
"""

import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

import lungcad_core as lc
from lungcad_core.nodule.follow_up.change import Change
from lungcad_core.nodule.follow_up.comparison import estimate_comparison_uncertainty
from lungcad_core.nodule.follow_up.pairing import Match
from Testing.benchmarks.follow_up_accuracy import format_proportion
from Testing.core.simulated_priors import average_slices


def simulate_prior(scan, size, thickness_mm, rng):
    """The cube turned, shifted, scaled by `size` and cut into thicker slices at a random offset, with added noise."""
    centre = (np.array(scan.hu.shape) - 1) / 2
    matrix = Rotation.from_rotvec(rng.uniform(-5, 5, 3), degrees=True).as_matrix() / size
    hu = ndimage.affine_transform(scan.hu, matrix, centre - matrix @ centre + rng.uniform(-0.5, 0.5, 3), mode="nearest")
    count = round(thickness_mm / scan.pixel_mm[0])
    prior = average_slices(replace(scan, hu=hu), count, rng.integers(count))
    return replace(prior, hu=prior.hu + rng.normal(0, 20, prior.hu.shape).astype(np.int16))


def main(files):
    rng = np.random.default_rng(0)
    hits = defaultdict(list)
    for file in files:
        image = sitk.ReadImage(file)
        pixel_mm = image.GetSpacing()[0]
        scan = lc.Scan.from_array(sitk.GetArrayFromImage(image) / 255 * 1324 - 1024, [pixel_mm] * 3, pixel_mm)
        centre = scan.point_at((np.array(scan.hu.shape) - 1) / 2)
        for size, thickness_mm in ((1, 2.5), (1, 5), (0.7, 5)):
            prior = simulate_prior(scan, size, thickness_mm, rng)
            trial = f"Size {size:.0%}, {thickness_mm} mm"
            try:
                now = lc.assess_nodule(scan, centre)
                match = Match.at(prior, centre)
            except lc.NoNoduleError:
                hits[trial, "outlined on both"].append(False)
                continue
            change = Change(now, match.with_comparison(scan, now, prior), 200)
            for name, hit in {
                "outlined on both": True,
                "growing": change.growth == "growing",
                "growing, each as outlined": round(now.mean_diameter_mm - match.prior.mean_diameter_mm, 1) > 1.5,
                "a doubling time": change.doubling_days is not None,
                "a doubling time, each as outlined": now.volume_mm3 >= 1.25 * match.prior.volume_mm3,
                "denser": not change.earlier.no_denser,
                "within the uncertainty": abs(change.diameter_change_mm)
                <= estimate_comparison_uncertainty(change.comparison).mean_mm,
            }.items():
                hits[trial, name].append(hit)
    for (trial, name), values in sorted(hits.items()):
        print(f"{trial}: {name}: {format_proportion(values)}")


if __name__ == "__main__":
    main(sys.argv[1:])
