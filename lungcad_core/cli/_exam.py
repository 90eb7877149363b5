"""The options that `analyse`, `nodule` and `ild` share, and their one way from options to output."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

import lungcad_core as lc
from lungcad_core.cli._shared import device_option, json_option, out_option, overwrite_option, show_progress_bar

FILE = click.Path(path_type=Path)


def _combine_options(*options: Callable) -> Callable:
    def apply_options(function: Callable) -> Callable:
        for option in reversed(options):
            function = option(function)
        return function

    return apply_options


dicom_option = click.option(
    "--dicom", is_flag=True, help="Also write a DICOM segmentation and measurement report, which name the patient."
)
nodule_model_option = click.option(
    "--nodule-model", metavar="NAME|FILE", help="The model for nodules; --model is the one for patterns."
)
nodule_options = _combine_options(
    click.option(
        "--at",
        "lps_points",
        multiple=True,
        metavar="L,P,S",
        help="A point in a nodule, in DICOM's patient millimetres.",
    ),
    click.option("--ras", multiple=True, metavar="R,A,S", help="A point as Slicer shows it."),
    click.option("--voxel", multiple=True, metavar="I,J,K", help="A point as column, row and slice, counted from 0."),
    click.option("--markups", multiple=True, metavar="FILE", help="A point list saved from Slicer as .mrk.json."),
    click.option("--search/--no-search", default=None, help="For nodules. `nodule` searches only if given no point."),
    click.option("--min-confidence", type=click.FloatRange(0, 1), help="The search's cut-off, from 0 to 1."),
    click.option(
        "--setting",
        metavar="incidental|first-screen|repeat-screen",
        help="Chooses Fleischner or Lung-RADS. The options below it feed those, Brock and Mayo.",
    ),
    click.option(
        "--guideline", metavar="fleischner|lung-rads|lung-rads-volume|bts", help="In place of the setting's own."
    ),
    click.option(
        "--previous-category", metavar="0|1|2|3|4A|4B|4X", help="The last Lung-RADS category, for a repeat screen."
    ),
    click.option("--age", type=float, metavar="YEARS", help="By default from DICOM, as is the sex."),
    click.option("--sex", metavar="female|male"),
    click.option("--nodule-count", type=int, metavar="N", help="All on the scan; by default, those of a search."),
    click.option("--smoker/--never-smoker", default=None, help="Now or ever."),
    click.option("--family-history/--no-family-history", default=None, help="Of lung cancer."),
    click.option("--emphysema/--no-emphysema", default=None, help="Seen on CT."),
    click.option(
        "--cancer",
        metavar="none|remote|recent|lung",
        help="Cancer history. Remote is outside the chest, and over 5 years ago.",
    ),
    click.option("--immunosuppressed/--not-immunosuppressed", default=None),
    click.option("--high-risk/--low-risk", default=None, help="Fleischner's risk group, as you judge it."),
    click.option("--correct", multiple=True, metavar="N:NAME=VALUE", help="Overrule a fact of point N: 1:lobe=RUL."),
    click.option("--match", multiple=True, metavar="N:L,P,S|N:new", help="Where point N's nodule is on the prior."),
    click.option("--features", is_flag=True, help="Add IBSI features to nodules.csv and the JSON."),
)
mask_options = _combine_options(
    click.option("--lungs", "lung_mask", type=FILE, help="Your own lung segmentation, on any grid."),
    click.option("--lobes", type=FILE, help="Your own lobes: a file, or TotalSegmentator's folder."),
)
exam_options = _combine_options(
    click.option("--prior", type=FILE, metavar="SCAN", help="An earlier scan to compare with."),
    click.option("--prior-series", metavar="NUMBER|UID", help="Which DICOM series of the prior."),
    click.option("--days", type=int, metavar="N", help="Days since the prior, if not those between the study dates."),
    click.option("--insist", is_flag=True, help="Accept a prior that seems to be another patient's, or later."),
    device_option,
    out_option,
    overwrite_option,
    dicom_option,
    json_option,
)


def run_exam(
    path: Path,
    series: str | None,
    thickness: float | None,
    orientation: str | None,
    prior: Path | None,
    prior_series: str | None,
    out: Path | None,
    overwrite: bool,
    dicom: bool,
    as_json: bool,
    lps_points: tuple[str, ...] = (),
    ras: tuple[str, ...] = (),
    voxel: tuple[str, ...] = (),
    markups: tuple[str, ...] = (),
    correct: tuple[str, ...] = (),
    match: tuple[str, ...] = (),
    features: bool = False,
    **options: Any,
) -> None:
    """`options` are the fields of `Patient` and the keywords of `analyse`. What is quick to check comes first."""
    from lungcad_core.imaging.checks.priors import DoubtfulPriorError
    from lungcad_core.imaging.points import convert_ras_to_lps, parse_point, read_markups
    from lungcad_core.nodule.guidelines.inputs import PATIENT_FIELDS, from_text

    points: list[Any] = [*map(parse_point, lps_points), *(convert_ras_to_lps(parse_point(text)) for text in ras)]
    indices = [parse_point(text)[::-1] for text in voxel]
    markup_points = [point for file in markups for point in read_markups(file)]
    point_count = len(points) + len(indices) + len(markup_points)
    if options.get("search") is None:
        options["search"] = not (point_count and options.get("only") == "nodules")
    if not (point_count or options["search"]) and options.get("only") == "nodules":
        raise lc.LungCADError("No point was given. Add --at L,P,S, or drop --no-search.")
    patient_values = {name: value for name in PATIENT_FIELDS if (value := options.pop(name, None)) is not None}
    patient = lc.Patient(
        **{name: from_text(name, value) if isinstance(value, str) else value for name, value in patient_values.items()}
    )
    options["corrections"] = _parse_corrections(correct, point_count)
    options["matches"] = {
        index: None if target.lower() == "new" else parse_point(target)
        for index, target in _parse_numbered(match, point_count)
    }
    if not prior and (match or prior_series or options["insist"] or options["days"] is not None):
        raise lc.LungCADError("--match, --prior-series, --days and --insist speak of a prior scan. Add --prior SCAN.")
    if dicom and not out:
        raise lc.LungCADError("--dicom writes files, and needs a folder for them. Add --out DIR.")
    if features and not (out or as_json):
        raise lc.LungCADError("--features gives more numbers than a screen holds. Add --out DIR or --json.")
    scan = lc.load_scan(path, series, thickness, orientation)
    if dicom and not scan.details.files:
        from lungcad_core.reporting.dicom_source import NO_SOURCE

        raise lc.LungCADError(NO_SOURCE)
    points += [*map(scan.point_at, indices), *markup_points]
    prior_scan = _load_prior(prior, prior_series) if prior else None

    from lungcad_core.cli._results import write_and_print_exam

    try:
        with show_progress_bar() as progress:
            exam = lc.analyse(
                scan, patient if patient_values else None, prior_scan, points, progress=progress, **options
            )
    except DoubtfulPriorError as error:
        raise DoubtfulPriorError(f"{error.message} To compare them even so, add --insist.") from error
    write_and_print_exam(exam, out, as_json, dicom, overwrite, features)


def _load_prior(path: Path, series: str | None) -> lc.Scan:
    try:
        return lc.load_scan(path, series)
    except lc.LungCADError as error:
        message = f"The prior: {error.message}".replace("--series", "--prior-series")
        raise lc.LungCADError(message, error.path, error.detail) from error


def _parse_numbered(texts: tuple[str, ...], point_count: int) -> Iterator[tuple[int, str]]:
    """The point's index and the remainder of each "N:remainder". With one point, N may be left out."""
    for text in texts:
        number, _, remainder = text.rpartition(":")
        number = number.strip() or ("1" if point_count == 1 else "")
        if not (number.isdecimal() and 1 <= int(number) <= point_count):
            raise lc.LungCADError(
                f"{text!r} names no point. Begin it with a number from 1 to {point_count}, and a colon."
            )
        yield int(number) - 1, remainder.strip()


def _parse_corrections(texts: tuple[str, ...], point_count: int) -> dict[int, dict[str, Any]]:
    from lungcad_core.nodule.guidelines.inputs import CORRECTABLE, from_text

    corrections: dict[int, dict[str, Any]] = {}
    for index, text in _parse_numbered(texts, point_count):
        name, _, value = text.partition("=")
        name = name.strip().replace("-", "_")
        if name not in CORRECTABLE or from_text(name, value) is None:
            raise lc.LungCADError(f"Cannot correct {text!r}. Give NAME=VALUE, for one of: {', '.join(CORRECTABLE)}.")
        corrections.setdefault(index, {})[name] = from_text(name, value)
    return corrections
