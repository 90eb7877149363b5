"""Segmentation from a click: on one slice, then propagated to its neighbours. Scans are axial."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from scipy.special import expit
from torch import nn

from lungcad_core.imaging.morphology import keep_largest_component
from lungcad_core.imaging.resampling.windows import Window
from lungcad_core.imaging.scan import Scan
from lungcad_core.nodule.dense_lung import LungSegmenter, find_dense_lung_on_slice
from lungcad_core.nodule.model import Voxel
from lungcad_core.nodule.segmentation.outline import Outline
from lungcad_core.nodule.slices.anatomy_filter import ORGAN_FROM_MM, is_lesion
from lungcad_core.nodule.slices.networks import (
    CLICK_SIZE,
    CLICK_STEPS_MM,
    STACK_SIZE,
    build_click_input,
    build_stack_input,
    choose_scale,
    get_nodule_logit,
    measure_extent_mm,
    measure_width_mm,
    predict_ensemble,
)

MIN_CONFIDENCE = 0.5
MIN_INITIAL_CONFIDENCE = 0.02
CLICK_TOLERANCE_MM = 1.5
OUTSIDE_LOGIT = -20.0
MAX_ITERATION_COUNT = 6

type View = tuple[int, int, int, int]
"""The click network's window: slice, row, column, and an index into CLICK_STEPS_MM."""


@dataclass(frozen=True)
class SliceSegmenter:
    """The first member finds the nodule's centre; the whole ensemble then segments from there."""

    click_networks: Sequence[nn.Module]
    stack_networks: Sequence[nn.Module]
    segment_lungs: LungSegmenter

    @torch.inference_mode()
    def segment_click(self, scan: Scan, voxel: Voxel) -> Outline | None:
        if nodule := self._segment_nodule(scan, voxel):
            return nodule
        mass = find_dense_lung_on_slice(scan, voxel, self.segment_lungs)
        if mass is None:
            return None
        return self._propagate_section(scan, Outline.around(mass[None], (voxel[0], 0, 0)), is_final=True)

    def _segment_nodule(self, scan: Scan, voxel: Voxel) -> Outline | None:
        clicked = self._segment_at_best_scale(scan, voxel)
        if clicked is None:
            return None
        if measure_extent_mm(scan, clicked) >= ORGAN_FROM_MM:
            draft = self._propagate_section(scan, clicked, is_final=False)
            if not is_lesion(scan, draft, self.click_networks[:1], self.segment_lungs):
                return None

        def move_view(view: View) -> View:
            section = self._segment_view(scan, view, is_final=False)
            return _compute_view(scan, self._propagate_section(scan, section, is_final=False)) if section else view

        # If centring leads to a neighbouring nodule, the clicked slice decides.
        clicked_view = _compute_view(scan, clicked)
        for view in dict.fromkeys([_find_fixed_point(move_view, clicked_view), clicked_view]):
            section = self._segment_view(scan, view, is_final=True)
            if section and (section.confidence or 0) > MIN_CONFIDENCE:
                outline = self._propagate_section(scan, section, is_final=True)
                tolerance_mm = CLICK_TOLERANCE_MM
                if (clicked.confidence or 0) > MIN_CONFIDENCE:
                    tolerance_mm += min(0.4 * measure_width_mm(scan, outline), 4)
                if _compute_distance_mm(scan, outline, voxel) <= tolerance_mm:
                    return outline if is_lesion(scan, outline, self.click_networks[:2], self.segment_lungs) else None
        return None

    def _segment_at_best_scale(self, scan: Scan, voxel: Voxel) -> Outline | None:
        windows = [Window(voxel[1:], scan.pixel_mm, step_mm, CLICK_SIZE) for step_mm in CLICK_STEPS_MM]
        hu = scan.hu[voxel[0]][None]
        images = torch.stack([build_click_input(window.sample(hu)[0], window.step_mm) for window in windows])
        output = predict_ensemble(self.click_networks[:2], images)
        confidences = expit(get_nodule_logit(output).numpy())
        # Where both are confident, a mass takes precedence over a bright spot inside it.
        for scale in sorted(range(len(windows)), key=lambda scale: (min(confidences[scale], 0.9), scale), reverse=True):
            if confidences[scale] < MIN_INITIAL_CONFIDENCE:
                break
            window = windows[scale]
            section = _select_central_component(scan, voxel[0], window, output[scale, 0].numpy(), confidences[scale])
            if section and (scale == 0 or measure_extent_mm(scan, section) > 0.18 * window.step_mm * window.size):
                return section
        return None

    def _segment_view(self, scan: Scan, view: View, is_final: bool) -> Outline | None:
        slice_index, row, column, scale = view
        window = Window((row, column), scan.pixel_mm, CLICK_STEPS_MM[scale], CLICK_SIZE)
        image = build_click_input(window.sample(scan.hu[slice_index][None])[0], window.step_mm)
        networks = self.click_networks if is_final else self.click_networks[:1]
        output = predict_ensemble(networks, image[None], max(2, 4 // len(networks)) if is_final else 1)
        confidence = expit(get_nodule_logit(output).item())
        return _select_central_component(scan, slice_index, window, output[0, 0].numpy(), confidence)

    def _propagate_section(self, scan: Scan, section: Outline, is_final: bool) -> Outline:
        """Return `section` with the slices above and below, as far as the nodule continues."""
        start = section.box[0].start
        width_mm = max(measure_width_mm(scan, section), 2)
        slices = _select_slices(scan, start, 0.9 * width_mm + 3, width_mm / (10 if is_final else 5))
        if len(slices) == 1:
            return section
        _, row, column = section.voxels.mean(0)
        step_mm = max(0.55, 1.9 * max(width_mm, 0.7 * measure_extent_mm(scan, section)) / STACK_SIZE)
        window = Window((row, column), scan.pixel_mm, step_mm, STACK_SIZE)
        rows, columns = window.box(scan.hu.shape)
        section_mask = section.crop_to((section.box[0], slice(0, scan.hu.shape[1]), slice(0, scan.hu.shape[2])))
        window_mask = (window.sample(section_mask, "bilinear")[0] > 0.5).float()
        hu = torch.cat([window.sample(scan.hu[index][None]) for index in slices])
        centre = slices.index(start)
        images = [
            build_stack_input(
                hu[index], hu[index - int(np.sign(offset))], hu[centre], window_mask, abs(offset), width_mm
            )
            for index, offset in enumerate(scan.positions_mm[slices] - scan.positions_mm[start])
        ]
        logits = predict_ensemble(self.stack_networks[: 3 if is_final else 1], torch.stack(images))[:, 0].numpy()
        logits[centre] = 8 * window_mask.numpy() - 4
        span = _find_continuous_span((logits > 0).sum((1, 2)), centre)
        for excluded in (logits[: span.start], logits[span.stop :]):
            np.minimum(excluded, -1, out=excluded)
        span = slice(max(span.start - 1, 0), span.stop + 1)
        slices = slices[span]
        logits = window.spread(logits[span], (rows, columns), OUTSIDE_LOGIT)

        positions_mm = scan.positions_mm[slices[0] : slices[-1] + 1]
        indices = np.interp(positions_mm, scan.positions_mm[slices], range(len(slices)))
        lower = indices.astype(int)
        fraction = (indices % 1)[:, None, None]
        mask = logits[lower] * (1 - fraction) + logits[np.minimum(lower + 1, len(slices) - 1)] * fraction > 0
        seed = np.zeros_like(mask)
        seed[start - slices[0]] = mask[start - slices[0]] = section_mask[0, rows, columns]
        mask = keep_largest_component(mask, weights=seed) | seed
        return Outline.around(mask, (slices[0], rows.start, columns.start), section.confidence)


def _select_central_component(
    scan: Scan, slice_index: int, window: Window, logits: np.ndarray, confidence: float
) -> Outline | None:
    rows, columns = window.box(scan.hu.shape)
    mask = window.spread(logits[None], (rows, columns), OUTSIDE_LOGIT)[0] > 0
    components, count = ndimage.label(mask, np.ones((3, 3)))
    if not count:
        return None
    pixels = np.argwhere(mask)
    offsets = pixels + np.array([rows.start, columns.start]) - window.centre
    distances_mm = np.linalg.norm(offsets * scan.pixel_mm, axis=1)
    if distances_mm.min() > 5 * window.step_mm:
        return None
    component = components == components[tuple(pixels[distances_mm.argmin()])]
    return Outline.around(component[None], (slice_index, rows.start, columns.start), float(confidence))


def _compute_view(scan: Scan, outline: Outline) -> View:
    """Return the view at the centre of `outline`."""
    areas = outline.mask.sum((1, 2))
    central_slice = round(np.average(np.arange(len(areas)), weights=areas.astype(float) ** 3))
    pixels = np.argwhere(outline.mask[central_slice])
    row, column = pixels[np.linalg.norm(pixels - pixels.mean(0), axis=1).argmin()].tolist()
    slices, rows, columns = outline.box
    return slices.start + central_slice, rows.start + row, columns.start + column, choose_scale(scan, outline)


def _find_fixed_point(move_view: Callable[[View], View], view: View) -> View:
    """Of a cycle it returns the smallest view, wherever the cycle was entered."""
    visited: list[View] = []
    while view not in visited and len(visited) < MAX_ITERATION_COUNT:
        visited.append(view)
        view = move_view(view)
    return min(visited[visited.index(view) :]) if view in visited else view


def _select_slices(scan: Scan, start: int, radius_mm: float, step_mm: float) -> list[int]:
    """Return `start` and the slices within `radius_mm` on its side of any gap, thinned to about `step_mm` apart."""
    selected = [start]
    for direction in (-1, 1):
        index = previous = start
        while 0 <= index + direction < len(scan.hu) and not scan.gaps[min(index, index + direction)]:
            index += direction
            if abs(scan.positions_mm[index] - scan.positions_mm[start]) > radius_mm:
                break
            is_end = index in (0, len(scan.hu) - 1)
            if is_end or abs(scan.positions_mm[index] - scan.positions_mm[previous]) > 0.7 * step_mm:
                selected.append(index)
                previous = index
    return sorted(selected)


def _find_continuous_span(areas: np.ndarray, centre: int) -> slice:
    """Return the slices around `centre` up to an empty one, or to a narrowing beyond which the area grows again."""
    ends = []
    for direction in (-1, 1):
        index = centre
        max_area = areas[centre]
        while 0 <= index + direction < len(areas) and areas[index + direction]:
            if areas[index] < 0.6 * max_area and areas[index + direction] > 1.25 * areas[index] + 3:
                break
            index += direction
            max_area = max(max_area, areas[index])
        ends.append(index)
    return slice(ends[0], ends[1] + 1)


def _compute_distance_mm(scan: Scan, outline: Outline, voxel: Voxel) -> float:
    """The slice just beyond an end of the outline counts as touching it."""
    voxels = outline.voxels
    is_separated = np.abs(voxels[:, 0] - voxel[0]) > 1
    between_slices_mm = np.abs(scan.positions_mm[voxels[:, 0]] - scan.positions_mm[voxel[0]]) * is_separated
    in_plane_mm = np.linalg.norm((voxels[:, 1:] - voxel[1:]) * scan.pixel_mm, axis=1)
    return float(np.hypot(in_plane_mm, between_slices_mm).min())
