"""The registered ops behind `univfast.ops.regions`, for checked features and boxes [R, 5]."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from univfast.common.checks import check_number
from univfast.ops import backends
from univfast.ops.argument_checks import ArgumentSpec
from univfast.ops.reference import regions as reference
from univfast.ops.registration import Gradient, operator

_SCALES = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def as_scale(spatial_scale: float) -> float:
    return check_number("spatial_scale", spatial_scale, *_SCALES)


BOXES: ArgumentSpec = {"features": "T B C H W", "boxes": "Wide R 5", "scale": as_scale}


def pool_inside(
    features: Tensor, boxes: Tensor, rows: int, columns: int, scale: float, average: bool
) -> Tensor:
    if backends.serves(features):
        return _region_pool(features, boxes, rows, columns, scale, average)
    check_boxes(features, boxes)
    pooled = reference.region_pool(features, boxes, rows, columns, scale, average)
    layout = torch.channels_last if is_channels_last(features) else torch.contiguous_format
    return pooled.contiguous(memory_format=layout)


def pool_outside(features: Tensor, boxes: Tensor, scale: float, average: bool) -> Tensor:
    if backends.serves(features):
        return _background_pool(features, boxes, scale, average)
    check_boxes(features, boxes)
    return reference.background_pool(features, boxes, scale, average)


def check_boxes(features: Tensor, boxes: Tensor) -> None:
    images = boxes[:, 0]
    indexed = (images >= 0) & (images < len(features)) & (images == images.floor())
    for row in (~(indexed & boxes.isfinite().all(1))).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"boxes[{row}] is {boxes[row].tolist()}, expected an image index that is a whole "
            f"number from 0 to {len(features) - 1}, then four finite coordinates"
        )


def is_channels_last(features: Tensor) -> bool:
    return bool(features.stride(1) == 1) and not features.is_contiguous()


def _run(
    kernel: str, features: Tensor, boxes: Tensor, scale: float, average: bool, pooled: Tensor
) -> Tensor:
    boxes = boxes.contiguous()
    if not pooled.numel() or backends.run(kernel, features, boxes, scale, average, pooled) >= 0:
        check_boxes(features, boxes)
    return pooled


def new_maps(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    if not channels_last:
        return like.new_empty(*shape)  # Torch parses a sequence more slowly.
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )


def _features_gradient(features: Tensor, boxes: Tensor, channels_last: bool, *_: object) -> Tensor:
    return new_maps(features, features.shape, channels_last)


@operator(_features_gradient, {**BOXES, "upstream": "T R C | T R C rows+ columns+"})
def _pool_backward(
    features: Tensor,
    boxes: Tensor,
    channels_last: bool,
    scale: float,
    average: bool,
    upstream: Tensor,
) -> Tensor:
    gradient = _features_gradient(features, boxes, channels_last)
    if not (gradient.numel() and upstream.numel()):
        return gradient.zero_()
    kernel = "region_pool_backward" if upstream.ndim == 4 else "background_pool_backward"
    backends.run(kernel, features, boxes.contiguous(), scale, average, upstream, gradient)
    return gradient


def max_pool_backward(features: Tensor, boxes: Tensor, scale: float, upstream: Tensor) -> Tensor:
    """The gradient of the features, from that of either pool's maxima."""
    return _pool_backward(features, boxes, is_channels_last(features), scale, False, upstream)


def _save(pooled: Tensor, features: Tensor, boxes: Tensor, *settings: Any) -> tuple[Any, ...]:
    scale, average = settings[-2:]
    needed = features.new_empty(()).expand(features.shape) if average else features
    return needed, boxes, is_channels_last(features), scale, average


def _backward(wanted: object, upstream: Sequence[Tensor], *saved: Any) -> tuple[Tensor]:
    arguments: tuple[Any, ...] = (*saved, upstream[0])
    return (_pool_backward(*arguments),)


def _region_output(features: Tensor, boxes: Tensor, rows: int, columns: int, *_: object) -> Tensor:
    shape = (boxes.shape[0], features.shape[1], rows, columns)
    return new_maps(features, shape, is_channels_last(features))


@operator(
    _region_output, {**BOXES, "rows": (1, None), "columns": (1, None)}, Gradient(_save, _backward)
)
def _region_pool(
    features: Tensor, boxes: Tensor, rows: int, columns: int, scale: float, average: bool
) -> Tensor:
    pooled = _region_output(features, boxes, rows, columns)
    return _run("region_pool", features, boxes, scale, average, pooled)


def _background_output(features: Tensor, boxes: Tensor, *_: object) -> Tensor:
    return features.new_empty(boxes.shape[0], features.shape[1])


@operator(_background_output, BOXES, Gradient(_save, _backward))
def _background_pool(features: Tensor, boxes: Tensor, scale: float, average: bool) -> Tensor:
    pooled = _background_output(features, boxes)
    return _run("background_pool", features, boxes, scale, average, pooled)
