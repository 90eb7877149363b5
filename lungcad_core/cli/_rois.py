"""What the commands that take an ROI collection have in common."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

import lungcad_core as lc
from lungcad_core.cli._shared import print_table

if TYPE_CHECKING:
    from lungcad_core.annotation.collection import RoiCollection
    from lungcad_core.ild.rois import RoiSet

COLLECTION = "Consensus ROIs of a collection."

collection_argument = click.argument("path", metavar="COLLECTION", type=click.Path(path_type=Path))


def load_rois(path: Path) -> tuple[RoiSet, str]:
    """Return the ROIs of a collection, or of emphysema.npz or its directory, and a sentence that describes them."""
    from lungcad_core.training.patterns import emphysema_patches

    if path.is_dir():
        candidates = (path / "emphysema.npz", path / "patterns" / "emphysema.npz")
        if not any(candidate.is_file() for candidate in candidates):
            raise lc.LungCADError("The folder holds no emphysema.npz. Give that file, or a .lungcad collection.", path)
        path = next(candidate for candidate in candidates if candidate.is_file())
    if path.suffix.lower() != ".npz":
        with lc.RoiCollection.open(path) as collection:
            return collection.training_set(), COLLECTION
    try:
        rois = emphysema_patches.load_emphysema_patches(path)
    except (OSError, LookupError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise lc.LungCADError(
            "The file lacks the arrays `hu` and `subtype`. Give a collection.", path, error
        ) from error
    return (
        rois,
        f"{emphysema_patches.CREDIT}. They name no patients, so contiguous tenths of each subtype stand for them.",
    )


def build_count_table(collection: RoiCollection) -> dict[str, dict[str, int]]:
    """Return the number of ROIs by scanner and consensus."""
    from lungcad_core.annotation.vocabulary import ANSWERS

    return {
        scanner: {answer or "no_consensus": counts[answer] for answer in (*ANSWERS, None)}
        for scanner, counts in collection.counts().items()
    }


def print_count_table(table: dict[str, dict[str, int]]) -> None:
    """Print one column for each scanner."""
    names = next(iter(table.values()), ())
    print_table(("", *table), [(name, *(counts[name] for counts in table.values())) for name in names])


def format_roi_sizes(collection: RoiCollection) -> str:
    """Return the range of the ROIs' sizes, with the remedy if it is wide."""
    from lungcad_core.ild.rois import describe_size_range

    text = describe_size_range([roi.pixel_mm for roi in collection.rois()])
    if collection.has_mixed_scales:
        text += " A model may learn this scale in place of the pattern: see `lungcad rois configure --pixel-size`."
    return text
