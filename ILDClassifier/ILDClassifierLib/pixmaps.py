"""The panel's images: the magnified ROI, its locator, colour swatches and bars."""

import io
from typing import Any

import numpy as np
import qt
from PIL import Image, ImageDraw

from lungcad_core.annotation.surroundings import Surroundings
from lungcad_core.ild.rois import CONTEXT_SIZE, ROI_SIZE
from lungcad_core.patterns import COLOURS
from lungcad_core.reporting.lobe_chart import render_lobe_chart

from .roi_markups import DEFAULT_COLOUR

MAGNIFIED_SCAN_PIXELS = 52
MAGNIFIED_SCREEN_PIXELS = 208
LOCATOR_SCREEN_PIXELS = 120
CHART_SCREEN_PIXELS = 356
GREY = (0.6, 0.6, 0.6)
Window = tuple[float, float]
"""Width and level, in HU."""


def renderRoi(context: np.ndarray, pixelMm: tuple[float, float], window: Window, isRoiSlice: bool) -> Any:
    """Magnify the ROI with its aspect ratio preserved. The frame lies outside it, and is grey on other slices."""
    size = np.round(MAGNIFIED_SCREEN_PIXELS * np.divide(pixelMm[::-1], max(pixelMm))).astype(int)
    margin = (CONTEXT_SIZE - MAGNIFIED_SCAN_PIXELS) // 2
    box = (margin, margin, CONTEXT_SIZE - margin, CONTEXT_SIZE - margin)
    image = _applyWindow(context, window).resize(tuple(size.tolist()), Image.Resampling.BICUBIC, box)
    halfRoiSize = size * ROI_SIZE / MAGNIFIED_SCAN_PIXELS / 2
    colour = _convertColour(DEFAULT_COLOUR if isRoiSlice else GREY)
    ImageDraw.Draw(image).rectangle([*(size / 2 - halfRoiSize - 1), *(size / 2 + halfRoiSize)], outline=colour)
    return _createPixmap(image)


def renderLocator(surroundings: Surroundings, window: Window) -> Any:
    image = _applyWindow(surroundings.locator, window).resize((LOCATOR_SCREEN_PIXELS, LOCATOR_SCREEN_PIXELS))
    box = (surroundings.locator_box * image.width).tolist()
    ImageDraw.Draw(image).rectangle(box, outline=_convertColour(DEFAULT_COLOUR))
    return _createPixmap(image)


def renderLobeChart(facts: dict[str, Any]) -> Any:
    """Return the report's chart, at the panel's width."""
    image = Image.open(io.BytesIO(render_lobe_chart(facts)))
    image.thumbnail((CHART_SCREEN_PIXELS, CHART_SCREEN_PIXELS), Image.Resampling.LANCZOS)
    return _createPixmap(image)


def renderSwatch(pattern: str) -> Any:
    return qt.QIcon(_createPixmap(Image.new("RGB", (10, 10), _convertColour(COLOURS.get(pattern, GREY)))))


def renderBar(pattern: str, fraction: float) -> Any:
    image = Image.new("RGBA", (150, 12), (128, 128, 128, 40))
    image.paste((*_convertColour(COLOURS.get(pattern, GREY)), 255), (0, 0, round(fraction * image.width), image.height))
    return _createPixmap(image)


def _applyWindow(hu: np.ndarray, window: Window) -> Image.Image:
    width, level = window
    grey = np.interp(hu, (level - width / 2, level + width / 2), (0, 255)).round().astype(np.uint8)
    return Image.fromarray(grey).convert("RGB")


def _convertColour(colour: tuple[float, ...]) -> tuple[int, ...]:
    return tuple(round(255 * channel) for channel in colour)


def _createPixmap(image: Image.Image) -> Any:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=0)
    pixmap = qt.QPixmap()
    pixmap.loadFromData(qt.QByteArray(buffer.getvalue()))
    return pixmap
