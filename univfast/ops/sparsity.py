"""Top-K selection, with a fixed K or with a K chosen from each row's content."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from univfast.common.arrays import Array, as_floats, keeps_array_kind
from univfast.common.checks import check_integer, check_number, check_shape
from univfast.ops import backends
from univfast.ops.argument_checks import ArgumentSpec
from univfast.ops.reference import sparsity as reference
from univfast.ops.registration import Gradient, needs_gradient, operator

# Notices from torch about the CSR tensors that this module builds, which no caller can act on.
warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)", module=__name__)


@keeps_array_kind
def topk(scores: Array, k: int) -> tuple[Array, Array]:
    """The k largest scores along the last axis, in descending order, and their int64 indices.

    Exactly `torch.sort(descending=True, stable=True)` cut at k: ties go to the lower index, NaN
    ranks highest, and the two zeros tie.
    """
    scores = _as_scores(scores)
    k = check_integer("k", k, 0, scores.shape[-1])
    if not backends.serves(scores, k):
        return reference.topk(scores, k)
    return _topk(scores, k)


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
    scores = _as_scores(scores)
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


def _as_scores(scores: Array) -> Tensor:
    tensor = as_floats("scores", scores)
    if tensor.ndim == 0:
        raise ValueError("scores must have at least one axis, got a scalar")
    return tensor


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


def _topk_outputs(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values = scores.new_empty(*scores.shape[:-1], k)
    return values, torch.empty_like(values, dtype=torch.int64)


def _topk_backward(
    wanted: object, upstream: Sequence[Tensor], indices: Tensor, width: int
) -> tuple[Tensor]:
    return (_scatter_rows(upstream[0], indices, None, width),)


@operator(
    _topk_outputs,
    {"scores": "T ... N", "k": (0, "N")},
    Gradient(lambda results, scores, k: (results[1], scores.shape[-1]), _topk_backward),
)
def _topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, indices = _topk_outputs(scores, k)
    if values.numel():
        backends.run("topk", scores.contiguous(), values, indices)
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
