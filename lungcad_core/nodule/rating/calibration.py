"""From a rater's scores to a suspicion and its cut-offs."""

from typing import Any

import numpy as np
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from lungcad_core.errors import LungCADError

LOW_CUT_OFF_SENSITIVITY = 0.975
"""The fraction of suspicious nodules above the lower cut-off: 95%, with a margin for new patients."""
HIGH_FROM = 0.5


def fit_calibration(scores: np.ndarray, above_3: np.ndarray) -> dict[str, Any]:
    """Platt scaling and the two cut-offs, from held-out scores. A refused nodule has the score 0."""
    is_scored = scores > 0
    if len(set(above_3[is_scored])) < 2:
        raise LungCADError("The trained model finds too few nodules to be calibrated. Train longer, or add patients.")
    logits = logit(scores[is_scored].clip(1e-6, 1 - 1e-6))
    # Stretching the scores weakens the default penalty, whose keyword differs between versions of scikit-learn.
    fit = LogisticRegression().fit(10 * logits[:, None], above_3[is_scored])
    slope = 10 * float(fit.coef_[0, 0])
    offset = float(fit.intercept_[0])
    low = float(np.quantile(expit(slope * logits + offset)[above_3[is_scored]], 1 - LOW_CUT_OFF_SENSITIVITY))
    return {"calibration": [slope, offset], "cut_offs": [min(int(low * 200) / 200, HIGH_FROM), HIGH_FROM]}
