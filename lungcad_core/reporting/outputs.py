"""The files that an analysis writes to its output directory."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lungcad_core.anatomy.names import LOBE_COLOURS, LOBES, SIDES, TREE_COLOURS
from lungcad_core.errors import LungCADError
from lungcad_core.exam.opacity import Opacity
from lungcad_core.exam.result import Exam, format_ranked_text
from lungcad_core.files import PathLike, write_json
from lungcad_core.imaging.description import compute_scan_digest
from lungcad_core.imaging.scan import Scan
from lungcad_core.imaging.volume_files.segmentations import Segment, write_segmentation
from lungcad_core.nodule.result import Nodule
from lungcad_core.output_staging import CHECKSUM_MANIFEST, lock_directory, stage_output_directory
from lungcad_core.patterns import COLOURS, PATTERNS, format_title
from lungcad_core.reporting.images import OPACITY_COLOURS
from lungcad_core.reporting.nodule_rows import build_nodule_rows, write_nodule_table
from lungcad_core.reporting.report import build_section, load_section, write_report
from lungcad_core.reporting.result_directory import (
    ANALYSIS_FILES,
    FILES,
    REPORT,
    RESULT,
    SECTIONS,
    select_retained_results,
)
from lungcad_core.reporting.stamps import format_stamp
from lungcad_core.tables import write_table
from lungcad_core.version import __version__

if TYPE_CHECKING:
    from lungcad_core.ild.change import PatternChange
    from lungcad_core.ild.mapping import PatternMap
    from lungcad_core.nodule.follow_up.change import FollowUp
    from lungcad_core.nodule.guidelines import Guidance
    from lungcad_core.nodule.radiomics import Radiomics
    from lungcad_core.reporting.dicom_source import Source

READING_COLOURS = {"low": (0.2, 0.7, 0.9), "intermediate": (1.0, 0.75, 0.1), "high": (0.95, 0.3, 0.2)}

type LabelVolume = tuple[str, np.ndarray, list[Segment], str]
"""The file's stem, the labels, their segments, and the description of what made them."""


def write_exam(
    exam: Exam, folder: PathLike, dicom: bool = False, overwrite: bool = False, radiomics: Sequence[Radiomics] = ()
) -> list[Path]:
    """Write segmentations, tables, report.html and, last, result.json: the files that it lists are complete.

    The same scan's other analysis stays in `folder`. Another scan's results, a reviewed result, and edited or foreign
    files are replaced only with `overwrite`. `dicom` adds DICOM segmentations and measurement reports, which name the
    patient. `radiomics`, with an entry for each nodule, adds their features to nodules.csv and result.json.
    """
    directory = Path(folder)
    result = build_result(exam, radiomics)
    source = load_dicom_source(exam.scan, dicom)
    with lock_directory(directory):
        retained = select_retained_results(directory, result, overwrite)
        sections = {name: load_section(directory, exam.scan, name, retained) for name in FILES if name in retained}
        obsolete_names = set(ANALYSIS_FILES) - set(retained["files"])
        with stage_output_directory(directory, overwrite, obsolete_names, [RESULT]) as staging_directory:
            names = write_result_files(exam, staging_directory, result | retained, source, sections)
    return [directory / name for name in names]


def write_outputs(
    scan: Scan,
    folder: PathLike,
    nodules: Sequence[Nodule] | None = None,
    refused: Sequence[dict] = (),
    patterns: PatternMap | None = None,
    guidance: Sequence[Guidance | None] | None = None,
    follow_up: FollowUp | None = None,
    change: PatternChange | None = None,
    dicom: bool = False,
    overwrite: bool = False,
) -> list[Path]:
    """`write_exam`, for results that were made one by one. `guidance` and `follow_up` have an entry for each nodule."""
    exam = Exam(
        scan,
        nodules=tuple(nodules or ()),
        refused=tuple(refused),
        patterns=patterns,
        guidance=tuple(guidance or ()),
        follow_up=follow_up,
        change=change,
        quality=patterns.quality if patterns else (),
        nodules_assessed=nodules is not None,
    )
    return write_exam(exam, folder, dicom, overwrite)


def build_result(exam: Exam, radiomics: Sequence[Radiomics] = ()) -> dict[str, Any]:
    """The content of result.json, except for its list of files."""
    if len(radiomics) not in (0, len(exam.nodules)):
        raise LungCADError(f"There are features of {len(radiomics)} of {len(exam.nodules)} nodules. Give all or none.")
    result: dict[str, Any] = exam.to_dict() | {"scan_digest": compute_scan_digest(exam.scan)}
    for nodule, features in zip(result.get("nodules", ()), radiomics, strict=False):
        nodule["radiomics"] = vars(features)
    return result


def load_dicom_source(scan: Scan, is_requested: bool) -> Source | None:
    if not is_requested:
        return None
    from lungcad_core.reporting.dicom_source import read_source

    return read_source(scan)


def write_result_files(
    exam: Exam, directory: Path, result: dict[str, Any], source: Source | None, retained_sections: dict[str, Any]
) -> list[str]:
    """Write into an empty directory, and return the file names.

    `result` may include an earlier analysis, whose report section is in `retained_sections`.
    """
    with ThreadPoolExecutor() as pool:  # Compression releases the interpreter lock, so it overlaps with the rest.
        volumes = _write_analyses(exam, directory, result, source, "opacities" not in retained_sections)
        writes = [pool.submit(_write_label_volume, exam.scan, directory, volume) for volume in volumes]
        sections = {
            name: retained_sections.get(name) or build_section(exam, name, result["quality"])
            for name in FILES
            if name in result
        }
        flags = [*result["quality"], *(flag for section in retained_sections.values() for flag in section["quality"])]
        result = result | {"quality": list({flag["message"]: flag for flag in flags}.values())}
        result |= format_ranked_text(result)
        write_report(directory, result, sections)
        for write in writes:
            write.result()
    names = [*(name for name in ANALYSIS_FILES if (directory / name).exists()), REPORT]
    write_json(directory / RESULT, result | {"files": [*result.get("files", ()), *names, SECTIONS, CHECKSUM_MANIFEST]})
    return [*names, RESULT]


def build_nodule_labels(scan: Scan, findings: Sequence[Nodule | Opacity]) -> np.ndarray:
    """An array like `scan.hu` that numbers the findings from 1. Where masks overlap, the earlier one stays."""
    labels = np.zeros(scan.hu.shape, np.min_scalar_type(len(findings)))
    for number, finding in reversed(list(enumerate(findings, 1))):
        labels[finding.box][finding.mask] = number
    return labels


def _write_analyses(
    exam: Exam, directory: Path, result: dict[str, Any], source: Source | None, includes_opacities: bool
) -> list[LabelVolume]:
    """Write the tables and DICOM files, and return the label volumes that remain to be written."""
    volumes = []
    if exam.nodules:
        volumes.append(_write_nodules(exam, directory, result["nodules"], source))
    if exam.opacities and includes_opacities:
        volumes.append(_write_opacities(exam, directory, source))
    if exam.patterns:
        volumes += _write_patterns(exam.patterns, directory, source)
        if exam.change:
            _write_change(directory, exam.patterns, exam.change)
    return volumes


def _write_label_volume(scan: Scan, directory: Path, volume: LabelVolume) -> None:
    stem, labels, segments, description = volume
    write_segmentation(directory / f"{stem}.seg.nrrd", scan, labels, segments, description)


def _describe_models(findings: Sequence[Nodule | Opacity]) -> str:
    return " ".join(dict.fromkeys(format_stamp(finding.model) for finding in findings))


def _write_nodules(exam: Exam, directory: Path, entries: list[dict[str, Any]], source: Source | None) -> LabelVolume:
    segments = [Segment(entry["name"], READING_COLOURS[entry["reading"]]) for entry in entries]
    labels = build_nodule_labels(exam.scan, exam.nodules)
    write_nodule_table(directory / "nodules.csv", build_nodule_rows(entries))
    if source:
        from lungcad_core.reporting.dicom import write_nodule_dicom

        write_nodule_dicom(source, directory, entries, labels, segments)
    return "nodules", labels, segments, _describe_models(exam.nodules)


def _write_opacities(exam: Exam, directory: Path, source: Source | None) -> LabelVolume:
    segments = [Segment(opacity.name, OPACITY_COLOURS[opacity.kind]) for opacity in exam.opacities]
    labels = build_nodule_labels(exam.scan, exam.opacities)
    if source:
        from lungcad_core.reporting.dicom import write_opacity_dicom

        write_opacity_dicom(source, directory, exam.opacities, labels, segments)
    return "opacities", labels, segments, _describe_models(exam.opacities)


def _write_patterns(patterns: PatternMap, directory: Path, source: Source | None) -> list[LabelVolume]:
    description = format_stamp(patterns.model)
    evidence = {f"{name}_evidence": text for name, text in patterns.model.get("class_evidence", {}).items()}
    rows = [
        {"region": name, "volume_ml": region.volume_ml}
        | {f"{pattern}_{unit}": getattr(region, unit)[pattern] for unit in ("percent", "ml") for pattern in PATTERNS}
        | {key: value for key, value in vars(region).items() if key not in ("percent", "ml")}
        | {"notes": " ".join(patterns.notes), "made_by": description}
        | evidence
        for name, region in patterns.regions.items()
    ]
    write_table(directory / "regions.csv", rows)
    labels = patterns.render_labels()
    if source:
        from lungcad_core.reporting.dicom import write_pattern_dicom

        write_pattern_dicom(source, directory, patterns, labels)
    pattern_segments = [Segment(format_title(name), colour) for name, colour in COLOURS.items()]
    volumes = [("patterns", labels, pattern_segments, description), _build_lobe_volume(patterns)]
    if patterns.trees is not None:
        tree_segments = [Segment(name, colour) for name, colour in TREE_COLOURS.items()]
        volumes.append(("trees", patterns.trees, tree_segments, format_stamp(patterns.anatomy["trees"])))
    return volumes


def _build_lobe_volume(patterns: PatternMap) -> LabelVolume:
    """The lobes or, without them, the lungs."""
    if patterns.lobes is None:
        origin = patterns.anatomy["lungs"]
        segments = [Segment(f"{side.capitalize()} lung", LOBE_COLOURS[3 * index]) for index, side in enumerate(SIDES)]
    else:
        origin = patterns.anatomy["lobes"]
        segments = list(map(Segment, LOBES, LOBE_COLOURS))
    if isinstance(origin, dict):
        return "lobes", patterns.zones, segments, format_stamp(origin)
    return "lobes", patterns.zones, segments, f"The user's segmentation, through LungCAD {__version__}"


def _write_change(directory: Path, patterns: PatternMap, change: PatternChange) -> None:
    shared_columns = {"days": change.days, "notes": " ".join(change.notes), "made_by": format_stamp(patterns.model)}
    rows = [
        {"region": region, "pattern": pattern, "before_percent": values["before"], "now_percent": values["now"]}
        | {"change_points": values["change"]}
        | shared_columns
        for region, values_by_pattern in change.regions.items()
        for pattern, values in values_by_pattern.items()
    ]
    write_table(directory / "change.csv", rows)
