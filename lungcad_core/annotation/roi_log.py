"""The part of a collection that stores ROIs: its settings, their images, and placing them."""

from __future__ import annotations

from itertools import count
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from lungcad_core.annotation.answers import AnswerLog
from lungcad_core.annotation.exam_sessions import (
    SessionProvider,
)
from lungcad_core.annotation.listing import (
    PROPOSAL_FACT,
    Proposal,
    Roi,
    get_fixed_pixel_mm,
    select_rois,
)
from lungcad_core.annotation.placement import Placement, RoiCropper, compute_digest
from lungcad_core.annotation.pseudonyms import ScanDescription, record_scan
from lungcad_core.annotation.store import Store
from lungcad_core.annotation.surroundings import Surroundings
from lungcad_core.annotation.vocabulary import parse_lobe
from lungcad_core.errors import LungCADError
from lungcad_core.ild.rois import CONTEXT_SIZE, ROI_SIZE
from lungcad_core.imaging.scan import Scan

if TYPE_CHECKING:
    from lungcad_core.anatomy.result import Anatomy

ID_PREFIX = "roi-"  # so that no spreadsheet parses an ID as a number
FIXED_PIXEL_RANGE_MM = (0.3, 1.5)
MAX_SCALE_RATIO = 1.5


class LobeTakenError(LungCADError):
    """The rule of one ROI per lobe forbids this ROI."""


class RoiLog(AnswerLog):
    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._sessions = SessionProvider()

    # Settings

    @property
    def one_per_lobe(self) -> bool:
        """Whether a scan may have only one ROI in each lobe, as in the paper."""
        return self.store.get_fact("collection", "one_per_lobe") != 0

    @one_per_lobe.setter
    def one_per_lobe(self, is_enabled: bool) -> None:
        self.store.set_fact("collection", "one_per_lobe", bool(is_enabled))

    @property
    def fixed_pixel_mm(self) -> float | None:
        """The pixel size to which ROIs are resampled, or None for native pixels. It is set before the first ROI."""
        return get_fixed_pixel_mm(self.store)

    @fixed_pixel_mm.setter
    def fixed_pixel_mm(self, size_mm: float | None) -> None:
        min_mm, max_mm = FIXED_PIXEL_RANGE_MM
        if size_mm is not None and not min_mm <= size_mm <= max_mm:
            raise LungCADError(f"A pixel size of {size_mm:g} mm is out of range. Give {min_mm:g} to {max_mm:g} mm.")
        with self.transaction():
            if size_mm == self.fixed_pixel_mm:
                return
            if self.rois():
                raise LungCADError(
                    "This collection has ROIs, and another pixel size would change what they contain. "
                    "Set the pixel size in a new collection."
                )
            self.store.migrate_format()  # Older versions would ignore the setting.
            self.store.set_fact("collection", "fixed_pixel_mm", size_mm and float(size_mm))

    @property
    def roi_size_range_mm(self) -> tuple[float, float] | None:
        """The shortest and the longest side of any ROI. None while there is no ROI."""
        sides_mm = [ROI_SIZE * size_mm for roi in self.rois() for size_mm in roi.pixel_mm]
        return (min(sides_mm), max(sides_mm)) if sides_mm else None

    @property
    def has_mixed_scales(self) -> bool:
        """Whether the ROIs differ so much in size that a model could tell scanners apart by scale."""
        min_mm, max_mm = self.roi_size_range_mm or (0, 0)
        return max_mm > MAX_SCALE_RATIO * min_mm

    @property
    def owner(self) -> str:
        """The reader for whom this copy was made; empty in an original."""
        return self.store.query_value("SELECT reader FROM owner") or ""

    # Images

    def context(self, roi_id: str | Roi) -> np.ndarray:
        """Return 96 × 96 pixels in HU with the ROI in their centre."""
        _, content = self.store.read_row("pixels", self.roi(roi_id).pixels)
        return np.frombuffer(content, "<i2").reshape(CONTEXT_SIZE, CONTEXT_SIZE)

    def load_surroundings(self, roi_id: str | Roi) -> Surroundings | None:
        """Return the ROI's neighbouring slices and locator, or None if a version before 0.3 added it."""
        if "surroundings" not in self.store.mergeable_tables:
            return None
        rows = self.store.read_rows("surroundings", "id = ?", self.roi(roi_id).pixels)
        return Surroundings.from_bytes(rows[0][1]) if rows else None

    def add_missing_surroundings(self, scan: Scan) -> int:
        """Store the neighbouring slices and locator of each ROI of `scan` that lacks them. Returns their number."""
        cropper = self.create_cropper(scan)
        rois = [roi for roi in self.rois(scan) if self.load_surroundings(roi) is None]
        for roi in rois:
            self._insert_surroundings(roi.pixels, cropper.crop_images(roi.corner)[1])
        return len(rois)

    # Placing

    def create_cropper(self, scan: Scan, anatomy: Anatomy | None = None) -> RoiCropper:
        """Return a cropper whose placements have this collection's pixel size."""
        return RoiCropper(scan, anatomy, self.fixed_pixel_mm)

    def find_anatomy(self, scan: Scan, device: str = "auto") -> Anatomy | None:
        """Return the scan's anatomy, or None if it shows no lung. Consecutive calls for one scan compute it once."""
        return self._sessions.get_session(scan, device).inspect_scan().anatomy

    def add(
        self,
        scan: Scan,
        point_lps: ArrayLike,
        lobe: str | None = None,
        patient: str = "",
        scanner: str = "",
        anatomy: Anatomy | None = None,
        site: str = "",
    ) -> str:
        """Add the ROI around a point and return its ID. An ROI that is present is not added twice.

        Without `lobe`, it is looked up in `anatomy` or else estimated, which takes seconds.
        `patient`, `scanner` and `site` are as in `describe`.
        """
        if anatomy is None and lobe is None:
            anatomy = self.find_anatomy(scan)
        placement = self.create_cropper(scan, anatomy).create_placement(point_lps, lobe)
        return self.add_placement(placement, ScanDescription(patient, scanner, site))

    def add_placement(
        self, placement: Placement, description: ScanDescription | None = None, proposal: Proposal | None = None
    ) -> str:
        with self.transaction():
            record_scan(self.store, placement.scan, placement.details, description or ScanDescription())
            for roi in self.find_rois_ever_at(placement.pixels):
                if roi and roi.pixels == placement.pixels and placement.lobe in (roi.lobe, ""):
                    return roi.id
            self._check_lobe(placement.scan, placement.lobe)
            # IDs are deterministic, so that the same points imported into two copies merge into the same ROIs.
            roi_ids = (ID_PREFIX + compute_digest(placement.pixels, placement.lobe, number) for number in count())
            is_used_sql = "SELECT 1 FROM places WHERE subject = ?"
            roi_id = next(roi_id for roi_id in roi_ids if not self.store.execute_sql(is_used_sql, roi_id))
            self._insert_placement(roi_id, placement, proposal or Proposal(), is_initial=True)
            self.store.append_log_row("facts", roi_id, "lobe", placement.lobe, is_initial=True)
        return roi_id

    def move(self, roi_id: str, placement: Placement) -> None:
        """Move an ROI within its scan. Its labels are void at the new position, and stay in the history."""
        with self.transaction():
            roi = self.roi(roi_id)
            if placement.scan != roi.scan:
                raise LungCADError("This ROI lies on another scan. Move it there, or add a new one here.")
            self.set_lobe(roi_id, placement.lobe)
            if placement.pixels != roi.pixels:
                self._insert_placement(roi_id, placement, Proposal())

    def set_lobe(self, roi_id: str, lobe: str) -> None:
        with self.transaction():
            roi = self.roi(roi_id)
            lobe = parse_lobe(lobe)
            if lobe != roi.lobe:
                self._check_lobe(roi.scan, lobe)
                self.store.set_fact(roi.id, "lobe", lobe)

    def remove(self, roi_id: str) -> None:
        """Exclude an ROI from every list. Its history stays in the file."""
        self.store.set_fact(self.roi(roi_id).id, "removed", True)

    def describe(self, scan: Scan, patient: str = "", scanner: str = "", site: str = "") -> None:
        """Record what a scan's tags lack. Scans with one `patient` text share a pseudonym; the text is not stored."""
        with self.transaction():
            record_scan(self.store, scan.fingerprint, scan.details, ScanDescription(patient, scanner, site))

    def find_rois_ever_at(self, pixels: str) -> list[Roi | None]:
        """Return the current state of each ROI that has ever had this pixel ID, with None for removed ones."""
        self.store.create_pixel_index()
        return list(select_rois(self.store, "pixels = ?", pixels).values())

    def _check_lobe(self, scan: str, lobe: str) -> None:
        if lobe and self.one_per_lobe and any(roi.lobe == lobe for roi in self._list_scan_rois(scan)):
            raise LobeTakenError(
                f"This scan has an ROI in the {lobe} already. Move that one, or turn off the collection's rule of one "
                "ROI per lobe (on import, --many-per-lobe)."
            )

    def _insert_placement(
        self, roi_id: str, placement: Placement, proposal: Proposal, is_initial: bool = False
    ) -> None:
        if placement.fixed_pixel_mm != self.fixed_pixel_mm:
            raise LungCADError("The collection's pixel size has changed since this ROI was cropped. Place it again.")
        self.store.insert_row("pixels", (placement.pixels, placement.context.astype("<i2").tobytes()))
        self._insert_surroundings(placement.pixels, placement.surroundings)
        geometry = (*placement.corner, *placement.point_lps, *placement.pixel_mm)
        values = (placement.scan, placement.pixels, *geometry, " ".join(placement.flags))
        self.store.append_log_row("places", roi_id, *values, is_initial=is_initial)
        self.store.set_fact(placement.pixels, PROPOSAL_FACT, proposal.to_fact())

    def _insert_surroundings(self, pixels: str, surroundings: Surroundings) -> None:
        with self.transaction():
            self.store.migrate_format()
            self.store.insert_row("surroundings", (pixels, surroundings.to_bytes()))
