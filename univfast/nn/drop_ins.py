"""torchvision's region layers, on univfast's kernels.

They derive from torchvision's, whose detectors accept no other class. Like those, they give
contiguous results, which a head may `view` or flatten without a copy.
"""

import math
from collections.abc import Mapping, Sequence

import torch
import torchvision
from torch import Tensor
from torchvision.ops.poolers import LevelMapper

from univfast.common.arrays import cast
from univfast.common.checks import check_shape
from univfast.ops import backends
from univfast.ops.region_aligning import align, align_pyramid
from univfast.ops.region_pooling import as_scale
from univfast.ops.regions import Size, as_bins, as_box_table, as_maps, checked_regions, region_pool


class RoIPool(torchvision.ops.RoIPool):
    """`torchvision.ops.RoIPool(output_size, spatial_scale)`, on `ops.region_pool`."""

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        """Pools maps [B, C, H, W] to [R, C, rows, columns]."""
        if _is_left_to_torchvision(input):
            return super().forward(input, rois)
        return region_pool(input, rois, self.output_size, self.spatial_scale).contiguous()


class RoIAlign(torchvision.ops.RoIAlign):
    """`torchvision.ops.RoIAlign`, on `ops.roi_align`."""

    def __init__(
        self,
        output_size: Size,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
    ) -> None:
        as_bins(output_size, sampling_ratio, aligned)
        super().__init__(output_size, as_scale(spatial_scale), sampling_ratio, aligned)

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        """Samples maps [B, C, H, W] to [R, C, rows, columns]."""
        if _is_left_to_torchvision(input):
            return super().forward(input, rois)
        bins = as_bins(self.output_size, self.sampling_ratio, self.aligned)
        return align(*checked_regions(input, rois, self.spatial_scale, "input"), bins, False)


class MultiScaleRoIAlign(torchvision.ops.MultiScaleRoIAlign):
    """`torchvision.ops.MultiScaleRoIAlign`, as one call that writes one output.

    It takes `featmap_names, output_size, sampling_ratio`, and the keywords `canonical_scale=224`
    and `canonical_level=4`. As in torchvision, the first call fixes each level's scale.
    """

    scales: list[float] | None
    map_levels: LevelMapper | None

    def forward(
        self,
        x: Mapping[str, Tensor],
        boxes: Sequence[Tensor],
        image_shapes: Sequence[tuple[int, int]],
    ) -> Tensor:
        """Samples each box from the level that suits its size, giving [R, C, rows, columns].

        Args:
            x: Maps [B, C, H, W] by name, the finest first.
            boxes: For each image, its boxes [L, 4] in pixels.
            image_shapes: Each image's height and width in pixels.
        """
        if isinstance(x, torch.fx.Proxy):
            return super().forward(x, boxes, image_shapes)
        named = {name: maps for name, maps in x.items() if name in self.featmap_names}
        if not named:
            raise ValueError(f"x must hold one of the maps {self.featmap_names}, got {list(x)}")
        if _is_left_to_torchvision(next(iter(named.values()))):
            return super().forward(x, boxes, image_shapes)
        pyramid = _as_pyramid(named)
        if self.scales is None or self.map_levels is None:
            halvings = [_halvings(maps, image_shapes) for maps in pyramid]
            self.scales = [2.0**-count for count in halvings]
            canonical = self.canonical_scale, self.canonical_level
            self.map_levels = LevelMapper(halvings[0], halvings[-1], *canonical)
        table = as_box_table(boxes, pyramid[0])
        bins = as_bins(self.output_size, self.sampling_ratio, False)
        if len(pyramid) == 1:
            return align(pyramid[0], table, self.scales[0], bins, False)
        return align_pyramid(pyramid, table, self.map_levels([table[:, 1:]]), self.scales, bins)


DROP_INS = {ours.__base__: ours for ours in (RoIPool, RoIAlign, MultiScaleRoIAlign)}


def _is_left_to_torchvision(maps: Tensor) -> bool:
    """It has kernels for other devices and for quantised maps, and its ops translate to ONNX."""
    if isinstance(maps, torch.fx.Proxy):
        return True
    return isinstance(maps, Tensor) and (
        maps.is_quantized
        or not backends.serves(maps)
        or torch.jit.is_tracing()
        or torch.onnx.is_in_onnx_export()
    )


def _as_pyramid(named: Mapping[str, Tensor]) -> list[Tensor]:
    pyramid: list[Tensor] = []
    for name, given in named.items():
        maps = as_maps(given, f"x[{name!r}]")
        first = pyramid[0] if pyramid else maps
        check_shape(f"x[{name!r}]", maps, *first.shape[:2], "H", "W")
        pyramid.append(cast(maps, first.dtype))  # Under autocast, levels may differ in type.
    return pyramid


def _halvings(maps: Tensor, image_shapes: Sequence[tuple[int, int]]) -> int:
    """How often the images' height was halved to give the maps'."""
    height = max([shape[0] for shape in image_shapes] + [0])
    if height <= 0 or maps.shape[2] == 0:
        raise ValueError(
            f"image_shapes and the maps must have positive heights, got {list(image_shapes)} "
            f"and {maps.shape[2]}"
        )
    return round(math.log2(height / maps.shape[2]))
