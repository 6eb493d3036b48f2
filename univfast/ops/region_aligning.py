"""The registered ops behind RoIAlign, for checked maps and boxes [R, 5].

A pyramid is a list of maps that differ only in height and width. `levels` [R] says which of them
each box reads, and a box whose level the pyramid lacks comes out as zeros.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from univfast.common.checks import check_integer
from univfast.ops import backends
from univfast.ops.argument_checks import ArgumentSpec
from univfast.ops.reference import regions as reference
from univfast.ops.region_pooling import as_scale, check_boxes, is_channels_last, new_maps
from univfast.ops.registration import Gradient, are_transformed, operator

_MOST_SAMPLES = 1 << 16


class Bins(NamedTuple):
    """How each box is divided and sampled."""

    rows: int
    columns: int
    sampling_ratio: int
    aligned: bool


def as_sampling_ratio(sampling_ratio: int) -> int:
    """Any ratio that is not positive asks for adaptive sampling, and becomes 0."""
    lowest: Any = -math.inf
    return max(0, check_integer("sampling_ratio", sampling_ratio, lowest, _MOST_SAMPLES))


def align(features: Tensor, boxes: Tensor, scale: float, bins: Bins, channels_last: bool) -> Tensor:
    if backends.serves(features):
        return _roi_align(features, boxes, None, scale, *bins, channels_last)
    check_boxes(features, boxes)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return reference.roi_align(features, boxes, scale, *bins).contiguous(memory_format=layout)


def align_pyramid(
    pyramid: list[Tensor], boxes: Tensor, levels: Tensor, scales: list[float], bins: Bins
) -> Tensor:
    """For maps that the kernels serve. The result is contiguous."""
    if not are_transformed((*pyramid, boxes)):
        return _multiscale_roi_align(pyramid, boxes, levels, scales, *bins)
    each = [  # torch.func takes no lists of tensors
        _roi_align(features, boxes, levels - level, scale, *bins, False)
        for level, (features, scale) in enumerate(zip(pyramid, scales, strict=True))
    ]
    return sum(each[1:], each[0])


def _run(
    pyramid: list[Tensor],
    boxes: Tensor,
    levels: Tensor | None,
    scales: list[float],
    sampling: tuple[int, bool],
    pooled: Tensor,
) -> Tensor:
    arguments = boxes.contiguous(), _contiguous(levels), pyramid, scales, *sampling, pooled
    if not pooled.numel() or backends.run("roi_align", *arguments) >= 0:
        check_boxes(pyramid[0], boxes)
    return pooled


def _contiguous(levels: Tensor | None) -> Tensor | None:
    return None if levels is None else levels.contiguous()


_BOXES: ArgumentSpec = {
    "boxes": "Wide R 5",
    "levels": "int64 R",
    "sampling_ratio": as_sampling_ratio,
}
_GRID: ArgumentSpec = {"rows": (1, None), "columns": (1, None)}
_SIZES: ArgumentSpec = dict.fromkeys(("images", "height", "width"), (0, None))


def _level_gradient(
    upstream: Tensor, images: int, height: int, width: int, channels_last: bool, *_: object
) -> Tensor:
    return new_maps(upstream, (images, upstream.shape[1], height, width), channels_last)


@operator(
    _level_gradient, {"upstream": "T R C rows+ columns+", **_SIZES, **_BOXES, "scale": as_scale}
)
def _roi_align_backward(
    upstream: Tensor,
    images: int,
    height: int,
    width: int,
    channels_last: bool,
    level: int,
    scale: float,
    boxes: Tensor,
    levels: Tensor | None,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    gradient = _level_gradient(upstream, images, height, width, channels_last)
    if not (gradient.numel() and upstream.numel()):
        return gradient.zero_()
    where = boxes.contiguous(), _contiguous(levels), level, scale
    backends.run("roi_align_backward", *where, sampling_ratio, aligned, upstream, gradient)
    return gradient


def _outline(features: Tensor, level: int, scale: float) -> tuple[Any, ...]:
    """All that the backward pass needs of a level. The op is linear, so that is not the maps."""
    images, _, height, width = features.shape
    return images, height, width, is_channels_last(features), level, scale


def _save(
    pooled: Tensor, features: Tensor, boxes: Tensor, levels: Tensor, scale: float, *bins: Any
) -> tuple[Any, ...]:
    return *_outline(features, 0, scale), boxes, levels, *bins[2:4]


def _backward(wanted: object, upstream: Sequence[Tensor], *saved: Any) -> tuple[Tensor]:
    return (_roi_align_backward(upstream[0], *saved),)


def _output(features: Tensor, boxes: Tensor, *settings: Any) -> Tensor:
    _, _, rows, columns, _, _, channels_last = settings
    return new_maps(features, (boxes.shape[0], features.shape[1], rows, columns), channels_last)


@operator(
    _output,
    {"features": "T B C H W", **_BOXES, **_GRID, "scale": as_scale},
    Gradient(_save, _backward),
)
def _roi_align(
    features: Tensor,
    boxes: Tensor,
    levels: Tensor | None,
    scale: float,
    rows: int,
    columns: int,
    sampling_ratio: int,
    aligned: bool,
    channels_last: bool,
) -> Tensor:
    pooled = new_maps(features, (len(boxes), features.shape[1], rows, columns), channels_last)
    return _run([features], boxes, levels, [scale], (sampling_ratio, aligned), pooled)


def _save_pyramid(
    pooled: Tensor,
    pyramid: list[Tensor],
    boxes: Tensor,
    levels: Tensor,
    scales: list[float],
    *bins: Any,
) -> tuple[Any, ...]:
    return list(map(_outline, pyramid, range(len(pyramid)), scales)), boxes, levels, *bins[2:]


def _pyramid_backward(
    wanted: Sequence[Any], upstream: Sequence[Tensor], outlines: list[Any], *saved: Any
) -> tuple[Any]:
    gradients = [
        _roi_align_backward(upstream[0], *outline, *saved) if is_wanted else None
        for outline, is_wanted in zip(outlines, wanted[0], strict=True)
    ]
    return (gradients,)


def _pyramid_output(pyramid: list[Tensor], boxes: Tensor, *settings: Any) -> Tensor:
    return pyramid[0].new_empty(boxes.shape[0], pyramid[0].shape[1], *settings[2:4])


@operator(
    _pyramid_output,
    {"pyramid": "T B C H W", **_BOXES, **_GRID, "scales": lambda scales: [*map(as_scale, scales)]},
    Gradient(_save_pyramid, _pyramid_backward),
)
def _multiscale_roi_align(
    pyramid: list[Tensor],
    boxes: Tensor,
    levels: Tensor,
    scales: list[float],
    rows: int,
    columns: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    if len(scales) != len(pyramid):
        raise ValueError(f"scales must have {len(pyramid)} entries, one a level, got {len(scales)}")
    pooled = _pyramid_output(pyramid, boxes, levels, scales, rows, columns)
    return _run(pyramid, boxes, levels, scales, (sampling_ratio, aligned), pooled)
