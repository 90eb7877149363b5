"""The anatomy of whole scans: a table, and contact sheets.

python -m Testing.benchmarks.anatomy OUT SCAN...

Each scan gets three axial slices with airless lung (red), pleural fluid (blue) and pleural air (yellow), three sagittal
planes with the lobes, and a frontal projection of the vessels and airways. With a directory SCAN-contours that holds
an RTSTRUCT, the lungs are scored against that.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from skimage.segmentation import find_boundaries

import lungcad_core as lc
from lungcad_core.anatomy.inspection import inspect_chest
from lungcad_core.anatomy.names import COMPARTMENT_MASK, LOBE_COLOURS
from lungcad_core.anatomy.user_masks import load_user_anatomy
from lungcad_core.imaging.boxes import find_bounding_box
from lungcad_core.imaging.resampling.volume_grid import VolumeGrid
from lungcad_core.learning.evaluation import compute_dice

SPACING_MM = 1.25
TILE_SIZE = 240
TILES_PER_SCAN = 7
SCANS_PER_SHEET = 6
LOBE_PALETTE = 255 * np.array([(0, 0, 0), *LOBE_COLOURS])
COMPARTMENT_PALETTE = np.array([(0, 0, 0), (255, 0, 0), (0, 160, 255), (255, 255, 0)])
LUNG_COLOUR = (0, 140, 0)


def draw_outlines(grey, labels, palette):
    pixels = grey[..., None].repeat(3, 2) if grey.ndim == 2 else grey
    is_outline = find_boundaries(labels, mode="inner") & (labels > 0)
    pixels[is_outline] = palette[labels[is_outline]]
    return pixels


def render_tiles(scan, anatomy):
    all_compartments = np.zeros_like(anatomy.lungs) if anatomy.compartments is None else anatomy.compartments
    thorax = scan.to_axial(anatomy.lungs | all_compartments)
    grid = VolumeGrid.from_scan(scan.axial, SPACING_MM, find_bounding_box(thorax), 12)
    hu = grid.downsample(scan.axial.hu).numpy()
    lungs = grid.sample_labels(scan.to_axial(anatomy.lungs))
    compartments = grid.sample_labels(scan.to_axial(all_compartments)) & COMPARTMENT_MASK
    for slice_indices in np.array_split(np.arange(len(hu)), 3):
        counts = np.count_nonzero(compartments[slice_indices], (1, 2))
        index = slice_indices[counts.argmax() if counts.any() else len(counts) // 2]
        grey = np.interp(hu[index], (-1000, -200, -120, 160, 400), (0, 70, 80, 235, 255))
        pixels = draw_outlines(grey, lungs[index], np.array([LUNG_COLOUR] * 3))
        yield draw_outlines(pixels, compartments[index], COMPARTMENT_PALETTE)

    zones = lungs if anatomy.lobes is None else grid.sample_labels(scan.to_axial(anatomy.lobes))
    for side, fraction in ((1, 0.28), (1, 0.5), (2, 0.62)):
        span = find_bounding_box(lungs == side)[2] if (lungs == side).any() else slice(0, 1)
        column = int(span.start + fraction * (span.stop - span.start))
        grey = np.interp(hu[::-1, :, column], (-1020, -450), (0, 255))
        is_dash = np.indices(grey.shape).sum(0)[..., None] // 3 % 2 == 0
        yield np.where(is_dash, draw_outlines(grey, zones[::-1, :, column], LOBE_PALETTE), grey[..., None])

    vessels, airways = (
        grid.sample_labels(scan.to_axial(tree)).sum(1)[::-1] for tree in (anatomy.vessels, anatomy.airways)
    )
    yield np.where(airways[..., None] > 0, (120, 220, 255), np.minimum(vessels[..., None] * 12, 255) * (1, 0.5, 0.5))


def format_row(inspection):
    scan = inspection.scan
    anatomy = inspection.anatomy
    masks = anatomy.lungs, anatomy.airless_lung, anatomy.pleural_fluid, anatomy.pleural_air, anatomy.vessels
    voxel_ml = scan.axial.slice_widths_mm * np.prod(scan.axial.pixel_mm) / 1000
    volumes = " ".join(f"{np.count_nonzero(scan.to_axial(mask), (1, 2)) @ voxel_ml:.0f}" for mask in masks)
    estimated = [name for name, status in anatomy.fissures.items() if status == "estimated"]
    return f"{volumes}; {estimated}; {[flag.code for flag in inspection.flags]}"


def main(output_directory, paths):
    output_directory.mkdir(parents=True, exist_ok=True)
    print("Scan; ml of lung, airless lung, pleural fluid, pleural air and vessels; estimated fissures; flags")
    for index, path in enumerate(paths):
        inspection = inspect_chest(lc.load_scan(path))
        print(f"{path.name}; {format_row(inspection)}", flush=True)
        if (contours := path.with_name(path.name + "-contours")).is_dir():
            reference = load_user_anatomy(inspection.scan, next(contours.glob("*.dcm"))).lungs > 0
            print(f"    lung Dice against its contours: {compute_dice(inspection.anatomy.lungs > 0, reference):.3f}")
        sheet_index, row = divmod(index, SCANS_PER_SHEET)
        if row == 0:
            sheet = Image.new("RGB", (TILES_PER_SCAN * TILE_SIZE, SCANS_PER_SHEET * TILE_SIZE))
        for column, pixels in enumerate(render_tiles(inspection.scan, inspection.anatomy)):
            tile = Image.fromarray(pixels.astype(np.uint8))
            tile.thumbnail((TILE_SIZE, TILE_SIZE))
            sheet.paste(tile, (column * TILE_SIZE, row * TILE_SIZE))
        ImageDraw.Draw(sheet).text((0, row * TILE_SIZE), path.name[-28:], fill="magenta")
        sheet.save(output_directory / f"anatomy-{sheet_index + 1}.png")


if __name__ == "__main__":
    main(
        Path(sys.argv[1]), [Path(path) for path in sys.argv[2:] if not path.endswith(("-contours", "cubes", "blocks"))]
    )
