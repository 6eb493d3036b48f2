"""Pooling inside and outside boxes on feature maps [B, C, H, W].

`boxes` is [R, 5], with rows (image, x1, y1, x2, y2), or a list of one [L, 4] array per image.
`spatial_scale` maps their coordinates to cells.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from univfast.common.arrays import Array, as_floats, as_tensor, cast, keeps_array_kind
from univfast.common.checks import check_integer, check_shape
from univfast.ops.reference import real_type
from univfast.ops.region_aligning import Bins, align, as_sampling_ratio
from univfast.ops.region_pooling import as_scale, is_channels_last, pool_inside, pool_outside
from univfast.ops.region_scoring import score_regions

Size: TypeAlias = int | tuple[int, int]
Mode: TypeAlias = Literal["max", "avg"]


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
    features, boxes, scale = checked_regions(features, boxes, spatial_scale)
    return pool_inside(features, boxes, *as_grid(output_size), scale, is_average(mode))


@keeps_array_kind
def roi_align(
    input: Array,
    boxes: Array | Sequence[Array],
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Array:
    """`torchvision.ops.roi_align`: averages bilinear samples in each bin of each box.

    Gives [R, C, rows, columns], in the input's memory format.

    Args:
        sampling_ratio: How many samples lie along each side of a bin. If it is not positive, that
            is the side's length in cells, rounded up.
        aligned: Whether a cell's centre lies at half a cell, as in Detectron2. Otherwise it lies at
            a whole one, and a box is at least one cell high and wide.
    """
    features, boxes, scale = checked_regions(input, boxes, spatial_scale, "input")
    bins = as_bins(output_size, sampling_ratio, aligned)
    return align(features, boxes, scale, bins, is_channels_last(features))


@keeps_array_kind
def background_pool(
    features: Array, boxes: Array | Sequence[Array], spatial_scale: float = 1.0, mode: Mode = "max"
) -> Array:
    """Pools all cells that lie outside each box, giving [R, C]; 0 where there are none."""
    return pool_outside(*checked_regions(features, boxes, spatial_scale), is_average(mode))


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
    features, boxes, scale = checked_regions(features, boxes, spatial_scale)
    grids = list(map(as_grid, output_size if isinstance(output_size, list) else [output_size]))
    weight = as_floats("weight", weight, features)
    bins = 1 + sum(rows * columns for rows, columns in grids)
    check_shape("weight", weight, "classes", features.shape[1] * bins)
    scores = score_regions(features, boxes, weight, grids, scale, bool(normalize))
    return scores.to(features.dtype)


def checked_regions(
    features: Array, boxes: Array | Sequence[Array], spatial_scale: float, name: str = "features"
) -> tuple[Tensor, Tensor, float]:
    features = as_maps(features, name)
    return features, as_box_table(boxes, features), as_scale(spatial_scale)


def as_box_table(boxes: Array | Sequence[Array], features: Tensor) -> Tensor:
    if isinstance(boxes, list | tuple):
        tables = [
            torch.nn.functional.pad(_as_boxes(f"boxes[{i}]", own, 4, features), (1, 0), value=i)
            for i, own in enumerate(boxes)
        ]
        return torch.cat(tables) if tables else features.new_empty((0, 5), dtype=torch.float32)
    return _as_boxes("boxes", boxes, 5, features)


def _as_boxes(name: str, boxes: Array, width: int, features: Tensor) -> Tensor:
    boxes = as_tensor(name, boxes, features)
    check_shape(name, boxes, "boxes", width)
    if boxes.is_complex():
        raise TypeError(f"{name} must hold real numbers, got {boxes.dtype}")
    return cast(boxes, real_type(boxes.dtype if boxes.is_floating_point() else features.dtype))


def as_maps(features: Array, name: str = "features") -> Tensor:
    features = as_floats(name, features)
    check_shape(name, features, "B", "C", "H", "W")
    return features


def as_grid(output_size: Size) -> tuple[int, int]:
    pair = output_size if isinstance(output_size, tuple | list) else (output_size, output_size)
    if len(pair) != 2:
        raise ValueError(f"output_size must be an integer or (rows, columns), got {output_size}")
    return check_integer("output_size", pair[0], 1), check_integer("output_size", pair[1], 1)


def as_bins(output_size: Size, sampling_ratio: int, aligned: bool) -> Bins:
    return Bins(*as_grid(output_size), as_sampling_ratio(sampling_ratio), bool(aligned))


def is_average(mode: Mode) -> bool:
    if mode not in ("max", "avg"):
        raise ValueError(f"mode must be 'max' or 'avg', got {mode!r}")
    return mode == "avg"
