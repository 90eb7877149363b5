"""The rules that label real lung for the starter model's recipe."""

import numpy as np
import pytest

from lungcad_core import patterns
from lungcad_core.training.patterns.real_labels import label_parenchyma


@pytest.mark.parametrize(("interior_hu", "expected"), [(-980, patterns.EMPHYSEMA), (-870, patterns.NORMAL)])
def test_the_periphery_takes_the_label_of_the_lung_inside_it(interior_hu, expected):
    depth_mm = 50 - np.linalg.norm(np.indices((128, 128)) - 64, axis=0)[None]
    hu = np.select([depth_mm > 9, depth_mm > 0], [interior_hu, -870], 40)
    labels = label_parenchyma(hu, depth_mm > 0, pixel_mm=1, is_reviewed=True)
    assert np.mean(labels[(depth_mm > 1) & (depth_mm < 4)] == expected) > 0.95
