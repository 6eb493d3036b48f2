"""Confidence intervals from resampled scores.

Resampling finds no error where the test set has none. So a lower end is taken as if one more group
had been tested and labelled wrongly, and an upper end as if rightly. For an accuracy this is the
Clopper-Pearson interval, and for the difference of two it is McNemar's exact test.
"""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pandas as pd

from univfast.metrics.aggregates import Floats, aggregate
from univfast.metrics.bootstrap import RESAMPLES, Resamples

CONFIDENCE = 0.95
_TAIL = (1 - CONFIDENCE) / 2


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
    """95% intervals, with one row per model.

    Attributes:
        scores: By task.
        gains: By task: the score minus the reference's.
        metrics: By metric.
        gaps: By metric: the value minus that of the first row. They hold for all pairs of rows at
            once, since any row might have come first.
    """

    scores: Interval
    gains: Interval
    metrics: Interval
    gaps: Interval


def intervals(
    resamples: Sequence[Resamples], scores: pd.DataFrame, reference: str, vdc_factor: float
) -> Intervals:
    """`resamples` has an entry for each column of `scores`, and a model for each row."""
    observed, base = scores.to_numpy(), list(scores.index).index(reference)
    resampled = np.stack(np.broadcast_arrays(*(task.scores for task in resamples)), axis=-1)
    unseen = np.stack([task.unseen for task in resamples], axis=-1)

    def metrics(table: Floats) -> Floats:
        by_name = aggregate(table, base, 100, vdc_factor, counted=observed[base] < 100)
        return np.stack(list(by_name.values()), axis=-1)

    def interval(tables: Iterable[Floats], columns: pd.Index, widening: float = 1) -> Interval:
        lows, highs, at = tables
        low = np.minimum(_quantile(lows, _TAIL, widening).min(axis=0), at)
        high = np.maximum(_quantile(highs, 1 - _TAIL, widening).max(axis=0), at)
        return Interval(*(pd.DataFrame(end, scores.index, columns) for end in (low, high)))

    low, high = _extremes(resampled, unseen)
    gains = (_less(table, base) for table in (*_against(base, low, high), observed))
    by_task = interval((low, high, observed), scores.columns), interval(gains, scores.columns)

    low, high = _extremes(resampled, unseen * _one_task_each(unseen))
    names = pd.Index(aggregate(observed, base, 100, vdc_factor))
    # The reference's own Avg has its ends in the first tables, and every gain in the second.
    worst, best = _against(base, low, high)
    ends = (metrics(np.concatenate(tables)) for tables in ([low, worst], [high, best]))
    gaps = (_less(metrics(table), 0) for table in (*_against(0, low, high), observed))
    return Intervals(
        *by_task,
        metrics=interval((*ends, metrics(observed)), names),
        gaps=interval(gaps, names, _widening(len(scores))),
    )


def _extremes(scores: Floats, unseen: Floats) -> tuple[Floats, Floats]:
    """The scores with the unseen group labelled wrongly, and rightly."""
    return scores * (1 - unseen[:, None]), scores + (100 - scores) * unseen[:, None]


def _one_task_each(unseen: Floats) -> Floats:
    """A mean over tasks needs one unseen group in all. Tasks take turns, by their noise."""
    noise = np.square(unseen.mean(axis=0)).cumsum()
    turns = np.searchsorted(noise / noise[-1], (np.arange(RESAMPLES) + 0.5) / RESAMPLES)
    return np.eye(len(noise))[turns]


def _against(row: int, low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """The tables in which the others do worst, and best, against that row."""
    own = (np.arange(low.shape[-2]) == row)[:, None]
    return np.where(own, high, low), np.where(own, low, high)


def _less(table: Floats, row: int) -> Floats:
    return table - table[..., [row], :]


def _widening(models: int) -> float:
    """Bonferroni's correction for all pairs of models, as a factor on an interval's width."""
    normal = NormalDist()
    return normal.inv_cdf(_TAIL / max(1, math.comb(models, 2))) / normal.inv_cdf(_TAIL)


def _quantile(values: Floats, level: float, widening: float) -> Floats:
    """Over the resamples, which are too few to read a corrected quantile from directly."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Null metrics.
        median, end = np.nanquantile(values, [0.5, level], axis=1)
    return end + (widening - 1) * (end - median)
