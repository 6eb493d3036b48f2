"""Cross-validation folds as row weights, and the accuracy on them."""

import numbers
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import check_cv
from sklearn.utils import check_array

from univfast.common.arrays import Array, on_host
from univfast.common.checks import check_integer
from univfast.common.sampling import NEVER_HELD_OUT, Rows, validation_folds
from univfast.estimators.targets import Targets


class Fold(NamedTuple):
    """Every row's weight in training, and in validation."""

    train: Array
    test: Array


def make_folds(
    cv: Any, X: Array, targets: Targets, seed: int, groups: Array | None = None
) -> list[Fold]:
    """The folds that `cv` describes, or none if the classes are too small to validate on."""
    groups = None if groups is None else _checked_groups(groups, targets)
    if isinstance(cv, numbers.Integral):
        own = np.arange(len(targets.labels)) if groups is None else numbered_groups(groups, targets)
        return _stratified_folds(check_integer("cv", cv, 2), targets, seed, own)
    y = targets.labels if targets.multilabel else targets.classes[targets.labels]

    def weights(part: Array) -> Array:
        return targets.row_weights * np.bincount(np.arange(len(y))[part], minlength=len(y))

    pairs = check_cv(cv, y, classifier=True).split(X, y, groups)
    folds = [Fold(weights(train), weights(test)) for train, test in pairs]
    if not any(fold.train.any() and fold.test.any() for fold in folds):
        raise ValueError("cv must give a split with rows to train on and rows to test on")
    return folds


def _checked_groups(groups: Array, targets: Targets) -> Array:
    groups = check_array(on_host(groups), dtype=None, ensure_2d=False, input_name="groups")
    if groups.shape != targets.row_weights.shape:
        raise ValueError(f"groups must have shape {targets.row_weights.shape}, got {groups.shape}")
    return groups


def numbered_groups(groups: Array, targets: Targets) -> Rows:
    groups = _checked_groups(groups, targets)
    try:
        return np.unique_inverse(groups).inverse_indices
    except TypeError as error:
        raise TypeError("groups must be all numbers or all text, with none missing") from error


def _stratified_folds(count: int, targets: Targets, seed: int, groups: Rows) -> list[Fold]:
    weights = targets.row_weights
    used = weights > 0
    fold_of_row = np.full(len(weights), NEVER_HELD_OUT)
    fold_of_row[used] = validation_folds(targets.labels[used], count, seed, groups[used])
    held_out = [fold_of_row == fold for fold in np.setdiff1d(fold_of_row, NEVER_HELD_OUT)]
    return [Fold(weights * ~rows, weights * rows) for rows in held_out]


class FoldAccuracy:
    """One fold's predictions for each value of C, as scores arrive some classes at a time."""

    def __init__(self, targets: Targets, fold: Fold, trials: int) -> None:
        self.targets = targets
        self.rows = np.flatnonzero(fold.test)
        self.weights, self.labels = fold.test[self.rows], targets.labels[self.rows]
        self.best_scores = np.full((trials, len(self.rows)), -np.inf)
        self.hits = np.zeros_like(self.best_scores)

    def add(self, trial: int, problems: slice, scores: Array) -> None:
        """Takes the scores [problems, all rows]."""
        scores = scores[:, self.rows]
        if self.targets.multilabel:
            right = (scores > 0) == self.labels.T[problems]
            self.hits[trial] += right.sum(0) / self.targets.problems
        elif self.targets.problems == 1:
            self.hits[trial] = (scores[0] > 0) == self.labels
        else:
            best, right = scores.max(0), problems.start + scores.argmax(0) == self.labels
            np.copyto(self.hits[trial], right, where=best > self.best_scores[trial])
            np.maximum(self.best_scores[trial], best, out=self.best_scores[trial])

    def correct(self) -> Array:
        """The weight of the rows predicted correctly, for each trial."""
        return (self.hits * self.weights).sum(1)
