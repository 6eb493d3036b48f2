"""Reports one classifier's gain over another, from which test images each got right."""

import numpy as np
from reporting import Report

from univfast.metrics.bootstrap import resample_episodes


def add_gain(
    report: Report, method: str, variant: str, right: np.ndarray, baseline: str, base: np.ndarray
) -> None:
    """`right` and `base` are `[seeds, images]`. The interval resamples both, in pairs."""
    images = np.broadcast_to(np.arange(right.shape[1]), right.shape)
    (scores,) = resample_episodes([right, base], images, np.random.default_rng(0)).scores
    low, high = np.quantile(scores[:, 0] - scores[:, 1], [0.025, 0.975])
    value, base_value = 100 * right.mean(), 100 * base.mean()
    report.add(method, variant, "accuracy", value, baseline, base_value, (low, high))
