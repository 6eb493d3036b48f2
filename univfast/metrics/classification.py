"""A classifier's score on one task, in percent: accuracy, its mean over the classes, or mAP."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from univfast.common.sampling import Labels, Rows, balancing_weights
from univfast.metrics.aggregates import Floats

_DIGITS = 12  # So that equal scores are equal numbers, in whatever order they were summed.


def task_score(decisions: NDArray[Any], labels: Labels, balanced: bool = False) -> float:
    """Score `decisions [images, classes]`. Classes with no image are left out of any mean.

    Args:
        labels: A class for each image, which gives the accuracy. Or a matrix of 1 and 0, in which
            any other value leaves an image out for that class; that gives the mean of the average
            precisions, which are not interpolated.
        balanced: Whether an accuracy is the mean of the classes' recalls.
    """
    if labels.ndim == 1:
        right = decisions.argmax(axis=1) == labels
        mean = np.average(right, weights=image_weights(labels, balanced))
    else:
        images = np.arange(len(labels))
        means = [ranking.precisions.mean() for ranking in class_rankings(decisions, labels, images)]
        mean = np.mean(means) if means else math.nan
    return round(100 * float(mean), _DIGITS)


def image_weights(labels: Labels, balanced: bool) -> Floats:
    """How much each image counts in `task_score`. In mAP, a class's positives share one unit."""
    if labels.ndim == 2:
        return (labels == 1) @ (1 / (labels == 1).sum(axis=0).clip(min=1))
    return balancing_weights(labels) if balanced else np.ones(len(labels))


class Ranking:
    """One class's images from the highest decision down, and the precision at each positive."""

    def __init__(self, decisions: NDArray[Any], truth: Labels, groups: Rows) -> None:
        judged = np.flatnonzero((truth == 0) | (truth == 1))
        order = judged[np.argsort(-decisions[judged])]
        places = np.flatnonzero(truth[order])
        # An image is retrieved together with all that tie with it.
        self._retrieved = np.searchsorted(-decisions[order], -decisions[order[places]], "right")
        self._found = np.searchsorted(places, self._retrieved)
        self.precisions = self._found / self._retrieved

        self._groups, self._positive_groups = groups[order], groups[order[places]]
        self._own_retrieved = _count_before(self._groups, self._positive_groups, self._retrieved)
        self._own_found = _count_before(self._positive_groups, self._positive_groups, self._found)

    def resampled(self, weights: Floats) -> Floats:
        """Two estimates `[2, samples]` of the average precision, under `weights [samples, groups]`.

        A positive counts itself as found, which makes the usual estimate too high where there are
        few. The second leaves its group out, and is too low only by taking 0 at the very top.
        Neither is divided by the mean weight of the positives.
        """
        own = weights[:, self._positive_groups]
        found = own.cumsum(axis=1)[:, self._found - 1] - own * self._own_found
        retrieved = weights[:, self._groups].cumsum(axis=1)[:, self._retrieved - 1]
        retrieved -= own * self._own_retrieved
        usual = (found + self._own_found) / (retrieved + self._own_retrieved)
        others = found / np.where(self._retrieved > self._own_retrieved, retrieved, np.inf)
        return (own * np.stack([usual, others])).mean(axis=2)


def class_rankings(decisions: NDArray[Any], labels: Labels, groups: Rows) -> list[Ranking]:
    """Of the classes that have a positive image."""
    columns = zip(decisions.T, labels.T, strict=True)
    return [Ranking(column, truth, groups) for column, truth in columns if (truth == 1).any()]


def _count_before(sequence: Rows, values: Rows, ends: Rows) -> Rows:
    """How often each of `values` stands in `sequence[:end]`."""
    keys = np.sort(sequence * len(sequence) + np.arange(len(sequence)))
    starts = values * len(sequence)
    return np.searchsorted(keys, starts + ends) - np.searchsorted(keys, starts)
