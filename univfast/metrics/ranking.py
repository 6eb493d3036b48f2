"""Top-k error and the interpolated average precisions of PASCAL VOC, in percent."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from univfast.metrics._checks import check_count


def top_k_error(scores: ArrayLike, labels: ArrayLike, k: int = 5) -> float:
    """The share of rows of scores [n, C] whose true column is not among the k best.

    Ties go to the lower column, so constant scores are not all correct.
    """
    check_count("k", k)
    table, truth = _as_scores(scores, 2), np.asarray(labels)
    if truth.shape != table.shape[:1] or not len(truth):
        raise ValueError(
            f"labels must have one entry for each of at least one row of scores, got shapes "
            f"{list(truth.shape)} and {list(table.shape)}"
        )
    columns = np.arange(table.shape[1])
    if truth.dtype.kind not in "iu" or not np.isin(truth, columns).all():
        raise ValueError(f"labels must be integers from 0 to {len(columns) - 1}")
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
    table = _as_scores(scores, 2 if truth.ndim > 1 else 1)
    if truth.shape != table.shape:
        raise ValueError(f"relevant must have shape {list(table.shape)}, got {list(truth.shape)}")
    if not (truth == 1).any():
        raise ValueError("relevant must hold at least one 1, got none")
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


def _as_scores(scores: ArrayLike, ndim: int) -> NDArray[np.floating]:
    table = np.asarray(scores)
    table = table if table.dtype.kind == "f" else table.astype(np.float64)
    if table.ndim != ndim:
        raise ValueError(f"scores must have {ndim} axes, got shape {list(table.shape)}")
    if np.isnan(table).any():
        raise ValueError("scores contains NaN")
    return table
