"""Top-k error and the interpolated average precisions of PASCAL VOC, in percent."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from univfast.metrics._checks import as_columns, as_scores, check_count


def top_k_error(scores: ArrayLike, labels: ArrayLike, k: int = 5) -> float:
    """The share of rows of scores [n, C] whose true column is not among the k best.

    Ties go to the lower column, so constant scores are not all correct.
    """
    check_count("k", k)
    table = as_scores(scores, 2)
    truth, columns = as_columns(labels, table), np.arange(table.shape[1])
    own = np.take_along_axis(table, truth[:, None], 1)
    ahead = np.where(columns < truth[:, None], table >= own, table > own).sum(1)
    return 100 * float(np.mean(ahead >= k))


def average_precision(scores: ArrayLike, relevant: ArrayLike, eleven_point: bool = False) -> float:
    """The area under the best precision at each recall or more, as in VOC from 2010 on.

    `relevant` holds 1 and 0; any other value leaves an item out. Matrices [n, C] give the mean over
    the classes that have a positive. `eleven_point` gives VOC 2007's mean over the recalls 0, 0.1,
    ..., 1. Items that tie are retrieved together, so their order does not matter.
    """
    truth = np.asarray(relevant)
    table = as_scores(scores, 2 if truth.ndim > 1 else 1)
    if truth.shape != table.shape:
        raise ValueError(f"relevant must have shape {list(table.shape)}, got {list(truth.shape)}")
    if not (truth == 1).any():
        raise ValueError("relevant must hold at least one 1, got none")
    if truth.all() and (others := truth[truth != 1]).size:
        raise ValueError(
            f"relevant must mark irrelevant items by 0, and has none: {others[0]} leaves one out"
        )
    precisions = []
    for column, own in zip(np.atleast_2d(table.T), np.atleast_2d(truth.T), strict=True):
        judged, hits = np.isin(own, (0, 1)), own == 1
        if hits.any():
            precisions.append(interpolated(column[judged], hits[judged], hits.sum(), eleven_point))
    return float(np.mean(precisions))


def interpolated(
    scores: NDArray[np.floating], hits: NDArray[np.bool_], positives: int, eleven_point: bool
) -> float:
    """One class's AP, where some of the `positives` may never be retrieved."""
    _, rank, ties = np.unique(-scores, return_inverse=True, return_counts=True)
    found = np.bincount(rank[hits], minlength=len(ties)).cumsum()
    best = np.maximum.accumulate((found / ties.cumsum())[::-1])[::-1]
    if eleven_point:  # in integers, since 3 * 0.1 is more than 3 / 10
        return (
            100 * np.append(best, 0)[np.searchsorted(10 * found, np.arange(11) * positives)].mean()
        )
    return 100 * float(np.diff(found, prepend=0) @ best / positives)
