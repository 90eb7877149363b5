"""The demo scan's reference lobes, on which both anatomy models are scored."""

import numpy as np

from lungcad_core.imaging.reading import load_scan
from lungcad_core.imaging.scan import Scan
from lungcad_core.imaging.volume_files.images import read_volume
from lungcad_core.imaging.volume_files.segmentations import resample_labels
from lungcad_core.samples import demo_scan_path, fetch_demo_lobes

TOTAL_SEGMENTATOR_LABELS = [12, 13, 14, 10, 11]


def load_demo_lobes() -> tuple[Scan, np.ndarray]:
    """Return the demo scan, and TotalSegmentator's automatic lobes with our label values."""
    scan = load_scan(demo_scan_path())
    mask = read_volume(fetch_demo_lobes())
    lookup = np.zeros(256, np.uint8)
    lookup[TOTAL_SEGMENTATOR_LABELS] = range(1, 6)
    return scan, resample_labels(lookup[mask.values.astype(np.uint8)], mask.ijk_to_lps, scan)
