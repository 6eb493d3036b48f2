"""Scores regions in one CPU kernel, or else a slice of pooled features at a time.

The backward pass always pools again, in slices.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from univfast.common.checks import check_shape
from univfast.ops import backends
from univfast.ops.argument_checks import ArgumentSpec
from univfast.ops.reference import real_type
from univfast.ops.region_pooling import (
    BOXES,
    check_boxes,
    max_pool_backward,
    pool_inside,
    pool_outside,
)
from univfast.ops.registration import Gradient, operator

# A slice holds about this many values: in cache on a CPU, in few launches on a GPU.
_SLICE_ELEMENTS = {"cpu": 1 << 21, "other": 1 << 26}
_MIN_SLICE_CHANNELS = 16
# The kernel packs weights for each image: they must fit the cache, and its boxes must repay that.
_MOST_FUSED_CLASSES, _FEWEST_FUSED_BOXES = 256, 16


def score_regions(
    features: Tensor,
    boxes: Tensor,
    weight: Tensor,
    grids: list[tuple[int, int]],
    scale: float,
    normalize: bool,
) -> Tensor:
    """Gives [R, classes] in the type of the sums."""
    score = _region_scores if backends.serves(features) else _sum_slices
    sides = [side for grid in grids for side in grid]
    return score(features, boxes, weight.to(real_type(features.dtype)), sides, scale, normalize)[0]


class _Slice(NamedTuple):
    channels: slice
    columns: slice  # of the weight
    grid: tuple[int, ...]  # empty for the background

    def pool(self, features: Tensor, boxes: Tensor, scale: float) -> Tensor:
        maps = features[:, self.channels]
        if not self.grid:
            return pool_outside(maps, boxes, scale, False)
        return pool_inside(maps, boxes, self.grid[0], self.grid[1], scale, False).flatten(1)


def _plan(features: Tensor, count: int, sides: list[int]) -> Iterator[tuple[slice, list[_Slice]]]:
    """Runs of the `count` boxes, each with its slices."""
    grids = [*zip(sides[::2], sides[1::2], strict=True), ()]
    bins = [grid[0] * grid[1] if grid else 1 for grid in grids]
    budget, channels = _SLICE_ELEMENTS["cpu" if features.is_cpu else "other"], features.shape[1]
    run = max(1, budget // (max(bins) * _MIN_SLICE_CHANNELS))
    for first_box in range(0, max(1, count), run):
        slices, column = [], 0
        for grid, size in zip(grids, bins, strict=True):
            most = max(budget // max(1, size * min(run, count - first_box)), _MIN_SLICE_CHANNELS)
            step = 1 << (most.bit_length() - 1)  # so that blocks divide evenly between threads
            for first in range(0, channels, step):
                end = column + size * min(step, channels - first)
                slices.append(_Slice(slice(first, first + step), slice(column, end), grid))
                column = end
        yield slice(first_box, first_box + run), slices


def _sum_slices(
    features: Tensor, boxes: Tensor, weight: Tensor, sides: list[int], scale: float, normalize: bool
) -> tuple[Tensor, Tensor]:
    """The scores [R, classes], and, if normalised, the factors [R, 1] that scaled them."""
    plan = list(_plan(features, len(boxes), sides))
    if len(plan) > 1 or not features.shape[1]:
        pool_outside(features[:, :1].detach(), boxes, scale, False)  # names a bad box's own row
    scores, squares = weight.new_zeros((len(boxes), len(weight))), weight.new_zeros((len(boxes), 1))
    for rows, slices in plan:
        for part in slices:
            pooled = part.pool(features, boxes[rows], scale).to(weight.dtype)
            scores[rows].addmm_(pooled, weight[:, part.columns].T)
            if normalize:
                squares[rows] += torch.linalg.vector_norm(pooled, dim=1, keepdim=True).square()
            del pooled  # so that the next slice reuses its memory, which is still in cache
    if not normalize:
        return scores, squares
    factors = _unit_factors(squares)
    return scores * factors, factors


def _sum_fused(
    features: Tensor, boxes: Tensor, weight: Tensor, sides: list[int], scale: float, normalize: bool
) -> tuple[Tensor, Tensor]:
    """As `_sum_slices`."""
    bins = 1 + sum(rows * columns for rows, columns in zip(sides[::2], sides[1::2], strict=True))
    check_shape("weight", weight, "classes", features.shape[1] * bins)
    sums = weight.new_empty((len(boxes), len(weight) + 1))
    grids = boxes.new_tensor(sides, dtype=torch.int64).view(len(sides) // 2, 2)
    arguments = boxes.contiguous(), scale, grids, weight.contiguous(), normalize, sums
    if backends.run_on_cpu("region_products", features, *arguments) >= 0:
        check_boxes(features, boxes)
    factors = _unit_factors(sums[:, -1:])
    return sums[:, :-1] * factors, factors


def _unit_factors(squares: Tensor) -> Tensor:
    return squares.masked_fill(squares == 0, 1).rsqrt()


_ARGUMENTS: ArgumentSpec = {**BOXES, "weight": "Real classes width", "sides": (1, None)}


def _gradients(
    features: Tensor, boxes: Tensor, weight: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    *_, for_features, for_weight = rest
    return (
        features.new_empty(features.shape if for_features else (0,)),
        weight.new_empty(weight.shape if for_weight else (0,)),
    )


@operator(_gradients, {**_ARGUMENTS, "upstream": "Real R classes", "radial": "Real R 1"})
def _region_scores_backward(
    features: Tensor,
    boxes: Tensor,
    weight: Tensor,
    sides: list[int],
    scale: float,
    upstream: Tensor,
    radial: Tensor | None,
    for_features: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor]:
    """The pooled features p have the gradient `upstream @ weight + radial * p`."""
    maps = features.to(weight.dtype)
    grad_maps, grad_weight = _gradients(maps, boxes, weight, for_features, for_weight)
    grad_maps.zero_(), grad_weight.zero_()
    for rows, slices in _plan(features, len(boxes), sides):
        some, grad_scores = boxes[rows], upstream[rows]
        for part in slices:
            block = weight[:, part.columns]
            if for_weight or radial is not None:
                pooled = part.pool(maps, some, scale)
            else:
                pooled = block.new_empty((len(some), block.shape[1]))
            if for_weight:
                grad_weight[:, part.columns].addmm_(grad_scores.T, pooled)
            if for_features:
                if radial is not None:
                    pooled *= radial[rows]
                pooled.addmm_(grad_scores, block, beta=0 if radial is None else 1)
                own = maps[:, part.channels]
                grad_pooled = pooled.view(len(some), own.shape[1], *part.grid)
                grad_maps[:, part.channels] += max_pool_backward(own, some, scale, grad_pooled)
                del grad_pooled
            del pooled
    return grad_maps.to(features.dtype), grad_weight


def _outputs(features: Tensor, boxes: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    count = boxes.shape[0]
    return weight.new_empty((count, weight.shape[0])), weight.new_empty((count, 1))


def _save(results: tuple[Tensor, Tensor], *arguments: Any) -> tuple[Any, ...]:
    *inputs, normalize = arguments
    return *(results if normalize else (None, None)), *inputs


def _backward(
    wanted: Sequence[bool],
    upstream: Sequence[Tensor | None],
    scores: Tensor,
    factors: Tensor | None,
    *inputs: Any,
) -> tuple[Tensor | None, ...]:
    grad, radial = upstream[0], None
    if grad is None:  # the factors are kept for this function, and have no gradient
        return ()
    if factors is not None:
        grad = grad * factors
        radial = -(grad * scores).sum(1, keepdim=True) * factors
    arguments: tuple[Any, ...] = (*inputs, grad, radial, wanted[0], wanted[2])
    grad_features, grad_weight = _region_scores_backward(*arguments)
    return grad_features, None, grad_weight


@operator(_outputs, _ARGUMENTS, Gradient(_save, _backward))
def _region_scores(
    features: Tensor, boxes: Tensor, weight: Tensor, sides: list[int], scale: float, normalize: bool
) -> tuple[Tensor, Tensor]:
    few_classes = len(weight) <= _MOST_FUSED_CLASSES
    many_boxes = len(boxes) >= max(_FEWEST_FUSED_BOXES, len(weight) // 2) * max(1, len(features))
    add_up = _sum_fused if features.is_cpu and few_classes and many_boxes else _sum_slices
    return add_up(features, boxes, weight, sides, scale, normalize)
