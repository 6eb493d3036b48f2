"""Top-K selection, with a fixed K or with a K chosen from each row's content."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from univfast.common.arrays import Array, as_floats, as_tensor, keeps_array_kind
from univfast.common.checks import check_flag, check_integer, check_number, check_shape
from univfast.ops import backends
from univfast.ops.argument_checks import ArgumentSpec
from univfast.ops.reference import sparsity as reference
from univfast.ops.registration import Gradient, needs_gradient, operator

# Notices from torch about the CSR tensors that this module builds, which no caller can act on.
warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)", module=__name__)


_RANKED_TYPES = frozenset(
    {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    | {torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
)


@keeps_array_kind
def topk(
    scores: Array, k: int | Tensor, dim: int = -1, largest: bool = True, sorted: bool = True
) -> torch.return_types.topk:
    """As `torch.topk`: the k best floats or integers along `dim`, as `.values` and `.indices`.

    Exactly `torch.sort(dim, descending=largest, stable=True)` cut at k: ties go to the lower index,
    NaN is above infinity, and the two zeros tie. `sorted=False` gives the same k, but saves ranking
    them.
    """
    scores = as_tensor("scores", scores)
    if scores.ndim == 0:
        values, indices = topk(scores[None], k, dim, largest, sorted)
        return torch.return_types.topk((values.squeeze(0), indices.squeeze(0)))
    k, dim = _check_selection(scores, k, dim)
    select = _topk if backends.serves(scores, k) else reference.topk
    flags = check_flag("largest", largest), check_flag("sorted", sorted)
    return torch.return_types.topk(select(scores, k, dim, *flags))


@keeps_array_kind
def content_sparsity(
    scores: Array, alpha: float = 4.0, k_min: int = 1, k_max: int = 100, sparse: bool = False
) -> Array:
    """Keeps each row's K best scores and zeroes the rest, with K taken from the row itself:

        s = max(scores, 0)     p = s / sum(s)     H = -sum(p ln p)
        K = clamp(floor(alpha * max(s) * exp(H) + 0.5), k_min, min(k_max, row length))

    That is confidence times the effective number of concepts, for scores in [0, 1]. It is a
    reconstruction of content-based sparsity, whose published formula was not available. A row with
    NaN or +inf comes out all NaN. `sparse` takes a matrix and gives CSR, never building it densely.
    """
    scores = as_floats("scores", scores)
    _check_has_axis(scores)
    alpha = check_number("alpha", alpha, 0)
    k_min = check_integer("k_min", k_min, 0)
    k_max = min(check_integer("k_max", k_max, max(k_min, 1)), scores.shape[-1])
    rule = (alpha, min(k_min, k_max), k_max)
    if sparse:
        check_shape("scores, for sparse output,", scores, "rows", "columns")

    native = k_max > 0 and backends.serves(scores, k_max)
    if native and not sparse:
        if needs_gradient(scores):
            return _sparsify_and_select(scores, *rule)[0]
        return _content_sparsity(scores, *rule)
    select = _select_by_content if native else reference.select_by_content
    counts, indices = select(scores.detach(), *rule)
    return (_keep_as_csr if sparse else reference.keep)(scores, counts, indices)


def _check_has_axis(scores: Tensor) -> None:
    if scores.ndim == 0:
        raise ValueError("scores must have at least one axis, got a scalar")


def _check_selection(scores: Tensor, k: int | Tensor, dim: int) -> tuple[int, int]:
    if scores.dtype not in _RANKED_TYPES:
        raise TypeError(f"scores must hold floating-point numbers or integers, got {scores.dtype}")
    _check_has_axis(scores)
    dim = check_integer("dim", dim, -scores.ndim, scores.ndim - 1)
    count = k.item() if isinstance(k, Tensor) and k.numel() == 1 else k  # such as `mask.sum()`
    return check_integer("k", count, 0, scores.shape[dim]), dim


def _keep_as_csr(scores: Tensor, counts: Tensor, indices: Tensor) -> Tensor:
    width = scores.shape[1]
    invalid = counts < 0
    sizes = counts.masked_fill(invalid, width)
    starts = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    rows = torch.repeat_interleave(sizes)
    places = torch.arange(len(rows), device=rows.device) - starts[rows]

    unused = torch.arange(indices.shape[1], device=rows.device) >= counts[:, None]
    ascending = indices.masked_fill(unused, width).sort().values
    invalid = invalid[rows]
    columns = torch.where(invalid, places, ascending[rows, places.masked_fill(invalid, 0)])
    values = scores[rows, columns].masked_fill(invalid, torch.nan)
    return torch.sparse_csr_tensor(starts, columns, values, scores.shape, check_invariants=False)


def _scatter_output(values: Tensor, indices: Tensor, counts: Tensor | None, width: int) -> Tensor:
    return values.new_empty(*values.shape[:-1], width)


@operator(_scatter_output, {"values": "T ... k", "indices": "int64 ... k", "counts": "int64 ..."})
def _scatter_rows(values: Tensor, indices: Tensor, counts: Tensor | None, width: int) -> Tensor:
    dense = _scatter_output(values, indices, counts, width)
    if dense.numel():
        counts = None if counts is None else counts.contiguous()
        backends.run("scatter_rows", values.contiguous(), indices.contiguous(), counts, dense)
    return dense


def _check_topk(scores: Tensor, k: int, dim: int = -1, *_: object) -> None:
    _check_selection(as_tensor("scores", scores), k, dim)
    if scores.is_cuda:
        check_integer("k", k, 0, backends.MAX_CUDA_SELECTION)


def _topk_outputs(scores: Tensor, k: int, dim: int = -1, *_: object) -> tuple[Tensor, Tensor]:
    shape = list(scores.shape)
    shape[dim] = k
    values = scores.new_empty(shape)
    return values, torch.empty_like(values, dtype=torch.int64)


def _topk_saves(
    results: Sequence[Tensor], scores: Tensor, k: int, dim: int, *_: object
) -> tuple[Tensor, int, int]:
    return results[1], dim % scores.ndim, scores.shape[dim]


def _topk_backward(
    wanted: object, upstream: Sequence[Tensor], indices: Tensor, dim: int, width: int
) -> tuple[Tensor]:
    if dim == indices.ndim - 1:
        return (_scatter_rows(upstream[0], indices, None, width),)
    shape = (*indices.shape[:dim], width, *indices.shape[dim + 1 :])
    return (upstream[0].new_zeros(shape).scatter_(dim, indices, upstream[0]),)


@operator(_topk_outputs, _check_topk, Gradient(_topk_saves, _topk_backward))
def _topk(
    scores: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    dim %= scores.ndim
    if scores.is_contiguous():
        return _select(scores, k, dim, largest, sorted)
    # With its axes in the order of their strides, a transposed tensor needs no copy.
    axes = _widest_strides_first(scores)
    moved = _select(scores.permute(axes).contiguous(), k, axes.index(dim), largest, sorted)
    values, indices = (part.movedim(tuple(range(len(axes))), axes).contiguous() for part in moved)
    return values, indices


def _widest_strides_first(tensor: Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def _select(scores: Tensor, k: int, dim: int, *flags: bool) -> tuple[Tensor, Tensor]:
    values, indices = _topk_outputs(scores, k, dim)
    if values.numel():
        backends.run("topk", scores, dim, *flags, values, indices)
    return values, indices


_RULE: ArgumentSpec = {"scores": "T ... N", "k_max": (1, "N"), "k_min": (0, "k_max")}


def _apply_rule(scores: Tensor, *arguments: object) -> None:
    if scores.numel():
        backends.run("content_sparsity", scores.contiguous(), *arguments)


def _dense_output(scores: Tensor, *_: object) -> Tensor:
    return scores.new_empty(scores.shape)


@operator(_dense_output, _RULE)
def _content_sparsity(scores: Tensor, alpha: float, k_min: int, k_max: int) -> Tensor:
    dense = _dense_output(scores)
    _apply_rule(scores, alpha, k_min, k_max, dense, None, None)
    return dense


def _selection_outputs(
    scores: Tensor, alpha: float, k_min: int, k_max: int
) -> tuple[Tensor, Tensor]:
    rows = scores.shape[:-1]
    return (
        scores.new_empty(rows, dtype=torch.int64),
        scores.new_empty((*rows, k_max), dtype=torch.int64),
    )


@operator(_selection_outputs, _RULE)
def _select_by_content(
    scores: Tensor, alpha: float, k_min: int, k_max: int
) -> tuple[Tensor, Tensor]:
    selection = _selection_outputs(scores, alpha, k_min, k_max)
    _apply_rule(scores, alpha, k_min, k_max, None, *selection)
    return selection


def _all_outputs(
    scores: Tensor, alpha: float, k_min: int, k_max: int
) -> tuple[Tensor, Tensor, Tensor]:
    return _dense_output(scores), *_selection_outputs(scores, alpha, k_min, k_max)


def _sparsity_backward(
    wanted: object, upstream: Sequence[Tensor], counts: Tensor, indices: Tensor
) -> tuple[Tensor]:
    grad = upstream[0]
    return (_scatter_rows(grad.gather(-1, indices), indices, counts, grad.shape[-1]),)


@operator(_all_outputs, _RULE, Gradient(lambda results, *_: results[1:], _sparsity_backward))
def _sparsify_and_select(
    scores: Tensor, alpha: float, k_min: int, k_max: int
) -> tuple[Tensor, Tensor, Tensor]:
    results = _all_outputs(scores, alpha, k_min, k_max)
    _apply_rule(scores, alpha, k_min, k_max, *results)
    return results
