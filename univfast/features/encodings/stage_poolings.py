"""The experts of `fused`: a network's stages, each pooled in several ways, with nothing fitted.

Wide stages are narrowed along random axes, which serve as well as a task's principal ones. So an
image's experts are the same in every task, and are cached by image.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from univfast.nn.covariance import covariance_root

GRID_SIDE = 3
GRID_CHANNELS = 128
COVARIANCE_CHANNELS = 48
ROOT_ITERATIONS = 4
CENTRE_WIDTH = 0.45  # The window's standard deviation, in half sides of the image.


class StagePool(nn.Module):
    """Turns maps `[B, channels, height, width]` into a unit row for each of the `poolings`."""

    def __init__(self, channels: int, height: int, width: int, poolings: Sequence[str]) -> None:
        super().__init__()
        self.poolings = tuple(poolings)
        self.axes = nn.Buffer(_random_axes(channels), persistent=False)
        self.centre = nn.Buffer(_centre_window(height, width), persistent=False)
        self.grid = nn.Buffer(_grid_windows(height, width), persistent=False)

    def forward(self, maps: Tensor) -> list[Tensor]:
        with torch.autocast(maps.device.type, enabled=False):
            cells = _Cells(maps.permute(0, 2, 3, 1).flatten(1, 2).float(), self)
            return [F.normalize(POOLINGS[name](cells)) for name in self.poolings]


class _Cells:
    """What the poolings of descriptors `[B, N, C]` share. Each part is computed when first used."""

    def __init__(self, descriptors: Tensor, pool: StagePool) -> None:
        self.descriptors, self.pool = descriptors, pool

    @cached_property
    def offsets(self) -> Tensor:
        return self.descriptors - self.descriptors.mean(1, keepdim=True)

    @cached_property
    def squares(self) -> Tensor:
        return self.offsets.square()

    @cached_property
    def narrowed(self) -> Tensor:
        return self.offsets @ self.pool.axes[:, :COVARIANCE_CHANNELS]

    def grid(self) -> Tensor:
        return (self.pool.grid @ self.descriptors @ self.pool.axes).flatten(1)

    def spread(self) -> Tensor:
        return self.squares.mean(1).sqrt()

    def centre_spread(self) -> Tensor:
        window = self.pool.centre
        return (window @ self.squares - (window @ self.offsets).square()).relu().sqrt().flatten(1)

    def covariance(self) -> Tensor:
        return covariance_root(self.narrowed, ROOT_ITERATIONS)

    def centre_covariance(self) -> Tensor:
        window = self.pool.centre
        offsets = self.narrowed - window @ self.narrowed
        return covariance_root(offsets * window.T.sqrt(), ROOT_ITERATIONS)


POOLINGS: dict[str, Callable[[_Cells], Tensor]] = {
    "grid": _Cells.grid,
    "spread": _Cells.spread,
    "centre spread": _Cells.centre_spread,
    "covariance": _Cells.covariance,
    "centre covariance": _Cells.centre_covariance,
}


def pooled_dimension(pooling: str, channels: int) -> int:
    if pooling == "grid":
        return GRID_SIDE**2 * min(channels, GRID_CHANNELS)
    narrowed = min(channels, COVARIANCE_CHANNELS)
    return narrowed * (narrowed + 1) // 2 if pooling.endswith("covariance") else channels


def _random_axes(channels: int) -> Tensor:
    """Orthonormal columns. Stored classifiers rely on them, so they come from a hash, which no
    library's next generator will change."""
    count = min(channels, GRID_CHANNELS)
    noise = np.frombuffer(hashlib.shake_128(b"univfast").digest(channels * count), np.int8)
    axes, triangle = np.linalg.qr(noise.reshape(channels, count) + 0.5)
    return torch.tensor(axes * np.sign(triangle.diagonal()), dtype=torch.float32)


def _centre_window(height: int, width: int) -> Tensor:
    """`[1, cells]` of Gaussian weights that sum to 1."""
    rows, columns = (torch.linspace(-1, 1, side) / CENTRE_WIDTH for side in (height, width))
    return (-(rows[:, None] ** 2 + columns**2) / 2).reshape(1, -1).softmax(1)


def _grid_windows(height: int, width: int) -> Tensor:
    """`[GRID_SIDE**2, cells]`: the weights of adaptive average pooling."""
    rows, columns = (F.adaptive_avg_pool1d(torch.eye(side), GRID_SIDE) for side in (height, width))
    return torch.einsum("yi,xj->ijyx", rows, columns).reshape(GRID_SIDE**2, -1)
