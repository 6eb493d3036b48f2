"""Histograms of oriented gradients, in the 31-value form of Felzenszwalb et al., as in VLFeat.

`image` is [H, W, 3] or [B, H, W, 3], of floats in [0, 1] or of bytes.
"""

import math
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.features.pixels import as_given, as_rgb, grid_centers
from univfast.ops.arrays import Array, keeps_array_kind
from univfast.ops.checks import check_integer

_ORIENTATIONS = 18  # around the whole circle
_CLIP, _ENERGY_FLOOR = 0.2, 1e-4
# A vertical gradient lies exactly between two orientations, where rounding must not decide.
_TIE_MARGIN = 1e-5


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

    magnitudes, orientations = _strongest_gradients(pixels)
    # Votes go across and then down, into a grid with room for those that miss it.
    across = pixels.new_zeros((*magnitudes.shape[:2], (columns + 3) * _ORIENTATIONS))
    for cell, share in _votes(magnitudes.shape[2], cell_size):
        across.scatter_add_(2, cell * _ORIENTATIONS + orientations, magnitudes * share)
    grid = pixels.new_zeros((len(pixels), rows + 3, across.shape[2]))
    for cell, share in _votes(magnitudes.shape[1], cell_size):
        grid.index_add_(1, cell, across * share[:, None])
    return _normalized(grid.unflatten(2, (-1, _ORIENTATIONS))[:, 1:-2, 1:-2])


def _strongest_gradients(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """For all but the outermost pixels, from the channel where the gradient is largest."""
    planes = pixels.movedim(3, 0).contiguous()
    dx = planes[..., 1:-1, 2:] - planes[..., 1:-1, :-2]
    dy = planes[..., 2:, 1:-1] - planes[..., :-2, 1:-1]
    energies, strongest = (dx * dx + dy * dy).max(0, keepdim=True)
    angles = torch.atan2(dy.gather(0, strongest), dx.gather(0, strongest))
    nearest = (angles * (_ORIENTATIONS / math.tau) - (0.5 + _TIE_MARGIN)).ceil()
    return energies[0].sqrt(), (nearest[0] % _ORIENTATIONS).long()


def _votes(count: int, cell_size: int) -> list[tuple[Tensor, Tensor]]:
    """The two nearest cells of the pixels 1 to `count`, numbered from 1, each with its shares."""
    places = (torch.arange(count, dtype=torch.float32, device="cpu") + 1.5) / cell_size + 0.5
    return [(places.long(), 1 - places.frac()), (places.long() + 1, places.frac())]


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
