"""The grid-fusion layer that the image methods share, and a picture of what it made."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor, nn

from univfast.common.checks import check_integer, check_shape

_TILE, _GAP, _CAPTION = 96, 4, 14  # pixels


class GridFusion(nn.Module):
    """`w * probe + (1 - w) * partner`, with `w` constant on each cell of a grid.

    Images are `[B, C, H, W]` and weights `[B, cells, cells]`. Row j of the grid starts at pixel
    `floor(j * H / cells)`, and likewise for columns.
    """

    def __init__(self, cells: int = 3) -> None:
        super().__init__()
        self.cells = check_integer("cells", cells, 1)

    def forward(self, probes: Tensor, partners: Tensor, weights: Tensor) -> Tensor:
        """The blended images `[B, C, H, W]`."""
        check_shape("probes", probes, "B", "C", "H", "W")
        check_shape("partners", partners, *probes.shape)
        check_shape("weights", weights, len(probes), self.cells, self.cells)
        if min(size := probes.shape[2:]) < self.cells:
            raise ValueError(f"images of {list(size)} are too small for {self.cells} cells a side")
        # Unlike the sum of products, lerp returns equal images unchanged under any weight.
        return torch.lerp(partners.to(probes), probes, _enlarge(weights.to(probes), *size))


@dataclass(frozen=True)
class Fused:
    """New images, each with what it came from. Pixels are in [0, 1] unless a weight is not.

    Attributes:
        probes: [B, 3, H, W].
        partners: What each was blended with.
        weights: [B, cells, cells], of the probe.
        images: The blends.
    """

    probes: Tensor
    partners: Tensor
    weights: Tensor
    images: Tensor

    def __getitem__(self, which: slice | list[int]) -> Self:
        return type(self)(*(part[which] for part in vars(self).values()))

    def draw(self) -> Image.Image:
        """A column for each image. In the weights, white is the probe and black the partner."""
        probes, partners, weights, images = (part.float().cpu() for part in vars(self).values())
        shades = _enlarge(weights, _TILE, _TILE).expand(-1, 3, -1, -1)
        rows = {"probe": probes, "partner": partners, "weights": shades, "result": images}
        size = (len(probes) * (_TILE + _GAP) + _GAP, len(rows) * (_TILE + _CAPTION) + _GAP)
        picture = Image.new("RGB", size, "lightgrey")
        for row, (caption, tiles) in enumerate(rows.items()):
            top = row * (_TILE + _CAPTION)
            ImageDraw.Draw(picture).text((_GAP, top + 1), caption, "black")
            for column, image in enumerate(tiles):
                tile = _tile(image)
                if caption == "weights":
                    _write_values(tile, weights[column])
                picture.paste(tile, (_GAP + column * (_TILE + _GAP), top + _CAPTION))
        return picture


def _enlarge(weights: Tensor, height: int, width: int) -> Tensor:
    """[B, cells, cells] -> [B, 1, height, width]."""
    cells = weights.shape[1]
    rows, columns = (
        (torch.arange(1, side + 1, device=weights.device) * cells - 1) // side
        for side in (height, width)
    )
    return weights.index_select(1, rows).index_select(2, columns)[:, None]


def _tile(image: Tensor) -> Image.Image:
    pixels = F.interpolate(image[None].clamp(0, 1), (_TILE, _TILE), mode="nearest-exact")[0]
    return Image.fromarray((255 * pixels).round().byte().permute(1, 2, 0).numpy())


def _write_values(tile: Image.Image, weights: Tensor) -> None:
    """Learned weights leave [0, 1], where shades of grey cannot follow."""
    side = _TILE / len(weights)
    if side < 24:
        return
    for row, values in enumerate(weights.tolist()):
        for column, value in enumerate(values):
            centre = ((column + 0.5) * side, (row + 0.5) * side)
            colour = "black" if value > 0.5 else "white"
            ImageDraw.Draw(tile).text(centre, f"{value:.2f}", colour, anchor="mm")
