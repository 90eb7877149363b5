"""The chart of pattern by lobe, measured as a picture."""

import io

import numpy as np
import pytest
from PIL import Image

from lungcad_core.patterns import COLOURS, PATTERNS
from lungcad_core.reporting.lobe_chart import render_lobe_chart


def create_region(**percent):
    return {"percent": dict.fromkeys(PATTERNS, 0) | {"normal": 100 - sum(percent.values())} | percent}


def measure_bars(regions, pattern):
    """The lengths of a pattern's bars, from the top, without its swatch in the legend."""
    pixels = np.asarray(Image.open(io.BytesIO(render_lobe_chart({"regions": regions}))))
    lengths = (pixels == np.rint(255 * np.array(COLOURS[pattern]))).all(2).sum(1)
    return lengths[1:][(lengths[1:] > 0) & (lengths[:-1] == 0)][:-1]


@pytest.mark.parametrize(("first", "second"), [("RUL", "LLL"), ("right", "left")])
def test_bars_are_in_proportion_to_the_shares(first, second):
    regions = {
        second: create_region(reticular=60, honeycombing=40),
        first: create_region(reticular=15),
        "lungs": create_region(reticular=9),
    }
    (short, long) = measure_bars(regions, "reticular")
    (cysts,) = measure_bars(regions, "honeycombing")
    assert (short / long, cysts / long) == pytest.approx((15 / 60, 40 / 60), abs=0.01)


def test_sides_are_left_out_where_there_are_lobes():
    assert (
        len(
            measure_bars(
                {name: create_region(emphysema=5) for name in ("right", "left", "RUL", "RML", "LUL")}, "emphysema"
            )
        )
        == 3
    )
