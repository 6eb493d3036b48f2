"""Layers that pool feature maps [B, C, H, W] over boxes or over a grid.

Boxes are as in `univfast.ops.regions`. Where they are left out, each whole map is one box.
"""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn

from univfast import ops
from univfast.common.checks import check_integer
from univfast.ops import backends, spatial_pyramid
from univfast.ops.reference import real_type
from univfast.ops.region_pooling import as_scale, pool_inside
from univfast.ops.regions import Mode, Size, as_grid, as_maps, is_average

Boxes: TypeAlias = Tensor | Sequence[Tensor] | None


class RegionPool(nn.Module):
    """`ops.region_pool`, a drop-in for `torchvision.ops.RoIPool`. Gives [R, C, rows, columns]."""

    def __init__(self, output_size: Size, spatial_scale: float = 1.0, mode: Mode = "max") -> None:
        super().__init__()
        is_average(mode)
        self.output_size = as_grid(output_size)
        self.spatial_scale = as_scale(spatial_scale)
        self.mode = mode

    def forward(self, features: Tensor, boxes: Boxes = None) -> Tensor:
        """Pools maps [B, C, H, W]. Without boxes, each whole map is one box."""
        boxes, scale = _or_whole_maps(features, boxes, self.spatial_scale)
        return ops.region_pool(features, boxes, self.output_size, scale, self.mode)

    def extra_repr(self) -> str:
        return f"{self.output_size}, spatial_scale={self.spatial_scale}, mode={self.mode!r}"


class SpatialPyramidPool(nn.Module):
    """Pools each map on an n x n grid for each n of `levels`, giving [B, C * sum(n^2)].

    The bins and their order are those of `adaptive_max_pool2d(features, n).flatten(1)`, level
    after level.
    """

    def __init__(self, levels: Sequence[int] = (1, 2, 4), mode: Mode = "max") -> None:
        super().__init__()
        is_average(mode)
        self.levels = _as_levels(levels)
        self.mode = mode

    def forward(self, features: Tensor) -> Tensor:
        """Pools maps [B, C, H, W]."""
        features = as_maps(features)
        if backends.standalone:
            return spatial_pyramid.by_slices(features, self.levels, is_average(self.mode))
        # An exported program may move to a GPU, so it must not hold the CPU's own kernel.
        if (
            self.mode == "max"
            and spatial_pyramid.serves(features)
            and not torch.compiler.is_exporting()
        ):
            return spatial_pyramid.maxima(features, self.levels)
        # With every bin as a box, one pass over the maps serves all levels, forwards and back.
        bins = spatial_pyramid.bins_as_boxes(features, self.levels)
        pooled = pool_inside(features, bins, 1, 1, 1.0, is_average(self.mode))
        counts = [side * side for side in self.levels]
        by_channel = pooled.view(features.shape[0], sum(counts), features.shape[1]).mT
        return torch.cat([level.flatten(1) for level in by_channel.split_with_sizes(counts, 2)], 1)

    def extra_repr(self) -> str:
        return f"levels={self.levels}, mode={self.mode!r}"


class ObjectCentricPool(nn.Module):
    """Describes each box by a pyramid of maxima inside it, then the maximum outside it.

    Gives [R, C * (sum(n^2) + 1)] for the n of `levels`, at unit length if `normalize`.
    """

    def __init__(
        self, levels: Sequence[int] = (1, 3), spatial_scale: float = 1.0, normalize: bool = True
    ) -> None:
        super().__init__()
        self.levels = _as_levels(levels)
        self.spatial_scale = as_scale(spatial_scale)
        self.normalize = normalize

    def forward(self, features: Tensor, boxes: Boxes = None) -> Tensor:
        """Pools maps [B, C, H, W]. Without boxes, each whole map is one box."""
        features = as_maps(features)
        boxes, scale = _or_whole_maps(features, boxes, self.spatial_scale)
        inside = [ops.region_pool(features, boxes, side, scale).flatten(1) for side in self.levels]
        pooled = torch.cat([*inside, ops.background_pool(features, boxes, scale)], 1)
        if not self.normalize:
            return pooled
        norms = torch.linalg.vector_norm(pooled, dim=1, keepdim=True, dtype=real_type(pooled.dtype))
        return (pooled * norms.masked_fill(norms == 0, 1).reciprocal()).to(pooled.dtype)

    def scores(self, features: Tensor, boxes: Boxes, weight: Tensor) -> Tensor:
        """`self(features, boxes) @ weight.T`, never storing the pooled features whole."""
        boxes, scale = _or_whole_maps(features, boxes, self.spatial_scale)
        return ops.region_scores(features, boxes, weight, list(self.levels), scale, self.normalize)

    def extra_repr(self) -> str:
        return (
            f"levels={self.levels}, spatial_scale={self.spatial_scale}, normalize={self.normalize}"
        )


def _as_levels(levels: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(levels, Sequence):
        raise TypeError(f"levels must be a sequence such as (1, 2, 4), got {type(levels).__name__}")
    if not levels:
        raise ValueError("levels must have at least one entry, got none")
    return tuple(check_integer("levels", side, 1) for side in levels)


def _or_whole_maps(features: Tensor, boxes: Boxes, scale: float) -> tuple[Boxes, float]:
    return (
        (spatial_pyramid.bins_as_boxes(as_maps(features), (1,)), 1.0)
        if boxes is None
        else (boxes, scale)
    )
