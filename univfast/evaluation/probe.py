"""The linear probe: one-vs-rest SVMs, with C chosen by cross-validation on the training rows."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.svm import LinearSVC

CS = (0.01, 0.1, 1.0, 10.0, 100.0)
FOLDS = 3
_C_WITHOUT_VALIDATION = 1.0
_NEVER_HELD_OUT = -1

_Floats = NDArray[np.floating]
_Labels = NDArray[np.int64]


@dataclass(frozen=True)
class Probe:
    """A fitted linear classifier, and the C that it was fitted with."""

    weight: _Floats  # [classes, dimension]
    bias: _Floats  # [classes]
    C: float

    def predict(self, features: _Floats) -> _Labels:
        """Return the best class for each row."""
        return np.asarray((features @ self.weight.T + self.bias).argmax(axis=1))


def fit_probe(features: _Floats, labels: _Labels, seed: int) -> Probe:
    """Fit to rows whose labels cover `0 .. classes - 1`. Ties go to the smaller C."""
    rows, to_features = _in_row_span(features.astype(np.float64))
    C = _cross_validate(rows, labels, seed)
    svm = _fit_svm(rows, labels, C)
    weight, bias = svm.coef_, svm.intercept_
    if len(weight) == 1:  # For two classes, scikit-learn keeps the second one's hyperplane only.
        weight, bias = np.concatenate([-weight, weight]), np.concatenate([-bias, bias])
    return Probe(weight if to_features is None else weight @ to_features @ features, bias, C)


def _in_row_span(features: _Floats) -> tuple[_Floats, _Floats | None]:
    """Rewrite n rows in at most n coordinates with the same inner products, so the same SVM.

    Also returns `M` such that the rows of `M @ features` are the new axes, or None if the rows
    are returned as they came.
    """
    if len(features) >= features.shape[1] or not features.any():
        return features, None
    squares, vectors = np.linalg.eigh(features @ features.T)
    above_rounding = squares > squares[-1] * len(features) * np.finfo(squares.dtype).eps
    lengths, vectors = np.sqrt(squares[above_rounding]), vectors[:, above_rounding]
    return vectors * lengths, (vectors / lengths).T


def _cross_validate(rows: _Floats, labels: _Labels, seed: int) -> float:
    # Validating on the few larger classes alone would reward a C that ignores all the others.
    if (np.bincount(labels) == 1).mean() >= 0.5:
        return _C_WITHOUT_VALIDATION
    folds = _stratified_folds(labels, seed)
    used_folds = np.setdiff1d(folds, _NEVER_HELD_OUT)

    def count_correct(trial: tuple[float, int]) -> int:
        C, fold = trial
        held_out = folds == fold
        svm = _fit_svm(rows[~held_out], labels[~held_out], C)
        return int((svm.predict(rows[held_out]) == labels[held_out]).sum())

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # liblinear releases the GIL.
        correct = list(pool.map(count_correct, product(CS, used_folds)))
    return CS[np.reshape(correct, (len(CS), -1)).sum(axis=1).argmax()]


def _stratified_folds(labels: _Labels, seed: int) -> _Labels:
    """Deal each class out over the folds. Unlike StratifiedKFold, take classes of any size."""
    by_class = np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))
    folds = np.empty_like(labels)
    folds[by_class] = np.arange(len(labels)) % FOLDS
    folds[np.bincount(labels)[labels] == 1] = _NEVER_HELD_OUT
    return folds


def _fit_svm(rows: _Floats, labels: _Labels, C: float) -> LinearSVC:
    # The primal solver draws no random numbers, so threads cannot change its result.
    return LinearSVC(C=C, dual=False, random_state=0).fit(rows, labels)
