"""Every whole scan's impression beside its images, and how well tumours and infection are reported.

python -m Testing.benchmarks.whole_exams DATA WHOLE OUT [CASE...] [--patterns]

DATA holds whole/scans.csv and whole/tumors, and WHOLE a directory for each case. OUT receives index.html, a PNG for
each case, and the anatomy and detections, which are reused until a model changes. Nodules are outlined in red,
opacities in blue and the reference tumour in green. Without --patterns, the impression omits the pattern map.
"""

import argparse
import csv
import html
import json
import textwrap
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.stats import binomtest, bootstrap
from skimage.segmentation import find_boundaries

import lungcad_core as lc
from lungcad_core.exam.serialization import pack_inspection, unpack_inspection
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.volume_files.images import read_volume
from lungcad_core.imaging.volume_files.segmentations import resample_labels
from lungcad_core.nodule.detection.detector import NotSearchableError
from lungcad_core.nodule.serialization import pack_nodule, unpack_nodule
from lungcad_core.reporting.images import to_greyscale
from lungcad_core.training.anatomy.chest_evaluation import CONTOURED_CASES

PATIENT = lc.Patient(setting="first-screen")
TILE_SIZE = (260, 220)
MAX_TILE_COUNT = 4
TEXT_WIDTH = 560
COLOURS = {"opacities": (60, 150, 255), "reference": (40, 220, 70), "nodules": (255, 60, 30)}
MIN_FOUND_DICE = 0.2
"""A tumour is found if a listed nodule overlaps its reference contour this well."""
PNEUMONIAS = ("MIDRC-RICORD-1A-419639-000361", "LIDC-IDRI-1009")
"""COVID-19, and a lobar consolidation with air bronchograms. The second is model-labelled from its images."""


class CachingSession(lc.ExamSession):
    """Stores the networks' results in `cache_directory`, by model version. Reconciliation always runs."""

    def __init__(self, scan, models, cache_directory):
        super().__init__(scan, PATIENT, models=models)
        self.cache_directory = cache_directory
        cache_directory.mkdir(parents=True, exist_ok=True)

    def get_cache_path(self, stage, *roles):
        versions = (getattr(self.models, role).card.create_stamp()["version"] for role in roles)
        return self.cache_directory / "-".join([stage, *versions])

    def _compute_inspection(self, progress):
        path = self.get_cache_path("anatomy", "lungs", "lobes")
        if not path.with_suffix(".json").exists():
            save_arrays_and_values(path, pack_inspection(super()._compute_inspection(progress)))
        return unpack_inspection(load_arrays_and_values(path), self.scan)

    def _compute_detections(self, *arguments):
        path = self.get_cache_path("detections", "lungs", "detector").with_suffix(".json")
        if not path.exists():
            path.write_text(json.dumps([pack_nodule(nodule) for nodule in super()._compute_detections(*arguments)]))
        return [unpack_nodule(packed, self.scan) for packed in json.loads(path.read_text())]


def save_arrays_and_values(path, content):
    arrays = []

    def encode_array(array):
        arrays.append(array)
        return {"$array": f"arr_{len(arrays) - 1}"}

    text = json.dumps(content, default=encode_array)
    np.savez_compressed(path.with_suffix(".npz"), *arrays)
    path.with_suffix(".json").write_text(text)


def load_arrays_and_values(path):
    with np.load(path.with_suffix(".npz")) as arrays:
        text = path.with_suffix(".json").read_text()
        return json.loads(text, object_hook=lambda value: arrays[value["$array"]] if "$array" in value else value)


def load_reference(path, scan):
    if not path.exists():
        return None
    volume = read_volume(path)
    return resample_labels(volume.values, volume.ijk_to_lps, scan) > 0


def score_exam(exam, reference):
    row = {
        "nodules": len(exam.nodules),
        "masses": sum(nodule.long_axis_mm > 30 for nodule in exam.nodules),
        "infection": any(opacity.suggests_infection for opacity in exam.opacities),
        "opacities": [f"{opacity.name} {opacity.volume_ml} ml" for opacity in exam.opacities],
        "category": exam.category and exam.category.label,
    }
    if exam.patterns:
        row["percent"] = {name: round(value, 1) for name, value in exam.patterns.percent.items() if value >= 0.5}
        row["consolidation_ml"] = round(exam.patterns.regions["lungs"].ml["consolidation"], 1)
    if reference is not None:
        reference_count = np.count_nonzero(reference)
        scores = [
            2 * np.count_nonzero(reference[nodule.box] & nodule.mask) / (reference_count + nodule.mask.sum())
            for nodule in exam.nodules
        ]
        row["dice"] = round(float(max(scores, default=0)), 3)
        row["rank"] = int(np.argmax(scores)) + 1 if row["dice"] >= MIN_FOUND_DICE else None
    return row


def render_tile(scan, masks, plane):
    pixels = np.repeat(to_greyscale(scan.axial.hu[plane])[..., None], 3, axis=2).astype(np.uint8)
    for name, mask in masks.items():
        pixels[find_boundaries(scan.to_axial(mask)[plane], mode="thick")] = COLOURS[name]
    height, width = pixels.shape[:2]
    return Image.fromarray(pixels[height // 8 : -height // 8, width // 16 : -width // 16]).resize(TILE_SIZE)


def render_case(case, exam, reference):
    """The widest slices of the reference tumour and of the leading findings, beside the impression."""
    scan = exam.scan
    masks = {name: np.zeros(scan.hu.shape, bool) for name in ("opacities", "nodules")}
    for name, mask in masks.items():
        for finding in getattr(exam, name):
            mask[finding.box] |= finding.mask
    points_lps = [finding.centre_lps for finding in (*exam.nodules[:1], *exam.opacities, *exam.nodules[1:])]
    if reference is not None:
        masks["reference"] = reference
        points_lps.insert(0, scan.point_at([(span.start + span.stop) // 2 for span in find_bounding_box(reference)]))
    planes = list(dict.fromkeys(scan.axial.voxel_at(point)[0] for point in points_lps)) or [len(scan.axial.hu) // 2]
    sheet = Image.new("RGB", (MAX_TILE_COUNT * TILE_SIZE[0] + TEXT_WIDTH, TILE_SIZE[1]))
    for index, plane in enumerate(planes[:MAX_TILE_COUNT]):
        sheet.paste(render_tile(scan, masks, plane), (index * TILE_SIZE[0], 0))
    lines = [case, *(line for item in exam.impression.splitlines() for line in textwrap.wrap(item, 88))]
    ImageDraw.Draw(sheet).text((MAX_TILE_COUNT * TILE_SIZE[0] + 6, 2), "\n".join(lines), font_size=12, spacing=2)
    return sheet


def format_proportion(outcomes):
    if not outcomes:
        return "no case"
    interval = binomtest(sum(outcomes), len(outcomes)).proportion_ci()
    return f"{sum(outcomes)} of {len(outcomes)} (95% interval {interval.low:.0%} to {interval.high:.0%})"


def format_mean(values):
    if len(values) < 2:
        return str(values)
    interval = bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    return f"{np.mean(values):.2f} (95% interval {interval.low:.2f} to {interval.high:.2f})"


def summarise_rows(rows):
    tumours = [row for row in rows.values() if "dice" in row]
    held_out = [rows[case] for case in CONTOURED_CASES if case in rows]
    pneumonias = [rows[case] for case in PNEUMONIAS if case in rows]
    others = [row for case, row in rows.items() if case not in PNEUMONIAS and case.startswith("LIDC")]
    return [
        f"Contoured tumours found: {format_proportion([bool(row['rank']) for row in tumours])}",
        f"Found and listed first: {format_proportion([row['rank'] == 1 for row in tumours])}",
        f"Their Dice: {format_mean([row['dice'] if row['rank'] else 0 for row in tumours])}",
        f"Of those not trained on, found and first: {format_proportion([row['rank'] == 1 for row in held_out])}",
        f"Their Dice: {format_mean([row['dice'] if row['rank'] else 0 for row in held_out])}",
        f"Infection raised on a pneumonia: {format_proportion([row['infection'] for row in pneumonias])}",
        f"Masses listed in those: {sum(row['masses'] for row in pneumonias)}",
        f"Nodules and masses listed in those: {sum(row['nodules'] for row in pneumonias)}",
        f"Infection raised on another LIDC scan: {format_proportion([row['infection'] for row in others])}",
        f"A mass listed on another LIDC scan: {format_proportion([row['masses'] > 0 for row in others])}",
    ]


def analyse_case(case, scan, models, data_directory, output_directory, maps_patterns):
    session = CachingSession(scan, models, output_directory / "cache" / case)
    with suppress(NotSearchableError):
        session.search_nodules()
    if maps_patterns:
        session.map_patterns()
    reference = load_reference(data_directory / f"whole/tumors/{case}.nii.gz", session.scan)
    render_case(case, session.exam, reference).save(output_directory / f"{case}.png")
    return score_exam(session.exam, reference)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("data", "whole", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--patterns", action="store_true")
    arguments = parser.parse_args()
    with (arguments.data / "whole/scans.csv").open(encoding="utf-8-sig") as file:
        contents = {row["case"]: row["content"] for row in csv.DictReader(file) if row["slices"]}
    models = lc.ModelSet()
    rows = {}
    sections = []
    for case in arguments.cases or contents:
        try:
            scan = lc.load_scan(arguments.whole / case)
            rows[case] = analyse_case(case, scan, models, arguments.data, arguments.out, arguments.patterns)
            outcome = str(rows[case])
        except lc.LungCADError as error:
            outcome = error.message
        print(case, outcome, flush=True)
        image = f'<img src="{case}.png" alt="">' if case in rows else ""
        sections.append(f"<h2>{case}: {html.escape(contents[case])}</h2><p>{html.escape(outcome)}</p>{image}")
    summary = "\n".join(summarise_rows(rows))
    print(summary)
    page = f'<!DOCTYPE html><meta charset="utf-8"><pre>{summary}</pre>{"".join(sections)}'
    (arguments.out / "index.html").write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
