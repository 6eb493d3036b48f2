"""Turns labels and weights into the binary problems of a one-vs-rest classifier."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets, type_of_target

from univfast.common.arrays import Array


class Targets:
    """One class per row, or a matrix of 0 and 1 with a column per label."""

    def __init__(self, y: Array, sample_weight: Array | None, class_weight: Any) -> None:
        y = y.toarray() if scipy.sparse.issparse(y) else y
        self.class_weight = class_weight
        self.row_weights = _checked_weights(sample_weight, len(y))
        self.multilabel = y.ndim == 2 and y.shape[1] > 1
        if self.multilabel:
            if not np.isin(y, (0, 1)).all():
                raise ValueError(
                    f"a 2-D y must hold only 0 and 1, got a {type_of_target(y)} target"
                )
            self.classes, self.labels = np.arange(y.shape[1]), y.astype(bool)
            self.problems = len(self.classes)
            return
        y = y if y.ndim == 1 else column_or_1d(y, warn=True)
        if y.dtype.kind not in "biu":  # which spares few-shot tasks a warning about many classes
            check_classification_targets(y)
        self.classes, self.labels = np.unique(y, return_inverse=True)
        if len(present := np.unique(y[self.row_weights > 0])) < 2:
            raise ValueError(f"y must have at least two classes, got one class: {present[0]}")
        self.problems = len(self.classes) if len(self.classes) > 2 else 1

    def weigh(self, factors: Array) -> None:
        """Multiplies the rows' weights by those of their classes."""
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError("class_weight must be finite and not negative")
        self.row_weights = _checked_weights(self.row_weights * factors, len(factors))

    def costs(self, problems: slice, row_weights: Array | None = None) -> Array:
        """[problems, rows]: +1 or -1 times each row's weight.

        As in LIBLINEAR, with three classes or more a class's weight applies in its own problem.
        """
        row_weights = self.row_weights if row_weights is None else row_weights
        signed: Array
        if self.multilabel:
            columns = self.labels.T[problems].astype(int)
            signed = [self._binary(np.arange(2), column, row_weights) for column in columns]
        elif self.problems == 1:
            signed = [self._binary(self.classes, self.labels, row_weights)]
        else:
            weights = self._class_weights(self.classes, self.labels, row_weights)
            own = np.arange(self.problems)[problems, None]
            signed = np.where(self.labels == own, weights[own], -1)
        return np.asarray(signed) * row_weights

    def _binary(self, classes: Array, labels: Array, row_weights: Array) -> Array:
        return (self._class_weights(classes, labels, row_weights) * (-1, 1))[labels]

    def _class_weights(self, classes: Array, labels: Array, row_weights: Array) -> Array:
        if self.class_weight is None:
            return np.ones(len(classes))
        if self.class_weight == "balanced":  # scikit-learn's refuses a class with no rows
            totals = np.bincount(labels, row_weights, len(classes))
            return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1)
        weights = compute_class_weight(self.class_weight, classes=classes, y=classes[labels])
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError(f"class_weight must be finite and not negative, got {weights}")
        return weights


def _checked_weights(sample_weight: Array | None, count: int) -> Array:
    if sample_weight is None:
        return np.ones(count)
    if np.isscalar(sample_weight):
        sample_weight = np.full(count, sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (count,):
        raise ValueError(f"sample_weight must have shape ({count},), got {weights.shape}")
    if weights.min() < 0:
        raise ValueError(f"sample_weight must not be negative, got {weights.min()}")
    if not weights.any():
        raise ValueError("sample_weight must have a weight above zero, got only zeros")
    return weights
