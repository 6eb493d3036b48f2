"""Generalised zero-shot metrics, in percent: seen and unseen classes compete for every item.

They take `scores [n, C]`, each item's true column in `labels [n]`, and `seen`, which lists the
columns of the seen classes or masks them. Calibrated stacking subtracts `gamma` from those columns.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from univfast.metrics._checks import as_columns, as_scores, check_comparable
from univfast.metrics.aggregates import Floats


class SeenUnseen(NamedTuple):
    """S and U, the mean per-class accuracies of the two groups, and their harmonic mean.

    Attributes:
        seen: S.
        unseen: U.
        harmonic: H = 2 S U / (S + U).
    """

    seen: float
    unseen: float
    harmonic: float


class SeenUnseenCurve(NamedTuple):
    """S and U at one gamma from each range in which no prediction changes.

    Attributes:
        gammas: In ascending order.
        seen: S at each.
        unseen: U at each.
    """

    gammas: Floats
    seen: Floats
    unseen: Floats

    @property
    def area(self) -> float:
        """The area under the curve; 100 if one gamma gets everything right."""
        return float(np.diff(self.unseen) @ (self.seen[1:] + self.seen[:-1]) / 200)

    @property
    def best_gamma(self) -> float:
        """The gamma with the highest H. Take it from held-out classes, never from the test."""
        return float(self.gammas[_harmonic(self.seen, self.unseen).argmax()])


def class_accuracy(predictions: ArrayLike, labels: ArrayLike) -> float:
    """The mean, over the classes in `labels`, of the share of their items predicted correctly."""
    predicted, truth = np.asarray(predictions), np.asarray(labels)
    if truth.ndim != 1 or predicted.shape != truth.shape or not len(truth):
        raise ValueError(
            "predictions and labels must be equally long and not empty, "
            f"got shapes {list(predicted.shape)} and {list(truth.shape)}"
        )
    check_comparable("predictions", predicted, truth)
    return float(_shares(truth) @ (predicted == truth))


def seen_unseen(
    scores: ArrayLike, labels: ArrayLike, seen: ArrayLike, gamma: float = 0.0
) -> SeenUnseen:
    """S, U and H. A tie between a seen and an unseen class goes to the seen one."""
    leads, as_seen, as_unseen = _contest(scores, labels, seen)
    S, U = as_seen @ (leads >= gamma), as_unseen @ (leads < gamma)
    return SeenUnseen(float(S), float(U), float(_harmonic(S, U)))


def seen_unseen_curve(scores: ArrayLike, labels: ArrayLike, seen: ArrayLike) -> SeenUnseenCurve:
    """Sweep gamma from where every item is called seen to where none is."""
    leads, as_seen, as_unseen = _contest(scores, labels, seen)
    steps, step = np.unique(leads, return_inverse=True)
    lost, won = (np.append(0, np.bincount(step, own).cumsum()) for own in (as_seen, as_unseen))
    gammas = np.concatenate([steps[:1] - 1, (steps[1:] + steps[:-1]) / 2, steps[-1:] + 1])
    return SeenUnseenCurve(gammas, lost[-1] - lost, won)


def _contest(
    scores: ArrayLike, labels: ArrayLike, seen: ArrayLike
) -> tuple[Floats, Floats, Floats]:
    """Each item's lead of the seen classes, and what it adds to S or U if that group wins it."""
    table = as_scores(scores, 2)
    truth, mask = as_columns(labels, table), _as_mask(seen, table.shape[1])
    best, credits = [], []
    for name, group in (("seen", mask), ("unseen", ~mask)):
        if not (own := group[truth]).any():
            raise ValueError(f"labels must hold an item of at least one {name} class, got none")
        columns = np.flatnonzero(group)
        winners = columns[table[:, columns].argmax(1)]
        best.append(table[np.arange(len(table)), winners].astype(np.float64))
        credit = np.zeros(len(table))
        credit[own] = _shares(truth[own]) * (winners == truth)[own]
        credits.append(credit)
    if not np.isfinite(best).all():
        raise ValueError("each item's best seen and best unseen score must be finite")
    return best[0] - best[1], credits[0], credits[1]


def _as_mask(seen: ArrayLike, classes: int) -> NDArray[np.bool_]:
    given, columns = np.asarray(seen), np.arange(classes)
    if given.dtype == bool and given.shape == (classes,):
        return given
    if given.dtype.kind not in "iu" or not np.isin(given, columns).all():
        raise ValueError(
            f"seen must list columns from 0 to {classes - 1}, or be {classes} booleans"
        )
    return np.isin(columns, given)


def _shares(labels: NDArray[Any]) -> Floats:
    """Weights that sum to 100, equally for every class."""
    _, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return 100 / (len(sizes) * sizes[codes])


def _harmonic(first: Any, second: Any) -> Any:
    return 2 * first * second / np.where(first + second > 0, first + second, 1)
