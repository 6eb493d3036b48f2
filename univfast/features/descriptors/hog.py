"""Histograms of oriented gradients, in the 31-value form of Felzenszwalb et al., as in VLFeat.

`image` is [H, W, 3] or [B, H, W, 3], of floats in [0, 1] or of bytes.
"""

import math
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.common.arrays import Array, keeps_array_kind
from univfast.common.checks import check_integer
from univfast.features.descriptors.frames import as_given, as_rgb, grid_centers
from univfast.ops import backends

_ORIENTATIONS = 18  # around the whole circle
_CLIP, _ENERGY_FLOOR = 0.2, 1e-4


@keeps_array_kind
def hog_cells(image: Array, cell_size: int = 8) -> Array:
    """[rows, columns, 31] for each image: 18 signed orientations, 9 unsigned and 4 energies.

    The last row and column of cells are at least half inside the image.
    """
    cells = _cells(image, cell_size)
    return as_given(image, 3, cells)[0]


@keeps_array_kind
def dense_hog(image: Array, cell_size: int = 8) -> tuple[Array, Array]:
    """Each 2 x 2 patch of `hog_cells` as a unit row [N, 124], and the centres [N, 2]."""
    patches = torch.cat(_quadrants(_cells(image, cell_size)), -1)
    centers = grid_centers(patches.shape[1], patches.shape[2], cell_size, cell_size - 0.5)
    return as_given(image, 3, F.normalize(patches.flatten(1, 2), dim=-1), centers)


def _cells(image: Array, cell_size: int) -> Tensor:
    cell_size = check_integer("cell_size", cell_size, 1)
    pixels = as_rgb(image)
    rows, columns = ((side + cell_size // 2) // cell_size for side in pixels.shape[1:3])
    if min(len(pixels), rows, columns) == 0:
        return pixels.new_zeros((len(pixels), rows, columns, 31))

    signed = pixels.new_empty((len(pixels), rows, columns, _ORIENTATIONS))
    backends.run_on_cpu("hog_histograms", pixels.contiguous(), cell_size, signed)
    return _normalized(signed)


def _normalized(signed: Tensor) -> Tensor:
    """Each cell is scaled by each of the four 2 x 2 blocks that hold it, and clipped."""
    unsigned = torch.add(*signed.chunk(2, -1))
    energies = F.pad(unsigned.square().sum(-1), (1, 1, 1, 1), mode="replicate")
    blocks = torch.stack(_quadrants(energies)).sum(0)
    factors = torch.stack(_quadrants((blocks + _ENERGY_FLOOR).rsqrt()))[..., None]
    clipped = (torch.cat([signed, unsigned], -1) * factors).clamp(max=_CLIP)
    texture = clipped[..., _ORIENTATIONS:].sum(-1).movedim(0, -1) / math.sqrt(_ORIENTATIONS)
    return torch.cat([clipped.sum(0) / 2, texture], -1)


def _quadrants(grid: Tensor) -> list[Tensor]:
    """The four cells of every 2 x 2 block of [B, rows, columns, ...], in reading order."""
    return [grid[:, y, x] for y, x in product((slice(-1), slice(1, None)), repeat=2)]
