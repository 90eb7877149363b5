"""Correcting a map's lungs, lobes and patterns by hand, with figures that follow. No network runs."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from lungcad_core.anatomy.names import AIRWAY, LOBES, SIDE_OF_LOBE
from lungcad_core.errors import LungCADError
from lungcad_core.ild.mapping import REPAINTED_NOTE, PatternMap
from lungcad_core.ild.region_statistics import THIRDS, RegionCounter
from lungcad_core.imaging.boxes import Box, find_bounding_box
from lungcad_core.imaging.checks.orientation import orient_by_anatomy
from lungcad_core.imaging.hounsfield import PADDING_BELOW_HU
from lungcad_core.imaging.label_arrays import copy_labels
from lungcad_core.imaging.scan import Scan
from lungcad_core.patterns import CONSOLIDATION, PATTERNS

EDITED_NOTE = "The lungs or lobes were corrected by hand."
MAX_BRUSH_RADIUS_MM = 100

type Patches = dict[str, np.ndarray]
"""The contents of one box of the editor's axial arrays, by array name."""


class MapEditor:
    """Edits its own copies of a map's arrays. Each edit recounts only the slices that it touches.

    `zones` holds the lobes or, without them, the sides. An edit returns the box of `scan.hu` that it changed, or None.
    """

    def __init__(self, scan: Scan, patterns: PatternMap) -> None:
        if patterns.labels.shape != scan.hu.shape:
            raise LungCADError("This pattern map is of another scan. Give the scan that it was made from.")
        if patterns.trees is None and patterns.anatomy.get("trees"):
            raise LungCADError("This map has lost its vessels and airways, which its figures need. Map again.")
        self._scan = orient_by_anatomy(scan)
        self._original = patterns
        self._has_lobes = patterns.lobes is not None
        self.labels = patterns.labels.copy()
        self.zones = patterns.zones.copy()
        self.trees = None if patterns.trees is None else patterns.trees.copy()
        self.repainted = np.zeros(scan.hu.shape, bool) if patterns.repainted is None else patterns.repainted.copy()
        arrays = {"zones": self.zones, "labels": self.labels, "trees": self.trees, "repainted": self.repainted}
        self._axial_arrays = {name: self._scan.to_axial(array) for name, array in arrays.items() if array is not None}
        self._counter = RegionCounter(self._scan, self.labels, self.zones, self.trees)
        self._history: list[tuple[Box, Patches]] = []

    @property
    def can_undo(self) -> bool:
        return bool(self._history)

    def paint(self, points_lps: ArrayLike, radius_mm: float, lobe: str | None = None) -> Box | None:
        """Sweep a ball along the polyline `points_lps`.

        The lung that it touches becomes "not lung" or, given a `lobe`, part of that lobe if it is on the same side.
        """
        if lobe is not None and not (self._has_lobes and lobe in LOBES):
            raise LungCADError(f"This map has no lobe {lobe!r}. A map of whole lungs has {', '.join(LOBES)}.")
        box, stroke = _rasterize_stroke(self._scan.axial, points_lps, radius_mm)
        zones = self._axial_arrays["zones"][box]
        zone_value = 0
        if lobe is not None:
            zone_value = LOBES.index(lobe) + 1
            stroke &= np.take(SIDE_OF_LOBE, zones) == SIDE_OF_LOBE[zone_value]
        return self._edit_zones(box, np.where(stroke, np.uint8(zone_value), zones))

    def paint_pattern(self, points_lps: ArrayLike, radius_mm: float, pattern: str) -> Box | None:
        """Sweep a ball along the polyline `points_lps`, and give the parenchyma that it touches this `pattern`.

        Traced vessels and airways keep no pattern. Only consolidation also takes dense lung that the map left out.
        """
        if pattern not in PATTERNS:
            raise LungCADError(f"There is no pattern {pattern!r}. Choose from: {', '.join(PATTERNS)}.")
        label_value = PATTERNS.index(pattern) + 1
        box, stroke = _rasterize_stroke(self._scan.axial, points_lps, radius_mm)
        current = {name: array[box] for name, array in self._axial_arrays.items()}
        if label_value == CONSOLIDATION:
            stroke &= (current["zones"] > 0) & (current.get("trees", 0) == 0)
            stroke &= self._scan.axial.hu[box] > PADDING_BELOW_HU
        else:
            stroke &= current["labels"] > 0
        stroke &= current["labels"] != label_value
        if not stroke.any():
            return None
        labels = np.where(stroke, np.uint8(label_value), current["labels"])
        return self._commit(box, {"labels": labels, "repainted": current["repainted"] | stroke})

    def set_zones(self, zones: np.ndarray) -> Box | None:
        """Take an edited copy of `zones`. It may remove lung and move boundaries, but new lung needs a new map."""
        max_zone = len(LOBES) if self._has_lobes else 2
        is_valid = zones.shape == self.zones.shape and zones.dtype.kind in "iu"
        if not (is_valid and zones.min() >= 0 and zones.max() <= max_zone):
            raise LungCADError(
                f"Give the edited lungs or lobes as an array like scan.hu of the numbers 0 to {max_zone}."
            )
        changed = self._scan.to_axial(zones != self.zones)
        if not changed.any():
            return None
        box = find_bounding_box(changed)
        if (changed[box] & (self._axial_arrays["zones"][box] == 0)).any():
            raise LungCADError("Lung was added, whose pattern is not known. Map again with these lungs or lobes.")
        return self._edit_zones(box, self._scan.to_axial(zones)[box])

    def undo(self) -> Box | None:
        if not self._history:
            return None
        return self._write_patches(*self._history.pop())

    def result(self, copy: bool = True) -> PatternMap:
        """Return the map as it now is. Without `copy` it is quicker, and its arrays change with the next edit."""
        if not self._history:
            return self._original

        def export_array(array: np.ndarray) -> np.ndarray:
            return np.array(array) if copy else array

        original = self._original
        zones = export_array(self.zones)
        notes = list(original.notes)
        anatomy = original.anatomy
        if any("zones" in patches for _, patches in self._history):
            notes.append(EDITED_NOTE)
            anatomy = anatomy | {"edited": True}
        is_repainted = any("zones" not in patches for _, patches in self._history)
        if is_repainted:
            notes.append(REPAINTED_NOTE)
        return replace(
            original,
            labels=export_array(self.labels),
            lungs=convert_lobes_to_lungs(zones) if self._has_lobes else zones,
            lobes=zones if self._has_lobes else None,
            trees=None if self.trees is None else export_array(self.trees),
            repainted=export_array(self.repainted) if is_repainted or original.repainted is not None else None,
            regions=self._counter.compute_regions(self._has_lobes, any(third in original.regions for third in THIRDS)),
            notes=tuple(dict.fromkeys(notes)),
            anatomy=anatomy,
            excluded_lesions=None,
        )

    def _edit_zones(self, box: Box, zones: np.ndarray) -> Box | None:
        current = {name: array[box] for name, array in self._axial_arrays.items()}
        if np.array_equal(zones, current["zones"]):
            return None
        lung = zones > 0
        patches = {"zones": zones, "labels": current["labels"] * lung, "repainted": current["repainted"] & lung}
        if "trees" in current:
            patches["trees"] = current["trees"] * (lung | (current["trees"] == AIRWAY))
        return self._commit(box, patches)

    def _commit(self, box: Box, patches: Patches) -> Box:
        """Write `patches` as one undo step."""
        previous = {name: self._axial_arrays[name][box].copy() for name in patches}
        changed_box = self._write_patches(box, patches)
        if not self._counter.has_parenchyma:
            self._write_patches(box, previous)
            raise LungCADError("This would leave no lung to measure. Take less away.")
        self._history.append((box, previous))
        return changed_box

    def _write_patches(self, box: Box, patches: Patches) -> Box:
        with self._counter.track_changes(box[0]):
            for name, patch in patches.items():
                self._axial_arrays[name][box] = patch
        return self._scan.convert_axial_box(box)


def edit_map(scan: Scan, patterns: PatternMap, zones: np.ndarray) -> PatternMap:
    """Return the map with `zones`, an edited copy of its own. For many edits, keep a `MapEditor`."""
    editor = MapEditor(scan, patterns)
    editor.set_zones(zones)
    return editor.result(copy=False)


def convert_lobes_to_lungs(lobes: np.ndarray) -> np.ndarray:
    """Return the lungs that these lobes make up."""
    return copy_labels(lobes, lambda rows: (rows > 0).view(np.uint8) + (rows >= SIDE_OF_LOBE.index(2)))


def _rasterize_stroke(axial: Scan, points_lps: ArrayLike, radius_mm: float) -> tuple[Box, np.ndarray]:
    """Return the voxels within `radius_mm` of the polyline `points_lps`, as a box and a mask of it."""
    points = np.asarray(points_lps, float)
    has_valid_points = points.size and points.shape[-1:] == (3,) and np.isfinite(points).all()
    if not (has_valid_points and 0 < radius_mm <= MAX_BRUSH_RADIUS_MM):
        raise LungCADError(
            f"A stroke needs points of three numbers, L, P and S, and a radius of up to {MAX_BRUSH_RADIUS_MM} mm."
        )
    points = points.reshape(-1, 3)
    arc_lengths_mm = np.concatenate([[0], np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum()])
    samples_mm = np.linspace(0, arc_lengths_mm[-1], int(3 * arc_lengths_mm[-1] / radius_mm) + 2)
    indices = axial.index_at(np.column_stack([np.interp(samples_mm, arc_lengths_mm, axis) for axis in points.T]))
    overshoot = indices[:, 0] - indices[:, 0].clip(0, len(axial.hu) - 1)
    # Each ball is centred on a slice, so that a small one never falls between two.
    nearest_slices = np.rint(indices[:, 0] - overshoot).astype(int)
    heights_mm = axial.positions_mm[nearest_slices] + np.rint(overshoot) * axial.slice_widths_mm[nearest_slices]
    centres_mm = np.column_stack([heights_mm, indices[:, 1:] * axial.pixel_mm])

    def find_box(axes_mm: list[np.ndarray], low_mm: np.ndarray, high_mm: np.ndarray) -> Box:
        slices, rows, columns = (
            slice(int(axis.searchsorted(low - radius_mm)), int(axis.searchsorted(high + radius_mm, "right")))
            for axis, low, high in zip(axes_mm, low_mm, high_mm, strict=True)
        )
        return slices, rows, columns

    in_plane_axes_mm = (np.arange(size) * mm for size, mm in zip(axial.hu.shape[1:], axial.pixel_mm, strict=True))
    axes_mm = [axial.positions_mm, *in_plane_axes_mm]
    box = find_box(axes_mm, centres_mm.min(0), centres_mm.max(0))
    axes_mm = [axis[span] for axis, span in zip(axes_mm, box, strict=True)]
    stroke = np.zeros([len(axis) for axis in axes_mm], bool)
    for centre_mm in centres_mm:
        ball_box = find_box(axes_mm, centre_mm, centre_mm)
        offsets_mm = (axis[span] - centre for axis, span, centre in zip(axes_mm, ball_box, centre_mm, strict=True))
        stroke[ball_box] |= sum(offset**2 for offset in np.ix_(*offsets_mm)) <= radius_mm**2
    return box, stroke
