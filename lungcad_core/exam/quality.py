"""The checks of a prior's image. docs/quality.md lists the flags."""

import numpy as np

from lungcad_core.errors import LungCADError
from lungcad_core.imaging.checks.quality import check_picture
from lungcad_core.imaging.description import Flag
from lungcad_core.imaging.scan import Scan


def check_prior_image(scan: Scan, prior: Scan) -> tuple[Flag, ...]:
    """The prior's quality flags. Both scans are oriented. Raises where the comparison would be wrong."""
    if not np.array_equal(prior.lps_to_anatomy, scan.lps_to_anatomy):
        raise LungCADError(
            "The header of the scan or of its prior has the wrong orientation, so the two cannot be aligned. "
            "Analyse each by itself, or export that one again."
        )
    try:
        flags = check_picture(prior)
    except LungCADError as error:
        raise LungCADError(f"The prior: {error.message}", error.path, error.detail) from error
    return tuple(Flag(f"prior_{flag.code}", f"On the prior: {flag.message}") for flag in flags)
