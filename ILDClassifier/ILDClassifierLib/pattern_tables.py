"""The Classify tab's figures as tables. Each is its own legend, with a pattern's colour beside its name."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from slicer.i18n import tr as _

from lungcad_core.anatomy.names import LOBES, SIDES
from lungcad_core.ild.distribution import MIN_REPORTED_PERCENT
from lungcad_core.patterns import PATTERNS, format_title

from . import pixmaps, tables

if TYPE_CHECKING:
    from lungcad_core.ild.change import PatternChange
    from lungcad_core.ild.mapping import PatternMap
    from lungcad_core.ild.quantification import Region


def showProbabilities(table: Any, reading: Any) -> None:
    table.visible = reading is not None
    if reading is None:
        return
    probabilities = reading.probabilities
    rows = [
        (format_title(name), pixmaps.renderBar(name, value), f"{value:.0%}") for name, value in probabilities.items()
    ]
    bestRow = list(probabilities).index(reading.pattern)
    tables.fillTable(table, (_("At the square"), _("Probability"), ""), rows, boldCells={(bestRow, 0), (bestRow, 2)})
    _decoratePatternRows(table, list(probabilities), reading.model)


def showSummary(table: Any, patterns: PatternMap) -> None:
    """Show the extent and the distribution of each pattern that is reported."""
    distributions = {
        name: distribution
        for name, distribution in patterns.distribution.items()
        if name == "normal" or distribution.percent >= MIN_REPORTED_PERCENT
    }
    titles = {"peripheral": _("Peripheral"), "central": _("Central"), "even": _("Even"), None: ""}
    titles |= {"upper": _("Upper"), "middle": _("Middle"), "lower": _("Lower")}
    rows = []
    for name, distribution in distributions.items():
        zones = (None, None) if name == "normal" else (distribution.axial, distribution.craniocaudal)
        rows.append([format_title(name), _formatPercent(distribution.percent), *(titles[zone] for zone in zones)])
    headers = (_("Pattern"), _("% of lung"), _("Predominance"), _("Zone"))
    _fillWithBoldTotals(table, headers, rows)
    _decoratePatternRows(table, [name for name in distributions if name in PATTERNS], patterns.model)
    for row, distribution in enumerate(distributions.values()):
        for column in range(1, len(headers)):
            tables.setPlainToolTip(table.item(row, column), distribution.text)


def formatDensitometry(lungs: Region) -> str:
    """The normalised figures come first, as they are comparable between kernels."""
    lines = [_("Raw: LAA-950 {laa950_percent:.1f}%, Perc15 {perc15_hu:.0f} HU.")]
    if lungs.normalised_perc15_hu is not None:
        lines.insert(
            0, _("Normalised: LAA-950 {normalised_laa950_percent:.1f}%, Perc15 {normalised_perc15_hu:.0f} HU.")
        )
    return "\n".join(lines).format(**vars(lungs))


def showLobes(table: Any, patterns: PatternMap) -> None:
    regions = patterns.regions
    columns = _selectColumns(regions)
    rows = _buildPercentRows(regions, columns)
    if regions["lungs"].volume_ml:
        rows.append([_("Volume, litres"), *(f"{(regions[name].volume_ml or 0) / 1000:.2f}" for name in columns)])
    _fillWithBoldTotals(table, (_("% of lung"), *columns.values()), rows)
    _decoratePatternRows(table, PATTERNS, patterns.model)


def showDensitometry(table: Any, patterns: PatternMap) -> None:
    columns = _selectColumns(patterns.regions)
    rows = []
    for attribute, title, numberFormat in (
        ("normalised_laa950_percent", _("Normalised LAA-950"), ".1f"),
        ("normalised_perc15_hu", _("Normalised Perc15"), ".0f"),
        ("laa950_percent", _("Raw LAA-950"), ".1f"),
        ("perc15_hu", _("Raw Perc15"), ".0f"),
    ):
        values = (getattr(patterns.regions[name], attribute) for name in columns)
        rows.append([title, *("–" if value is None else format(value, numberFormat) for value in values)])
    _fillWithBoldTotals(table, (_("% and HU"), *columns.values()), rows)


def showZones(table: Any, patterns: PatternMap) -> None:
    titles = {"peel": _("Periph."), "core": _("Centre"), "upper": _("Upper"), "middle": _("Mid"), "lower": _("Lower")}
    columns = {name: title for name, title in titles.items() if name in patterns.regions}
    tables.fillTable(table, (_("% of zone"), *columns.values()), _buildPercentRows(patterns.regions, columns))
    _decoratePatternRows(table, PATTERNS, patterns.model)


def showChange(table: Any, label: Any, change: PatternChange | None) -> None:
    table.visible = label.visible = change is not None
    if change is None:
        return
    columns = _selectColumns(change.regions)
    rows = [
        [format_title(name), *(_formatPoints(change.regions[region][name]["change"]) for region in columns)]
        for name in PATTERNS
    ]
    _fillWithBoldTotals(table, (_("Change, points"), *columns.values()), rows)
    interval = [_("Over {:,} days.").format(change.days)] if change.days else []
    label.text = " ".join([*interval, *change.notes])


def _fillWithBoldTotals(table: Any, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    tables.fillTable(table, headers, rows, boldCells={(row, 1) for row in range(len(rows))})


def _buildPercentRows(regions: dict[str, Region], columns: Iterable[str]) -> list[list[str]]:
    return [
        [format_title(name), *(_formatPercent(regions[region].percent[name]) for region in columns)]
        for name in PATTERNS
    ]


def _decoratePatternRows(table: Any, patterns: Sequence[str], modelStamp: dict[str, Any]) -> None:
    """Give each pattern's row its colour and, as a tool tip, the evidence for the model on that pattern."""
    for row, pattern in enumerate(patterns):
        table.item(row, 0).setIcon(pixmaps.renderSwatch(pattern))
        evidence = modelStamp.get("class_evidence", {}).get(pattern, modelStamp["checked_on"])
        tables.setPlainToolTip(table.item(row, 0), evidence)


def _selectColumns(regionNames: Collection[str]) -> dict[str, str]:
    """Return the headers by region: both lungs, then the lobes or, without them, the sides."""
    lobes = {lobe: lobe for lobe in LOBES if lobe in regionNames}
    sides = {side: format_title(side) for side in SIDES if side in regionNames}
    return {"lungs": _("All")} | (lobes or sides)


def _formatPercent(value: float) -> str:
    if value == 0:
        return "·"
    return "<1" if value < 0.5 else f"{value:.0f}"


def _formatPoints(value: float) -> str:
    return f"{value:+.0f}" if round(value) else "·"
