"""Checks that a scan is a valid prior for another, and the interval between the two."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime

import numpy as np

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.description import get_thickness_mm
from lungcad_core.imaging.registration import Registration, register_scans
from lungcad_core.imaging.scan import Scan
from lungcad_core.progress import Progress, ignore_progress

MAX_STATED_DAYS = 36_500
MAX_PLAUSIBLE_DAYS = 20 * 366
PLACEHOLDER_DATES = frozenset(date(year, 1, 1) for year in (1900, 1901, 1970, 1980, 1990, 2000, 2001))
MAX_PLAUSIBLE_PLACEHOLDER_DAYS = 3 * 366
"""De-identifiers write PLACEHOLDER_DATES, but also shift a patient's first study to one and keep the intervals."""
PLACEHOLDER_ID = re.compile(
    r"(anon(ymous|ymi[sz]ed)?|deidentified|removed|redacted|unknown|default|dummy|test|none|null|no|na)?"
    r"(patient|subject)?(id)?|0+|x+|1234(5|56|567|5678|56789)?"
)
"""The IDs that de-identifiers write for every patient, in lower case and without punctuation."""


class DoubtfulPriorError(LungCADError):
    """The prior seems to be another patient's, or not the earlier scan. `insist=True` overrules it."""


@dataclass(frozen=True)
class Interval:
    """The days since a prior, if known, and the limitations of the comparison. It holds no date and no identity."""

    days: int | None
    notes: tuple[str, ...]


def check_prior(
    scan: Scan,
    prior: Scan,
    insist: bool = False,
    days: int | None = None,
    progress: Progress = ignore_progress,
    registration: Registration | None = None,
) -> Interval:
    """The interval between the study dates, or `days` if given. Raises DoubtfulPriorError unless `insist`.

    The anatomy is checked too, which takes seconds unless `registration` is given.
    """
    interval = check_headers(scan, prior, insist, days)
    same_lungs = (registration or register_scans(scan, prior, progress)).same_lungs
    notes = []
    if same_lungs is None and not (_get_patient_id(scan) and _get_patient_id(prior)):
        notes.append("Nothing shows that the scans are of one patient: no ID, and too little lung in common.")
    elif same_lungs is False:
        problem = "seems to show another patient, or another part of the chest: the vessels of its lungs do not match"
        notes.append(_raise_unless_insisted(problem, insist))
    return Interval(interval.days, (*notes, *interval.notes))


def check_headers(scan: Scan, prior: Scan, insist: bool = False, days: int | None = None) -> Interval:
    """The fast part of `check_prior`. It distinguishes two patients only by their IDs."""
    if days is not None and not 1 <= days <= MAX_STATED_DAYS:
        raise LungCADError(f"{days} days is not an interval between scans. Give 1 to {MAX_STATED_DAYS}.")
    patient_ids = (_get_patient_id(scan), _get_patient_id(prior))
    dated_days = _compute_dated_days(scan, prior)
    problems = []
    if all(patient_ids) and patient_ids[0] != patient_ids[1]:
        problems.append("has another patient ID")
    if dated_days < 0:
        problems.append("was taken later than the scan")
    notes = [_raise_unless_insisted(" and ".join(problems), insist)] if problems else []
    if scan.axial.hu.shape == prior.axial.hu.shape and all(map(np.array_equal, scan.axial.hu, prior.axial.hu)):
        notes.append("The prior holds the same images as the scan, so it can show no change. Check which was given.")
    if days is None and dated_days > 0:
        days = dated_days
    if days is None:
        notes.append(
            "The study dates give no interval, or no plausible one. "
            "State the days since the prior to get rates of change."
        )
    thickness_mm = get_thickness_mm(scan)
    prior_thickness_mm = get_thickness_mm(prior)
    if thickness_mm and prior_thickness_mm and abs(thickness_mm - prior_thickness_mm) > 0.3:
        notes.append(
            f"The slices are {thickness_mm:g} mm now and were {prior_thickness_mm:g} mm, "
            "which alone changes measurements."
        )
    kernels = (scan.details.kernel, prior.details.kernel)
    if all(kernels) and kernels[0] != kernels[1]:
        notes.append("The kernel is {} now and was {}, which alone changes measurements.".format(*kernels))
    return Interval(days, tuple(notes))


def _compute_dated_days(scan: Scan, prior: Scan) -> int:
    """The days between the study dates, or 0 if either is missing or the interval is implausible."""
    current_date = parse_date(scan.details.study_date)
    prior_date = parse_date(prior.details.study_date)
    if not (current_date and prior_date):
        return 0
    days = (current_date - prior_date).days
    has_placeholder = not PLACEHOLDER_DATES.isdisjoint((current_date, prior_date))
    return days if abs(days) <= (MAX_PLAUSIBLE_PLACEHOLDER_DAYS if has_placeholder else MAX_PLAUSIBLE_DAYS) else 0


def _raise_unless_insisted(problem: str, insist: bool) -> str:
    """With `insist`, return the note that records the overruled `problem`."""
    if not insist:
        raise DoubtfulPriorError(f"The prior {problem}. Check that it is this patient's earlier scan.")
    return f"The prior {problem}. It was compared at the user's insistence."


def _get_patient_id(scan: Scan) -> str:
    """Empty if the ID is a placeholder."""
    text = scan.details.patient_id.strip().casefold()
    return "" if PLACEHOLDER_ID.fullmatch(re.sub(r"[\W_]", "", text)) else text


def parse_date(text: str) -> date | None:
    with suppress(ValueError):
        return datetime.strptime("".join(filter(str.isdigit, text)), "%Y%m%d").date()
    return None
