"""The part of `ExamSession` that holds the pattern map, its edits and its change since the prior."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from lungcad_core.anatomy.inspection import Inspection, Mask
from lungcad_core.errors import LungCADError
from lungcad_core.exam.session_base import UndoStep
from lungcad_core.exam.session_prior import PriorSession
from lungcad_core.imaging.boxes import Box
from lungcad_core.progress import Progress, ignore_progress, scale_progress

if TYPE_CHECKING:
    from lungcad_core.ild.change import PatternChange
    from lungcad_core.ild.editing import MapEditor
    from lungcad_core.ild.mapping import PatternMap


class PatternSession(PriorSession):
    _editor: MapEditor | None = None

    @property
    def is_map_edited(self) -> bool:
        return bool(self.patterns and self.patterns.anatomy.get("edited"))

    def set_masks(self, lung_mask: Mask | None = None, lobes: Mask | None = None) -> None:
        """Use the user's lungs or lobes or, with neither, LungCAD's. A change discards the anatomy and the map."""
        uses_user_masks = self.anatomy is not None and "user" in self.anatomy.sources.values()
        self._masks = (lung_mask, lobes)
        if uses_user_masks or lung_mask is not None or lobes is not None:
            self.inspection = None
            self.set_patterns(None)

    def set_patterns(self, patterns: PatternMap | None, change: PatternChange | None = None) -> None:
        """Use a finished map, as from a scene or another process. This clears the map's undo history."""
        self.patterns = patterns
        self.pattern_change = change
        self._editor = None
        self._clear_history("map")
        self._assign_lobes()

    def prepare_map_editor(self) -> MapEditor:
        """Copy the map's arrays for editing. The first edit does so otherwise."""
        from lungcad_core.ild.editing import MapEditor

        if self._editor is None:
            self._editor = MapEditor(self.scan, self._require_patterns())
        return self._editor

    def paint_map(self, points_lps: ArrayLike, radius_mm: float, lobe: str | None = None) -> Box | None:
        """Remove the lung along a stroke, or assign it to `lobe`. Returns the changed box of `scan.hu`, if any."""
        return self._edit_map(lambda editor: editor.paint(points_lps, radius_mm, lobe))

    def paint_pattern(self, points_lps: ArrayLike, radius_mm: float, pattern: str) -> Box | None:
        """Give the lung along a stroke this pattern. Returns the changed box of `scan.hu`, if any."""
        return self._edit_map(lambda editor: editor.paint_pattern(points_lps, radius_mm, pattern))

    def set_map_zones(self, zones: np.ndarray) -> Box | None:
        """Use an edited copy of `patterns.zones`. Returns the changed box of `scan.hu`, if any."""
        return self._edit_map(lambda editor: editor.set_zones(zones))

    def compare_patterns(self, insist: bool = False, progress: Progress = ignore_progress) -> None:
        """Map the prior, and compare the two maps by region. Raises DoubtfulPriorError unless `insist`."""
        from lungcad_core.ild.change import compare_maps
        from lungcad_core.ild.lesion_exclusion import exclude_lesions
        from lungcad_core.ild.mapping import map_inspected

        patterns = self._require_patterns()
        if patterns.model["version"] != self.models.pattern.card.create_stamp()["version"]:
            raise LungCADError("This map was made by another model than the selected one. Map again, then compare.")
        if insist:
            self._apply_result(lambda state: state.with_prior(insisted=True))
        self.register_prior(scale_progress(progress, 0, 0.2))
        prior, prior_state = self._require_prior()
        if self._prior_patterns is None or self._prior_patterns.model != patterns.model:
            inspection = self._inspect_prior(scale_progress(progress, 0.2, 0.5))
            self._prior_patterns = map_inspected(inspection, self.models.pattern, scale_progress(progress, 0.5, 1))
        prior_patterns = self._prior_patterns
        patterns = self._exclude_lesions() or patterns
        if patterns.excluded_lesions is not None:
            nodules = [trace.prior for trace in prior_state.active_traces or ()]
            nodules += [item.match.prior for item in self.state.listed_records if item.match and item.match.prior]
            prior_patterns = exclude_lesions(prior, prior_patterns, [(item.box, item.mask) for item in nodules])
        self.pattern_change = compare_maps(patterns, prior_patterns, prior_state.interval, prior_state.insisted)

    def _compute_patterns(self, progress: Progress) -> None:
        from lungcad_core.ild.mapping import map_inspected

        model = self.models.pattern
        anatomy_fraction = 0.0 if self.inspection else 0.4
        inspection = self._apply_map_edits(self.inspect_scan(scale_progress(progress, 0, anatomy_fraction)))
        self.set_patterns(
            map_inspected(inspection, model, scale_progress(progress, anatomy_fraction, 1), self.patterns)
        )

    def _apply_map_edits(self, inspection: Inspection) -> Inspection:
        """The inspection with the reader's corrected lungs and lobes, so that mapping again preserves them."""
        if not (self.patterns and self.is_map_edited and inspection.anatomy):
            return inspection
        anatomy = replace(
            inspection.anatomy,
            lungs=self.patterns.lungs,
            lobes=self.patterns.lobes,
            trees=self.patterns.trees,
            sources=inspection.anatomy.sources | {"edited": True},
        )
        return replace(inspection, anatomy=anatomy)

    def _edit_map(self, apply_edit: Callable[[MapEditor], Box | None]) -> Box | None:
        editor = self.prepare_map_editor()
        box = apply_edit(editor)
        if box is not None:
            self._history.append(UndoStep(None, self.pattern_change))
            self._read_editor(editor)
        return box

    def _undo_map_edit(self, step: UndoStep) -> Box | None:
        editor = self.prepare_map_editor()
        box = editor.undo()
        self._read_editor(editor)
        self.pattern_change = step.pattern_change if self.prior else None
        return box

    def _read_editor(self, editor: MapEditor) -> None:
        # A brush stroke has no time to copy the arrays, so an interactive session's earlier exams share them.
        self.patterns = editor.result(copy=not self.interactive)
        self.pattern_change = None
        self._assign_lobes()

    def _require_patterns(self) -> PatternMap:
        if self.patterns is None:
            raise LungCADError("There is no pattern map yet. Map the patterns first.")
        return self.patterns
