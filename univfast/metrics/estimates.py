"""The mean over episodes, with its 95% confidence interval."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_NORMAL_QUANTILE = 1.96


class Estimate(NamedTuple):
    """The interval is `mean` plus or minus `margin`."""

    mean: float
    margin: float

    @property
    def excludes_zero(self) -> bool:
        """For a difference: whether it is more than noise."""
        return abs(self.mean) > self.margin

    def __str__(self) -> str:
        return f"{self.mean:.2f} ± {self.margin:.2f}"


def mean_interval(values: ArrayLike) -> Estimate:
    """The mean of one value an episode, and `1.96 s / sqrt(episodes)`."""
    sample = np.asarray(values, np.float64)
    if sample.ndim != 1 or len(sample) < 2:
        raise ValueError(
            f"an interval needs a row of 2 or more values, got shape {list(sample.shape)}"
        )
    if not np.isfinite(sample).all():
        raise ValueError("values must be finite")
    margin = _NORMAL_QUANTILE * sample.std(ddof=1) / math.sqrt(len(sample))
    return Estimate(float(sample.mean()), float(margin))


def paired_difference(values: ArrayLike, baseline: ArrayLike) -> Estimate:
    """The gain over a baseline that met the same episodes, in the same order."""
    first, second = np.asarray(values, np.float64), np.asarray(baseline, np.float64)
    if first.shape != second.shape:
        raise ValueError(
            "a paired comparison needs the same episodes, "
            f"got shapes {list(first.shape)} and {list(second.shape)}"
        )
    return mean_interval(first - second)
