"""A classifier's score on one task, in percent: accuracy, or mAP if the task is multi-label."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from univfast.metrics.aggregates import Floats


def task_score(
    decisions: NDArray[Any], labels: NDArray[Any], counts: NDArray[Any] | None = None
) -> Floats:
    """Score `decisions [images, classes]`, once for each row of `counts [samples, images]`.

    `labels` is a class per image, or a matrix of 1 and 0 in which any other value leaves an image
    out for that class. `counts` says how often each image counts; by default once. Average
    precision is not interpolated, and classes with no positive image are left out of its mean.
    """
    counts = np.ones(len(labels)) if counts is None else np.asarray(counts, np.float64)
    if labels.ndim == 1:
        return 100 * (counts @ (decisions.argmax(axis=1) == labels)) / counts.sum(axis=-1)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of absent classes.
        precisions = [
            _average_precision(column, truth, counts)
            for column, truth in zip(decisions.T, labels.T, strict=True)
        ]
        return np.minimum(100 * np.nanmean(precisions, axis=0), 100)


def _average_precision(decisions: NDArray[Any], truth: NDArray[Any], counts: Floats) -> Floats:
    judged = np.flatnonzero((truth == 0) | (truth == 1))
    order = judged[np.argsort(-decisions[judged])]
    positives = np.flatnonzero(truth[order])
    # An image is retrieved together with all that tie with it.
    ends = np.searchsorted(-decisions[order], -decisions[order[positives]], side="right") - 1
    hits = counts[..., order[positives]]
    found = hits.cumsum(axis=-1)[..., np.searchsorted(positives, ends, side="right") - 1]
    retrieved = counts[..., order].cumsum(axis=-1)[..., ends]
    return (hits * found / retrieved.clip(min=1)).sum(axis=-1) / hits.sum(axis=-1)
