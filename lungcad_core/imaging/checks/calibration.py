"""Checking a scan's values against tissues of known attenuation: air, fat and muscle."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.description import Flag
from lungcad_core.imaging.morphology import dilate_image, erode_mask
from lungcad_core.imaging.survey import IN_PLANE, Survey

FAT_HU = -100
MUSCLE_HU = 48
FAT_RANGE_HU = (-130, -72)
MUSCLE_RANGE_HU = (15, 95)
FLAGGED_SHIFT_HU = 35
REFUSED_SHIFT_HU = 65
"""For the mean shift of the fat and muscle peaks, which is under 15 HU in real scans."""
MIN_EXTENT_MM = 150
BIN_HU = 5


def check_calibration(survey: Survey) -> Iterator[Flag]:
    """Yield flags for clipped or shifted values. Raises if they are so far from HU that every figure would be wrong."""
    values = survey.hu[survey.scanned]
    if min(survey.cell_mm[1:] * survey.hu.shape[1:]) < 100 or len(np.unique(values[::97])) < 50:
        return
    air_hu, body_hu, max_hu = np.percentile(values, [1, 60, 100])
    tissue_hu = np.percentile(values[values > (air_hu + body_hu) / 2], 65)
    if air_hu > -780 and (values < air_hu + 40).mean() > 0.1 and tissue_hu - air_hu > 300:
        raise _create_not_hu_error(_describe_air_and_tissue(air_hu, tissue_hu))
    if (values == max_hu).mean() > 0.003 and max_hu < 600 and max_hu != 0 and survey.lungs.any():
        if max_hu < -20:
            raise LungCADError(f"The values are clipped at {max_hu:g} HU, below those of water. Use the original CT.")
        yield Flag("clipped", f"The values are clipped at {max_hu:g} HU, so calcium and dense tissue are understated.")
    deviations = [_check_air_and_tissue(survey), _check_fat_and_muscle(survey)]
    if deviation := next(filter(None, deviations), None):
        consequence = "the scan is rescaled, clipped or out of calibration. Densities and patterns may be wrong."
        yield Flag("hu_offset", f"{deviation[0].upper()}{deviation[1:]}: {consequence}")


def _check_air_and_tissue(survey: Survey) -> str | None:
    """Return a description of a moderate deviation of the room air or the soft tissue. Raises for a large one."""
    room_air = survey.air & ~survey.body
    if not (survey.shows_walls and room_air.mean() > 0.05 and survey.tissue.mean() > 0.1):
        return None
    air_hu = np.percentile(survey.hu[room_air], 25)
    tissue_hu = np.percentile(survey.hu[survey.tissue], 65)
    deviation = _describe_air_and_tissue(air_hu, tissue_hu)
    if not (-1200 < air_hu < -800 and -150 < tissue_hu < 250):
        raise _create_not_hu_error(deviation)
    return None if -1045 < air_hu < -935 and FAT_RANGE_HU[0] < tissue_hu < 160 else deviation


def _check_fat_and_muscle(survey: Survey) -> str | None:
    """As `_check_air_and_tissue`, for the histogram peaks of the trunk. A rescaling can move them and leave air."""
    # In a crop or a thin slab, an enhancing heart can outweigh fat and muscle.
    if not (survey.lungs.any() and survey.shows_walls and len(survey.planes) * survey.cell_mm[0] >= MIN_EXTENT_MM):
        return None
    tissue_hu = ndimage.uniform_filter(survey.hu, (1, 3, 3))[erode_mask(survey.tissue, IN_PLANE, box=True)]
    peaks_hu = _find_histogram_peaks(tissue_hu)
    # One peak in its range suffices: a lean patient has no fat peak, and contrast or noise can hide that of muscle.
    has_fat = bool(peaks_hu) and FAT_RANGE_HU[0] < peaks_hu[0] < FAT_RANGE_HU[1]
    has_muscle = any(MUSCLE_RANGE_HU[0] < peak_hu < MUSCLE_RANGE_HU[1] for peak_hu in peaks_hu)
    if not peaks_hu or has_fat or (has_muscle and np.percentile(tissue_hu, 1) < 0):
        return None
    if len(peaks_hu) > 1 and 100 < peaks_hu[1] - peaks_hu[0] < 230:
        shift_hu = abs(peaks_hu[0] + peaks_hu[1] - FAT_HU - MUSCLE_HU) / 2
        deviation = f"fat measures {peaks_hu[0]} HU and muscle {peaks_hu[1]}, for about -100 and 50"
    else:
        shift_hu = min(abs(peaks_hu[0] - FAT_HU), abs(peaks_hu[0] - MUSCLE_HU) - 20)
        deviation = f"most soft tissue measures {peaks_hu[0]} HU, where fat is about -100 and muscle 50"
    if shift_hu > REFUSED_SHIFT_HU:
        raise _create_not_hu_error(deviation)
    return deviation if shift_hu > FLAGGED_SHIFT_HU else None


def _find_histogram_peaks(hu: np.ndarray) -> list[int]:
    """Return, ascending, the modes that are the highest within 50 HU and reach 15% of the highest of all."""
    counts, edges = np.histogram(hu, np.arange(-450, 1000, BIN_HU))
    density = ndimage.gaussian_filter1d(counts.astype(float), 2.5)
    is_peak = (density == dilate_image(density, 50 // BIN_HU)) & (density > 0.15 * density.max())
    return (edges[:-1][is_peak] + BIN_HU // 2).tolist()


def _describe_air_and_tissue(air_hu: float, tissue_hu: float) -> str:
    return f"air measures {air_hu:.0f} HU and soft tissue {tissue_hu:.0f}, for -1000 and about 40"


def _create_not_hu_error(deviation: str) -> LungCADError:
    return LungCADError(
        f"The values are not HU: {deviation}. The scan is rescaled, clipped, or a material or parametric map. "
        "Use the original CT."
    )
