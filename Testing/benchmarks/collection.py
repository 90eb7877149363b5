"""Time a collection of 20,000 ROIs, each labelled by two readers. Run it with LungCAD installed."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import lungcad_core as lc
from lungcad_core.anatomy.names import LOBES
from lungcad_core.annotation.placement import RoiCropper
from lungcad_core.annotation.queues import LabelQueue
from lungcad_core.patterns import PATTERNS

SCAN_COUNT = 4000


def build_collection(path: Path, scan: lc.Scan) -> None:
    rng = np.random.default_rng(0)
    placement = RoiCropper(scan).create_placement((45, 45, 0), "")
    with lc.RoiCollection.open(path, create=True) as collection, collection.transaction():
        for number in range(SCAN_COUNT):
            for plane, lobe in enumerate(LOBES):
                roi_id = collection.add_placement(
                    replace(placement, scan=f"{number:032x}", corner=(plane, 0, 0), lobe=lobe)
                )
                true_index = rng.integers(6)
                for reader in "AB":
                    collection.label(roi_id, reader, PATTERNS[true_index if rng.random() < 0.9 else rng.integers(6)])


def print_median_time(name: str, action: Callable[[], Any], repeats: int = 5) -> None:
    times = []
    for _ in range(repeats):
        wall_time = time.perf_counter()
        cpu_time = time.process_time()
        action()
        times.append((time.perf_counter() - wall_time, time.process_time() - cpu_time))
    wall_time, cpu_time = (1000 * statistics.median(column) for column in zip(*times, strict=True))
    print(f"{name:46}{wall_time:8.1f} ms{cpu_time:8.1f} ms of CPU")


def main() -> None:
    scan = lc.Scan.from_array(np.random.default_rng(0).normal(-850, 30, (128, 128)), (0.7, 0.7, 1))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "large.lungcad")
        build_collection(path, scan)
        print(f"{SCAN_COUNT * len(LOBES):,} ROIs, {path.stat().st_size / 1e6:.0f} MB")

        def run_after_opening(action: Callable[[lc.RoiCollection], Any]) -> None:
            with lc.RoiCollection.open(path) as collection:
                action(collection)

        print_median_time(
            "Open, and find placement scan's ROIs", lambda: run_after_opening(lambda collection: collection.rois(scan))
        )
        print_median_time("Open, and list all ROIs", lambda: run_after_opening(lambda collection: collection.rois()))
        print_median_time(
            "Open, and work out every consensus", lambda: run_after_opening(lambda collection: collection.consensus())
        )
        with lc.RoiCollection.open(path) as collection:
            queue = LabelQueue(collection, "C")
            print_median_time("Agreement", collection.agreement)
            print_median_time(
                "Label, commit and fetch the next ROI",
                lambda: (queue.submit_answer("normal"), collection.context(queue.current)),
                200,
            )
            print_median_time("Undo", queue.undo_answer)
            lobes = iter(LOBES)
            print_median_time(
                "Add an ROI, and count by pattern",
                lambda: (collection.add(scan, (45, 45, 0), next(lobes)), collection.counts()),
            )
            print_median_time("Read the training set", collection.training_set, 1)


if __name__ == "__main__":
    main()
