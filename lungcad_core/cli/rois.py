"""`lungcad rois`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import lungcad_core as lc
from lungcad_core.cli._roi_placing import describe_scans, propose_rois, show_worklist, site_option
from lungcad_core.cli._rois import build_count_table, collection_argument, format_roi_sizes, print_count_table
from lungcad_core.cli._shared import json_option, print_json, print_notes, print_table, show_progress_bar

PATH_TYPE = click.Path(path_type=Path)
lobe_rule_option = click.option("--one-per-lobe/--many-per-lobe", default=None, help="Set the collection's rule.")


def _print_result(as_json: bool, result: dict[str, Any], text: str) -> None:
    if as_json:
        print_json(result)
    else:
        click.echo(text)
        print_notes(result.get("notes", ()))


@click.group(commands=[show_worklist, propose_rois, describe_scans])
def command() -> None:
    """Work on a collection of labelled ROIs."""


@command.command("configure")
@collection_argument
@click.option("--pixel-size", type=float, metavar="MM", help="Resample all ROIs to this. 0 keeps native pixels.")
@lobe_rule_option
@json_option
def configure_collection(path: Path, pixel_size: float | None, one_per_lobe: bool | None, as_json: bool) -> None:
    """Show or change the settings of COLLECTION, which is made if it is not there."""
    with lc.RoiCollection.open(path, create=True) as collection, collection.transaction():
        if pixel_size is not None:
            collection.fixed_pixel_mm = pixel_size or None
        if one_per_lobe is not None:
            collection.one_per_lobe = one_per_lobe
        settings = {"fixed_pixel_mm": collection.fixed_pixel_mm, "one_per_lobe": collection.one_per_lobe}
    pixel_text = f"{settings['fixed_pixel_mm']:g} mm" if settings["fixed_pixel_mm"] else "native"
    rule_text = "one" if settings["one_per_lobe"] else "any number"
    _print_result(as_json, settings, f"Pixel size: {pixel_text}. ROIs per lobe: {rule_text}.")


@command.command("list")
@collection_argument
@click.option("--counts", "counts_only", is_flag=True, help="Count the ROIs by consensus and scanner instead.")
@json_option
def list_rois(path: Path, counts_only: bool, as_json: bool) -> None:
    """List the ROIs and their consensus. No single reader's label is shown."""
    from lungcad_core.annotation.exporting import build_roi_row

    with lc.RoiCollection.open(path) as collection:
        result: dict[str, Any] = {"counts": build_count_table(collection), "roi_size_mm": collection.roi_size_range_mm}
        if not counts_only:
            result["rois"] = [build_roi_row(roi, reading) for roi, reading in collection.list_readings()]
        size_text = format_roi_sizes(collection)
    if as_json:
        print_json(result)
        return
    if counts_only:
        print_count_table(result["counts"])
    else:
        columns = ("roi", "patient", "lobe", "scanner", "flags", "status", "consensus")
        rows = [[row[name] or None for name in columns] for row in result["rois"]]
        print_table([name.capitalize() for name in columns], rows)
    if size_text:
        click.echo(f"\n{size_text}")


@command.command("agreement")
@collection_argument
@json_option
def show_agreement(path: Path, as_json: bool) -> None:
    """Show how well the readers' blind labels agree."""
    with lc.RoiCollection.open(path) as collection:
        agreement = collection.agreement()
    if as_json:
        print_json(asdict(agreement))
        return
    click.echo(agreement.format_summary())
    if agreement.count:
        click.echo()
        rows = [
            (name, pattern.percent, None if pattern.kappa is None else f"{pattern.kappa:.2f}")
            for name, pattern in agreement.patterns.items()
        ]
        print_table(("Answer", "Agreement, %", "Kappa"), rows)
        click.echo(f"\n{agreement.describe_axes()}")
        print_table(("", *agreement.confusion), [(name, *row.values()) for name, row in agreement.confusion.items()])


@command.command("merge")
@collection_argument
@click.argument("copy_paths", metavar="COPY...", nargs=-1, required=True, type=PATH_TYPE)
@click.option("--other-patients", is_flag=True, help="Merge collections begun apart, which share no patient.")
@json_option
def merge_copies(path: Path, copy_paths: tuple[Path, ...], other_patients: bool, as_json: bool) -> None:
    """Take all that the copies hold into COLLECTION, which is made if it is not there."""
    for copy_path in copy_paths:  # A mistyped path must fail before COLLECTION is created.
        lc.RoiCollection.open(copy_path).close()
    with lc.RoiCollection.open(path, create=True) as collection, collection.transaction():
        counts = [collection.merge(copy_path, other_patients) for copy_path in copy_paths]
    roi_count, entry_count = map(sum, zip(*counts, strict=True))
    text = f"New ROIs: {roi_count}. New entries in the history: {entry_count}."
    _print_result(as_json, {"rois": roi_count, "entries": entry_count}, text)


@command.command("copy")
@collection_argument
@click.option("--reader", required=True, help="Whose copy it is.")
@click.option("--out", "output_path", required=True, type=PATH_TYPE, metavar="FILE", help="The new file.")
def copy_for_reader(path: Path, reader: str, output_path: Path) -> None:
    """Make a copy for a reader at another workstation, without the other readers' labels."""
    with lc.RoiCollection.open(path) as collection:
        click.echo(collection.copy_for(reader, output_path))


@command.command("import")
@collection_argument
@click.argument("file", type=PATH_TYPE)
@click.option("--scan", "scan_path", type=PATH_TYPE, metavar="SCAN", help="The scan of points that name none.")
@click.option("--series", metavar="NUMBER|UID", help="Which DICOM series of that scan.")
@click.option("--patient", default="", help="Scans given the same text are one patient. It is not stored.")
@click.option("--scanner", default="", help="The scanner, if the scan has no tags.")
@site_option
@click.option("--reader", default="", help="The reader of labels that name none.")
@click.option("--as-consensus", is_flag=True, help="Record the patterns as settled, not as one reader's.")
@lobe_rule_option
@click.option("--overwrite", is_flag=True, help="Let the file undo what has been corrected in the collection since.")
@json_option
def import_points(
    path: Path,
    file: Path,
    scan_path: Path | None,
    series: str | None,
    one_per_lobe: bool | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Add points and labels from a table (CSV or .xlsx) or a Slicer .mrk.json. COLLECTION is made if it is not there.

    A table has the columns L, P, S (or R, A, S), and optionally scan, lobe, pattern, reader, patient, scanner and
    site. To label known ROIs, it has roi, pattern and reader.
    """
    from lungcad_core.annotation.importing import import_file

    scan = lc.load_scan(scan_path, series) if scan_path else None
    with lc.RoiCollection.open(path, create=True) as collection, show_progress_bar() as progress:
        if one_per_lobe is not None:
            collection.one_per_lobe = one_per_lobe
        result = import_file(collection, file, scan, progress=progress, **options)
    _print_result(as_json, asdict(result), f"New ROIs: {result.rois}. New labels: {result.labels}.")


@command.command("export")
@collection_argument
@click.option("--out", "output_directory", required=True, type=PATH_TYPE, metavar="DIR", help="Write the files here.")
@click.option("--overwrite", is_flag=True, help="Replace files there that were edited, or are not LungCAD's.")
@json_option
def export_tables(path: Path, output_directory: Path, overwrite: bool, as_json: bool) -> None:
    """Write the ROIs, labels and history as CSV, and the pixels as NumPy arrays."""
    from lungcad_core.annotation.exporting import export_collection

    with lc.RoiCollection.open(path) as collection:
        files = [str(file) for file in export_collection(collection, output_directory, overwrite)]
    _print_result(as_json, {"files": files}, "\n".join(files))
