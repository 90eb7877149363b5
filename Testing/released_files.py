"""The files in Testing/released, the queries whose results are stored with them, and the manual's Python examples.

The queries use only names that the manual of 0.1.0 shows, so they run unchanged in every version.
"""

import csv
import json
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import lungcad_core as lc

ROOT = Path(__file__).parents[1]
STORED = ROOT / "Testing/released"
RELEASE_DIRECTORIES = {"0.1.0": STORED, "0.2.0": STORED / "0.2.0"}
NODULES_LPS = ((88, 112, 150), (232, 140, 105))
NODULE_DIAMETERS_MM = (18, 8)
PATTERN_POINTS_LPS = ((100, 130, 180), (80, 80, 90), (262, 95, 70), (225, 185, 45), (215, 115, 190), (90, 185, 45))
"""One in each pattern, in the order of their label values."""


def load_answers(name, release="0.1.0"):
    return json.loads((RELEASE_DIRECTORIES[release] / "answers" / f"{name}.json").read_bytes())


def assert_contains(actual, expected, tolerance=1e-6, key_path=""):
    """All of `expected` is in `actual`, whose dictionaries may have gained keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), f"{key_path} lacks {expected.keys() - actual.keys()}"
        for key, value in expected.items():
            assert_contains(actual[key], value, tolerance, f"{key_path}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{key_path} has {len(actual)} entries, not {len(expected)}"
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, tolerance, f"{key_path}/{index}")
    else:
        tolerance = max(tolerance, 0.1) if key_path.endswith("_mm") else tolerance  # 0.1.0 stored unrounded lengths.
        approximation = pytest.approx(expected, abs=tolerance) if isinstance(expected, float) else expected
        assert actual == approximation, f"{key_path} is {actual!r}, not {approximation!r}"


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def compute_checksum(array):
    return zlib.crc32(np.ascontiguousarray(array, "<i2"))


def query_collection(path, lungcad, output_directory):
    lungcad("rois", "export", path, "--out", output_directory)
    results = {name: read_rows(output_directory / f"{name}.csv") for name in ("rois", "labels", "history")}
    with np.load(output_directory / "rois.npz") as arrays:
        results["pixels"] = {name: compute_checksum(arrays[name]) for name in ("hu", "context")}
    with lc.RoiCollection.open(path) as rois:
        return results | {
            "consensus": rois.consensus(),
            "kappa": rois.agreement().kappa,
            "one_per_lobe": rois.one_per_lobe,
            "training_set": compute_checksum(rois.training_set().hu),
        }


def query_pattern_model(path, scan, lungs):
    """Probabilities in each pattern, and the shares, from 0 to 1, in a map of two slices."""
    slices = lc.Scan.from_array(scan.hu[[9, 18]], (1.6, 1.6, 5))
    percent = lc.map_patterns(slices, lung_mask=lungs[[9, 18]], model=path).percent
    return {
        "probabilities": [lc.classify_roi(scan, point, model=path).probabilities for point in PATTERN_POINTS_LPS],
        "shares": {pattern: value / 100 for pattern, value in percent.items()},
    }


def query_nodule_model(path, scan, has_all_ratings):
    """Ratings of given outlines. Without `has_all_ratings`, only the suspicion is this model's."""
    slices, rows, columns = np.indices(scan.hu.shape, sparse=True)
    results = []
    for (x, y, z), diameter_mm in zip(NODULES_LPS, NODULE_DIAMETERS_MM, strict=True):
        ball = (1.6 * columns - x) ** 2 + (1.6 * rows - y) ** 2 + (5 * slices - z) ** 2 <= (diameter_mm / 2 + 0.1) ** 2
        nodule = lc.assess_outline(scan, ball, model=path)
        names = ("suspicion", "suspicion_range", *(("type", "calcified", "spiculated") if has_all_ratings else ()))
        results.append({name: getattr(nodule, name) for name in names})
    return results


def list_examples(console):
    """Today's examples and the released ones that differ: those for Slicer's `console`, or all the others."""
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    texts = {page.stem: page.read_text("utf-8") for page in pages}
    blocks = {name: re.findall(r"^```python\n(.*?)^```", text, re.S | re.M) for name, text in texts.items()}
    for release in RELEASE_DIRECTORIES:
        for name, examples in load_answers("examples", release).items():
            blocks[f"{release}-{name}"] = ["\n".join(lines) for lines in examples]
    ids = {}
    for name, examples in blocks.items():
        for number, code in enumerate(examples, 1):
            ids.setdefault(code.strip(), f"{name}-{number}")
    return [pytest.param(code, id=name) for code, name in ids.items() if ("getNode(" in code) == console]
