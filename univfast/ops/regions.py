"""Pooling inside and outside boxes on feature maps [B, C, H, W].

`boxes` is [R, 5], with rows (image, x1, y1, x2, y2), or a list of one [L, 4] array per image.
`spatial_scale` maps their coordinates to cells.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from univfast.ops import _native
from univfast.ops._arrays import Array, as_floats, as_tensor, keeps_array_kind
from univfast.ops._checks import check_integer, check_number, check_shape
from univfast.ops._registry import operator
from univfast.ops.reference import real_type
from univfast.ops.reference import regions as reference

Size: TypeAlias = int | tuple[int, int]
Mode: TypeAlias = Literal["max", "avg"]

# region_scores pools about this many values at a time: in cache on a CPU, in few launches on a GPU.
_SLICE_ELEMENTS = {"cpu": 1 << 21, "other": 1 << 26}
_MIN_SLICE_CHANNELS = 16


@keeps_array_kind
def region_pool(
    features: Array,
    boxes: Array | Sequence[Array],
    output_size: Size,
    spatial_scale: float = 1.0,
    mode: Mode = "max",
) -> Array:
    """Pools each box into a grid of bins, giving [R, C, rows, columns].

    "max" returns the values of `torchvision.ops.roi_pool`, and "avg" averages the same cells. A
    reversed box covers one cell, and a bin outside the map is 0. The output follows the input's
    memory format.
    """
    features, boxes, scale = _checked(features, boxes, spatial_scale)
    return _pool_inside(features, boxes, *_grid(output_size), scale, _is_average(mode))


@keeps_array_kind
def background_pool(
    features: Array, boxes: Array | Sequence[Array], spatial_scale: float = 1.0, mode: Mode = "max"
) -> Array:
    """Pools all cells that lie outside each box, giving [R, C]; 0 where there are none."""
    return _pool_outside(*_checked(features, boxes, spatial_scale), _is_average(mode))


@keeps_array_kind
def region_scores(
    features: Array,
    boxes: Array | Sequence[Array],
    weight: Array,
    output_size: Size | list[Size],
    spatial_scale: float = 1.0,
    normalize: bool = False,
) -> Array:
    """`cat(region_pool.flatten(1), background_pool) @ weight.T`, giving [R, classes].

    The pooled features are made a slice at a time, and never stored whole. A list of sizes
    concatenates a pyramid; `normalize` scales each concatenation to unit length first.
    """
    features, boxes, scale = _checked(features, boxes, spatial_scale)
    grids = list(map(_grid, output_size if isinstance(output_size, list) else [output_size]))
    bins = [rows * columns for rows, columns in grids] + [1]
    channels = features.shape[1]
    weight = as_floats("weight", weight, features)
    check_shape("weight", weight, "classes", channels * sum(bins))

    real = real_type(features.dtype)
    blocks = weight.to(real).split([channels * count for count in bins], 1)
    budget = _SLICE_ELEMENTS["cpu" if features.is_cpu else "other"]

    def score(some_boxes: Tensor) -> Tensor:
        scores = weight.new_zeros((len(weight), len(some_boxes)), dtype=real)
        squares = scores.new_zeros(len(some_boxes))
        for grid, count, block in zip([*grids, None], bins, blocks, strict=True):
            step = _slice_channels(budget // max(1, count * len(some_boxes)))
            for first in range(0, channels, step):
                maps = features[:, first : first + step]
                if grid is None:
                    pooled = _pool_outside(maps, some_boxes, scale, False).to(real)
                else:
                    pooled = _pool_inside(maps, some_boxes, *grid, scale, False).flatten(1).to(real)
                scores.addmm_(block[:, first * count : (first + step) * count], pooled.T)
                if normalize:
                    squares += torch.linalg.vector_norm(pooled, dim=1).square()
                del pooled  # so that the next slice reuses its memory, which is still in cache
        return (scores * squares.masked_fill(squares == 0, 1).rsqrt() if normalize else scores).T

    parts = boxes.split(max(1, budget // (max(bins) * _MIN_SLICE_CHANNELS)))
    if len(parts) > 1:
        _pool_outside(features[:, :1].detach(), boxes, scale, False)  # names a bad box's own row
    return torch.cat([score(part) for part in parts]).to(features.dtype).contiguous()


def _slice_channels(most: int) -> int:
    """A power of two, so that the kernels' blocks of channels divide evenly between threads."""
    return 1 << (max(most, _MIN_SLICE_CHANNELS).bit_length() - 1)


def _checked(
    features: Array, boxes: Array | Sequence[Array], spatial_scale: float
) -> tuple[Tensor, Tensor, float]:
    features = as_floats("features", features)
    check_shape("features", features, "B", "C", "H", "W")
    if isinstance(boxes, list | tuple):
        tables = [
            torch.nn.functional.pad(_as_boxes(f"boxes[{i}]", own, 4, features), (1, 0), value=i)
            for i, own in enumerate(boxes)
        ]
        table = torch.cat(tables) if tables else features.new_empty((0, 5), dtype=torch.float32)
    else:
        table = _as_boxes("boxes", boxes, 5, features)
    float32 = torch.finfo(torch.float32)
    return features, table, check_number("spatial_scale", spatial_scale, float32.tiny, float32.max)


def _as_boxes(name: str, boxes: Array, width: int, features: Tensor) -> Tensor:
    boxes = as_tensor(name, boxes, features)
    check_shape(name, boxes, "boxes", width)
    if boxes.is_complex():
        raise TypeError(f"{name} must hold real numbers, got {boxes.dtype}")
    return boxes.to(real_type(boxes.dtype if boxes.is_floating_point() else features.dtype))


def _grid(output_size: Size) -> tuple[int, int]:
    pair = output_size if isinstance(output_size, tuple | list) else (output_size, output_size)
    if len(pair) != 2:
        raise ValueError(f"output_size must be an integer or (rows, columns), got {output_size}")
    return check_integer("output_size", pair[0], 1), check_integer("output_size", pair[1], 1)


def _is_average(mode: Mode) -> bool:
    if mode not in ("max", "avg"):
        raise ValueError(f"mode must be 'max' or 'avg', got {mode!r}")
    return mode == "avg"


def _check_boxes(features: Tensor, boxes: Tensor) -> None:
    images = boxes[:, 0]
    indexed = (images >= 0) & (images < len(features)) & (images == images.floor())
    for row in (~(indexed & boxes.isfinite().all(1))).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"boxes[{row}] is {boxes[row].tolist()}, expected an image index that is a whole "
            f"number from 0 to {len(features) - 1}, then four finite coordinates"
        )


def _memory_format(features: Tensor) -> torch.memory_format:
    channels_last = features.stride(1) == 1 and not features.is_contiguous()
    return torch.channels_last if channels_last else torch.contiguous_format


def _pool_inside(
    features: Tensor, boxes: Tensor, rows: int, columns: int, scale: float, average: bool
) -> Tensor:
    if _native.serves(features):
        return _region_pool(features, boxes, rows, columns, scale, average)
    _check_boxes(features, boxes)
    pooled = reference.region_pool(features, boxes, rows, columns, scale, average)
    return pooled.contiguous(memory_format=_memory_format(features))


def _pool_outside(features: Tensor, boxes: Tensor, scale: float, average: bool) -> Tensor:
    if _native.serves(features):
        return _background_pool(features, boxes, scale, average)
    _check_boxes(features, boxes)
    return reference.background_pool(features, boxes, scale, average)


def _run(
    kernel: str, features: Tensor, boxes: Tensor, scale: float, average: bool, pooled: Tensor
) -> Tensor:
    boxes = boxes.contiguous()
    if not pooled.numel() or _native.run(kernel, features, boxes, scale, average, pooled) >= 0:
        _check_boxes(features, boxes)
    return pooled


def _region_output(features: Tensor, boxes: Tensor, rows: int, columns: int, *_: object) -> Tensor:
    return torch.empty(
        (boxes.shape[0], features.shape[1], rows, columns),
        dtype=features.dtype,
        device=features.device,
        memory_format=_memory_format(features),
    )


def _region_backward(features: Tensor, *arguments: Any) -> tuple[Tensor]:
    *settings, upstream = arguments
    pull_back = torch.func.vjp(lambda maps: reference.region_pool(maps, *settings), features)[1]
    return pull_back(upstream)


@operator(_region_output, _region_backward)
def _region_pool(
    features: Tensor, boxes: Tensor, rows: int, columns: int, scale: float, average: bool
) -> Tensor:
    pooled = _region_output(features, boxes, rows, columns)
    return _run("region_pool", features, boxes, scale, average, pooled)


def _background_output(features: Tensor, boxes: Tensor, *_: object) -> Tensor:
    return features.new_empty((boxes.shape[0], features.shape[1]))


def _background_backward(features: Tensor, *arguments: Any) -> tuple[Tensor]:
    *settings, upstream = arguments
    pull_back = torch.func.vjp(lambda maps: reference.background_pool(maps, *settings), features)[1]
    return pull_back(upstream)


@operator(_background_output, _background_backward)
def _background_pool(features: Tensor, boxes: Tensor, scale: float, average: bool) -> Tensor:
    pooled = _background_output(features, boxes)
    return _run("background_pool", features, boxes, scale, average, pooled)
