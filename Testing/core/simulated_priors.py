"""A prior made from the scan, so that the truth is known: another breath, table position, noise and nodule size."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

import lungcad_core as lc

TABLE_MM = np.array([35.0, -60.0, 410.0])


@dataclass
class SimulatedPrior:
    """`nodules` holds (centre, radius in mm, size on the prior over size now). A size of 0 removes the nodule."""

    now: lc.Scan
    nodules: tuple = ()
    seed: int = 0
    breath_mm: float = 20.0

    def map_to_current(self, prior_points):
        """Map points of the prior to the current scan, before any change in the nodules."""
        rng = np.random.default_rng(self.seed)
        rotation = Rotation.from_rotvec(rng.uniform(-4, 4, 3), degrees=True).as_matrix().astype(np.float32)
        scan_centre = self.now.point_at(np.array(self.now.hu.shape) / 2).astype(np.float32)
        points = (prior_points - TABLE_MM.astype(np.float32) - scan_centre) @ rotation
        waves = 3 * np.sin(points[..., [1, 2, 0]] / 35 + rng.uniform(0, 6, 3).astype(np.float32))
        waves[..., 2] -= self.breath_mm / 2 * (1 - np.tanh(points[..., 2] / 90))
        return points * np.float32([1.0, 1.02, 1.0]) + waves + scan_centre

    def map_to_prior(self, point_now):
        """The inverse of `map_to_current`."""
        point = point_now + TABLE_MM
        for _ in range(30):
            point = point + (point_now - self.map_to_current(point))
        return point

    def create_scan(self, stride=1):
        """The prior, 200 days before. Only every `stride`-th row and column is made."""
        now = self.now
        rng = np.random.default_rng(self.seed)
        to_index = np.linalg.inv(now.ijk_to_lps)[2::-1].T.astype(np.float32)
        rows, columns = (np.arange(0, length, stride, np.float32) for length in now.hu.shape[1:])
        in_plane_offsets = rows[:, None, None] * now.row_step_lps + columns[:, None] * now.column_step_lps
        hu = np.empty((len(now.hu), len(rows), len(columns)), np.int16)
        for index, origin in enumerate(now.origins_lps + TABLE_MM):
            points = self.map_to_current((in_plane_offsets + origin).astype(np.float32))
            is_erased = np.zeros(hu.shape[1:], bool)
            for centre, radius_mm, size in self.nodules:
                if np.abs(points[..., 2] - centre[2]).min() < radius_mm + 12:
                    offsets = points - np.float32(centre)
                    distance = np.maximum(np.linalg.norm(offsets, axis=-1), 1e-3)
                    if size:
                        displacement = np.interp(
                            distance, [0, size * radius_mm, radius_mm + 12], [0, radius_mm * (1 - size), 0]
                        )
                        points = points + offsets * (displacement / distance)[..., None].astype(np.float32)
                    else:
                        is_erased |= distance < radius_mm + 1
            indices = np.moveaxis(points @ to_index[:3] + to_index[3], -1, 0)
            plane = ndimage.map_coordinates(now.hu, indices, np.float32, 1, "nearest")
            hu[index] = np.where(is_erased, -860, plane) + 25 * rng.standard_normal(plane.shape, np.float32)
        date = (
            now.details.study_date and f"{datetime.strptime(now.details.study_date, '%Y%m%d') - timedelta(200):%Y%m%d}"
        )
        details = replace(now.details, series_uid="", files=(), study_date=date)
        steps = stride * now.row_step_lps, stride * now.column_step_lps
        return lc.Scan(hu, now.origins_lps + TABLE_MM, *steps, details)


def erase_nodule(scan, point_lps):
    """Without the nodule at this point."""
    hu = scan.hu.copy()
    box = lc.assess_nodule(scan, point_lps).box
    hu[tuple(slice(span.start - 1, span.stop + 1) for span in box)] = -860
    return replace(scan, hu=hu)


def crop_slices(scan, planes):
    """Only these slices of a scan."""
    return replace(scan, hu=scan.hu[planes], origins_lps=scan.origins_lps[planes])


def average_slices(scan, count, first=0):
    """Every `count` slices averaged into one, from slice `first`."""
    planes = slice(first, first + (len(scan.hu) - first) // count * count)
    hu, origins = (array[planes].reshape(-1, count, *array.shape[1:]) for array in (scan.hu, scan.origins_lps))
    details = replace(scan.details, thickness_mm=count * float(scan.steps_mm[0]))
    return replace(
        scan, hu=hu.mean(1, np.float32).round().astype(np.int16), origins_lps=origins.mean(1), details=details
    )
