"""report.html, from result.json's content and the images that are stored beside it."""

import base64
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lungcad_core.anatomy.names import LOBES
from lungcad_core.errors import LungCADError
from lungcad_core.exam import nodule_text, report_text
from lungcad_core.exam.result import Exam
from lungcad_core.files import write_json
from lungcad_core.imaging.scan import Scan
from lungcad_core.imaging.volume_files.segmentations import resample_labels
from lungcad_core.nodule.result import Nodule
from lungcad_core.patterns import COLOURS
from lungcad_core.reporting.caveats import collect_caveats
from lungcad_core.reporting.chest_images import Chest, render_opacity_images, render_pattern_rows
from lungcad_core.reporting.images import Picture, render_change_images, render_nodule_images, render_resolved_images
from lungcad_core.reporting.key_images import render_nodule_key_images, render_pattern_key_images
from lungcad_core.reporting.lobe_chart import render_lobe_chart
from lungcad_core.reporting.pages import write_page
from lungcad_core.reporting.result_directory import FILES, REPORT, SECTIONS

EMPTY_SECTION: dict[str, Any] = dict.fromkeys(("quality", "key", "rows", "pairs", "gone"), ())


def build_section(exam: Exam, analysis: str, flags: list[dict[str, str]]) -> dict[str, Any]:
    """An analysis's flags and images: the `key` images, its `rows`, and beside the prior its `pairs` and the `gone`."""
    if analysis == "patterns" and exam.patterns:
        images = _render_pattern_images(exam.scan, exam.patterns.render_labels(), exam.patterns.percent)
    elif analysis == "opacities":
        images = {"rows": _serialize_rows(render_opacity_images(exam.scan, opacity) for opacity in exam.opacities)}
    else:
        images = _render_nodule_section(exam)
    return EMPTY_SECTION | images | {"quality": flags}


def load_section(directory: Path, scan: Scan, analysis: str, result: dict[str, Any]) -> dict[str, Any]:
    """The section of an earlier run. Where none was stored, its images are rendered again from its label volume."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return EMPTY_SECTION | json.loads((directory / SECTIONS).read_bytes())[analysis]
    if analysis == "opacities":
        return EMPTY_SECTION
    from lungcad_core.imaging.volume_files.images import read_volume

    with suppress(LungCADError):
        volume = read_volume(directory / FILES[analysis][0])
        labels = resample_labels(volume.values, volume.ijk_to_lps, scan)
        if analysis == "patterns":
            return EMPTY_SECTION | _render_pattern_images(scan, labels, result["patterns"]["percent"])
        entries = enumerate(result["nodules"], 1)
        rows = (_render_stored_nodule(scan, entry, labels == number) for number, entry in entries)
        return EMPTY_SECTION | {"rows": _serialize_rows(rows)}
    return EMPTY_SECTION


def write_report(directory: Path, result: dict[str, Any], sections: dict[str, Any]) -> None:
    write_json(directory / SECTIONS, sections)
    chart = base64.b64encode(render_lobe_chart(result["patterns"])).decode() if "patterns" in result else None
    write_page(
        directory / REPORT,
        "report.html",
        sections=sections,
        caveats=collect_caveats(result),
        chart=chart,
        colours=COLOURS,
        lobes=LOBES,
        not_assessed=report_text.format_not_assessed(result),
        format_opacity=report_text.format_opacity,
        nodule_text=nodule_text,
        **result,
    )


def _render_nodule_section(exam: Exam) -> dict[str, Any]:
    scan = exam.scan
    images = {
        "key": render_nodule_key_images(exam),
        "rows": _serialize_rows(render_nodule_images(scan, nodule) for nodule in exam.nodules),
    }
    if follow_up := exam.follow_up:
        prior = follow_up.prior
        images["pairs"] = _serialize_rows(render_change_images(scan, prior, change) for change in follow_up.changes)
        images["gone"] = _serialize_rows(render_resolved_images(scan, prior, trace) for trace in follow_up.gone)
    return images


def _render_stored_nodule(scan: Scan, entry: dict[str, Any], mask: np.ndarray) -> list[Picture]:
    return render_nodule_images(scan, Nodule.from_dict(entry, scan, mask)) if mask.any() else []


def _render_pattern_images(scan: Scan, labels: np.ndarray, percent: dict[str, float]) -> dict[str, Any]:
    chest = Chest.from_lungs(scan, labels)
    key_images, *rows = _serialize_rows([render_pattern_key_images(chest, percent), *render_pattern_rows(chest)])
    return {"key": key_images, "rows": rows}


def _serialize_rows(rows: Iterable[Sequence[Picture]]) -> list[Any]:
    return [[picture.to_dict() for picture in row] for row in rows]
