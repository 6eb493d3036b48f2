"""The registered ops behind `SpatialPyramidPool`'s maxima on the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from univfast.ops import _native
from univfast.ops._pooling import is_channels_last
from univfast.ops._registry import Gradient, operator


def serves(features: Tensor) -> bool:
    return features.is_cpu and hasattr(_native.cpu, "pyramid_maxima") and features.numel() > 0


def maxima(features: Tensor, levels: Sequence[int]) -> Tensor:
    return _pyramid_maxima(features, list(levels), is_channels_last(features))[0]


def _run(kernel: str, lead: Tensor, *arguments: object) -> None:
    if not lead.is_cpu:
        raise ValueError(f"{kernel} needs tensors on the CPU, got {lead.device}")
    _native.run_on_cpu(kernel, lead, *arguments)


def _sums(values: Tensor, places: Tensor, size: int) -> Tensor:
    return values.new_empty((values.shape[0], size))


@operator(_sums, {"values": "T B N", "places": "int64 B N", "size": (1, None)})
def _sum_at_places(values: Tensor, places: Tensor, size: int) -> Tensor:
    sums = _sums(values, places, size)
    _run("sum_at_places", values.contiguous(), places.contiguous(), sums)
    return sums


def _save(
    results: Sequence[Tensor], features: Tensor, levels: object, channels_last: bool
) -> tuple[Any, ...]:
    return results[1], channels_last, *features.shape[1:]


def _backward(
    wanted: object, upstream: Sequence[Tensor], places: Tensor, channels_last: bool, *shape: int
) -> tuple[Tensor]:
    channels, height, width = shape
    sums = _sum_at_places(upstream[0], places, channels * height * width)
    if channels_last:
        return (sums.view(sums.shape[0], height, width, channels).permute(0, 3, 1, 2),)
    return (sums.view(sums.shape[0], *shape),)


def _outputs(features: Tensor, levels: list[int], *_: object) -> tuple[Tensor, Tensor]:
    shape = features.shape[0], features.shape[1] * sum(side * side for side in levels)
    return features.new_empty(shape), features.new_empty(shape, dtype=torch.int64)


@operator(_outputs, {"features": "T B C+ H+ W+", "levels": (1, None)}, Gradient(_save, _backward))
def _pyramid_maxima(
    features: Tensor, levels: list[int], channels_last: bool
) -> tuple[Tensor, Tensor]:
    pooled, places = _outputs(features, levels)
    _run("pyramid_maxima", features, places.new_tensor(levels), channels_last, pooled, places)
    return pooled, places
