"""Results as a DICOM Segmentation and a TID 1500 measurement report. Unlike other outputs, they name the patient.

Slicer's importer goes by position: the nth label with voxels takes the nth description and the nth group, and a group's
nth value goes under the first group's nth name. So no segment is empty, and all groups hold the same measurements.
"""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import highdicom as hd
import numpy as np
from highdicom import sr
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from lungcad_core.anatomy.names import LOBES
from lungcad_core.exam.opacity import PLEURAL_KINDS, Opacity
from lungcad_core.exam.report_text import format_opacity
from lungcad_core.imaging.volume_files.segmentations import Segment
from lungcad_core.nodule.result import SUSPICION_MEANING
from lungcad_core.patterns import COLOURS, PATTERNS, format_title
from lungcad_core.reporting.dicom_source import (
    Source,
    build_segmentation,
    build_series_arguments,
    translate_source_errors,
    write_dataset,
)
from lungcad_core.reporting.nodule_rows import format_clinical_lines

if TYPE_CHECKING:
    from lungcad_core.ild.mapping import PatternMap

PRIVATE_SCHEME = "99LUNGCAD"
"""The private coding scheme, for concepts that no standard one has."""
DEVICE_UID = f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, 'LungCAD').int}"
SUSPICION = Code("SUSPICION", PRIVATE_SCHEME, "Chance of a mean LIDC reader rating above 3 of 5")
SOLID_PART = Code("SOLID_PART", PRIVATE_SCHEME, "Long axis of the solid part")
NODULE_TYPE = Code("TYPE", PRIVATE_SCHEME, "Nodule type")
FRACTION = Code("SHARE", PRIVATE_SCHEME, "Share of the lung region")
MM3 = Code("mm3", "UCUM", "cubic millimeter")
ML = Code("ml", "UCUM", "milliliter")
PERCENT = Code("%", "UCUM", "percent")
PATTERN_CODES = {
    "normal": codes.SCT.Lung,
    "ground_glass": codes.DCM.GroundGlassOpacity,
    "consolidation": Code("95436008", "SCT", "Lung consolidation"),
    "reticular": codes.DCM.ReticularPattern,
    "emphysema": Code("87433001", "SCT", "Pulmonary emphysema"),
    "honeycombing": codes.DCM.HoneycombPattern,
}
OPACITY_CODES = {
    "multifocal": codes.DCM.AbnormalOpacity,
    "consolidation": PATTERN_CODES["consolidation"],
    "effusion": codes.SCT.PleuralEffusion,
    "pneumothorax": codes.SCT.Pneumothorax,
}
LATERALITIES = {"right": codes.SCT.Right, "left": codes.SCT.Left, "both": codes.SCT.Bilateral}
LOBE_CODES = {"U": codes.SCT.UpperLobeOfLung, "M": codes.SCT.MiddleLobeOfRightLung, "L": codes.SCT.LowerLobeOfLung}
LOBE_WORDS = {"R": "right", "L": "left"}, {"U": "upper", "M": "middle", "L": "lower"}


def write_nodule_dicom(
    source: Source, directory: Path, nodules: Sequence[dict[str, Any]], labels: np.ndarray, segments: Sequence[Segment]
) -> list[Path]:
    """Write nodules.seg.dcm and nodules.sr.dcm, from the nodules of result.json."""
    labels, present_indices = _remove_empty_labels(labels, len(nodules))
    overlap_notes = [
        f"{nodule['name']} ({nodule['long_axis_mm']} × {nodule['short_axis_mm']} mm) lies within an earlier outline, "
        "and has no segment or group of its own."
        for index, nodule in enumerate(nodules)
        if index not in present_indices
    ]
    coded_segments = [(segments[index], codes.SCT.Nodule) for index in present_indices]
    nodules = [nodules[index] for index in present_indices]
    with_volumes = all(nodule["volume_mm3"] is not None for nodule in nodules)
    with translate_source_errors():
        clicked = not all(nodule["detected"] for nodule in nodules)
        seg = build_segmentation(
            source, labels, coded_segments, [nodule["model"] for nodule in nodules], "nodules", clicked
        )
        groups = []
        for number, nodule in enumerate(nodules, 1):
            site = _build_finding_site(nodule["lobe"])
            volume = None if with_volumes or not nodule["volume_mm3"] else f"Volume: {nodule['volume_mm3']:,.0f} mm³."
            comments = [
                volume,
                SUSPICION_MEANING,
                *nodule["notes"],
                *format_clinical_lines(nodule),
                *overlap_notes * (number == 1),
            ]
            content = _build_nodule_measurements(nodule, with_volumes), _build_nodule_evaluations(nodule), comments
            groups.append(_build_group(seg, number, nodule["model"], site, *content))
        return _write_datasets(source, directory, "nodules", seg, groups)


def write_pattern_dicom(source: Source, directory: Path, patterns: PatternMap, labels: np.ndarray) -> list[Path]:
    """Write patterns.seg.dcm and patterns.sr.dcm, with each present pattern's volume and share, in all and by lobe."""
    labels, present_indices = _remove_empty_labels(labels, len(PATTERNS))
    names = [PATTERNS[index] for index in present_indices]
    absent = ", ".join(format_title(name).lower() for name in PATTERNS if name not in names)
    with translate_source_errors():
        coded_segments = [(Segment(format_title(name), COLOURS[name]), PATTERN_CODES[name]) for name in names]
        seg = build_segmentation(
            source, labels, coded_segments, [patterns.model] * len(coded_segments), "patterns", clicked=False
        )
        groups = []
        for number, name in enumerate(names, 1):
            evidence = patterns.model.get("class_evidence", {}).get(name)
            comments = [evidence, *patterns.notes, f"Not found: {absent}." if absent and number == 1 else None]
            groups.append(
                _build_group(
                    seg,
                    number,
                    patterns.model,
                    _build_finding_site(None),
                    _build_pattern_measurements(patterns, name),
                    [],
                    comments,
                )
            )
        return _write_datasets(source, directory, "patterns", seg, groups)


def write_opacity_dicom(
    source: Source, directory: Path, opacities: Sequence[Opacity], labels: np.ndarray, segments: Sequence[Segment]
) -> list[Path]:
    """Write opacities.seg.dcm and opacities.sr.dcm, with each finding's volume and mean attenuation."""
    labels, present_indices = _remove_empty_labels(labels, len(opacities))
    coded_segments = [(segments[index], OPACITY_CODES[opacities[index].kind]) for index in present_indices]
    opacities = [opacities[index] for index in present_indices]
    with translate_source_errors():
        models = [opacity.model for opacity in opacities]
        seg = build_segmentation(source, labels, coded_segments, models, "opacities", clicked=False)
        groups = []
        for number, opacity in enumerate(opacities, 1):
            attenuation = codes.DCM.MeanAttenuationCoefficient
            measurements = [sr.Measurement(attenuation, opacity.mean_hu, codes.UCUM.HounsfieldUnit)]
            if opacity.volume_ml is not None:
                measurements.append(sr.Measurement(codes.SCT.Volume, opacity.volume_ml, ML))
            is_pleural = opacity.kind in PLEURAL_KINDS
            site = sr.FindingSite(codes.SCT.Pleura if is_pleural else codes.SCT.Lung, LATERALITIES[opacity.side])
            comments = [
                f"{format_opacity(opacity.to_dict())}.",
                "Pleural findings have not been validated against expert labels." if is_pleural else None,
                None if opacity.confirmed else "Not confirmed by a reader.",
            ]
            groups.append(_build_group(seg, number, opacity.model, site, measurements, [], comments))
        return _write_datasets(source, directory, "opacities", seg, groups)


def _remove_empty_labels(labels: np.ndarray, count: int) -> tuple[np.ndarray, list[int]]:
    """The labels from 1 to `count` renumbered without gaps, and for each that is left its former index from 0."""
    planes = np.flatnonzero(labels.max((1, 2)))
    present_indices = [index for index in range(count) if any((labels[plane] == index + 1).any() for plane in planes)]
    if present_indices == list(range(len(present_indices))):
        return labels, present_indices
    numbers = np.searchsorted(present_indices, range(count + 1)).astype(labels.dtype)
    renumbered = np.zeros_like(labels)
    for plane in planes:
        numbers.take(labels[plane], out=renumbered[plane])
    return renumbered, present_indices


def _build_pattern_measurements(patterns: PatternMap, name: str) -> list[sr.Measurement]:
    measurements = []
    for region_name in (region_name for region_name in ("lungs", *LOBES) if region_name in patterns.regions):
        region = patterns.regions[region_name]
        for concept, value, unit, prefix in (
            (codes.SCT.Volume, region.ml[name], ML, "Total in"),
            (FRACTION, region.percent[name], PERCENT, "Share of"),
        ):
            if value is not None:
                lobe_arguments = _build_lobe_arguments(region_name, prefix) if region_name in LOBES else {}
                measurements.append(sr.Measurement(concept, round(value, 3), unit, **lobe_arguments))
    return measurements


def _build_lobe_arguments(lobe: str, prefix: str) -> dict[str, Any]:
    """dcmqi drops a measurement's finding site, so the lobe is also in its derivation, which names Slicer's column."""
    meaning = f"{prefix} the {LOBE_WORDS[0][lobe[0]]} {LOBE_WORDS[1][lobe[1]]} lobe"
    return {
        "finding_sites": [_build_finding_site(lobe)],
        "derivation": Code(f"{prefix.split()[0].upper()}_{lobe}", PRIVATE_SCHEME, meaning),
    }


def _build_nodule_measurements(nodule: dict[str, Any], with_volume: bool) -> list[sr.Measurement]:
    mm = codes.UCUM.Millimeter
    values = (
        (codes.SCT.LongAxis, nodule["long_axis_mm"], mm),
        (codes.SCT.ShortAxis, nodule["short_axis_mm"], mm),
        (codes.SCT.Volume, nodule["volume_mm3"] if with_volume else None, MM3),
        (codes.DCM.MeanAttenuationCoefficient, nodule["mean_hu"], codes.UCUM.HounsfieldUnit),
        (SOLID_PART, nodule["solid_mm"], mm),
        (SUSPICION, 100 * nodule["suspicion"], PERCENT),
    )
    return [sr.Measurement(name, round(value, 2), unit) for name, value, unit in values if value is not None]


def _build_nodule_evaluations(nodule: dict[str, Any]) -> list[sr.QualitativeEvaluation]:
    kind = Code(nodule["type"].upper().replace("-", "_"), PRIVATE_SCHEME, nodule["type"].capitalize())
    pairs = (
        (NODULE_TYPE, kind),
        (codes.DCM.Spiculated, codes.SCT.Yes if nodule["spiculated"] else codes.SCT.No),
        (codes.SCT.Calcified, codes.SCT.Yes if nodule["calcified"] else codes.SCT.No),
    )
    return [sr.QualitativeEvaluation(name, value) for name, value in pairs]


def _build_finding_site(lobe: str | None) -> sr.FindingSite:
    if lobe is None:
        return sr.FindingSite(codes.SCT.Lung)
    return sr.FindingSite(LOBE_CODES[lobe[1]], codes.SCT.Right if lobe[0] == "R" else codes.SCT.Left)


def _build_group(
    seg: hd.seg.Segmentation,
    number: int,
    model: dict[str, Any],
    site: sr.FindingSite,
    measurements: list[sr.Measurement],
    evaluations: list[sr.QualitativeEvaluation],
    comments: Sequence[str | None],
) -> Any:
    """The measurement group of one segment."""
    segment = seg.get_segment_description(number)
    content: dict[str, Any] = {
        "tracking_identifier": sr.TrackingIdentifier(segment.tracking_uid, segment.tracking_id),
        "finding_type": segment.segmented_property_type,
        "finding_sites": [site],
        "algorithm_id": sr.AlgorithmIdentification(
            f"LungCAD {model['name']}", model["version"] or "unsaved", [f"Checked on: {model['checked_on']}"]
        ),
        "measurements": measurements,
        "qualitative_evaluations": evaluations,
    }
    series = sr.SourceSeriesForSegmentation(seg.ReferencedSeriesSequence[0].SeriesInstanceUID)
    reference = sr.ReferencedSegment(seg.SOPClassUID, seg.SOPInstanceUID, number, source_series=series)
    group = sr.VolumetricROIMeasurementsAndQualitativeEvaluations(referenced_segment=reference, **content)
    for comment in filter(None, comments):
        group[0].ContentSequence.append(sr.TextContentItem(codes.DCM.Comment, comment, "CONTAINS"))
    return group


def _write_datasets(
    source: Source, directory: Path, name: str, seg: hd.seg.Segmentation, groups: list[Any]
) -> list[Path]:
    device = sr.ObserverContext(codes.DCM.Device, sr.DeviceObserverIdentifyingAttributes(DEVICE_UID, "LungCAD"))
    report = sr.Comprehensive3DSR(
        [*source.headers, seg],
        sr.MeasurementReport(
            sr.ObservationContext(observer_device_context=device),
            codes.LN.CTUnspecifiedBodyRegion,
            groups,
            codes.DCM.ImagingMeasurementReport,
        ),
        is_complete=True,
        coding_schemes=[
            hd.coding_schemes.CodingSchemeIdentificationItem(
                PRIVATE_SCHEME, "LungCAD", responsible_organization="LungCAD"
            )
        ],
        **build_series_arguments(f"{name}, measurements", 302),
    )
    return [write_dataset(directory / f"{name}.seg.dcm", seg), write_dataset(directory / f"{name}.sr.dcm", report)]
