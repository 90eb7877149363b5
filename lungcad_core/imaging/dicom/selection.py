"""Choosing the series to analyse: the best reconstruction of one acquisition, or the one that the user names."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from pydicom.valuerep import TM

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.dicom.pixels import decode_frames
from lungcad_core.imaging.dicom.series import Stack, group_by

STUDY_KEYWORDS = ("PatientID", "StudyInstanceUID", "StudyDate")
ACQUISITION_KEYWORDS = ("FrameOfReferenceUID", "AcquisitionDate", "PatientPosition", "KVP")
"""Series that differ in one of these were acquired separately."""
LISTED_KEYWORDS = (
    *("PatientID", "StudyDate", "AcquisitionTime", "AcquisitionNumber", "SeriesDescription", "PatientPosition"),
    *("ContrastBolusAgent", "KVP", "ConvolutionKernel", "SliceThickness"),
)
TIME_TOLERANCE_SECONDS = 3
MIN_AXIAL_COSINE = 0.8
SAMPLE_STEP_MM = 15
MIN_LUNG_COVERAGE = 0.85
"""As a fraction of the lung volume in the reconstruction that shows the most."""
_PHASE = re.compile(
    r"(?<![a-z])(insp|exp|prone|supine|arter|venous|portal|delay|nativ|unenh|non.?con|pre(?![a-z])|post(?![a-z]))"
    r"|(\d+(?:\.\d+)? ?(?:%|kev))"
)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A CT series, with the `name` that `--series` takes."""

    name: str
    slices: Stack

    def get_text(self, keyword: str) -> str:
        return self.slices[0].frame.get_text(keyword)

    @cached_property
    def is_axial(self) -> bool:
        return bool(abs(self.slices[0].normal_lps[2]) > MIN_AXIAL_COSINE)

    @cached_property
    def step_mm(self) -> float:
        """The mean distance between slices."""
        extent_mm = (self.slices[-1].origin_lps - self.slices[0].origin_lps) @ self.slices[0].normal_lps
        return float(abs(extent_mm)) / max(len(self.slices) - 1, 1)

    @cached_property
    def resolution_mm(self) -> float:
        """The slice thickness or the step, whichever is larger."""
        thickness_mm = self.slices[0].frame.get_value("SliceThickness")
        return round(max(thickness_mm if isinstance(thickness_mm, float) else 0, self.step_mm), 1)

    @cached_property
    def reconstruction(self) -> tuple[object, ...]:
        steps_mm = tuple(self.slices[0].steps_lps.round(2).ravel())
        return self.resolution_mm, round(self.step_mm, 1), steps_mm, self.get_text("ConvolutionKernel")

    @cached_property
    def acquisition_numbers(self) -> set[int]:
        return {ct_slice.acquisition_number for ct_slice in self.slices if ct_slice.acquisition_number}

    @cached_property
    def acquisition_seconds(self) -> list[float]:
        """The times of day at which the first and last slices were acquired, where recorded."""
        seconds = []
        for ct_slice in (self.slices[0], self.slices[-1]):
            with suppress(ValueError):
                if time := TM(ct_slice.frame.get_text("AcquisitionTime").replace(":", "")):
                    seconds.append(3600.0 * time.hour + 60 * time.minute + time.second)
        return seconds

    @cached_property
    def phases(self) -> set[str]:
        """The terms of the description that name a respiratory, contrast or cardiac phase, a posture or an energy."""
        return {match[0] for match in _PHASE.finditer(self.get_text("SeriesDescription").lower())}


def choose_series(all_series: list[Stack], requested_name: str | None) -> tuple[Candidate, str | None]:
    """Return the series to analyse and, if it was chosen automatically among several, a note that records that.

    Raises, with a list of the series, if `requested_name` matches none or the matches are not one acquisition.
    """
    candidates = _assign_names(all_series)
    key = (requested_name or "").strip().lower()
    matches = [
        candidate
        for candidate in candidates
        if not key or key in (candidate.name, candidate.slices[0].series_number, candidate.slices[0].series_uid)
    ]
    if len(matches) == 1:
        return matches[0], None
    if not matches:
        raise _create_choice_error("There is no such CT series", candidates)
    # Reformats often have their own acquisition number and time, so only the study is compared for them.
    eligible = [candidate for candidate in matches if candidate.is_axial] or matches
    if not _is_one_acquisition(eligible):
        eligible = [candidate for candidate in eligible if "DERIVED" not in candidate.get_text("ImageType")] or eligible
    is_one_study = not any(_has_different_values(*pair, STUDY_KEYWORDS) for pair in combinations(matches, 2))
    if not (is_one_study and _is_one_acquisition(eligible)):
        raise _create_choice_error(f"There are {len(matches)} CT series, from different acquisitions", candidates)
    best = _choose_reconstruction(eligible)
    names = ", ".join(candidate.name for candidate in matches)
    return best, (
        f"Series {best.name} ({len(best.slices)} slices, {best.resolution_mm:g} mm) was chosen as the best "
        f"reconstruction among series {names}. --series chooses another."
    )


def _assign_names(all_series: list[Stack]) -> list[Candidate]:
    """Name each series by its SeriesNumber, with a letter where that is shared or missing: 2, 3a, 3b."""

    def get_sort_key(series: Stack) -> tuple[object, ...]:
        first = series[0]
        numbers = int(first.series_number or 0), first.acquisition_number or 0, first.instance_number
        return *numbers, first.series_uid, -len(series)

    candidates = []
    for group in group_by(sorted(all_series, key=get_sort_key), lambda series: series[0].series_number):
        number = group[0][0].series_number
        for rank, series in enumerate(group):
            letters = chr(ord("a") + rank % 26) * (rank // 26 + 1)
            candidates.append(Candidate(number if number and len(group) == 1 else number + letters, series))
    return candidates


def _has_different_values(first: Candidate, second: Candidate, keywords: tuple[str, ...]) -> bool:
    value_pairs = ((first.get_text(keyword), second.get_text(keyword)) for keyword in keywords)
    return any(all(values) and values[0] != values[1] for values in value_pairs)


def _is_one_acquisition(candidates: list[Candidate]) -> bool:
    return all(_is_same_acquisition(*pair) for pair in combinations(candidates, 2))


def _is_same_acquisition(first: Candidate, second: Candidate) -> bool:
    """Return whether no header contradicts it, and either the times or the different reconstructions support it."""
    if _has_different_values(first, second, ACQUISITION_KEYWORDS):
        return False
    if first.get_text("ContrastBolusAgent") != second.get_text("ContrastBolusAgent"):
        return False
    if first.phases and second.phases and first.phases != second.phases:
        return False
    is_other_reconstruction = first.reconstruction != second.reconstruction
    is_same_series = first.slices[0].series_uid == second.slices[0].series_uid
    if is_same_series and not is_other_reconstruction:
        return False
    times = first.acquisition_seconds, second.acquisition_seconds
    if all(times) and max(map(min, times)) - min(map(max, times)) > TIME_TOLERANCE_SECONDS:
        return False
    numbers = first.acquisition_numbers, second.acquisition_numbers
    if all(numbers) and not numbers[0] & numbers[1]:
        return False
    # Against a description that names no phase, such as "Chest", these name an additional acquisition.
    if (first.phases ^ second.phases) & {"exp", "prone", "delay"}:
        return False
    return is_other_reconstruction or all(times)


def _choose_reconstruction(candidates: list[Candidate]) -> Candidate:
    """Among the reconstructions that show all of the lungs, prefer the thinnest, then the least noisy."""
    if len(candidates) == 1:
        return candidates[0]
    measurements = {candidate: _measure_lungs_and_noise(candidate) for candidate in candidates}
    min_volume_mm3 = MIN_LUNG_COVERAGE * max(volume_mm3 for volume_mm3, _ in measurements.values())
    complete = [candidate for candidate in candidates if measurements[candidate][0] >= min_volume_mm3]
    return min(complete, key=lambda candidate: (candidate.resolution_mm, measurements[candidate][1]))


def _measure_lungs_and_noise(candidate: Candidate) -> tuple[float, float]:
    """Return the volume of air within the body in mm³, and the noise in HU, estimated from a sample of the slices."""
    from lungcad_core.imaging.survey import Survey  # Deferred, as scipy is slow to import.

    slice_count = len(candidate.slices)
    extent_mm = slice_count * candidate.step_mm
    sample_count = min(max(round(extent_mm / SAMPLE_STEP_MM), 8), slice_count)
    indices = ((np.arange(sample_count) + 0.5) * slice_count / sample_count).astype(int)
    planes = dict(decode_frames([candidate.slices[index].frame for index in indices]))
    hu = np.stack([planes[index] for index in range(sample_count)])
    row_mm, column_mm = np.linalg.norm(candidate.slices[0].steps_lps, axis=1)
    survey = Survey(hu, np.full(sample_count, extent_mm / sample_count or 1), (row_mm, column_mm))
    differences = np.abs(survey.pixels - survey.sample(np.roll(hu, 1, 2)).astype(np.float32))[survey.tissue]
    noise_hu = float(np.median(differences)) if differences.size else 0.0
    return float(survey.lungs.sum() * survey.cell_mm.prod()), noise_hu


def _create_choice_error(problem: str, candidates: list[Candidate]) -> LungCADError:
    """The message holds only the series' names. Dates and descriptions can identify, so they are in the detail."""
    names = ", ".join(candidate.name for candidate in candidates)
    has_several_patients = len({candidate.get_text("PatientID") for candidate in candidates}) > 1
    keywords = [keyword for keyword in LISTED_KEYWORDS if keyword != "PatientID" or has_several_patients]
    lines = []
    for candidate in sorted(candidates, key=lambda item: (item.get_text("StudyDate"), item.acquisition_seconds)):
        plane = "axial" if candidate.is_axial else "not axial"
        facts = [f"{len(candidate.slices)} slices {candidate.step_mm:.3g} mm apart", plane]
        facts += [f"{keyword} {text}" for keyword in keywords if (text := candidate.get_text(keyword))]
        lines.append(f"  {candidate.name}: {', '.join(facts)}, {candidate.slices[0].series_uid or 'no UID'}")
    return LungCADError(f"{problem}. Choose with --series, by SeriesNumber or UID: {names}.", detail="\n".join(lines))
