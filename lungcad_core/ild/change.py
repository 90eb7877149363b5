"""How each pattern has changed since a prior scan, region by region."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from lungcad_core.anatomy.names import LOBES
from lungcad_core.errors import LungCADError
from lungcad_core.ild.mapping import PatternMap, map_patterns
from lungcad_core.imaging.checks.priors import DoubtfulPriorError, Interval, check_prior
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.models import ModelChoice
from lungcad_core.progress import Progress, ignore_progress, scale_progress

if TYPE_CHECKING:
    from lungcad_core.ild.model import ClassifiesPatterns

COMPARED_REGIONS = ("lungs", "right", "left", *LOBES)
MAX_VOLUME_CHANGE_PERCENT = 10
"""A larger change in lung volume gets a note."""


@dataclass(frozen=True)
class PatternChange:
    """Each scan is divided into lobes on its own, so no voxel is matched to another."""

    days: int | None
    regions: dict[str, dict[str, dict[str, float]]]
    """By region and pattern: its percent of the region "before" and "now", and the "change" in percentage points."""
    volumes_ml: dict[str, dict[str, float | None]]
    """By region, "before" and "now"."""
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def compare_patterns(
    scan: Scan,
    result: PatternMap,
    prior: Scan,
    prior_result: PatternMap | None = None,
    model: ModelChoice[ClassifiesPatterns] = None,
    insist: bool = False,
    progress: Progress = ignore_progress,
    days: int | None = None,
    device: str = "auto",
) -> PatternChange:
    """Compare `result` with the prior's map, which `model` makes unless it is given.

    Raises DoubtfulPriorError, unless `insist`, as `check_prior` does and if only one scan shows the whole lungs.
    """
    interval = check_prior(scan, prior, insist, days, scale_progress(progress, 0, 0.2))
    before = prior_result or map_patterns(prior, model=model, progress=scale_progress(progress, 0.2, 1), device=device)
    return compare_maps(result, before, interval, insist)


def compare_maps(result: PatternMap, before: PatternMap, interval: Interval, insist: bool = False) -> PatternChange:
    """The change between two finished maps. Raises DoubtfulPriorError, unless `insist`, if only one is whole."""
    if before.model["version"] != result.model["version"]:
        raise LungCADError("The two scans were mapped by different models. Map both with the same one.")
    notes = [*interval.notes, *(f"On the prior: {note}" for note in before.notes if note not in result.notes)]
    if (before.anatomy["lungs"] == "user") != (result.anatomy["lungs"] == "user"):
        notes.append("One scan's lungs are the user's and the other's LungCAD's, which alone changes the shares.")
    if before.anatomy.get("edited") != result.anatomy.get("edited"):
        notes.append("Only one scan's lungs or lobes were corrected by hand, which alone changes the shares.")
    if any(pattern_map.repainted is not None for pattern_map in (before, result)):
        notes.append("A pattern map was repainted by hand, which alone changes the shares.")
    is_whole = ["upper" in pattern_map.regions for pattern_map in (before, result)]
    if any(is_whole) and not all(is_whole) and not insist:
        raise DoubtfulPriorError("Only one of the two scans shows both lungs whole, so their shares do not compare.")
    if not all(is_whole):
        notes.append("Not both scans show the whole lungs, so a change may only reflect which part each shows.")

    regions = {}
    volumes_ml = {}
    for name in (name for name in COMPARED_REGIONS if name in before.regions and name in result.regions):
        prior_region = before.regions[name]
        region = result.regions[name]
        volumes_ml[name] = {"before": prior_region.volume_ml, "now": region.volume_ml}
        regions[name] = {
            pattern: {
                "before": prior_region.percent[pattern],
                "now": percent,
                "change": percent - prior_region.percent[pattern],
            }
            for pattern, percent in region.percent.items()
        }
    prior_ml, current_ml = volumes_ml["lungs"].values()
    if prior_ml and current_ml and abs(change_percent := 100 * (current_ml / prior_ml - 1)) > MAX_VOLUME_CHANGE_PERCENT:
        notes.append(
            f"The lungs are {abs(change_percent):.0f}% {'larger' if change_percent > 0 else 'smaller'} now. "
            "A shallower breath alone looks like ground glass, and a deeper one like emphysema."
        )
    return PatternChange(interval.days, regions, volumes_ml, tuple(notes))
