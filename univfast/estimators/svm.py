"""One-vs-rest linear SVMs.

Each binary problem minimises LIBLINEAR's objective, with p = 1 for the hinge and 2 for its square:

    (|w|^2 + (b / intercept_scaling)^2) / 2 + C sum_i weight_i max(0, 1 - y_i (w.x_i + b))^p
"""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from univfast.common.arrays import Array, on_host
from univfast.common.checks import check_choice, check_integer, check_number, check_positive
from univfast.estimators._svm_rows import Rows, training_rows, typical_square
from univfast.estimators._svm_solver import DualSolver, batches
from univfast.estimators.folds import Fold, FoldAccuracy, make_folds
from univfast.estimators.storage import Stored
from univfast.estimators.targets import Targets
from univfast.estimators.validation import FLOATS, is_float_matrix, seed_from

_MAX_FLOAT32_STIFFNESS = 1e4  # C times a row's squared length
_MAX_INTERCEPT_SCALING = 1e100  # so that sums of its square stay finite


class _LinearClassifier(ClassifierMixin, Stored, BaseEstimator):
    loss: str
    fit_intercept: bool
    intercept_scaling: float
    class_weight: Any
    tol: float
    max_iter: int
    random_state: Any
    penalty: str
    multi_class: str
    dual: bool | str
    verbose: int

    def decision_function(self, X: Array) -> Array:
        """Scores [rows, classes]; for two classes, [rows] in favour of the second."""
        check_is_fitted(self)
        X = validate_data(self, on_host(X), accept_sparse="csr", dtype=FLOATS, reset=False)
        scores = X @ self.coef_.T + self.intercept_
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Array) -> Array:
        """Each row's class, or its 0 or 1 for every label if the targets came as such."""
        scores = self.decision_function(X)
        if self.multilabel_:
            return (scores > 0).astype(int)
        return self.classes_[scores.argmax(1) if scores.ndim == 2 else (scores > 0).astype(int)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.classifier_tags.multi_label = True
        return tags

    def _prepare(self, X: Array, y: Array, sample_weight: Array | None) -> tuple[Array, Targets]:
        check_choice("loss", self.loss, ("squared_hinge", "hinge"))
        check_choice("penalty", self.penalty, ("l2",))
        check_choice("multi_class", self.multi_class, ("ovr",))
        if self.dual not in ("auto", True, False):
            raise ValueError(f"dual must be 'auto', True or False, got {self.dual!r}")
        check_positive("intercept_scaling", self.intercept_scaling, _MAX_INTERCEPT_SCALING)
        check_number("tol", self.tol, 0)
        check_integer("max_iter", self.max_iter, 1, 2**62)
        X, y = on_host(X), on_host(y)
        plain = is_float_matrix(X) and X.flags.c_contiguous and _are_class_numbers(y, len(X))
        X, y = validate_data(
            self,
            X,
            y,
            skip_check_array=plain,
            accept_sparse="csr",
            dtype=FLOATS,
            order="C",
            multi_output=True,
            ensure_all_finite=False,  # Rows finds such values without another pass
        )
        return X, Targets(y, on_host(sample_weight), self.class_weight)

    def _hold(self, X: Array, C: float, problems: int) -> Rows:
        constant = float(self.intercept_scaling) if self.fit_intercept else 0.0
        # Rounding errors reach the objective times C; under the plain hinge, without being squared.
        if self.loss == "hinge" or C * max(typical_square(X), constant**2) > _MAX_FLOAT32_STIFFNESS:
            X = X.astype(np.float64, copy=False)
        return training_rows(X, constant, problems)

    def _solver(self, rows: Rows, costs: Array, seed: int) -> DualSolver:
        return DualSolver(rows, torch.from_numpy(costs), self.loss == "squared_hinge", seed)

    def _fit_exactly(self, rows: Rows, targets: Targets, C: float, seed: int) -> Self:
        solutions = []
        for problems in batches(rows, targets.problems):
            solver = self._solver(rows, targets.costs(problems), seed)
            solver.solve(C, self.tol, self.max_iter)
            solutions.append((solver.hyperplanes(), solver.passes, solver.gaps))
        planes, passes, gaps = map(torch.cat, zip(*solutions, strict=True))
        self._keep(rows, targets, planes, int(passes.max()))
        self.dual_gap_ = gaps.max().item()
        self.converged_ = bool(self.dual_gap_ <= self.tol)
        if not self.converged_:
            warnings.warn(
                f"{type(self).__name__} did not converge in {self.n_iter_} iterations: the "
                f"relative duality gap is {self.dual_gap_:.2g}, and tol is {self.tol:g}. "
                "Scale the features, lower C or raise max_iter.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return self

    def _keep(self, rows: Rows, targets: Targets, planes: Tensor, passes: int) -> None:
        self.classes_, self.multilabel_, self.n_iter_ = targets.classes, targets.multilabel, passes
        self.coef_ = planes[:, :-1].numpy().astype(rows.X.dtype)
        self.intercept_ = (rows.constant * planes[:, -1]).numpy().astype(rows.X.dtype)


class LinearSVM(_LinearClassifier):
    """A linear SVM, as scikit-learn's LinearSVC, by dual coordinate descent on all cores.

    Args:
        C: The weight of the summed loss.
        loss: `"squared_hinge"` or `"hinge"`.
        fit_intercept: Whether to append a constant feature.
        intercept_scaling: That feature's value. A larger one regularises the intercept less.
        class_weight: `"balanced"`, or a dict from class to weight.
        tol: The share by which each objective may exceed its minimum, as the duality gap proves.
        max_iter: The most work for one class, in passes over all rows.
        random_state: Decides the order of the rows, and so the result only within `tol`.
        penalty: Only `"l2"`.
        multi_class: Only `"ovr"`.
        dual: Has no effect, as both of LinearSVC's solvers have this minimum.
        verbose: Has no effect.

    Attributes:
        coef_: [classes, features], with one row for two classes.
        intercept_: One for each row of `coef_`.
        converged_: Whether every class met `tol`.
        dual_gap_: Of the worst class.
        n_iter_: Of the worst class.
    """

    def __init__(
        self,
        C: float = 1.0,
        loss: str = "squared_hinge",
        *,
        fit_intercept: bool = True,
        intercept_scaling: float = 1.0,
        class_weight: Any = None,
        tol: float = 1e-5,
        max_iter: int = 10_000,
        random_state: Any = 0,
        penalty: str = "l2",
        multi_class: str = "ovr",
        dual: bool | str = "auto",
        verbose: int = 0,
    ) -> None:
        self.C = C
        self.loss = loss
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.penalty = penalty
        self.multi_class = multi_class
        self.dual = dual
        self.verbose = verbose

    @torch.inference_mode()
    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        """Fits to dense or sparse rows. `y` holds classes, or a column of 0 and 1 per label."""
        C = check_positive("C", self.C)
        X, targets = self._prepare(X, y, sample_weight)
        rows = self._hold(X, C, targets.problems)
        return self._fit_exactly(rows, targets, C, seed_from(self.random_state))


class LinearSVMCV(_LinearClassifier):
    """A `LinearSVM` whose C has the best cross-validated accuracy; ties go to the smaller C.

    Args:
        Cs: The values to try.
        cv: A number of stratified folds, a scikit-learn splitter, or (train, test) index pairs.
            With a number, a class's only row or group is never held out, and if half the classes
            or more have only one, C is the value nearest to 1.
        cv_tol: `tol` for the fits inside the folds, which only have to rank the values of C.
        random_state: Also decides the folds, if `cv` is a number.

    Attributes:
        C_: The chosen value.
        Cs_: All the values, in ascending order.
        cv_scores_: For each of `Cs_`, the share of held-out rows (or labels) predicted correctly.
    """

    def __init__(
        self,
        Cs: Sequence[float] = (0.01, 0.1, 1, 10, 100),
        cv: Any = 3,
        *,
        loss: str = "squared_hinge",
        fit_intercept: bool = True,
        intercept_scaling: float = 1.0,
        class_weight: Any = None,
        tol: float = 1e-5,
        cv_tol: float = 1e-4,
        max_iter: int = 10_000,
        random_state: Any = 0,
        penalty: str = "l2",
        multi_class: str = "ovr",
        dual: bool | str = "auto",
        verbose: int = 0,
    ) -> None:
        self.Cs = Cs
        self.cv = cv
        self.loss = loss
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.tol = tol
        self.cv_tol = cv_tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.penalty = penalty
        self.multi_class = multi_class
        self.dual = dual
        self.verbose = verbose

    def fit(
        self, X: Array, y: Array, sample_weight: Array | None = None, groups: Array | None = None
    ) -> Self:
        """Chooses C, then fits to all rows with it. Rows of one of `groups` share a fold."""
        if np.ndim(self.Cs) != 1 or len(self.Cs) == 0:
            raise ValueError(f"Cs must be a sequence of at least one value, got {self.Cs!r}")
        Cs = np.unique([check_positive("each of Cs", C) for C in self.Cs])
        check_number("cv_tol", self.cv_tol, 0)
        X, targets = self._prepare(X, y, sample_weight)
        seed = seed_from(self.random_state)
        folds = make_folds(self.cv, X, targets, seed, groups)
        rows = self._hold(X, Cs[-1], targets.problems * (len(folds) * len(Cs) + 1))
        self.Cs_ = Cs
        if folds:
            self.cv_scores_ = self._cross_validate(rows, targets, folds, seed)
            self.C_ = float(Cs[self.cv_scores_.argmax()])
        else:
            self.cv_scores_ = np.full(len(Cs), np.nan)
            self.C_ = float(Cs[np.abs(np.log(Cs)).argmin()])
        return self._fit_exactly(rows, targets, self.C_, seed)

    def _fold_accuracy(self, targets: Targets, fold: Fold) -> FoldAccuracy:
        return FoldAccuracy(targets, fold, len(self.Cs_))

    def _cross_validate(self, rows: Rows, targets: Targets, folds: list[Fold], seed: int) -> Array:
        accuracies = [self._fold_accuracy(targets, fold) for fold in folds]
        unfinished = set()
        for problems in batches(rows, targets.problems, len(folds)):
            costs = np.concatenate([targets.costs(problems, fold.train) for fold in folds])
            solver = self._solver(rows, costs, seed)
            for trial, C in enumerate(self.Cs_.tolist()):
                solver.solve(C, self.cv_tol, self.max_iter)
                if not (solver.gaps <= self.cv_tol).all():
                    unfinished.add(C)
                for accuracy, scores in zip(
                    accuracies, solver.scores().chunk(len(folds)), strict=True
                ):
                    accuracy.add(trial, problems, scores.numpy())
        if unfinished:
            warnings.warn(
                f"LinearSVMCV did not converge in some folds for C in {sorted(unfinished)}. "
                "Scale the features, drop those values or raise max_iter.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return sum(accuracy.correct() for accuracy in accuracies) / sum(
            fold.test.sum() for fold in folds
        )


class AveragedLinearSVM(_LinearClassifier):
    """The mean of a few SVMs, each stopped early and shown only some of the negative rows.

    It suits hundreds of classes, where nearly all rows of a one-vs-rest problem are negatives.
    The other arguments are those of `LinearSVM`, but reaching `max_iter` gives no warning.

    Args:
        n_rounds: How many SVMs to average.
        negative_fraction: The share of its negatives that a class draws in each round. It keeps
            all its positives, and at least as many negatives.
    """

    def __init__(
        self,
        C: float = 1.0,
        loss: str = "squared_hinge",
        *,
        n_rounds: int = 3,
        negative_fraction: float = 0.1,
        fit_intercept: bool = True,
        intercept_scaling: float = 1.0,
        class_weight: Any = None,
        tol: float = 1e-5,
        max_iter: int = 30,
        random_state: Any = 0,
        penalty: str = "l2",
        multi_class: str = "ovr",
        dual: bool | str = "auto",
        verbose: int = 0,
    ) -> None:
        self.C = C
        self.loss = loss
        self.n_rounds = n_rounds
        self.negative_fraction = negative_fraction
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.penalty = penalty
        self.multi_class = multi_class
        self.dual = dual
        self.verbose = verbose

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        """Fits to dense or sparse rows. `y` holds classes, or a column of 0 and 1 per label."""
        C = check_positive("C", self.C)
        rounds = check_integer("n_rounds", self.n_rounds, 1)
        fraction = check_positive("negative_fraction", self.negative_fraction, 1)
        if fraction == 1:  # Every round would be the same.
            rounds = 1
        X, targets = self._prepare(X, y, sample_weight)
        rows = self._hold(X, C, max(1, int(targets.problems * rounds * fraction)))
        seed = seed_from(self.random_state)
        generator = np.random.default_rng(seed)
        planes, passes = [], 0
        for problems in batches(rows, targets.problems, rounds):
            costs = targets.costs(problems).repeat(rounds, axis=0)
            for problem in costs:
                _thin_negatives(problem, fraction, generator)
            solver = self._solver(rows, costs, seed)
            solver.descend(C, self.tol, self.max_iter)
            planes.append(solver.hyperplanes().unflatten(0, (-1, rounds)).mean(1))
            passes = max(passes, int(solver.passes.max()))
        self._keep(rows, targets, torch.cat(planes), passes)
        return self


def _are_class_numbers(y: Any, count: int) -> bool:
    return type(y) is np.ndarray and y.dtype.kind in "biu" and y.shape == (count,)


def _thin_negatives(costs: Array, fraction: float, generator: np.random.Generator) -> None:
    negatives = np.flatnonzero(costs < 0)
    kept = max(round(fraction * len(negatives)), int((costs > 0).sum()), 1)
    costs[generator.permutation(negatives)[kept:]] = 0
