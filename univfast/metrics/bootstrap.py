"""Confidence intervals by a paired bootstrap: every model meets the same resampled test items."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from univfast.metrics.aggregates import Floats, aggregate
from univfast.metrics.classification import task_score

CONFIDENCE = 0.95
RESAMPLES = 1000
_RESAMPLES_AT_ONCE = 50


@dataclass(frozen=True, eq=False)
class Interval:
    """The two ends of the interval for each cell of a table."""

    low: pd.DataFrame
    high: pd.DataFrame

    @property
    def excludes_zero(self) -> pd.DataFrame:
        """For a difference: whether it is more than noise."""
        return (self.low > 0) | (self.high < 0)


@dataclass(frozen=True, eq=False)
class Intervals:
    """Percentile intervals, with one row per model."""

    scores: Interval  # By task.
    gains: Interval  # By task: the score minus the reference's.
    metrics: Interval  # By metric.
    gaps: Interval  # By metric: the value minus that of the first row.


def resample_scores(
    decisions: Sequence[NDArray[Any]], labels: NDArray[Any], generator: np.random.Generator
) -> Floats:
    """Return `[RESAMPLES, models]` scores on one task, from each model's decisions."""
    return np.concatenate(
        [
            np.stack([task_score(model, labels, counts) for model in decisions], axis=1)
            for counts in _resampled_counts(len(labels), generator)
        ]
    )


def resample_means(values: Floats, generator: np.random.Generator) -> Floats:
    """Return `[RESAMPLES, models]` means of `values [episodes, models]`."""
    sums = [counts @ values for counts in _resampled_counts(len(values), generator)]
    return np.concatenate(sums) / len(values)


def _resampled_counts(items: int, generator: np.random.Generator) -> Iterator[Floats]:
    """Blocks of resamples, as how often each item was drawn."""
    for _ in range(RESAMPLES // _RESAMPLES_AT_ONCE):
        draws = generator.integers(items, size=(_RESAMPLES_AT_ONCE, items))
        yield np.array([np.bincount(draw, minlength=items) for draw in draws], np.float64)


def intervals(
    resampled: Floats, models: pd.Index, tasks: pd.Index, reference: str, vdc_factor: float
) -> Intervals:
    """Summarise `[resamples, models, tasks]` scores in percent."""

    def interval(values: Floats, columns: Any) -> Interval:
        tail = (1 - CONFIDENCE) / 2
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Null metrics.
            ends = np.nanquantile(values, [tail, 1 - tail], axis=0)
        return Interval(*(pd.DataFrame(end, models, columns) for end in ends))

    reference_row = list(models).index(reference)
    by_name = aggregate(resampled, reference_row, 100, vdc_factor)
    metrics = np.stack(list(by_name.values()), axis=-1)
    return Intervals(
        scores=interval(resampled, tasks),
        gains=interval(resampled - resampled[:, [reference_row]], tasks),
        metrics=interval(metrics, list(by_name)),
        gaps=interval(metrics - metrics[:, :1], list(by_name)),
    )
