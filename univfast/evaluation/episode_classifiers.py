"""Classifiers that are fitted to the support sets of many episodes at once."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.evaluation.episodes import Episodes
from univfast.ops.arrays import Array, as_floats, as_tensor, keeps_array_kind
from univfast.ops.checks import check_integer, check_number, check_shape, check_values

CLASSIFIERS = ("prototype", "knn", "svm")
_BLOCK_ELEMENTS = 1 << 21
_FULL_EXCHANGES = 30


@keeps_array_kind
def prototype_logits(support: Array, labels: Array, queries: Array) -> Array:
    """Minus the squared distance from each query to each class's mean. Differentiable.

    Args:
        support: `[episodes, S, D]`.
        labels: `[S]` or `[episodes, S]`, from 0 to `ways - 1`.
        queries: `[episodes, Q, D]`.

    Returns:
        `[episodes, Q, ways]`.
    """
    support, members, queries = _checked(support, labels, queries)
    shares = members.to(support.dtype) / members.sum(1, keepdim=True)
    return -_squared_distances(queries, shares.mT @ support)


@keeps_array_kind
@torch.no_grad()
def classify(
    support: Array,
    labels: Array,
    queries: Array,
    classifier: str = "prototype",
    *,
    k: int = 1,
    C: float = 1.0,
) -> Array:
    """Label the queries `[episodes, Q]`. The arrays are those of `prototype_logits`.

    `prototype`, `knn` and `svm` predict as scikit-learn's `NearestCentroid()`,
    `KNeighborsClassifier(k)` and `LinearSVC(C=C)`.
    """
    if classifier not in CLASSIFIERS:
        raise ValueError(
            f"unknown classifier {classifier!r}: expected one of {', '.join(CLASSIFIERS)}"
        )
    support, members, queries = _checked(support, labels, queries)
    check_values("support", support, -math.inf)
    check_values("queries", queries, -math.inf)
    if classifier == "prototype":
        return prototype_logits(support, labels, queries).argmax(-1)
    if classifier == "knn":
        k = check_integer("k", k, 1, support.shape[1])
        nearest = _squared_distances(queries, support).argsort(stable=True)[..., :k]
        return members[torch.arange(len(members))[:, None, None], nearest].sum(2).argmax(-1)
    C = check_number("C", C, 1e-12)
    size = max(1, _BLOCK_ELEMENTS // (members.shape[2] * members.shape[1] ** 2))
    blocks = zip(support.split(size), members.split(size), queries.split(size), strict=True)
    return torch.cat([_svm_scores(*block, C).argmax(-1) for block in blocks])


@keeps_array_kind
def classify_episodes(
    features: Array,
    episodes: Episodes,
    classifier: str = "prototype",
    *,
    k: int = 1,
    C: float = 1.0,
) -> Array:
    """`classify` for episodes that point to rows of `features [items, D]`, in bounded memory."""
    features = as_floats("features", features)
    size = max(1, _BLOCK_ELEMENTS // (episodes.queries.shape[1] * features.shape[1]))
    blocks = (episodes[start : start + size] for start in range(0, len(episodes), size))
    return torch.cat(
        [
            classify(
                features[b.support], b.support_labels, features[b.queries], classifier, k=k, C=C
            )
            for b in blocks
        ]
    )


def _checked(support: Array, labels: Array, queries: Array) -> tuple[Tensor, Tensor, Tensor]:
    """Also turns the labels into memberships `[episodes, S, ways]`."""
    support = as_floats("support", support)
    queries = as_floats("queries", queries, support)
    check_shape("support", support, "episodes", "S", "D")
    check_shape("queries", queries, len(support), "Q", support.shape[2])
    labels = as_tensor("labels", labels).to(support.device)
    check_shape("labels", labels, *support.shape[labels.ndim < 2 : 2])
    members = F.one_hot(labels.long()).expand(len(support), -1, -1)
    dtype = torch.promote_types(torch.promote_types(support.dtype, queries.dtype), torch.float32)
    return support.to(dtype), members, queries.to(dtype)


def _squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    center = points.detach().mean(1, keepdim=True)  # Far from the origin, the squares would cancel.
    queries, points = queries - center, points - center
    lengths = queries.square().sum(-1)[..., None] + points.square().sum(-1)[:, None]
    return torch.baddbmm(lengths, queries, points.mT, alpha=-2)


def _svm_scores(support: Tensor, members: Tensor, queries: Tensor, C: float) -> Tensor:
    """Solves the duals of the squared hinge exactly, by block principal pivoting."""
    support, signs = support.double(), 2.0 * members.mT.double() - 1
    identity = torch.eye(support.shape[1], dtype=support.dtype, device=support.device)
    kernel = support @ support.mT + 1 + identity / (2 * C)
    active, duals = torch.ones_like(signs, dtype=torch.bool), torch.zeros_like(signs)
    pending, rounds = active[..., 0].nonzero(as_tuple=True), 0
    while len(pending[0]):
        own, on, wanted = kernel[pending[0]], active[pending], signs[pending]
        system = torch.where(on[:, None] & on[..., None], own, identity)
        duals[pending] = found = torch.linalg.solve(system, wanted * on)
        margins = wanted * (own @ found[..., None])[..., 0]
        wrong = torch.where(on, wanted * found < 0, margins < 1 - 1e-7)
        if (rounds := rounds + 1) > _FULL_EXCHANGES:  # One exchange at a time cannot cycle.
            wrong &= wrong.cumsum(1) == 1
        active[pending] = on ^ wrong
        pending = tuple(index[wrong.any(1)] for index in pending)
    return (queries.double() @ support.mT + 1) @ duals.mT
