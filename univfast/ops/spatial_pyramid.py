"""The registered ops behind `SpatialPyramidPool`: its bins as boxes, and its maxima on the CPU."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from univfast.common.checks import can_read
from univfast.ops import backends
from univfast.ops.region_pooling import is_channels_last
from univfast.ops.registration import Gradient, operator


def serves(features: Tensor) -> bool:
    return features.is_cpu and hasattr(backends.cpu, "pyramid_maxima") and features.numel() > 0


def maxima(features: Tensor, levels: Sequence[int]) -> Tensor:
    return _pyramid_maxima(features, list(levels), is_channels_last(features))[0]


def by_slices(features: Tensor, levels: Sequence[int], average: bool) -> Tensor:
    """For a standalone trace: ONNX has no adaptive pooling, and the boxes' twin reads values."""
    pool, pyramid = torch.mean if average else torch.amax, []
    for side in levels:
        rows, columns = (
            [slice(i * size // side, -(-(i + 1) * size // side)) for i in range(side)]
            for size in features.shape[2:]
        )
        bins = [pool(features[:, :, row, column], (2, 3)) for row in rows for column in columns]
        pyramid.append(torch.stack(bins, 2).flatten(1))
    return torch.cat(pyramid, 1)


def bins_as_boxes(features: Tensor, levels: Sequence[int]) -> Tensor:
    """One box for each bin: image by image, level by level, then in row-major order."""
    return _pyramid_bins(features.detach(), list(levels))


def _bins_output(features: Tensor, levels: list[int]) -> Tensor:
    count = features.shape[0] * sum(side * side for side in levels)
    return features.new_empty((count, 5), dtype=torch.float32)


# As an op it runs beneath every tracer and mode, so that none of their tensors enters the cache.
@operator(_bins_output, {"features": "T B C H W", "levels": (1, None)})
def _pyramid_bins(features: Tensor, levels: list[int]) -> Tensor:
    images, _, height, width = features.shape
    build = _cached_bins if can_read(features) else _build_bins
    return build(images, height, width, tuple(levels), features.device).clone()


def _build_bins(
    images: int, height: int, width: int, levels: tuple[int, ...], device: torch.device
) -> Tensor:
    corners = []
    for side in levels:
        bins = torch.arange(side * side, device=device)
        row, column = bins // side, bins % side
        first = [column * width // side, row * height // side]
        last = [((column + 1) * width - 1) // side, ((row + 1) * height - 1) // side]
        corners.append(torch.stack([*first, *last], 1))
    table = torch.cat(corners).expand(images, -1, -1)
    owners = torch.arange(images, device=device)[:, None, None].expand(-1, table.shape[1], 1)
    return torch.cat([owners, table], 2).flatten(0, 1).float()


_cached_bins = functools.lru_cache(64)(_build_bins)


def _run(kernel: str, lead: Tensor, *arguments: object) -> None:
    if not lead.is_cpu:
        raise ValueError(f"{kernel} needs tensors on the CPU, got {lead.device}")
    backends.run_on_cpu(kernel, lead, *arguments)


def _sums(values: Tensor, indices: Tensor, size: int) -> Tensor:
    return values.new_empty((values.shape[0], size))


@operator(_sums, {"values": "T B N", "indices": "int64 B N", "size": (1, None)})
def _scatter_add(values: Tensor, indices: Tensor, size: int) -> Tensor:
    sums = _sums(values, indices, size)
    _run("scatter_add", values.contiguous(), indices.contiguous(), sums)
    return sums


def _save(
    results: Sequence[Tensor], features: Tensor, levels: object, channels_last: bool
) -> tuple[Any, ...]:
    return results[1], channels_last, *features.shape[1:]


def _backward(
    wanted: object, upstream: Sequence[Tensor], indices: Tensor, channels_last: bool, *shape: int
) -> tuple[Tensor]:
    channels, height, width = shape
    sums = _scatter_add(upstream[0], indices, channels * height * width)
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
    pooled, indices = _outputs(features, levels)
    _run("pyramid_maxima", features, indices.new_tensor(levels), channels_last, pooled, indices)
    return pooled, indices
