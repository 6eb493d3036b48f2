"""Classifiers that are fitted to the support sets of many episodes at once.

All three see the items only through inner products. csrc/episodes takes those from the rows where
they lie, or from one Gram matrix if the episodes reuse few, long rows.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.common.arrays import Array, as_floats, as_integers, as_tensor, keeps_array_kind
from univfast.common.checks import check_integer, check_number, check_shape
from univfast.evaluation.episodes import Episodes
from univfast.ops import backends
from univfast.ops.products import row_products

CLASSIFIERS = ("prototype", "knn", "svm")  # In the order in which the kernel numbers them.

_BLOCK_ELEMENTS = 1 << 20
_PRODUCTS_PER_CALL = 1 << 34  # Multiplications; Ctrl-C gets through between calls.
_GRAM_BYTES = 1 << 28
# In multiplications: reading one feature from a row far away, and one entry of a Gram matrix.
_READ_COST, _LOOKUP_COST = 8, 64
_MAX_FLOAT32_STIFFNESS = 1e3  # C times a row's squared length
_MOST_PIVOTED_ITEMS = 160  # Pivoting takes cubic time, so `LinearSVM` overtakes it.
_UNSOLVED = -1


class _Method(NamedTuple):
    classifier: str
    k: int
    C: float


class _Rows(NamedTuple):
    support: Tensor  # [episodes, S]
    labels: Tensor  # [episodes, S]
    queries: Tensor  # [episodes, Q]


@keeps_array_kind
def prototype_logits(support: Array, labels: Array, queries: Array) -> Array:
    """Minus the squared distance from each query to each class's mean. Differentiable.

    Args:
        support: `[episodes, S, D]`.
        labels: `[S]` or `[episodes, S]`, from 0 to `ways - 1`.
        queries: `[episodes, Q, D]`.

    Returns:
        `[episodes, Q, ways]`, in float32 or float64.
    """
    support, labels, queries = _checked(support, labels, queries)
    members = F.one_hot(labels, _count_ways(labels)).to(support.dtype)
    with torch.autocast(support.device.type, enabled=False):
        # Far from the origin, squares would cancel.
        center = support.detach().mean(1, keepdim=True)
        prototypes = (members / members.sum(1, keepdim=True)).mT @ (support - center)
        queries = queries - center
        squares = queries.square().sum(-1)[..., None] + prototypes.square().sum(-1)[:, None]
        return torch.baddbmm(squares, queries, prototypes.mT, beta=-1, alpha=2)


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
    """Label the queries `[episodes, Q]`, on the CPU. The arrays are those of `prototype_logits`.

    `prototype`, `knn` and `svm` predict as scikit-learn's `NearestCentroid()`,
    `KNeighborsClassifier(k)` and `LinearSVC(C=C)`.
    """
    support, labels, queries = _checked(support, labels, queries)
    _count_ways(labels)
    method = _checked_method(classifier, k, C, support.shape[1])
    sizes = [support.shape[1], queries.shape[1]]
    step = max(1, _BLOCK_ELEMENTS // max(1, sum(sizes) * support.shape[2]))
    predictions = []
    for own, truth, asked in zip(*(x.split(step) for x in (support, labels, queries)), strict=True):
        items = torch.cat([own, asked], dim=1).cpu()
        first, second = torch.arange(len(items) * sum(sizes)).view(items.shape[:2]).split(sizes, 1)
        rows = _Rows(first, truth.cpu(), second)
        predictions.append(_classify_rows(items.flatten(0, 1), rows, method))
    return torch.cat(predictions).to(support.device)


@keeps_array_kind
@torch.no_grad()
def classify_episodes(
    features: Array,
    episodes: Episodes,
    classifier: str = "prototype",
    *,
    k: int = 1,
    C: float = 1.0,
) -> Array:
    """`classify` for episodes that point to rows of `features [items, D]`.

    It copies the rows in use once, however many episodes there are.
    """
    features = as_floats("features", features)
    check_shape("features", features, "items", "D")
    support = as_tensor("support", episodes.support)
    queries = as_tensor("queries", episodes.queries)
    labels = torch.from_numpy(episodes.support_labels)
    check_shape("support", support, len(queries), len(labels))
    method = _checked_method(classifier, k, C, len(labels))
    episodes.check_rows(len(features))

    used = torch.zeros(len(features), dtype=torch.bool)
    used.index_fill_(0, support.flatten(), True).index_fill_(0, queries.flatten(), True)
    if not used.all():
        places = used.cumsum(0) - 1
        support, queries = places.take(support), places.take(queries)
    items = features.index_select(0, used.nonzero()[:, 0].to(features.device))
    items = items.to("cpu", torch.promote_types(items.dtype, torch.float32))
    rows = _Rows(support, labels.expand_as(support), queries)
    return _classify_rows(items, rows, method).to(features.device)


def _checked_method(classifier: str, k: int, C: float, probes: int) -> _Method:
    if classifier not in CLASSIFIERS:
        known = ", ".join(CLASSIFIERS)
        raise ValueError(f"unknown classifier {classifier!r}: expected one of {known}")
    return _Method(classifier, check_integer("k", k, 1, probes), check_number("C", C, 1e-12))


def _checked(support: Array, labels: Array, queries: Array) -> tuple[Tensor, Tensor, Tensor]:
    support = as_floats("support", support)
    queries = as_floats("queries", queries, support)
    check_shape("support", support, "episodes", "S", "D")
    check_shape("queries", queries, len(support), "Q", support.shape[2])
    labels = as_integers("labels", as_tensor("labels", labels).to(support.device), support)
    check_shape("labels", labels, *(support.shape[:2] if labels.ndim > 1 else support.shape[1:2]))
    if not support.shape[1]:
        raise ValueError("support must hold at least one item an episode, got none")
    dtype = torch.promote_types(torch.promote_types(support.dtype, queries.dtype), torch.float32)
    return support.to(dtype), labels.expand(support.shape[:2]), queries.to(dtype)


def _count_ways(labels: Tensor) -> int:
    if not len(labels):
        return 1
    low, high = map(int, labels.aminmax())
    if low < 0 or high >= labels.shape[1]:
        raise ValueError(f"labels must number an episode's classes from 0, got {low} to {high}")
    present = labels.new_zeros(len(labels), high + 1).scatter_(1, labels, 1)
    if not present.all():
        episode, label = (present == 0).nonzero()[0].tolist()
        raise ValueError(f"episode {episode} has no support item of the class {label}")
    return high + 1


def _classify_rows(items: Tensor, rows: _Rows, method: _Method) -> Tensor:
    """Overwrites `items [N, D]`, to which `rows` point."""
    check_integer("the number of features", items.shape[1], 1)
    predictions = torch.full(rows.queries.shape, _UNSOLVED)
    if not predictions.numel():
        return predictions
    items, center, terms = _centered(items, method)
    if method.classifier != "svm" or rows.support.shape[1] <= _MOST_PIVOTED_ITEMS:
        _run_kernel(items, terms, rows, method, predictions)
    for episode in (predictions[:, 0] == _UNSOLVED).nonzero()[:, 0].tolist():
        from univfast.estimators import LinearSVM

        support, labels, queries = (part[episode] for part in rows)
        svm = LinearSVM(method.C, tol=1e-8).fit(items[support] + center, labels)
        predictions[episode] = torch.from_numpy(svm.predict(items[queries] + center))
    return predictions


def _centered(items: Tensor, method: _Method) -> tuple[Tensor, Tensor, Tensor]:
    """The items less their mean, that mean, and the two terms `[N, 2]` that the kernel adds.

    The first is an item's squared length. The second gives back what centring took from an SVM's
    inner products, and adds its constant feature.
    """
    center = items.mean(0)  # Far from the origin, squares would cancel.
    squares = torch.linalg.vector_norm(items.sub_(center), dim=1).square()
    if not (4 * squares.max()).isfinite():
        raise ValueError("the features must be finite, and small enough to square")
    shares = torch.zeros_like(squares)
    if method.classifier == "svm":
        if method.C * squares.max() > _MAX_FLOAT32_STIFFNESS:
            items, center = items.double(), center.double()
        constant = (center.double().square().sum() + 1) / 2
        shares = row_products(center[None], items)[0].double() + constant
    return items, center, torch.stack([squares, shares], 1).double()


def _run_kernel(
    items: Tensor, terms: Tensor, rows: _Rows, method: _Method, predictions: Tensor
) -> None:
    """Fills `predictions`, but for any episode whose SVMs it cannot solve."""
    (count, dim), (episodes, probes) = items.shape, rows.support.shape
    ways, size = int(rows.labels[0].max()) + 1, probes + rows.queries.shape[1]
    # What an episode costs, in multiplications.
    from_rows = size * dim * (probes if method.classifier == "knn" else max(ways, _READ_COST))
    from_gram = size * probes * _LOOKUP_COST
    gram_pays = count**2 * dim / 2 < episodes * (from_rows - from_gram)
    use_gram = gram_pays and count**2 * items.itemsize <= _GRAM_BYTES

    shared = row_products(items, items) if use_gram else items, use_gram, terms
    settings = ways, CLASSIFIERS.index(method.classifier), method.k, method.C
    step = math.ceil(_PRODUCTS_PER_CALL / max(from_rows, from_gram))
    for start in range(0, episodes, step):
        own = slice(start, start + step)
        parts = (part[own].contiguous() for part in rows)
        backends.run_on_cpu("classify_episodes", *shared, *parts, *settings, predictions[own])
