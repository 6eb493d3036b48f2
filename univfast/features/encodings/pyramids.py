"""Spatial pyramids: one code for each cell of ever finer grids over the image."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.common.arrays import Array, as_floats, as_tensor, keeps_array_kind
from univfast.common.checks import check_integer, check_shape, check_values


@keeps_array_kind
def spatial_pyramid(
    descriptors: Array,
    encode: Callable[[Tensor], Tensor],
    centers: Array,
    size: tuple[int, int],
    levels: Sequence[int] = (1, 2),
) -> Array:
    """The codes of all cells, level by level and row by row, joined and scaled to unit length.

    Args:
        descriptors: [N, D].
        encode: Takes a cell's descriptors as a tensor, which may be empty, and gives a vector.
        centers: [N, 2], the x and y that decide each descriptor's cell.
        size: The image's height and width.
        levels: The number of cells along each side of each grid.
    """
    x = as_floats("descriptors", descriptors)
    check_shape("descriptors", x, "N", "D")
    return join_cells(encode(x[rows]) for rows in pyramid_cells(centers, x, size, levels))


def pyramid_cells(
    centers: Array, descriptors: Tensor, size: tuple[int, int], levels: Sequence[int]
) -> list[Tensor | slice]:
    """The rows of the descriptors in each cell."""
    places = as_tensor("centers", centers, descriptors)
    check_shape("centers", places, len(descriptors), 2)
    if len(size) != 2:
        raise ValueError(f"size must be a height and a width, got {size!r}")
    height, width = (check_integer("each side in size", side, 1) for side in size)
    check_values("the x of centers", places[:, 0], 0, width)
    check_values("the y of centers", places[:, 1], 0, height)

    cells: list[Tensor | slice] = []
    for level in check_levels(levels):
        if level == 1:
            cells.append(slice(None))  # spares a copy
            continue
        column, row = (places * level // places.new_tensor([width, height])).clamp(max=level - 1).T
        numbers = (row * level + column).long()
        cells += numbers.argsort(stable=True).split(numbers.bincount(minlength=level**2).tolist())
    return cells


def check_levels(levels: Sequence[int]) -> list[int]:
    if not isinstance(levels, Sequence) or not levels:
        raise ValueError(f"levels must be a sequence of at least one grid size, got {levels!r}")
    return [check_integer("each of levels", level, 1) for level in levels]


def join_cells(codes: Iterable[Tensor]) -> Tensor:
    return F.normalize(torch.cat(list(codes), -1), dim=-1)
