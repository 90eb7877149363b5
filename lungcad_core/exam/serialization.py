"""A session's state as JSON values, and its whole-scan results as JSON values and arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from lungcad_core.anatomy.inspection import Inspection
from lungcad_core.anatomy.result import Anatomy
from lungcad_core.errors import LungCADError
from lungcad_core.exam.opacity import unpack_opacity
from lungcad_core.exam.report_text import NOT_SEARCHED
from lungcad_core.exam.session_state import DECISION_FIELDS, NoduleRecord, OpacityRecord, PriorState, SessionState
from lungcad_core.imaging.description import Flag
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.guidelines import Patient
from lungcad_core.nodule.serialization import Packed, pack_trace, unpack_match, unpack_nodule, unpack_trace

if TYPE_CHECKING:
    from lungcad_core.ild.mapping import PatternMap

FORMAT_VERSION = 1


def pack_state(state: SessionState) -> Packed:
    records = state.records.values()
    return {
        "format": FORMAT_VERSION,
        "nodules": {record.key: record.packed for record in records if not record.rejected},
        "rejected": {record.key: record.packed for record in records if record.rejected},
        "opacities": {key: record.packed for key, record in state.opacity_records.items()},
        "order": list(state.records),
        "refused": list(state.refused),
        "searched": state.not_searched is None,
        "not_searched": state.not_searched,
        "patient": asdict(state.patient) if state.patient else None,
        "quality": pack_flags(state.flags),
        "pleura_assessed": state.pleura_assessed,
    } | _pack_prior(state.prior)


def unpack_state(stored: Mapping[str, Any], scan: Scan, prior: Scan | None) -> SessionState:
    """A missing key takes its default."""
    if stored.get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise LungCADError("This exam was saved by a newer LungCAD. Update LungCAD to open it.")
    records = {
        key: _unpack_record(key, packed, group == "rejected", scan, prior)
        for group in ("nodules", "rejected")
        for key, packed in stored.get(group, {}).items()
    }
    packed_opacities = stored.get("opacities", {})
    return SessionState(
        records={key: records[key] for key in stored.get("order", records)},
        opacity_records={key: _unpack_opacity_record(key, packed, scan) for key, packed in packed_opacities.items()},
        refused=tuple(entry | {"point_lps": tuple(entry["point_lps"])} for entry in stored.get("refused", ())),
        not_searched=None if stored.get("searched") else stored.get("not_searched") or NOT_SEARCHED,
        patient=Patient(**stored["patient"]) if stored.get("patient") else None,
        prior=_unpack_prior(stored, scan, prior) if prior else None,
        flags=unpack_flags(stored.get("quality", ())),
        pleura_assessed=stored.get("pleura_assessed", False),
    )


def pack_flags(flags: Iterable[Flag]) -> list[dict[str, str]]:
    return [asdict(flag) for flag in flags]


def unpack_flags(packed: Iterable[Mapping[str, str]]) -> tuple[Flag, ...]:
    return tuple(Flag(**entry) for entry in packed)


def pack_inspection(inspection: Inspection) -> Packed:
    """Without the scan."""
    packed = _get_fields(inspection)
    del packed["scan"]
    anatomy = _get_fields(inspection.anatomy) if inspection.anatomy else None
    return packed | {"anatomy": anatomy, "flags": pack_flags(inspection.flags)}


def unpack_inspection(packed: Packed, scan: Scan) -> Inspection:
    anatomy = Anatomy(**packed["anatomy"]) if packed["anatomy"] else None
    values: Packed = packed | {"anatomy": anatomy, "flags": unpack_flags(packed["flags"])}
    return Inspection(scan, **values)


def pack_patterns(patterns: PatternMap) -> Packed:
    """The arrays `labels`, `zones`, `trees` and `repainted`, the `facts` of `to_dict`, and the `quality` flags."""
    arrays = {
        "labels": patterns.labels,
        "zones": patterns.zones,
        "trees": patterns.trees,
        "repainted": patterns.repainted,
    }
    return arrays | {"facts": patterns.to_dict(), "quality": pack_flags(patterns.quality)}


def unpack_patterns(packed: Packed) -> PatternMap:
    from lungcad_core.ild.editing import convert_lobes_to_lungs
    from lungcad_core.ild.mapping import PatternMap
    from lungcad_core.ild.quantification import Region

    facts = packed["facts"]
    zones: np.ndarray = packed["zones"]
    has_lobes = bool(facts["anatomy"]["lobes"])
    return PatternMap(
        labels=packed["labels"],
        lungs=convert_lobes_to_lungs(zones) if has_lobes else zones,
        lobes=zones if has_lobes else None,
        regions={name: Region(**region) for name, region in facts["regions"].items()},
        notes=tuple(facts["notes"]),
        model=facts["model"],
        anatomy=facts["anatomy"],
        quality=unpack_flags(packed.get("quality", ())),
        trees=packed.get("trees"),
        repainted=packed.get("repainted"),
    )


def _get_fields(instance: Any) -> Packed:
    """Unlike `asdict`, this copies no array."""
    return {item.name: getattr(instance, item.name) for item in fields(instance)}


def _unpack_record(key: str, packed: Packed, rejected: bool, scan: Scan, prior: Scan | None) -> NoduleRecord:
    return NoduleRecord(
        key,
        unpack_nodule(packed, scan),
        confirmed_facts=packed.get("confirmed"),
        match=unpack_match(packed["match"], prior) if prior and packed.get("match") else None,
        rejected=rejected,
        **{name: packed[name] for name in DECISION_FIELDS if name in packed},
    )


def _unpack_opacity_record(key: str, packed: Packed, scan: Scan) -> OpacityRecord:
    members = tuple(unpack_nodule(member, scan) for member in packed["members"])
    decisions = {name: packed[name] for name in ("accepted", "rejected", "moved")}
    return OpacityRecord(key, unpack_opacity(packed, scan), members, **decisions)


def _pack_prior(prior: PriorState | None) -> Packed:
    if prior is None:
        return {"prior": None, "prior_search": None}
    traces = None
    if prior.traces is not None:
        rejected_keys = prior.rejected_trace_keys
        traces = {key: pack_trace(trace) | {"rejected": key in rejected_keys} for key, trace in prior.traces.items()}
    summary = {name: getattr(prior, name) for name in ("days", "notes", "anatomy_notes", "insisted")}
    return {
        "prior": summary | {"flags": pack_flags(prior.flags)},
        "prior_search": {"traces": traces} if prior.searched else None,
    }


def _unpack_prior(stored: Mapping[str, Any], scan: Scan, prior: Scan) -> PriorState:
    summary = stored["prior"]
    packed_traces = (stored.get("prior_search") or {}).get("traces")
    traces = None
    if packed_traces is not None:
        traces = {key: unpack_trace(packed, scan, prior) for key, packed in packed_traces.items()}
    return PriorState(
        days=summary["days"],
        notes=tuple(summary.get("notes", ())),
        anatomy_notes=tuple(summary.get("anatomy_notes", ())),
        insisted=summary.get("insisted", False),
        flags=unpack_flags(summary.get("flags", ())),
        searched=bool(stored.get("prior_search")),
        traces=traces,
        rejected_trace_keys=frozenset(key for key, packed in (packed_traces or {}).items() if packed.get("rejected")),
    )
