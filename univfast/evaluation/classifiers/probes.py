"""Probes: simple classifiers with one setting, chosen by cross-validation on the training rows.

The folds depend on the labels, the groups and the seed alone, so all pairs get the same ones.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from univfast.common.sampling import Labels, Rows, balancing_weights
from univfast.evaluation.classifiers.heads import LinearHead, NeighborHead
from univfast.metrics.classification import task_score

FOLDS = 3
# On a small task one image can decide between two values of C, so the folds get no shortcut.
_SVM_TOLERANCE = 1e-6
_LOGISTIC_TOLERANCE = 1e-6


class _Sample(NamedTuple):
    features: Tensor
    members: Tensor  # [rows, classes] of bool
    weights: Tensor
    multilabel: bool


@dataclass(frozen=True)
class Probe:
    """`fit` yields a head for each of the values that it is given. Ties go to the earlier value."""

    fit: Callable[[_Sample, Sequence[float]], Iterator[nn.Module]]
    setting: str
    values: tuple[float, ...]
    unvalidated: float  # For tasks too small to hold anything out.


def fit_probe(
    name: str,
    features: Tensor,
    labels: Labels,
    seed: int,
    groups: Rows | None = None,
    balanced: bool = False,
) -> tuple[nn.Module, dict[str, float]]:
    """Return the head, on the features' device, and its chosen setting.

    If `balanced`, every class of a single-label task weighs the same, in the fit and in the choice.
    """
    from univfast.estimators import LinearSVMCV

    probe, multilabel = PROBES[name], labels.ndim == 2
    weights = balancing_weights(labels) if balanced and not multilabel else np.ones(len(labels))
    if name == "svm" and not multilabel:  # It shares most of the work between folds and values.
        svm = LinearSVMCV(
            probe.values, FOLDS, tol=_SVM_TOLERANCE, cv_tol=_SVM_TOLERANCE, random_state=seed
        ).fit(features, labels, weights, groups)
        return _svm_head(svm.coef_, svm.intercept_).to(features.device), {"C": svm.C_}

    members = labels != 0 if multilabel else labels[:, None] == np.arange(labels.max() + 1)
    columns = features, torch.from_numpy(members).to(features.device), features.new_tensor(weights)

    def score(head: nn.Module, rows: NDArray[np.bool_]) -> float:
        decisions = head(features[torch.from_numpy(rows)]).numpy(force=True)
        if multilabel:
            return rows.sum() * np.nan_to_num(task_score(decisions, labels[rows]))
        return weights[rows] @ (decisions.argmax(axis=1) == labels[rows])

    value = probe.unvalidated
    if folds := _folds(labels, seed, groups):
        scores = np.zeros(len(probe.values))
        for held_out in folds:
            rows, own, weighing = (column[torch.from_numpy(~held_out)] for column in columns)
            heads = probe.fit(_Sample(rows, own, weighing, multilabel), probe.values)
            scores += [score(head, held_out) for head in heads]
        value = probe.values[scores.round(6).argmax()]
    (head,) = probe.fit(_Sample(*columns, multilabel), [value])
    return head, {probe.setting: value}


def _folds(labels: Labels, seed: int, groups: Rows | None) -> list[NDArray[np.bool_]]:
    """The rows that `LinearSVMCV` would hold out."""
    from univfast.estimators.folds import make_folds
    from univfast.estimators.targets import Targets

    targets = Targets(labels if labels.ndim == 1 else labels != 0, None, None)
    return [fold.test > 0 for fold in make_folds(FOLDS, None, targets, seed, groups)]


def _svms(sample: _Sample, Cs: Sequence[float]) -> Iterator[nn.Module]:
    from univfast.estimators import LinearSVM

    for C in Cs:
        svm = LinearSVM(C, tol=_SVM_TOLERANCE).fit(sample.features, sample.members.int())
        yield _svm_head(svm.coef_, svm.intercept_).to(sample.features.device)


def _svm_head(weight: NDArray[np.float32], bias: NDArray[np.float32]) -> LinearHead:
    if len(weight) == 1:  # For two classes, an SVM keeps the second one's hyperplane only.
        weight, bias = np.concatenate([-weight, weight]), np.concatenate([-bias, bias])
    return LinearHead(torch.from_numpy(weight), torch.from_numpy(bias))


def _logistic_regressions(sample: _Sample, Cs: Sequence[float]) -> Iterator[nn.Module]:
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


def _neighbor_votes(sample: _Sample, ks: Sequence[float]) -> Iterator[nn.Module]:
    bank, members, weights, _ = sample
    for k in ks:
        yield NeighborHead(bank, members, torch.tensor(min(int(k), len(bank))), weights)


PROBES = {
    "svm": Probe(_svms, "C", (0.01, 0.1, 1.0, 10.0, 100.0), unvalidated=1.0),
    "logistic": Probe(_logistic_regressions, "C", (0.1, 1.0, 10.0, 1e2, 1e3, 1e4), unvalidated=1e2),
    "knn": Probe(_neighbor_votes, "k", (50, 20, 10, 5, 1), unvalidated=1),
}
