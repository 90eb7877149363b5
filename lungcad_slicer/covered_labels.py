"""The pattern labels under nodules and masses. The overlay omits them, so the map's record stores them as text."""

import base64
import json
import zlib
from collections.abc import Sequence

import numpy as np

from lungcad_core.imaging.boxes import Box

Lesions = Sequence[tuple[Box, np.ndarray]]
"""As `PatternMap.excluded_lesions`."""


def encodeCoveredLabels(labels: np.ndarray, lesions: Lesions) -> str:
    """Return JSON with the values of `labels` in each lesion, or an empty string if there is no lesion."""
    entries = [
        {
            "box": [(int(span.start), int(span.stop)) for span in box],
            "labels": base64.b64encode(zlib.compress((labels[box] * mask).tobytes(), 1)).decode(),
        }
        for box, mask in lesions
    ]
    return json.dumps(entries) if entries else ""


def listCoveredBoxes(encoded: str) -> list[Box]:
    boxes = (entry["box"] for entry in json.loads(encoded or "[]"))
    return [(slice(*slices), slice(*rows), slice(*columns)) for slices, rows, columns in boxes]


def restoreCoveredLabels(labels: np.ndarray, encoded: str) -> None:
    """Write the encoded values into `labels` where that is 0, so that an edit inside a lesion is still detected."""
    for box, entry in zip(listCoveredBoxes(encoded), json.loads(encoded or "[]"), strict=True):
        covered = np.frombuffer(zlib.decompress(base64.b64decode(entry["labels"])), np.uint8)
        np.copyto(labels[box], covered.reshape(labels[box].shape), where=labels[box] == 0)
