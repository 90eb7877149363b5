"""One case of a cohort, as a worker runs it: from its scan to its result directory."""

import gc
import hashlib
import json
import os
import re
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from lungcad_core.cohort.cases import Case, Prior
from lungcad_core.errors import LungCADError
from lungcad_core.exam.headers import read_age_and_sex
from lungcad_core.files import write_atomically, write_json
from lungcad_core.imaging.description import compute_scan_digest
from lungcad_core.imaging.reading import load_scan
from lungcad_core.imaging.scan import Scan
from lungcad_core.learning.model_file import find_model, list_shipped_models, read_card
from lungcad_core.output_staging import (
    WouldOverwriteError,
    compute_file_digest,
    create_checksum_manifest,
    lock_directory,
    stage_output_directory,
)
from lungcad_core.reporting.case_row import build_case_row
from lungcad_core.reporting.nodule_rows import build_nodule_rows
from lungcad_core.reporting.result_directory import (
    ANALYSIS_FILES,
    CASE_RECORD,
    RESULT,
    read_record,
    require_review_preserved,
)
from lungcad_core.version import __version__

if TYPE_CHECKING:
    from lungcad_core.ild.mapping import PatternMap

THUMBNAIL = "thumbnail.jpg"


@dataclass(frozen=True)
class Settings:
    """What all cases share. Paths are absolute, since workers may start anywhere."""

    out: Path
    model: str = "ild"
    nodule_model: str = "nodule"
    dicom: bool = False
    device: str = "auto"
    overwrite: bool = False
    search: bool = True
    features: bool = False


@dataclass(frozen=True)
class Outcome:
    """The outcome of a case. Only `detail` may hold a path."""

    case_id: str
    row: dict[str, Any]
    """Its columns of cohort.csv, if it was analysed."""
    nodules: list[dict[str, Any]]
    cause: str = ""
    detail: str = ""
    skipped: bool = False


def analyse_case(task: tuple[Case, Settings]) -> Outcome:
    """Analyse a case unless its directory already holds this very analysis. A failure is returned, never raised."""
    case, settings = task
    try:
        scan = load_scan(case.path, case.series, case.thickness_mm, case.orientation)
        prior = _load_prior(case.prior) if case.prior else None
        with lock_directory(settings.out / case.case_id):
            return _update_case(scan, prior, case, settings)
    except LungCADError as error:
        return create_failed_outcome(task, _format_manifest_error(error), str(error))
    except MemoryError:
        return create_failed_outcome(task, "The memory ran out. Run fewer jobs at once, or crop the scan.")
    except OSError as error:
        return create_failed_outcome(
            task, f"A file cannot be read or written: {error.strerror or type(error).__name__}.", str(error)
        )
    except Exception as error:  # An internal error on one scan must not stop the others.
        cause = f"LungCAD met an error of its own ({type(error).__name__}). Please report it."
        return create_failed_outcome(task, cause, traceback.format_exc())


def create_failed_outcome(task: tuple[Case, Settings], cause: str, detail: str = "") -> Outcome:
    """Earlier results stay in the case's directory, and out of the cohort's tables."""
    case, settings = task
    if os.path.exists(settings.out / case.case_id / RESULT):  # noqa: PTH110 - Path.exists may raise
        cause += " Its folder holds the results of an earlier run."
    return Outcome(case.case_id, {}, [], cause, detail or cause)


def _update_case(scan: Scan, prior: Scan | None, case: Case, settings: Settings) -> Outcome:
    directory = settings.out / case.case_id
    signature = _compute_signature(scan, prior, case, settings)
    earlier = read_record(directory / CASE_RECORD)
    if earlier.get("signature") == signature and all((directory / name).is_file() for name in earlier["files"]):
        return Outcome(**earlier["outcome"] | {"case_id": case.case_id, "skipped": True})
    gc.collect()  # A rendered template keeps the last case's images in a reference cycle.
    _check_earlier_result(scan, directory, earlier, settings.overwrite)
    last_names = [RESULT, CASE_RECORD]
    with stage_output_directory(directory, settings.overwrite, ANALYSIS_FILES, last_names) as staging_directory:
        outcome, files = _write_case(scan, prior, case, settings, staging_directory)
        record = {"signature": signature, "voxels": scan.fingerprint, "files": files, "outcome": asdict(outcome)}
        write_json(staging_directory / CASE_RECORD, record)
    return outcome


def _format_manifest_error(error: LungCADError) -> str:
    """The message, with the manifest's columns in place of the command-line options."""
    from lungcad_core.imaging.checks.priors import DoubtfulPriorError

    message = re.sub("--(series|prior_series|orientation)", r"a manifest's \1 column", error.message)
    if isinstance(error, DoubtfulPriorError):
        message += " To compare them even so, put yes in a manifest's insist column."
    return message


def _load_prior(prior: Prior) -> Scan:
    try:
        return load_scan(prior.path, prior.series)
    except LungCADError as error:
        message = f"The prior: {error.message}".replace("--series", "--prior_series")
        raise LungCADError(message, error.path, error.detail) from error


def _list_comparison_inputs(scan: Scan, prior: Scan, options: Prior) -> list[Any]:
    """All that a comparison depends on. Raises if the headers show that the prior is none."""
    from lungcad_core.imaging.checks.priors import check_headers

    return [
        compute_scan_digest(prior),
        asdict(check_headers(scan, prior, options.insist, options.days)),
        options.insist,
    ]


def _compute_signature(scan: Scan, prior: Scan | None, case: Case, settings: Settings) -> str:
    """A digest of all that the results depend on. It is of the scan's content, so copying the files changes nothing."""
    selected_cards = [read_card(find_model(model)) for model in (settings.model, settings.nodule_model)]
    inputs = [
        __version__,
        [asdict(card) for card in (*selected_cards, *list_shipped_models())],
        compute_scan_digest(scan),
        scan.ijk_to_lps.round(3).tolist(),  # The label volumes lie on the source's own grid.
        case.points,
        settings.search,
        settings.features,
        case.patient and [asdict(case.patient), read_age_and_sex(scan.details)],
        prior and case.prior and _list_comparison_inputs(scan, prior, case.prior),
        case.orientation,
        settings.dicom
        and sorted(map(compute_file_digest, set(scan.details.files))),  # Exports copy the patient's identity.
    ]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def _check_earlier_result(scan: Scan, directory: Path, case_record: dict[str, Any], overwrite: bool) -> None:
    """Raise unless it may be replaced. A scan is identified by its voxels, which de-identification preserves."""
    result = read_record(directory / RESULT)
    if "scan_digest" not in result:
        return
    if not overwrite:
        if case_record.get("voxels") != scan.fingerprint and result["scan_digest"] != compute_scan_digest(scan):
            raise WouldOverwriteError.from_cause("Another scan has been analysed under this case_id.", directory)
        require_review_preserved(result, {"nodules": [], "patterns": {}}, directory)
    last_name = CASE_RECORD if case_record["files"] else RESULT
    create_checksum_manifest(directory, [*result["files"], RESULT, THUMBNAIL], last_name)


def _write_case(
    scan: Scan, prior: Scan | None, case: Case, settings: Settings, directory: Path
) -> tuple[Outcome, list[str]]:
    # Imported here, so that a rerun with nothing to do never waits for torch.
    from lungcad_core.exam.pipeline import analyse
    from lungcad_core.nodule.radiomics import radiomic_features
    from lungcad_core.reporting.key_images import render_thumbnail
    from lungcad_core.reporting.outputs import build_result, load_dicom_source, write_result_files

    source = load_dicom_source(scan, settings.dicom)
    exam = analyse(
        scan,
        case.patient,
        prior,
        case.points,
        search=settings.search,
        rank=False,
        nodule_model=settings.nodule_model,
        pattern_model=settings.model,
        days=case.prior.days if case.prior else None,
        insist=bool(case.prior and case.prior.insist),
        device=settings.device,
    )
    result = build_result(exam, [radiomic_features(exam.scan, nodule) for nodule in exam.nodules if settings.features])
    files = [*write_result_files(exam, directory, result, source, {}), THUMBNAIL]
    with write_atomically(directory / THUMBNAIL) as partial_path:
        render_thumbnail(exam, cast("PatternMap", exam.patterns).labels).save(partial_path, "JPEG", quality=85)
    cause = " ".join(f"{point['name']}: {point['message']}" for point in exam.refused)
    return Outcome(
        case.case_id, build_case_row(result), build_nodule_rows(result.get("nodules", ())), cause, cause
    ), files
