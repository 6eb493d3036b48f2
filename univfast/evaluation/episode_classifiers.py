"""Classifiers that are fitted to the support sets of many episodes at once.

All three see the items only through inner products. csrc/episodes takes those from the rows where
they lie, or from one Gram matrix if the episodes reuse few, long rows.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.evaluation.episodes import Episodes
from univfast.ops import _native
from univfast.ops.arrays import Array, as_floats, as_integers, as_tensor, keeps_array_kind
from univfast.ops.checks import check_integer, check_number, check_shape

CLASSIFIERS = ("prototype", "knn", "svm")  # In the order in which the kernel numbers them.

_BLOCK_ELEMENTS = 1 << 20
_PRODUCTS_PER_CALL = 1 << 34  # Multiplications; Ctrl-C gets through between calls.
_GRAM_BYTES = 1 << 28
# In multiplications: reading one feature from a row far away, and one entry of a Gram matrix.
_READ_COST, _LOOKUP_COST = 8, 64
_MAX_FLOAT32_STIFFNESS = 1e3  # C times a row's squared length
_MOST_PIVOTED_ITEMS = 160  # Pivoting takes cubic time, so `LinearSVM` overtakes it.
_UNSOLVED = -1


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
        center = support.detach().mean(
            1, keepdim=True
        )  # Far from the origin, squares would cancel.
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
    sizes = [support.shape[1], queries.shape[1]]
    step = max(1, _BLOCK_ELEMENTS // max(1, sum(sizes) * support.shape[2]))
    predictions = []
    for own, truth, asked in zip(*(x.split(step) for x in (support, labels, queries)), strict=True):
        items = torch.cat([own, asked], dim=1).cpu()
        first, second = torch.arange(len(items) * sum(sizes)).view(items.shape[:2]).split(sizes, 1)
        predictions.append(
            _classify_rows(items.flatten(0, 1), first, truth.cpu(), second, classifier, k, C)
        )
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
    support, queries = (
        as_tensor("support", episodes.support),
        as_tensor("queries", episodes.queries),
    )
    used = torch.zeros(len(features), dtype=torch.bool)
    for rows in (support, queries):
        if rows.numel() and not 0 <= rows.min() <= rows.max() < len(features):
            raise ValueError(
                f"the episodes name rows {rows.min()} to {rows.max()}, "
                f"but features has {len(features)}"
            )
        used.index_fill_(0, rows.flatten(), True)
    if not used.all():
        places = used.cumsum(0) - 1
        support, queries = places.take(support), places.take(queries)
    items = features.index_select(0, used.nonzero()[:, 0].to(features.device))
    items = items.to("cpu", torch.promote_types(items.dtype, torch.float32))
    labels = torch.from_numpy(episodes.support_labels)
    check_shape("support", support, len(queries), len(labels))
    labels = labels.expand_as(support)
    return _classify_rows(items, support, labels, queries, classifier, k, C).to(features.device)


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


def _classify_rows(
    items: Tensor,
    support: Tensor,
    labels: Tensor,
    queries: Tensor,
    classifier: str,
    k: int,
    C: float,
) -> Tensor:
    """Overwrites `items [N, D]`, to which `support` and `queries` point."""
    if classifier not in CLASSIFIERS:
        known = ", ".join(CLASSIFIERS)
        raise ValueError(f"unknown classifier {classifier!r}: expected one of {known}")
    k, C = check_integer("k", k, 1, support.shape[1]), check_number("C", C, 1e-12)
    check_integer("the number of features", items.shape[1], 1)
    predictions = torch.full(queries.shape, _UNSOLVED)
    if not predictions.numel():
        return predictions

    center = items.mean(0)  # Far from the origin, squares would cancel.
    squares = torch.linalg.vector_norm(items.sub_(center), dim=1).square()
    if not (4 * squares.max()).isfinite():
        raise ValueError("the features must be finite, and small enough to square")
    shares = torch.zeros_like(squares)
    if classifier == "svm":
        if C * squares.max() > _MAX_FLOAT32_STIFFNESS:
            items, center = items.double(), center.double()
        # Gives back what centring took from the kernel, and adds the constant feature.
        shares = (
            _products(center[None], items)[0].double() + (center.double().square().sum() + 1) / 2
        )

    if classifier != "svm" or support.shape[1] <= _MOST_PIVOTED_ITEMS:
        ways = int(labels[0].max()) + 1
        passes = support.shape[1] if classifier == "knn" else max(ways, _READ_COST)
        size = support.shape[1] + queries.shape[1]
        direct, looked_up = size * items.shape[1] * passes, size * support.shape[1] * _LOOKUP_COST
        gram = len(items) ** 2 * items.itemsize <= _GRAM_BYTES and len(
            items
        ) * items.numel() / 2 < len(support) * (direct - looked_up)
        shared = (
            _products(items, items) if gram else items,
            gram,
            torch.stack([squares, shares], 1).double(),
        )
        step = math.ceil(_PRODUCTS_PER_CALL / max(direct, looked_up))
        for *rows, out in zip(
            *(x.split(step) for x in (support, labels, queries, predictions)), strict=True
        ):
            method = ways, CLASSIFIERS.index(classifier), k, C
            _native.run_on_cpu(
                "classify_episodes", *shared, *(x.contiguous() for x in rows), *method, out
            )

    for episode in (predictions[:, 0] == _UNSOLVED).nonzero()[:, 0].tolist():
        from univfast.estimators import LinearSVM

        svm = LinearSVM(C, tol=1e-8).fit(items[support[episode]] + center, labels[episode])
        predictions[episode] = torch.from_numpy(svm.predict(items[queries[episode]] + center))
    return predictions


def _products(left: Tensor, right: Tensor) -> Tensor:
    products = left.new_empty(len(left), len(right))
    _native.run_on_cpu("row_products", left, right, 0, len(left), products)
    return products
