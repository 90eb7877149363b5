"""The pattern map of every whole scan: its figures, and sheets of axial and coronal overlays to inspect.

python -m Testing.benchmarks.patterns WHOLE OUT [MODEL]
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import lungcad_core as lc
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.patterns import COLOURS, PATTERNS

TILE_SIZE = (400, 300)
SCANS_PER_SHEET = 6
TINTS = 255 * np.array([(0, 0, 0), *(COLOURS[name] for name in PATTERNS)])


def compute_striping(labels, axial):
    """Return how often labels change across slices, over how often they do as far apart within them."""

    def compute_change_rate(first, second):
        in_lung = (first > 0) & (second > 0)
        return np.count_nonzero((first != second) & in_lung) / np.count_nonzero(in_lung)

    shift = max(round(axial.steps_mm.mean() / axial.pixel_mm[0]), 1)
    row_rate = compute_change_rate(labels[:, shift:], labels[:, :-shift])
    column_rate = compute_change_rate(labels[..., shift:], labels[..., :-shift])
    distance_ratio = shift * axial.pixel_mm[0] / axial.steps_mm.mean()
    return 2 * compute_change_rate(labels[1:], labels[:-1]) / (row_rate + column_rate + 1e-9) * distance_ratio


def render_overlay(hu, labels):
    grey = np.clip((hu[..., None] + 1350.0) / 1500 * 255, 0, 255)
    tinted = np.where(labels[..., None] > 1, 0.68 * grey + 0.32 * TINTS[labels], grey)
    return np.array(Image.fromarray(tinted.astype(np.uint8)).resize(TILE_SIZE, Image.BILINEAR))


def render_row(name, hu, labels):
    """Return three axial overlays and a coronal one, side by side."""
    box = find_bounding_box(labels)
    hu = hu[box]
    labels = labels[box]
    sections = [*(int(fraction * len(hu)) for fraction in (0.2, 0.45, 0.75)), np.s_[::-1, int(0.65 * hu.shape[1])]]
    row = Image.fromarray(np.hstack([render_overlay(hu[section], labels[section]) for section in sections]))
    ImageDraw.Draw(row).text((4, 4), name, "blue", font_size=16)
    return np.array(row)


def main(whole_directory, output_directory, model_path=None):
    output_directory.mkdir(parents=True, exist_ok=True)
    model = lc.load_model(model_path, "ild")
    rows = []
    print("scan", *PATTERNS, "consolidation_ml", "emphysema_peel", "emphysema_core", "striping", sep="\t")
    for directory in sorted(whole_directory.iterdir()):
        if directory.name.endswith(("blocks", "cubes", "contours", "head-CT")):
            continue
        scan = lc.load_scan(directory)
        pattern_map = lc.map_patterns(scan, model=model)
        labels = scan.to_axial(pattern_map.labels)
        regions = pattern_map.regions
        figures = [
            *pattern_map.percent.values(),
            regions["lungs"].ml["consolidation"],
            *(regions[name].percent["emphysema"] for name in ("peel", "core")),
            compute_striping(labels, scan.axial),
        ]
        print(directory.name, *(f"{value:.2f}" for value in figures), sep="\t", flush=True)
        rows.append(render_row(directory.name, scan.axial.hu, labels))
    for start in range(0, len(rows), SCANS_PER_SHEET):
        sheet = Image.fromarray(np.vstack(rows[start : start + SCANS_PER_SHEET]))
        sheet.save(output_directory / f"patterns-{start:02}.png")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
