"""Probes: simple classifiers with one setting, chosen by cross-validation on the training rows.

The folds depend on the labels, the groups and the seed alone, so all pairs get the same ones.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from univfast.common.sampling import (
    NEVER_HELD_OUT,
    Labels,
    Rows,
    balancing_weights,
    some_groups,
    validation_folds,
)
from univfast.evaluation.classifiers.heads import Head, LinearHead, NeighborHead
from univfast.metrics.classification import task_score
from univfast.ops.neighbors import PreparedBank
from univfast.ops.ridge import Problem, prepare_ridge

FOLDS = 3
MAX_HELD_OUT_DECISIONS = 1 << 24
# On a small task one image can decide between two values of C, so the folds get no shortcut.
_SVM_TOLERANCE = 1e-6
_LOGISTIC_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class FittedProbe:
    """`held_out[i]` is what a model that saw neither it nor its group decided about training row
    `held_out_rows[i]`, or NaN if the row could not be held out, as a class's only one cannot.

    The rows are all of them, in order, up to `MAX_HELD_OUT_DECISIONS`, and then a sample.
    """

    head: Head
    setting: dict[str, float]
    held_out: NDArray[np.float32]  # [rows, classes]
    held_out_rows: Rows


class _Task(NamedTuple):
    features: Tensor
    labels: Labels
    classes: int
    weights: NDArray[np.float64]
    groups: Rows | None
    seed: int
    folds: Rows  # Each row's, or NEVER_HELD_OUT.
    kept: Rows  # The rows whose held-out decisions are wanted.

    @property
    def multilabel(self) -> bool:
        return self.labels.ndim == 2

    def blank_decisions(self, *shape: int) -> NDArray[np.float32]:
        return np.full((*shape, len(self.kept), self.classes), np.nan, np.float32)

    def truth(self, rows: Rows | slice = slice(None)) -> Tensor:
        labels = self.labels[rows]
        return torch.tensor(labels != 0 if self.multilabel else labels, device=self.features.device)


class _Sample(NamedTuple):
    features: Tensor
    members: Tensor  # [rows, classes] of bool
    weights: Tensor
    multilabel: bool


_Choice = tuple[Head, float, NDArray[np.float32]]  # With its setting and its held-out decisions.


@dataclass(frozen=True)
class Probe:
    """`choose` fits with the best of the values. Ties go to the earlier one."""

    choose: Callable[["Probe", _Task], _Choice]
    setting: str
    values: tuple[float, ...]
    unvalidated: float  # For tasks too small to hold anything out.
    folds: int | None = FOLDS  # None if each image or group is left out in turn.


def fit_probe(
    name: str,
    features: Tensor,
    labels: Labels,
    seed: int,
    groups: Rows | None = None,
    balanced: bool = False,
) -> FittedProbe:
    """The head is on the features' device, and calibrated on the held-out decisions.

    If `balanced`, every class of a single-label task weighs the same, in the fit and in the choice.
    """
    probe, multilabel = PROBES[name], labels.ndim == 2
    classes = labels.shape[1] if multilabel else int(labels.max()) + 1
    weights = balancing_weights(labels) if balanced and not multilabel else np.ones(len(labels))
    folds = validation_folds(labels, FOLDS, seed, groups)
    kept = some_groups(np.arange(len(labels)), MAX_HELD_OUT_DECISIONS // classes, seed, groups)
    task = _Task(features, labels, classes, weights, groups, seed, folds, kept)
    head, value, held_out = probe.choose(probe, task)
    head.calibrate(torch.from_numpy(held_out).to(features.device), task.truth(kept))
    return FittedProbe(head, {probe.setting: value}, held_out, kept)


def _by_folds(
    fit: Callable[[_Sample, Sequence[float]], Iterator[Head]], probe: Probe, task: _Task
) -> _Choice:
    """`fit` yields a head for each of the values that it is given."""
    features, labels, weights = task.features, task.labels, task.weights
    members = task.truth()
    if not task.multilabel:
        members = members[:, None] == torch.arange(task.classes, device=members.device)
    columns = features, members, features.new_tensor(weights)

    def score(decisions: NDArray[np.float32], rows: NDArray[np.bool_]) -> float:
        if task.multilabel:
            return rows.sum() * np.nan_to_num(task_score(decisions, labels[rows]))
        return weights[rows] @ (decisions.argmax(axis=1) == labels[rows])

    scores, held_out = np.zeros(len(probe.values)), task.blank_decisions(len(probe.values))
    folds = np.setdiff1d(task.folds, NEVER_HELD_OUT)
    for rows in (task.folds == fold for fold in folds):
        others, own, weighing = (column[torch.from_numpy(~rows)] for column in columns)
        tested, places = features[torch.from_numpy(rows)], np.isin(rows.nonzero()[0], task.kept)
        for trial, head in enumerate(
            fit(_Sample(others, own, weighing, task.multilabel), probe.values)
        ):
            decisions = head(tested).numpy(force=True)
            scores[trial] += score(decisions, rows)
            held_out[trial, rows[task.kept]] = decisions[places]
    best = scores.round(6).argmax()
    value = probe.values[best] if len(folds) else probe.unvalidated
    (head,) = fit(_Sample(*columns, task.multilabel), [value])
    return head, value, held_out[best].copy()


def _ridge(probe: Probe, task: _Task) -> _Choice:
    """Chooses by squared error. Accuracy would be misled where classes are small, since the class
    of the row that is left out is then clearly the rarest.
    """
    features, held_out = task.features, task.blank_decisions()
    features = features.cpu() if features.is_mps else features  # It may need float64.
    on_device = partial(torch.tensor, device=features.device)
    groups = None if task.groups is None else on_device(task.groups)
    labels = task.truth().to(features.device)
    problem = Problem(features, labels, task.classes, on_device(task.weights), groups)
    ridge, alpha = prepare_ridge(problem, min(probe.values)), probe.unvalidated
    if (validated := task.folds[task.kept] != NEVER_HELD_OUT).any():
        rows = on_device(task.kept[validated])
        errors = ridge.errors(probe.values, rows)
        alpha = probe.values[int((errors / errors.max()).round(decimals=6).argmin())]
        held_out[validated] = ridge.held_out([alpha], rows)[:, 0].numpy(force=True)
    return LinearHead(*ridge.solve(alpha)).to(task.features), alpha, held_out


def _svm(probe: Probe, task: _Task) -> _Choice:
    if task.multilabel:
        return _by_folds(_svms, probe, task)
    from univfast.evaluation.classifiers.svm_folds import RecordingSVM

    # Its folds are the task's, and it shares most of the work between them and the values.
    svm = RecordingSVM(
        probe.values, FOLDS, tol=_SVM_TOLERANCE, cv_tol=_SVM_TOLERANCE, random_state=task.seed
    )
    by_value = task.blank_decisions(len(probe.values))
    svm.record(task.kept, by_value).fit(task.features, task.labels, task.weights, task.groups)
    held_out = by_value[probe.values.index(svm.C_), :, : len(svm.coef_)]
    head = _svm_head(svm.coef_, svm.intercept_).to(task.features.device)
    return head, svm.C_, _for_each_class(held_out.T).T.copy()


def _svms(sample: _Sample, Cs: Sequence[float]) -> Iterator[Head]:
    from univfast.estimators import LinearSVM

    for C in Cs:
        svm = LinearSVM(C, tol=_SVM_TOLERANCE).fit(sample.features, sample.members.int())
        yield _svm_head(svm.coef_, svm.intercept_).to(sample.features.device)


def _svm_head(weight: NDArray[np.float32], bias: NDArray[np.float32]) -> LinearHead:
    return LinearHead(*(torch.from_numpy(_for_each_class(part)) for part in (weight, bias)))


def _for_each_class(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """For two classes, an SVM keeps the second one's hyperplane only."""
    return np.concatenate([-values, values]) if len(values) == 1 else values


def _logistic_regressions(sample: _Sample, Cs: Sequence[float]) -> Iterator[Head]:
    """Minimise scikit-learn's objective, `|w|^2 / 2 + C sum(loss)`, each C from the one before."""
    from univfast.estimators.affine import AffineSolver

    features, members, weights, multilabel = sample
    targets, classes = members.to(features.dtype), members.shape[1]

    def loss(logits: Tensor, rows: slice) -> Tensor:
        if not multilabel:
            return F.cross_entropy(logits, targets[rows], reduction="none")
        return F.binary_cross_entropy_with_logits(logits, targets[rows], reduction="none").sum(1)

    curvature = 0.05 / classes  # Half the mean of p (1 - p), if the right class has a p of 0.95.
    solver = AffineSolver(features, weights, classes, loss, curvature, tol=_LOGISTIC_TOLERANCE)
    for C in Cs:
        matrix, bias = solver.solve(0.5 / C)
        yield LinearHead(matrix.T, bias)


def _neighbor_votes(sample: _Sample, ks: Sequence[float]) -> Iterator[Head]:
    bank, members, weights, _ = sample
    prepared = PreparedBank(bank)
    for k in ks:
        yield NeighborHead(prepared, members, torch.tensor(min(int(k), len(bank))), weights)


PROBES = {
    "svm": Probe(_svm, "C", (0.01, 0.1, 1.0, 10.0, 100.0), unvalidated=1.0),
    "ridge": Probe(
        _ridge,
        "alpha",
        (100.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4),
        unvalidated=0.1,
        folds=None,
    ),
    "logistic": Probe(
        partial(_by_folds, _logistic_regressions),
        "C",
        (0.1, 1.0, 10.0, 1e2, 1e3, 1e4),
        unvalidated=1e2,
    ),
    "knn": Probe(partial(_by_folds, _neighbor_votes), "k", (50, 20, 10, 5, 1), unvalidated=1),
}
