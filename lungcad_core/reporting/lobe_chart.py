"""The chart of pattern by lobe, for the report and the panel."""

import io
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from lungcad_core.anatomy.names import LOBES, SIDES
from lungcad_core.patterns import COLOURS, PATTERNS, format_title

ABNORMAL = PATTERNS[1:]
WIDTH = 840
ROW_HEIGHT = 46
BAR_HEIGHT = 32
SIDE_GAP = 14
LEFT = 96
RIGHT = 740
TOP = 58
TEXT_COLOUR = "#1c2530"
MUTED_COLOUR = "#55616e"
GRID_COLOUR = "#dde2e8"
SCALES_PERCENT = (10, 25, 50, 100)
"""The axis ends at the smallest of these that contains the longest bar. The minimum keeps a trace amount small."""


def render_lobe_chart(patterns: dict[str, Any]) -> bytes:
    """A stacked bar of the abnormal patterns for each lobe of `PatternMap.to_dict()`, or each side if it has no lobes.

    The picture is 840 pixels wide, on white, and legible at half that size.
    """
    regions = patterns["regions"]
    names = [name for name in LOBES if name in regions] or [name for name in SIDES if name in regions]
    percentages = {name: [regions[name]["percent"][pattern] for pattern in ABNORMAL] for name in names}
    axis_max = next(scale for scale in SCALES_PERCENT if scale >= max(map(sum, percentages.values())) - 1e-6)
    tops = [TOP + ROW_HEIGHT * row + SIDE_GAP * (name[0] in "Ll") for row, name in enumerate(names)]
    bottom = tops[-1] + ROW_HEIGHT

    image = Image.new("RGB", (WIDTH, bottom + 122), "white")
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(26)
    small_font = ImageFont.load_default(22)
    draw.text(
        (14, 12), f"Abnormal lung, in percent of each {'lobe' if names[0] in LOBES else 'lung'}", TEXT_COLOUR, font
    )
    for tick in range(6):
        x = LEFT + (RIGHT - LEFT) * tick / 5
        draw.line((x, TOP - 6, x, bottom), GRID_COLOUR, 2)
        draw.text((x, bottom + 6), f"{axis_max * tick // 5}%", MUTED_COLOUR, small_font, "mt")
    for top, (name, lobe_percentages) in zip(tops, percentages.items(), strict=True):
        draw.text((14, top + BAR_HEIGHT / 2), name if name in LOBES else name.capitalize(), TEXT_COLOUR, font, "lm")
        x = float(LEFT)
        for pattern, percent in zip(ABNORMAL, lobe_percentages, strict=True):
            start = round(x)
            x = x + (RIGHT - LEFT) * percent / axis_max
            if round(x) > start:
                draw.rectangle((start, top, round(x) - 1, top + BAR_HEIGHT - 1), _get_rgb(pattern))
        draw.text((x + 10, top + BAR_HEIGHT / 2), f"{sum(lobe_percentages):.1f}%", TEXT_COLOUR, small_font, "lm")
    for index, pattern in enumerate(ABNORMAL):
        x = LEFT + 230 * (index % 3)
        y = bottom + 60 + 34 * (index // 3)
        draw.rectangle((x, y - 10, x + 20, y + 10), _get_rgb(pattern))
        draw.text((x + 30, y), format_title(pattern), TEXT_COLOUR, small_font, "lm")
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=3)
    return content.getvalue()


def _get_rgb(pattern: str) -> tuple[int, ...]:
    return tuple(round(255 * value) for value in COLOURS[pattern])
