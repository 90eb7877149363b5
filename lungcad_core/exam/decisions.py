"""The reader's decisions as result.json lists them, so that a later run can tell whether it would discard one."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from lungcad_core.imaging.scan import Point

MIN_RADIUS_MM = 3.0
VERDICTS = ("added", "accepted", "rejected", "moved")
"""Decisions on whether a finding is listed. A reader may replace one of them by another."""


@dataclass(frozen=True)
class Decision:
    """That a reader decided on a finding. The outcome is in the finding's own entry."""

    kind: str
    """One of `VERDICTS`, or "renamed", "segmented", "corrected" or "matched"."""
    name: str
    point_lps: Point
    radius_mm: float

    @classmethod
    def for_finding(cls, kind: str, finding: Mapping[str, Any]) -> "Decision":
        """`finding` has the keys of a nodule or an opacity in result.json."""
        return cls(kind, finding["name"], tuple(finding["centre_lps"]), finding["long_axis_mm"] / 2)

    def is_preserved_by(self, other: "Decision") -> bool:
        """Whether `other` is the same decision, or the reader's later one on the same finding."""
        if math.dist(self.point_lps, other.point_lps) > max(self.radius_mm, MIN_RADIUS_MM):
            return False
        is_reversal = self.kind in ("rejected", "moved") and other.kind in VERDICTS
        return other.kind in (self.kind, "rejected", "moved") or is_reversal


def list_decisions(result: Mapping[str, Any]) -> list[Decision]:
    """Those that result.json records, and those that its findings show, which are all that 0.2.0 stored."""
    recorded = (Decision(**entry | {"point_lps": tuple(entry["point_lps"])}) for entry in result.get("decisions", ()))
    return list(dict.fromkeys([*recorded, *_derive_decisions(result)]))


def pack_decisions(result: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [asdict(decision) for decision in list_decisions(result)]


def find_discarded_review(earlier: Mapping[str, Any], result: Mapping[str, Any]) -> list[str]:
    """A phrase for each part of the review in `earlier` that writing `result` in its place would discard."""
    discarded = []
    if "nodules" in result or "nodules" not in earlier:  # Otherwise the earlier findings stay in the directory.
        decisions = list_decisions(result)
        for decision in list_decisions(earlier):
            if not any(map(decision.is_preserved_by, decisions)):
                discarded.append(f"{decision.name or 'a nodule'} {decision.kind}")
        if not decisions and _has_numbering_gap(earlier):
            discarded.append("a nodule rejected")
    if "patterns" in result and _is_map_edited(earlier) and not _is_map_edited(result):
        discarded.append("the pattern map corrected")
    return discarded


def _derive_decisions(result: Mapping[str, Any]) -> Iterator[Decision]:
    for nodule in result.get("nodules", ()):
        evidence = {
            "accepted": nodule.get("accepted") or nodule.get("guidelines", {}).get("confirmed"),
            "corrected": nodule.get("overridden") or nodule.get("reader_rating"),
            "matched": nodule.get("follow_up", {}).get("confirmed"),
        }
        yield from (Decision.for_finding(kind, nodule) for kind, is_present in evidence.items() if is_present)
    for opacity in result.get("opacities", ()):
        if opacity["confirmed"]:
            yield Decision.for_finding("accepted", opacity)


def _has_numbering_gap(result: Mapping[str, Any]) -> bool:
    """0.2.0 did not store rejections, which show only as numbers missing from the default names."""
    if "decisions" in result or result.get("not_searched", "") is not None:
        return False
    findings = [*result.get("nodules", ()), *result.get("refused", ())]
    matches = (re.fullmatch(r"Nodule (\d+)", finding["name"]) for finding in findings)
    return any(int(match[1]) > len(findings) for match in matches if match)


def _is_map_edited(result: Mapping[str, Any]) -> bool:
    from lungcad_core.ild.editing import REPAINTED_NOTE

    patterns = result.get("patterns", {})
    return bool(patterns.get("anatomy", {}).get("edited")) or REPAINTED_NOTE in patterns.get("notes", ())
