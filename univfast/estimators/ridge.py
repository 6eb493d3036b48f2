"""A ridge classifier whose penalty is chosen in closed form. `ops.ridge` is its solver."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import get_scorer
from sklearn.model_selection import check_cv
from sklearn.utils import Tags, check_array, check_consistent_length
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.sparsefuncs import mean_variance_axis
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from univfast.common.arrays import Array, as_tensor, is_device_array, on_host
from univfast.common.checks import check_positive
from univfast.common.sampling import Rows, some_groups
from univfast.estimators.folds import make_folds, numbered_groups
from univfast.estimators.storage import Stored
from univfast.estimators.targets import Targets
from univfast.estimators.validation import FLOATS, as_rows, like
from univfast.ops.ridge import Problem, Ridge, prepare_ridge
from univfast.ops.ridge.problem import BLOCK_ELEMENTS

_MAX_VALIDATED_DECISIONS = 1 << 26  # rows times classes


class RidgeClassifierCV(ClassifierMixin, Stored, BaseEstimator):
    """Ridge regression to targets of 1 and -1, as scikit-learn's class of this name.

    It runs on the rows' device and reads them a block at a time, so they may be memory-mapped.

    Args:
        alphas: The penalties to try. Ties go to the earlier one.
        fit_intercept: Whether there is an intercept, which is not penalised.
        scoring: A scikit-learn scorer or its name. By default, minus the mean squared error, or
            under `cv` the accuracy.
        cv: By default each row, or each of `groups`, is left out in turn. Otherwise a number of
            folds, a scikit-learn splitter, or (train, test) index pairs.
        class_weight: `"balanced"`, or a dict from class to weight.
        store_cv_results: Whether to keep `cv_results_`. It needs `cv=None`.

    Attributes:
        coef_: [classes, features], or [features] for two classes.
        intercept_: One for each row of `coef_`.
        alpha_: The chosen penalty.
        best_score_: Its score.
        cv_results_: [rows, classes, alphas]: the weighted squared errors of the rows that were
            left out, or with a `scoring` their decisions.
    """

    cv_results_: Array

    def __init__(
        self,
        alphas: Sequence[float] = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        class_weight: Any = None,
        store_cv_results: bool = False,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.class_weight = class_weight
        self.store_cv_results = store_cv_results

    def fit(
        self, X: Array, y: Array, sample_weight: Array | None = None, groups: Array | None = None
    ) -> Self:
        """`y` holds classes, or a column of 0 and 1 per label. `groups` marks related rows."""
        if np.ndim(self.alphas) > 1 or not np.size(self.alphas):
            raise ValueError(
                f"alphas must be a sequence of at least one value, got {self.alphas!r}"
            )
        alphas = [check_positive("each of alphas", a) for a in np.ravel(self.alphas).tolist()]
        if self.store_cv_results and self.cv is not None:
            raise ValueError("store_cv_results needs cv=None")
        y = validate_data(self, y=on_host(y), multi_output=True)
        rows = self._rows(X, reset=True)
        check_consistent_length(rows, y)
        targets = Targets(y, on_host(sample_weight), None)
        self.classes_, self.multilabel_ = targets.classes, targets.multilabel
        if self.class_weight is not None:
            targets.weigh(compute_sample_weight(self.class_weight, self._truth(targets)))
        related = None if groups is None else numbered_groups(groups, targets)

        ridge = prepare_ridge(self._problem(rows, targets, related), min(alphas))
        if hasattr(self, "cv_results_"):
            del self.cv_results_
        if self.cv is None:
            scores = self._leave_out(ridge, alphas, targets, related)
        else:
            scores = self._cross_validate(ridge.problem, alphas, targets, groups)
        best = np.nan_to_num(scores, nan=-np.inf).argmax()
        self.alpha_, self.best_score_ = alphas[best], float(scores[best])
        dtype = np.float64 if rows.dtype in (torch.float64, np.float64) else np.float32
        coef, self.intercept_ = (on_host(part).astype(dtype) for part in ridge.solve(self.alpha_))
        self.coef_ = coef[0] if len(coef) == 1 else coef
        return self

    def decision_function(self, X: Array) -> Array:
        """Scores [rows, classes] in the kind of X; for two classes, [rows] for the second."""
        check_is_fitted(self)
        return like(X, self._decide(self._rows(X, reset=False)))

    def predict(self, X: Array) -> Array:
        """Each row's class, or its 0 or 1 for every label if the targets came as such."""
        check_is_fitted(self)
        rows = self._rows(X, reset=False)
        step = max(BLOCK_ELEMENTS // len(self.classes_), 1)
        blocks = (self._decide(rows[at : at + step]) for at in range(0, rows.shape[0], step))
        return np.concatenate([_predictions(self, on_host(block)) for block in blocks])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.classifier_tags.multi_label = True
        return tags

    def _rows(self, X: Array, reset: bool) -> Any:
        """A tensor over the caller's own memory, or CSR rows. `fit` finds NaN as it reads them."""
        X = on_host(X) if isinstance(X, Tensor) and X.is_sparse_csr else X
        if is_device_array(X):
            rows = as_rows("X", X)
            rows = rows.cpu() if rows.is_mps else rows  # The solver may need float64.
        else:
            floats = (*FLOATS, np.float16)
            rows = check_array(X, "csr", dtype=floats, ensure_all_finite=not reset, input_name="X")
            rows = rows if scipy.sparse.issparse(rows) else as_tensor("X", rows)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return rows

    def _problem(self, rows: Any, targets: Targets, groups: Rows | None) -> Problem:
        sparse = scipy.sparse.issparse(rows)
        tensor = partial(torch.tensor, device="cpu" if sparse else rows.device)
        labels = targets.labels[:, None] == 1 if targets.problems == 1 else targets.labels
        return (_SparseProblem if sparse else Problem)(
            rows,
            tensor(labels),
            targets.problems,
            tensor(targets.row_weights),
            None if groups is None else tensor(groups),
            bool(self.fit_intercept),
        )

    def _leave_out(
        self, ridge: Ridge, alphas: list[float], targets: Targets, groups: Rows | None
    ) -> Array:
        """Each penalty's score."""
        weights = targets.row_weights
        used = judged = np.flatnonzero(weights)
        if len(used if groups is None else np.unique(groups[used])) < 2:
            raise ValueError("at least two rows or groups must have weight, to leave one out")
        if not self.store_cv_results:
            judged = some_groups(used, _MAX_VALIDATED_DECISIONS // targets.problems, 0, groups)
        rows = torch.tensor(judged, device=ridge.problem.weights.device)
        count = len(weights) * len(judged) / len(used) * targets.problems
        if self.scoring is None and not self.store_cv_results:
            return -on_host(ridge.errors(alphas, rows)) / count

        results = on_host(ridge.held_out(alphas, rows)).transpose(0, 2, 1)
        if self.scoring is None:
            results -= on_host(ridge.problem.targets(rows, ridge.dtype))[..., None]
            results *= results * weights[judged, None, None]
            scores = -results.sum((0, 1), float) / count
        else:
            scores = [self._score(own.T, targets, judged, weights) for own in results.T]
        if self.store_cv_results:
            self.cv_results_ = np.zeros_like(results, shape=(len(weights), *results.shape[1:]))
            self.cv_results_[judged] = results
        return np.array(scores)

    def _cross_validate(
        self, problem: Problem, alphas: list[float], targets: Targets, groups: Array | None
    ) -> Array:
        cv = check_cv(self.cv, self._truth(targets), classifier=True) if groups is None else self.cv
        if not (folds := make_folds(cv, problem.features, targets, 0, groups)):
            raise ValueError("most classes have only one group, so no fold can hold any out")
        scores = np.zeros(len(alphas))
        for fold in folds:
            trained = replace(problem, weights=problem.weights.new_tensor(fold.train))
            ridge, rows = prepare_ridge(trained, min(alphas)), np.flatnonzero(fold.test)
            for index, alpha in enumerate(alphas):
                decisions = on_host(_affine(problem.features, *ridge.solve(alpha)))[rows]
                scores[index] += self._score(decisions, targets, rows, fold.test)
        return scores / len(folds)

    def _score(self, decisions: Array, targets: Targets, rows: Rows, weights: Array) -> float:
        weighing = {"sample_weight": weights[rows]} if np.ptp(weights[rows]) else {}
        decisions = decisions[:, 0] if targets.problems == 1 else decisions
        scorer = get_scorer("accuracy" if self.scoring is None else self.scoring)
        return scorer(_Decided(self), decisions, self._truth(targets)[rows], **weighing)

    def _truth(self, targets: Targets) -> Array:
        return targets.labels.astype(int) if self.multilabel_ else self.classes_[targets.labels]

    def _decide(self, rows: Any) -> Tensor:
        parts = np.atleast_2d(self.coef_), self.intercept_
        return _affine(rows, *map(torch.from_numpy, parts)).squeeze(1)


class _Decided(ClassifierMixin, BaseEstimator):
    """What a scorer is given: a classifier whose rows are its decisions."""

    def __init__(self, ridge: RidgeClassifierCV) -> None:
        self.ridge, self.classes_ = ridge, ridge.classes_

    def decision_function(self, X: Array) -> Array:
        return X

    def predict(self, X: Array) -> Array:
        return _predictions(self.ridge, X)


class _SparseProblem(Problem):
    """Its features are SciPy's CSR rows. Centring would fill them, so it takes float64 instead."""

    @property
    def needs_float64(self) -> bool:
        return True

    def read(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self.features[rows.numpy()].toarray())

    def origin(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return rows.new_zeros(self.features.shape[1], dtype=dtype)

    def gram(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        own = self.features[rows.numpy()].astype(np.float64)
        return torch.from_numpy((own @ own.T).toarray())

    def variances(self, rows: Tensor) -> Tensor:
        own = self.features[rows.numpy()].astype(np.float64)
        means, variances = mean_variance_axis(own, axis=0)
        return torch.from_numpy(variances if self.intercept else variances + means**2)

    def combine(self, rows: Tensor, duals: Tensor) -> Tensor:
        return torch.from_numpy(duals.numpy().T @ self.features[rows.numpy()])


def _affine(rows: Any, weight: Tensor, bias: Tensor) -> Tensor:
    if scipy.sparse.issparse(rows):
        return torch.from_numpy(rows @ weight.numpy().T + bias.numpy())
    dtype = torch.promote_types(rows.dtype, torch.float32)
    weight, bias = weight.to(rows.device, dtype), bias.to(rows.device, dtype)
    blocks = rows.split(max(BLOCK_ELEMENTS // rows.shape[1], 1))
    with torch.autocast(rows.device.type, enabled=False):
        return torch.cat([torch.addmm(bias, block.to(dtype), weight.T) for block in blocks])


def _predictions(ridge: RidgeClassifierCV, decisions: Array) -> Array:
    if ridge.multilabel_:
        return (decisions > 0).astype(int)
    columns = decisions.argmax(1) if decisions.ndim == 2 else (decisions > 0).astype(int)
    return ridge.classes_[columns]
