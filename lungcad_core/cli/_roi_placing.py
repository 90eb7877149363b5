"""The subcommands of `lungcad rois` that work through scans: worklist, propose and describe."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import lungcad_core as lc
from lungcad_core.cli._rois import build_count_table, collection_argument, format_roi_sizes, print_count_table
from lungcad_core.cli._shared import (
    device_option,
    json_option,
    model_option,
    print_json,
    print_notes,
    print_table,
    show_progress_bar,
)
from lungcad_core.patterns import PATTERNS

if TYPE_CHECKING:
    from lungcad_core.annotation.collection import RoiCollection
    from lungcad_core.annotation.worklist import Worklist

sources_argument = click.argument(
    "sources", metavar="SCANS...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
site_option = click.option("--site", default="", help="The hospital or centre of these scans.")


@click.command("worklist")
@collection_argument
@sources_argument
@json_option
def show_worklist(path: Path, sources: tuple[Path, ...], as_json: bool) -> None:
    """Show which lobes of SCANS lack an ROI, the next scan, and the counts by pattern and scanner.

    SCANS are files, folders or manifests, as for `batch`. Each is read once. COLLECTION is made if it is not there.
    """
    from lungcad_core.annotation.worklist import NEW

    with lc.RoiCollection.open(path, create=True) as collection, show_progress_bar() as progress:
        worklist = _create_worklist(collection, sources)
        for index, _scan in worklist.iter_scans([NEW]):
            progress((index + 1) / len(worklist.sources), "Reading scans")
        _print_worklist(worklist, as_json, {})


@click.command("propose")
@collection_argument
@sources_argument
@click.option("--pattern", help=f"Aim at one pattern of the map: {', '.join(PATTERNS)}.")
@click.option("--balance", is_flag=True, help="Aim at the patterns of which each scanner has the fewest ROIs.")
@click.option("--quota", type=click.IntRange(1), help="With --balance: ROIs per pattern and scanner.  [default: 100]")
@click.option("--least-sure", is_flag=True, help="Choose the positions on which the model is least sure.")
@site_option
@model_option
@device_option
@json_option
def propose_rois(
    path: Path,
    sources: tuple[Path, ...],
    pattern: str | None,
    balance: bool,
    quota: int | None,
    least_sure: bool,
    site: str,
    model: str | None,
    device: str,
    as_json: bool,
) -> None:
    """Put an ROI in each lobe of SCANS that lacks one, by default at random. COLLECTION is made if it is not there."""
    from lungcad_core.annotation.quotas import DEFAULT_QUOTA
    from lungcad_core.annotation.vocabulary import parse_answer
    from lungcad_core.annotation.worklist import DONE, NEW, OPEN

    method_count = sum([least_sure, balance, pattern is not None])
    if method_count > 1:
        raise lc.LungCADError("Give only one of --pattern, --balance and --least-sure.")
    if model and not method_count:
        raise lc.LungCADError("Random ROIs need no model. Add --pattern, --balance or --least-sure, or omit --model.")
    if quota and not balance:
        raise lc.LungCADError("--quota applies to balanced proposals. Add --balance, or omit --quota.")
    pattern = None if pattern is None else parse_answer(pattern, PATTERNS)
    quota = quota or DEFAULT_QUOTA
    loaded_model = lc.load_model(model, "ild", device) if method_count else None
    roi_ids = []
    notes = []
    with lc.RoiCollection.open(path, create=True) as collection, show_progress_bar() as progress:
        worklist = _create_worklist(collection, sources)
        # Without the rule of one ROI per lobe, a scan whose lobes all have an ROI can still supply a rare pattern.
        states = (NEW, OPEN, DONE) if (pattern or balance) and not collection.one_per_lobe else (NEW, OPEN)
        for index, scan in worklist.iter_scans(states):
            collection.describe(scan, site=site)
            try:
                if worklist.items()[index].state in states:
                    roi_ids += collection.propose(
                        scan, loaded_model, least_sure, device, pattern=pattern, balance=balance, quota=quota
                    )
            except lc.LungCADError as error:
                notes.append(f"{worklist.sources[index].name}: {error.message}")
            progress((index + 1) / len(worklist.sources), "Proposing ROIs")
        if not as_json:
            click.echo(f"New ROIs: {len(roi_ids)}.\n")
        result: dict[str, Any] = {"rois": roi_ids, "notes": notes}
        if balance:
            result["quota"] = quota
            result["expected_counts"] = {
                scanner: {name: counts[name] for name in PATTERNS}
                for scanner, counts in collection.count_expected_patterns().items()
            }
        _print_worklist(worklist, as_json, result)


@click.command("describe")
@collection_argument
@sources_argument
@site_option
@click.option("--scanner", default="", help="Their scanner, if their tags lack it or are wrong.")
@json_option
def describe_scans(path: Path, sources: tuple[Path, ...], site: str, scanner: str, as_json: bool) -> None:
    """Record the site or scanner of SCANS, and store the neighbouring slices that their older ROIs lack."""
    from lungcad_core.annotation.worklist import DONE, NEW, OPEN, SET_ASIDE

    scan_count = 0
    roi_count = 0
    with lc.RoiCollection.open(path) as collection, show_progress_bar() as progress:
        worklist = _create_worklist(collection, sources)
        for index, scan in worklist.iter_scans((NEW, OPEN, DONE, SET_ASIDE)):
            collection.describe(scan, scanner=scanner, site=site)
            scan_count += 1
            roi_count += collection.add_missing_surroundings(scan)
            progress((index + 1) / len(worklist.sources), "Reading scans")
        notes = _list_load_errors(worklist)
    if as_json:
        print_json({"scans": scan_count, "completed_rois": roi_count, "notes": notes})
    else:
        click.echo(f"Scans described: {scan_count}. ROIs that gained their neighbouring slices: {roi_count}.")
        print_notes(notes)


def _create_worklist(collection: RoiCollection, sources: tuple[Path, ...]) -> Worklist:
    from lungcad_core.annotation.worklist import ScanSource, Worklist
    from lungcad_core.cohort.cases import find_cases

    return Worklist(collection, ScanSource.from_cases(find_cases(sources, collection.path)))


def _list_load_errors(worklist: Worklist) -> list[str]:
    return [f"{item.source.name}: {item.problem}" for item in worklist.items() if item.problem]


def _print_worklist(worklist: Worklist, as_json: bool, result: dict[str, Any]) -> None:
    items = worklist.items()
    next_index = worklist.find_next_index()
    next_path = None if next_index is None else items[next_index].source.path
    counts = build_count_table(worklist.collection)
    if as_json:
        scans = [
            {"path": item.source.path, "state": item.state, "lacking": item.lacking, "problem": item.problem or None}
            for item in items
        ]
        print_json(result | {"scans": scans, "next": next_path, "counts": counts})
        return
    rows = [(item.source.name, item.state, " ".join(item.lacking or ()) or None) for item in items]
    print_table(("Scan", "State", "Lobes without an ROI"), rows)
    click.echo(f"\nNext: {next_path}" if next_path else "\nNo scan is waiting.")
    if result.get("expected_counts"):
        click.echo(f"\nTowards {result['quota']} of each pattern, by the readers' labels or else by the map:")
        print_count_table(result["expected_counts"])
    elif counts:
        click.echo()
        print_count_table(counts)
    if counts:
        click.echo(f"\n{format_roi_sizes(worklist.collection)}")
    print_notes([*result.get("notes", ()), *_list_load_errors(worklist)])
