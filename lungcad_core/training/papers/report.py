"""The results of `lungcad evaluate` as tables, CSV and a page with plots."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lungcad_core.files import write_json
from lungcad_core.output_staging import (
    WouldOverwriteError,
    create_checksum_manifest,
    require_unmodified_files,
    stage_output_directory,
)
from lungcad_core.reporting.pages import write_page
from lungcad_core.tables import write_table
from lungcad_core.training.papers.plots import render_plots, select_nodule_scores

Result = dict[str, Any]
FILES = ("results.csv", "report.html", "result.json")
NODULE_METRICS = ("sensitivity", "specificity", "auc")
ILD_STUDIES = {"designs": "Accuracy", "ten_crops": "Accuracy with ten fixed crops"}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Any]]


def check_output_directory(directory: Path) -> None:
    """Refuse a folder in which `write_experiment` would replace anything but an earlier experiment's unedited files."""
    with suppress(OSError, ValueError, TypeError):
        if not {"lungcad", "folds", "seed"} <= set(json.loads((directory / FILES[-1]).read_bytes())):
            raise WouldOverwriteError.from_cause(
                "The folder holds a result.json that is not an experiment's.", directory
            )
        create_checksum_manifest(directory, FILES[:-1], FILES[-1])
    require_unmodified_files(directory, FILES)


def write_experiment(result: Result, directory: Path, overwrite: bool = False) -> None:
    """Write results.csv, report.html and, last, result.json."""
    nodules = "methods" in result
    about = {"lungcad": result["lungcad"], "data": format_summary(result), "notes": " ".join(result["notes"])}
    page = {
        "summary": format_summary(result),
        "notes": result["notes"],
        "tables": build_tables(result),
        "plots": render_plots(result),
    }
    with stage_output_directory(directory, overwrite, last=FILES[-1:]) as stage:
        write_table(
            stage / "results.csv", (row | about for row in (_iter_nodule_rows if nodules else _iter_ild_rows)(result))
        )
        write_page(stage / "report.html", "experiment.html", nodules=nodules, **page)
        write_json(stage / "result.json", result)


def format_summary(result: Result) -> str:
    """What was scored, and how."""
    effort = "" if result["effort"] == 1 else f" Networks were trained for {result['effort']:g} of their usual steps."
    if "methods" in result:
        text = (
            "{nodules:,} nodules of {patients} patients, {positive} positive (task {task}); {folds} folds by patient."
        )
    else:
        text = "{rois:,} ROIs of {patients} patients; {folds} folds by {split}; repeats: {repeats}."
    return f"{result.get('data', '')} {text.format(**result)} {result.get('selection', '')}".strip() + effort


def build_tables(result: Result) -> list[Table]:
    """The papers' tables, with their cells as text."""
    if "methods" in result:
        return [_build_nodule_table(result)]
    tables = [
        table for key in ILD_STUDIES if key in result for table in _build_design_tables(ILD_STUDIES[key], result[key])
    ]
    if "degradation" in result:
        tables += _build_degradation_tables(result["degradation"])
    if "depths" in result:
        errors = list(result["depths"]["1"]["error_rates"])
        rows = [
            [depth, _format_mean_and_sd(score), *(f"{100 * rate:.1f}" for rate in score["error_rates"].values())]
            for depth, score in result["depths"].items()
        ]
        tables.append(
            Table("Depth of the CNN: accuracy and error rates, %", ["Convolutions", "Accuracy", *errors], rows)
        )
    return tables


def _build_nodule_table(result: Result) -> Table:
    rows = [
        [
            method,
            *(f"{100 * row[key]:.1f} {_format_interval(row['intervals'][key])}" for key in NODULE_METRICS[:2]),
            f"{row['auc']:.3f} {_format_interval(row['intervals']['auc'], 1, 3)}",
            " / ".join(f"{100 * value:.1f}" for value in row.get("published", {}).values()) or "-",
        ]
        for method, row in select_nodule_scores(result).items()
    ]
    header = ["Method", "Sensitivity, %", "Specificity, %", "AUC", "In the paper"]
    return Table("Performance, with 95% intervals over patients", header, rows)


def _build_design_tables(title: str, designs: Result) -> Iterator[Table]:
    rows = [
        [
            name,
            method,
            _format_mean_and_sd(score),
            _format_interval(score["interval"]),
            f"{100 * design['commonest_class']:.1f}",
        ]
        for name, design in designs.items()
        for method, score in design["methods"].items()
    ]
    yield Table(f"{title}, %", ["Design", "Method", "Mean ± SD of folds", "95% interval", "Commonest class"], rows)
    yield from _build_comparison_table(f"{title}: differences between methods", designs)


def _build_degradation_tables(steps: Result) -> Iterator[Table]:
    rows = [
        [name, method, *(_format_mean_and_sd(score[key]) for key in ("from", "to", "rate")), *_format_p_values(score)]
        for name, step in steps.items()
        for method, score in step["methods"].items()
    ]
    yield Table("Degradation, %", ["Designs", "Method", "From", "To", "Rate", "p, paper's", "p, corrected"], rows)
    yield from _build_comparison_table("Degradation rate: differences between methods", steps)


def _build_comparison_table(title: str, groups: Result) -> Iterator[Table]:
    rows = [
        [name, pair, "-" if test["difference"] is None else f"{100 * test['difference']:+.1f}", *_format_p_values(test)]
        for name, group in groups.items()
        for pair, test in group["comparisons"].items()
    ]
    if rows:
        yield Table(title, ["Design", "Methods", "Points", "p, paper's", "p, corrected"], rows)


def _format_mean_and_sd(score: Result) -> str:
    return " ± ".join(f"{100 * score[key]:.1f}" for key in ("mean", "sd") if score[key] is not None) or "-"


def _format_interval(bounds: tuple[float, float] | None, scale: float = 100, digits: int = 1) -> str:
    return f"({scale * bounds[0]:.{digits}f} to {scale * bounds[1]:.{digits}f})" if bounds else "-"


def _format_p_values(test: Result) -> list[str]:
    values = test["p_unpaired"], test["p_corrected"]
    return ["-" if p is None else "< 0.001" if p < 0.001 else f"{p:.3f}" for p in values]


def _build_interval_columns(name: str, interval: tuple[float, float] | None) -> Result:
    return dict(zip((f"{name}_from", f"{name}_to"), interval or (None, None), strict=True))


def _iter_nodule_rows(result: Result) -> Iterator[Result]:
    for method, score in select_nodule_scores(result).items():
        row = {"method": method}
        for key in NODULE_METRICS:
            row |= {key: score[key]} | _build_interval_columns(key, score["intervals"][key])
        yield row


def _iter_ild_rows(result: Result) -> Iterator[Result]:
    def build_cells(score: Result) -> Result:
        return {"accuracy": score["mean"], "sd": score["sd"]} | _build_interval_columns("accuracy", score["interval"])

    for study in ILD_STUDIES:
        for name, design in result.get(study, {}).items():
            for method, score in design["methods"].items():
                row = {"study": study, "design": name, "method": method} | build_cells(score)
                yield row | {"commonest_class": design["commonest_class"]}
    for depth, score in result.get("depths", {}).items():
        yield (
            {"study": "depths", "method": "cnn", "convolutions": int(depth)} | build_cells(score) | score["error_rates"]
        )
    for name, step in result.get("degradation", {}).items():
        for method, score in step["methods"].items():
            yield {"study": "degradation", "design": name, "method": method, "rate": score["rate"]["mean"]}
