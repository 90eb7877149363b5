"""Runs a session's stage in another process, while the reader goes on deciding.

Requests and results hold only JSON values, arrays and `Scan`s.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lungcad_core.errors import LungCADError, NoLungError
from lungcad_core.exam.serialization import (
    pack_inspection,
    pack_patterns,
    unpack_inspection,
    unpack_patterns,
    unpack_state,
)
from lungcad_core.exam.session import ExamSession
from lungcad_core.imaging.checks.priors import DoubtfulPriorError
from lungcad_core.imaging.registration import compute_alignment
from lungcad_core.learning.model_set import ModelSet
from lungcad_core.nodule.serialization import Packed
from lungcad_core.progress import Progress, ignore_progress, scale_progress

if TYPE_CHECKING:
    from lungcad_core.ild.change import PatternChange

STAGES = ("anatomy", "nodules", "patterns", "prior", "pattern_change")


def create_job(session: ExamSession, stage: str | None, **options: Any) -> Packed:
    """The request for one of `STAGES` or, with None, the whole session for `restore_session`.

    Options: `min_confidence` for "nodules" and "prior"; `required=False` for "nodules", to report an unsuitable scan
    in `exam.not_searched` and not raise; `insist` for "pattern_change"; `segments` for "patterns": the user's lungs or
    lobes by name, or an empty dict for LungCAD's own.
    """
    if stage not in (None, *STAGES):
        raise LungCADError(f"{stage!r} is not a stage. Choose from: {', '.join(STAGES)}.")
    needs_prior = stage in (None, "prior", "pattern_change")
    has_map_edits = session.is_map_edited or bool(session.patterns and session.patterns.repainted is not None)
    needs_patterns = stage in (None, "pattern_change") or (stage == "patterns" and has_map_edits)
    inspection = session.inspection if stage != "pattern_change" else None
    return {
        "stage": stage,
        "options": options,
        "scan": session.scan,
        "prior": session.prior if needs_prior else None,
        "state": session.to_dict(),
        "rank": session.rank,
        "inspection": pack_inspection(inspection) if inspection else None,
        "alignment": session.alignment if needs_prior else None,
        "patterns": pack_patterns(session.patterns) if session.patterns and needs_patterns else None,
        "pattern_change": session.pattern_change.to_dict() if session.pattern_change else None,
    }


def restore_session(request: Packed, models: ModelSet | None = None) -> ExamSession:
    """An interactive session with the content of a request."""
    options = {"models": models, "rank": request["rank"], "interactive": True}
    session = ExamSession.from_dict(request["state"], request["scan"], request["prior"], **options)
    if request["inspection"]:
        session.set_inspection(unpack_inspection(request["inspection"], session.scan))
    if request["alignment"]:
        session.set_alignment(request["alignment"])
    if request["patterns"]:
        session.set_patterns(unpack_patterns(request["patterns"]), _unpack_change(request["pattern_change"]))
    return session


def run_job(request: Packed, models: ModelSet, progress: Progress = ignore_progress) -> Packed:
    """Run the request's stage, and return the result for `apply_job_result`."""
    session = restore_session(request, models)
    stage = request["stage"]
    options = request["options"]
    initial_inspection = session.inspection
    initial_opacity_keys = set(session.opacity_records)
    result: Packed = {"stage": stage}
    if stage == "anatomy":
        session.inspect_scan(progress)
    elif stage == "nodules":
        result |= _run_search(session, options, progress)
    elif stage == "patterns":
        result |= _run_mapping(session, options, progress)
    else:
        result |= _run_comparison(session, stage, options, progress)
    if session.inspection and session.inspection is not initial_inspection:
        result["inspection"] = pack_inspection(session.inspection)
    new_keys = session.opacity_records.keys() - initial_opacity_keys
    new_opacities = {key: record.packed for key, record in session.opacity_records.items() if key in new_keys}
    result["new_opacities"] = {"opacities": new_opacities}
    return result


def apply_job_result(session: ExamSession, result: Packed, insist: bool = False) -> None:
    """Merge a stage's result into the session. The reader's decisions since `create_job` stay.

    Raises DoubtfulPriorError if the prior seems to be another patient's; `insist` accepts it.
    """
    stage = result["stage"]
    if "inspection" in result and (session.inspection is None or stage == "patterns"):
        session.set_inspection(unpack_inspection(result["inspection"], session.scan))
    if "alignment" in result:
        session.set_alignment(result["alignment"], insist or result["insisted"])
    if "doubt" in result:
        raise DoubtfulPriorError(result["doubt"])
    if stage == "patterns":
        session.set_patterns(unpack_patterns(result["patterns"]))
    elif stage == "pattern_change":
        session.pattern_change = _unpack_change(result["pattern_change"])
    elif stage == "nodules":
        state = unpack_state(result["state"], session.scan, None)
        session.add_detections([state.records[key].measured for key in result["detected_keys"]])
        session.set_search_status(state.not_searched)
    elif stage == "prior":
        state = unpack_state(result["state"], session.scan, session.prior)
        if state.prior and result["searched_prior"]:
            session.set_traces(state.prior.active_traces)
        session.set_matches(state.listed_records)
    session.add_opacities(list(unpack_state(result["new_opacities"], session.scan, None).opacity_records.values()))


def _run_search(session: ExamSession, options: Packed, progress: Progress) -> Packed:
    from lungcad_core.nodule.detection.detector import NotSearchableError

    # The reader may delete a clicked nodule meanwhile, so detections are not filtered against those here.
    session.state = session.state.without_records(session.records)
    try:
        session.search_nodules(options.get("min_confidence"), progress)
    except (NotSearchableError, NoLungError):
        if options.get("required", True):
            raise
    return {"state": session.to_dict(), "detected_keys": list(session.records)}


def _run_mapping(session: ExamSession, options: Packed, progress: Progress) -> Packed:
    from lungcad_core.anatomy.user_masks import build_anatomy_from_segments

    segments = options.get("segments")
    if segments is not None:
        session.set_masks(
            lobes=build_anatomy_from_segments(session.scan, segments, session.models.lungs) if segments else None
        )
    session.map_patterns(progress)
    assert session.patterns
    return {"patterns": pack_patterns(session.patterns)}


def _run_comparison(session: ExamSession, stage: str, options: Packed, progress: Progress) -> Packed:
    """The alignment is returned even if it is doubtful, so that the user can insist without waiting for it again."""
    if session.prior is None or session.state.prior is None:
        raise LungCADError("There is no prior to compare with. Choose the prior CT first.")
    insist = bool(options.get("insist"))
    was_searched = session.state.prior.searched
    alignment = session.alignment or compute_alignment(session.scan, session.prior, scale_progress(progress, 0, 0.3))
    result: Packed = {"alignment": alignment, "insisted": insist}
    if stage == "prior":
        session.set_alignment(alignment, insist=True)  # `apply_job_result` raises the doubt.
        session.compare_nodules(options.get("min_confidence"), scale_progress(progress, 0.3, 1))
        return result | {"state": session.to_dict(), "searched_prior": session.state.prior.searched != was_searched}
    try:
        session.set_alignment(alignment, insist)
        session.compare_patterns(insist, scale_progress(progress, 0.3, 1))
    except DoubtfulPriorError as error:
        return result | {"doubt": error.message}
    assert session.pattern_change
    return result | {"pattern_change": session.pattern_change.to_dict()}


def _unpack_change(packed: Packed | None) -> PatternChange | None:
    if not packed:
        return None
    from lungcad_core.ild.change import PatternChange

    return PatternChange(packed["days"], packed["regions"], packed["volumes_ml"], tuple(packed["notes"]))
