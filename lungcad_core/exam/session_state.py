"""The immutable state of an `ExamSession`: the stages' findings, with the reader's decisions on them."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lungcad_core.exam.opacity import Opacity, pack_opacity
from lungcad_core.exam.report_text import NOT_SEARCHED
from lungcad_core.imaging.checks.priors import Interval
from lungcad_core.imaging.description import Flag
from lungcad_core.nodule.follow_up.pairing import Match, Trace
from lungcad_core.nodule.guidelines import Patient
from lungcad_core.nodule.measurement.location import propose_appearance
from lungcad_core.nodule.result import Nodule
from lungcad_core.nodule.serialization import pack_match, pack_nodule

DECISION_FIELDS = ("name", "review", "edited", "corrections", "accepted", "added", "renamed", "lobe")
"""The fields of `NoduleRecord` that are stored unchanged."""


def create_key(prefix: str = "Nodule") -> str:
    """A unique key for a finding. Slicer uses it as the segment ID."""
    return f"{prefix}_{uuid.uuid4().hex[:8]}"


@dataclass(frozen=True, eq=False)
class NoduleRecord:
    """A nodule's measurements and the reader's input, kept apart so that measuring again preserves the input."""

    key: str
    measured: Nodule
    name: str
    review: dict[str, Any] = field(default_factory=dict)
    """Arguments to `Nodule.reviewed`."""
    corrections: dict[str, Any] = field(default_factory=dict)
    """The reader's values for fields of the guidelines' `Facts`."""
    confirmed_facts: list[Any] | None = None
    """The facts at the time that the reader confirmed them."""
    match: Match | None = None
    edited: bool = False
    """Whether the reader drew or changed the segmentation."""
    accepted: bool = False
    rejected: bool = False
    added: bool = False
    """Whether the reader added it during the review, unlike a point that is an input of the analysis."""
    renamed: bool = False
    lobe: str | None = None
    """From the anatomy. `corrections` may override it."""

    @cached_property
    def nodule(self) -> Nodule:
        """`measured`, with the reader's review applied."""
        reviewed = propose_appearance(self.measured.reviewed(**self.review))
        if "lobe" in self.corrections:
            reviewed = replace(reviewed, possible_lobes=())
        return replace(reviewed, name=self.name, accepted=self.accepted)

    @property
    def has_confirmed_match(self) -> bool:
        return bool(self.match and self.match.confirmed)

    @property
    def has_reader_input(self) -> bool:
        return bool(self.review or self.corrections or self.has_confirmed_match)

    @cached_property
    def packed(self) -> dict[str, Any]:
        """JSON values. Cached, because a scene is serialized after every decision."""
        decisions = {name: getattr(self, name) for name in DECISION_FIELDS}
        match = pack_match(self.match) if self.match else None
        return pack_nodule(self.measured) | decisions | {"confirmed": self.confirmed_facts, "match": match}

    def contains_voxels(self, voxels: ArrayLike) -> np.ndarray:
        """For each (slice, row, column), whether it is inside the segmentation."""
        mask = self.measured.mask
        offsets = np.atleast_2d(voxels) - [span.start for span in self.measured.box]
        in_box = ((offsets >= 0) & (offsets < mask.shape)).all(axis=1)
        return in_box & mask[tuple(np.clip(offsets, 0, np.subtract(mask.shape, 1)).T)]

    def compute_overlap(self, other: Nodule) -> float:
        """The fraction of the smaller segmentation that lies in both."""
        return float(self.measured.count_shared_voxels(other) / min(other.mask.sum(), self.measured.mask.sum()))

    def has_mask_of(self, other: Nodule) -> bool:
        return self.measured.box == other.box and np.array_equal(self.measured.mask, other.mask)


@dataclass(frozen=True, eq=False)
class OpacityRecord:
    """An opacity, the detections that were grouped into it, and the reader's decision."""

    key: str
    measured: Opacity
    members: tuple[Nodule, ...] = ()
    """They join the nodule list if the opacity is rejected or moved there."""
    accepted: bool = False
    rejected: bool = False
    moved: bool = False
    """Whether the reader moved it from the nodule list or, if it is `rejected`, to that list."""

    @cached_property
    def opacity(self) -> Opacity:
        return replace(self.measured, confirmed=self.accepted)

    @cached_property
    def packed(self) -> dict[str, Any]:
        decisions = {"accepted": self.accepted, "rejected": self.rejected, "moved": self.moved}
        return pack_opacity(self.measured) | decisions | {"members": list(map(pack_nodule, self.members))}


@dataclass(frozen=True, eq=False)
class PriorState:
    """The comparison with the prior, except for the matches, which the nodule records hold."""

    days: int | None
    notes: tuple[str, ...] = ()
    anatomy_notes: tuple[str, ...] = ()
    insisted: bool = False
    flags: tuple[Flag, ...] = ()
    searched: bool = False
    """Whether detection was attempted on the prior. `traces` stays None if the prior is unsuitable."""
    traces: Mapping[str, Trace] | None = None
    rejected_trace_keys: frozenset[str] = frozenset()

    @property
    def interval(self) -> Interval:
        return Interval(self.days, (*self.anatomy_notes, *self.notes))

    @property
    def active_traces(self) -> tuple[Trace, ...] | None:
        """Those that the reader has not rejected."""
        if self.traces is None:
            return None
        return tuple(trace for key, trace in self.traces.items() if key not in self.rejected_trace_keys)


@dataclass(frozen=True, eq=False)
class SessionState:
    """Holds no whole-scan array, so the undo history can keep one for each step."""

    records: Mapping[str, NoduleRecord] = field(default_factory=dict)
    """In order of creation, including the rejected."""
    opacity_records: Mapping[str, OpacityRecord] = field(default_factory=dict)
    refused: tuple[dict[str, Any], ...] = ()
    not_searched: str | None = NOT_SEARCHED
    patient: Patient | None = None
    prior: PriorState | None = None
    flags: tuple[Flag, ...] = ()
    pleura_assessed: bool = False

    @property
    def listed_records(self) -> list[NoduleRecord]:
        return [record for record in self.records.values() if not record.rejected]

    def with_records(self, records: Iterable[NoduleRecord]) -> SessionState:
        """A copy in which `records` are added, or replace those with the same keys."""
        updates = {record.key: record for record in records}
        return replace(self, records={**self.records, **updates}) if updates else self

    @property
    def listed_opacity_records(self) -> list[OpacityRecord]:
        return [record for record in self.opacity_records.values() if not record.rejected]

    def with_opacity_records(self, records: Iterable[OpacityRecord]) -> SessionState:
        updates = {record.key: record for record in records}
        return replace(self, opacity_records={**self.opacity_records, **updates}) if updates else self

    def without_records(self, keys: Iterable[str]) -> SessionState:
        removed_keys = set(keys)
        return replace(self, records={key: record for key, record in self.records.items() if key not in removed_keys})

    def with_prior(self, **changes: Any) -> SessionState:
        """A copy with these fields of `prior` changed."""
        return replace(self, prior=replace(self.prior, **changes)) if self.prior else self

    def create_name(self) -> str:
        """The next default name. Refused points and rejected nodules keep their numbers."""
        used_names = {record.name for record in self.records.values()}
        number = len(self.records) + len(self.refused) + 1
        while f"Nodule {number}" in used_names:
            number += 1
        return f"Nodule {number}"
