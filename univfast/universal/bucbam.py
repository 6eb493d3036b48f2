"""A finer source problem by BUCBAM: split each class far too finely, then merge bottom-up.

The steps and thresholds are after the paper; the classifiers' details are our own.
"""

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from univfast.common.checks import check_choice, check_integer, check_number
from univfast.estimators.affine import AffineSolver
from univfast.ops import knn
from univfast.ops.clustering.kmeans import kmeans_labels
from univfast.universal.source_problems import SourceProblem, check_problem

_NEGATIVES = 1000
# On half the squared weights. A cluster then scores about 0.95 itself, well over the thresholds.
_PENALTY = 1e-3


def split_by_bucbam(
    problem: SourceProblem,
    model: Any,
    merging: str = "SS",
    *,
    clusters: int = 32,
    min_size: int = 15,
    high: float = 0.8,
    medium: float = 0.4,
    seed: int = 0,
) -> SourceProblem:
    """Split each class into as many as it has distinct looks. `dog` becomes `dog/0`, `dog/1`, ...

    Args:
        model: The network trained on `problem`, any other model, or features `[images, D]`.
        merging: Two clusters merge under "SS" if each one's classifier scores the other above
            `high`; under "AS", one of the two scores need only be above `medium`.
        clusters: How many k-means starts with in each class.
        min_size: Smaller clusters are dissolved. A class with no larger one stays whole.
    """
    check_problem(problem)
    check_choice("merging", merging, ("SS", "AS"))
    clusters = check_integer("clusters", clusters, 2)
    min_size = check_integer("min_size", min_size, 1)
    high, medium = check_number("high", high, 0, 1), check_number("medium", medium, 0, 1)
    weaker = high if merging == "SS" else min(medium, high)

    features = F.normalize(problem.features(model))
    features -= features.mean(0)
    features /= features.norm() / len(features) ** 0.5 or 1  # So that one penalty suits any model.
    shuffled = np.random.default_rng(seed).permutation(len(features))
    by_class = np.argsort(problem.labels, kind="stable")
    parts = np.zeros(len(features), np.int64)
    for label, rows in enumerate(np.split(by_class, np.bincount(problem.labels).cumsum()[:-1])):
        own = features[rows]
        found = _dissolve_small(own, kmeans_labels(own, clusters, seed), min_size)
        if found.any():
            others = shuffled[: _NEGATIVES + len(rows)]
            others = others[problem.labels[others] != label][:_NEGATIVES]
            parts[rows] = _merge(_affinities(own, found, features[others]), high, weaker)[found]
    if not parts.any():
        warnings.warn(
            "BUCBAM split no class. Small classes need fewer `clusters` and a lower `min_size`; "
            "a higher `high` merges less.",
            stacklevel=2,
        )
    names = [f"{problem.classes[c]}/{part}" for c, part in zip(problem.labels, parts, strict=True)]
    return problem.relabelled(names, f"bucbam-{merging}")


def _dissolve_small(rows: Tensor, found: NDArray[np.int64], min_size: int) -> NDArray[np.int64]:
    """Each row of a small cluster joins its nearest neighbour in a large one."""
    large = np.bincount(found)[found] >= min_size
    if not large.any():
        return np.zeros_like(found)
    found[~large] = found[large][knn(rows.numpy()[~large], rows.numpy()[large], 1)[1][:, 0]]
    return np.unique(found, return_inverse=True)[1]


def _affinities(rows: Tensor, found: NDArray[np.int64], negatives: Tensor) -> Tensor:
    """`[k, l]`: the mean score on cluster l of a logistic regression for k against `negatives`.

    All are fitted at once, and in each the two sides weigh the same.
    """
    members = F.one_hot(torch.from_numpy(found)).float()
    shares, clusters = members / members.sum(0), members.shape[1]
    targets = F.pad(members, (0, 0, 0, len(negatives)))
    used = F.pad(members, (0, 0, 0, len(negatives)), value=1)  # No cluster is another's negative.
    weights = torch.cat([shares.sum(1), torch.ones(len(negatives)) / len(negatives)])

    def loss(logits: Tensor, block: slice) -> Tensor:
        return F.binary_cross_entropy_with_logits(
            logits, targets[block], used[block], reduction="none"
        ).sum(1)

    solver = AffineSolver(torch.cat([rows, negatives]), weights, clusters, loss, 0.05 / clusters)
    matrix, bias = solver.solve(_PENALTY / 2)
    return torch.addmm(bias, rows, matrix).sigmoid().T @ shares


def _merge(affinities: Tensor, stronger: float, weaker: float) -> NDArray[np.int64]:
    """Number the connected components of the pairs with one score above each threshold."""
    links = (affinities > stronger) & (affinities > weaker).T
    return connected_components(links.numpy(), directed=False)[1]
