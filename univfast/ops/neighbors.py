"""Exact nearest neighbours, and rectifying scores by their vote."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from univfast.common.arrays import (
    Array,
    as_floats,
    as_integers,
    as_tensor,
    cast,
    is_array,
    keeps_array_kind,
)
from univfast.common.checks import (
    can_read,
    check_choice,
    check_integer,
    check_number,
    check_shape,
    check_values,
)
from univfast.ops import backends
from univfast.ops.reference import neighbors as reference
from univfast.ops.reference import real_type
from univfast.ops.registration import Gradient, needs_gradient, operator

# knn's backward holds about this many differences at a time: in cache on a CPU, more on a GPU.
_CHUNK_ELEMENTS = {"cpu": 1 << 18, "other": 1 << 24}


_METRICS = ("l2", "dot", "cosine")  # In the order in which the kernels number them.


@keeps_array_kind
def knn(queries: Array, bank: Array, k: int, metric: str = "l2") -> tuple[Array, Array]:
    """For queries [Q, D], the k nearest rows of bank [M, D]: how near they are, and their indices.

    `"l2"` gives sums of squared differences, in ascending order. `"dot"` and `"cosine"` give
    similarities, in descending order; a row of zeros has the cosine 0 with any other. Ties go to
    the lower index and NaN comes last. 16-bit input gives float32 results.
    """
    queries = as_floats("queries", queries)
    queries, bank = _comparable("queries", queries, "bank", as_floats("bank", bank, queries))
    return _search(queries, bank, check_integer("k", k, 0, bank.shape[0]), _check_metric(metric))


class PreparedBank:
    """`knn` for one bank and many calls, which on the CPU share its lengths and its rounding.

    The rows are not copied, and must not change.
    """

    def __init__(self, rows: Tensor, metric: str = "l2") -> None:
        self.rows, self.metric = (
            as_floats("bank", rows).detach().resolve_neg().contiguous(),
            _check_metric(metric),
        )
        check_shape("bank", self.rows, "M", "D")
        self._prepared: dict[object, Tensor] = {}  # for each instruction set that has searched

    def __reduce__(self) -> tuple[type, tuple[Tensor, str]]:
        return PreparedBank, (self.rows, self.metric)  # Another processor may unpickle it.

    def search(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """As `knn(queries, rows, k, metric)`, to the last bit."""
        queries = as_floats("queries", queries).resolve_neg()
        rows = as_tensor("bank", self.rows, queries)
        queries, rows = _comparable("queries", queries, "bank", rows)
        k = check_integer("k", k, 0, rows.shape[0])
        # Gradients and tracing need the registered op.
        plain = can_read(queries) and type(queries) is Tensor and not needs_gradient(queries)
        if not (plain and rows is self.rows and rows.is_cpu and backends.serves(rows) and k):
            return _search(queries, rows, k, self.metric)
        return _run_knn(queries, rows, k, self.metric, self._prepare())

    def _prepare(self) -> Tensor:
        if backends.cpu not in self._prepared:
            arguments = "prepare_bank", self.rows, _METRICS.index(self.metric)
            size = backends.run_on_cpu(*arguments, None)
            prepared = self.rows.new_empty(size, dtype=torch.uint8)
            backends.run_on_cpu(*arguments, prepared)
            self._prepared[backends.cpu] = prepared
        return self._prepared[backends.cpu]


@keeps_array_kind
def rectify(
    scores: Array,
    keys: Array,
    bank_keys: Array,
    bank_labels: Array,
    k: int | Array = 50,
    alpha: float | Array = 0.5,
    bandwidth: float | Array = 0.1,
) -> Array:
    """Blends scores [Q, C] with the vote of each key's k nearest bank keys, at distances d:

        w = softmax(-d / (bandwidth * d[k - 1] + 1e-12))
        out = (1 - alpha) * scores + alpha * sum_i w_i * onehot(label_i)

    `bank_labels` is [M], or a matrix [M, C] whose rows replace the one-hot vectors. `k`, `alpha`
    and `bandwidth` may each be an array [Q]; `k` is cut to the bank's size.
    """
    scores = as_floats("scores", scores)
    check_shape("scores", scores, "Q", "C")
    keys, bank = as_floats("keys", keys, scores), as_floats("bank_keys", bank_keys, scores)
    if scores.dtype == torch.float64:
        keys = keys.double()
    keys, bank = _comparable("keys", keys, "bank_keys", bank)
    check_shape("keys", keys, scores.shape[0], "D")
    if bank.shape[0] == 0:
        raise ValueError("bank_keys must have at least one row, got none")
    wide_scores = cast(scores, real_type(keys.dtype))
    labels = _as_labels(bank_labels, wide_scores, bank.shape[0])

    shared = (
        bank.shape[0] if is_array(k) else min(check_integer("k", k, 1), bank.shape[0]),
        0.0 if is_array(alpha) else check_number("alpha", alpha, 0, 1),
        0.0 if is_array(bandwidth) else check_number("bandwidth", bandwidth, 0),
    )
    per_row = is_array(k) or is_array(alpha) or is_array(bandwidth)
    settings = _settings_table(wide_scores, k, alpha, bandwidth) if per_row else None
    reach = shared[0]
    if settings is not None and is_array(k) and settings.numel():
        reach = min(reach, _largest_k(settings))

    if backends.serves(keys, reach) and not needs_gradient(keys, bank, labels, settings):
        rectified = _rectify(wide_scores, keys, bank, labels, reach, *shared[1:], settings)
    else:
        _check_values(scores, labels, settings)
        if settings is None:
            settings = _settings_table(wide_scores, *shared)
        rectified = reference.vote(wide_scores, *_search(keys, bank, reach), labels, settings)
    return cast(rectified, scores.dtype)


def _check_metric(metric: str) -> str:
    return check_choice("metric", metric, _METRICS)


def _comparable(name: str, queries: Tensor, bank_name: str, bank: Tensor) -> tuple[Tensor, Tensor]:
    check_shape(name, queries, "Q", "D")
    if queries.shape[1] == 0:
        raise ValueError(f"{name} must have at least one column, got shape {list(queries.shape)}")
    check_shape(bank_name, bank, "M", queries.shape[1])
    if queries.dtype == bank.dtype:
        return queries, bank
    common = torch.promote_types(queries.dtype, bank.dtype)
    return queries.to(common), bank.to(common)


def _as_labels(bank_labels: Array, scores: Tensor, size: int) -> Tensor:
    labels = as_tensor("bank_labels", bank_labels, scores)
    if labels.ndim == 2:
        check_shape("bank_labels", labels, size, scores.shape[1])
        return labels.to(scores.dtype)
    check_shape("bank_labels", labels, size)
    return as_integers("bank_labels", labels, scores)


def _settings_table(scores: Tensor, k: Array, alpha: Array, bandwidth: Array) -> Tensor:
    columns = []
    for name, value in (("k", k), ("alpha", alpha), ("bandwidth", bandwidth)):
        if is_array(value):
            column = (as_integers if name == "k" else as_tensor)(name, value, scores)
            check_shape(name, column, scores.shape[0])
            columns.append(column.to(scores.dtype))
        else:
            columns.append(scores.new_full(scores.shape[:1], value))
    return torch.stack(columns, 1)


def _largest_k(settings: Tensor) -> int:
    """The largest of the rows' own k or, where they cannot be read, the most that CUDA selects."""
    if not can_read(settings):
        return backends.MAX_CUDA_SELECTION
    return max(1, int(settings[:, 0].max().item()))


def _check_values(scores: Tensor, labels: Tensor, settings: Tensor | None) -> None:
    if labels.ndim == 1:
        check_values("bank_labels", labels, 0, scores.shape[1] - 1)
    if settings is not None:
        check_values("k", settings[:, 0], 1)
        check_values("alpha", settings[:, 1], 0, 1)
        check_values("bandwidth", settings[:, 2], 0)


def _search(queries: Tensor, bank: Tensor, k: int, metric: str = "l2") -> tuple[Tensor, Tensor]:
    return (_knn if backends.serves(queries, k) else reference.knn)(queries, bank, k, metric)


def _knn_outputs(queries: Tensor, bank: Tensor, k: int, *_: object) -> tuple[Tensor, Tensor]:
    rows, real = queries.shape[0], real_type(queries.dtype)
    return queries.new_empty(rows, k, dtype=real), queries.new_empty(rows, k, dtype=torch.int64)


def _knn_gradients(
    queries: Tensor, bank: Tensor, indices: Tensor, upstream: Tensor, for_bank: bool, *_: object
) -> tuple[Tensor, Tensor]:
    return queries.new_empty(queries.shape), bank.new_empty(bank.shape if for_bank else (0,))


@operator(
    _knn_gradients,
    {
        "queries": "T Q D",
        "bank": "T M D",
        "indices": "int64 Q k",
        "upstream": "Real Q k",
        "metric": _check_metric,
    },
)
def _knn_backward(
    queries: Tensor,
    bank: Tensor,
    indices: Tensor,
    upstream: Tensor,
    for_bank: bool,
    metric: str = "l2",
) -> tuple[Tensor, Tensor]:
    grad_queries = upstream.new_empty(queries.shape)
    grad_bank = upstream.new_zeros(bank.shape if for_bank else (0,))
    k, dim = indices.shape[1], bank.shape[1]
    step = max(1, _CHUNK_ELEMENTS["cpu" if bank.is_cpu else "other"] // max(1, k * dim))
    chunks = (tensor.split(step) for tensor in (queries, indices, upstream, grad_queries))
    for some, theirs, factors, grad in zip(*chunks, strict=True):
        rows = bank.index_select(0, theirs.flatten()).to(grad.dtype).view(*theirs.shape, dim)
        on_queries, on_rows = _pulls(some[:, None], rows, factors[..., None], metric)
        torch.sum(on_queries, 1, out=grad)
        if for_bank:
            grad_bank.index_add_(0, theirs.flatten(), on_rows().flatten(0, 1))
    return grad_queries.to(queries.dtype), grad_bank.to(bank.dtype)


def _pulls(
    queries: Tensor, rows: Tensor, upstream: Tensor, metric: str
) -> tuple[Tensor, Callable[[], Tensor]]:
    """Each pair's gradient for its query, and a way to that for its row, which may overwrite it."""
    if metric == "l2":
        pulls = rows.sub_(queries).mul_(-2 * upstream)
        return pulls, pulls.neg_
    if metric == "dot":
        return rows.mul_(upstream), lambda: queries * upstream
    (queries, own_factors), (rows, their_factors) = map(reference.unit_rows, (queries, rows))
    cosines = (queries * rows).sum(-1, keepdim=True)
    return (
        (rows - cosines * queries).mul_(upstream * own_factors),
        lambda: (queries - cosines * rows).mul_(upstream * their_factors),
    )


def _knn_saves(
    found: Sequence[Tensor], queries: Tensor, bank: Tensor, k: int, metric: str
) -> tuple[Tensor, Tensor, Tensor, str]:
    return queries, bank, found[1], metric


def _distances_backward(
    wanted: Sequence[bool],
    upstream: Sequence[Tensor],
    queries: Tensor,
    bank: Tensor,
    indices: Tensor,
    metric: str,
) -> tuple[Tensor, Tensor]:
    return _knn_backward(queries, bank, indices, upstream[0], wanted[1], metric)


@operator(
    _knn_outputs,
    {"queries": "T Q D+", "bank": "T M D", "k": (0, "M"), "metric": _check_metric},
    Gradient(_knn_saves, _distances_backward),
)
def _knn(queries: Tensor, bank: Tensor, k: int, metric: str = "l2") -> tuple[Tensor, Tensor]:
    return _run_knn(queries, bank.contiguous(), k, metric, None)


def _run_knn(
    queries: Tensor, bank: Tensor, k: int, metric: str, prepared: Tensor | None
) -> tuple[Tensor, Tensor]:
    found = _knn_outputs(queries, bank, k)
    if found[1].numel():
        backends.run("knn", queries.contiguous(), bank, _METRICS.index(metric), prepared, *found)
    return found


def _rectify_output(scores: Tensor, *_: object) -> Tensor:
    return scores.new_empty(scores.shape)


def _rectify_saves(*arguments: object) -> tuple[object, object]:
    *_, alpha, _, settings = arguments
    return alpha, settings


def _rectify_backward(
    wanted: Sequence[bool], upstream: Sequence[Tensor], alpha: float, settings: Tensor | None
) -> tuple[Tensor]:
    if any(wanted[1:]):
        raise RuntimeError(
            "torch.ops.univfast.rectify has a gradient for scores only; "
            "univfast.ops.rectify has them all"
        )
    return (upstream[0] * (1 - (alpha if settings is None else settings[:, 1:2])),)


@operator(
    _rectify_output,
    {
        "scores": "Real Q C",
        "keys": "T Q D+",
        "bank": "T M D",
        "labels": "int64 M | Real M C",
        "k": (1, "M"),
        "settings": "Real Q 3",
    },
    Gradient(_rectify_saves, _rectify_backward),
)
def _rectify(
    scores: Tensor,
    keys: Tensor,
    bank: Tensor,
    labels: Tensor,
    k: int,
    alpha: float,
    bandwidth: float,
    settings: Tensor | None,
) -> Tensor:
    _check_values(scores, labels, settings)
    rectified = _rectify_output(scores)
    if rectified.numel():
        arrays = (tensor.contiguous() for tensor in (scores, keys, bank, labels))
        table = None if settings is None else settings.contiguous()
        backends.run("rectify", *arrays, k, alpha, bandwidth, table, rectified)
    return rectified
