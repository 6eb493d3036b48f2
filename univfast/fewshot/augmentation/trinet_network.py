"""Dual TriNet's two halves: from several levels of features to one vector, and back."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CODED_SIDE = 2  # The deepest map is pooled to this, so the dense layers suit any image size.


class TriNet(nn.Module):
    """Levels are maps `[B, C, H, W]`, from shallow to deep. On 1 x 1 maps this is an MLP.

    Args:
        shapes: `(C, H, W)` of each level.
        dim: The length of a word vector.

    Attributes:
        units: Each level's root mean square, by which it is divided within. Training sets them.
    """

    units: Tensor | None

    def __init__(self, shapes: Sequence[Sequence[int]], dim: int, dropout: float) -> None:
        super().__init__()
        self.sizes = [(height, width) for _, height, width in shapes]
        widths = [shape[0] for shape in shapes]
        height, width = (min(side, _CODED_SIDE) for side in self.sizes[-1])
        self.coded_size, coded = (height, width), widths[-1] * height * width

        self.merges = nn.ModuleList(
            _block(before + own, own, size)
            for (before, own), size in zip(pairwise([0, *widths]), self.sizes, strict=True)
        )
        self.to_code = nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(coded, dim))
        self.from_code = nn.Sequential(
            nn.Linear(dim, coded), nn.ReLU(), nn.Unflatten(1, (widths[-1], height, width))
        )
        self.splits = nn.ModuleList(
            _block(after, own, size)
            for (own, after), size in zip(pairwise([*widths, widths[-1]]), self.sizes, strict=True)
        )
        self.outputs = nn.ModuleList(nn.Conv2d(own, own, 1) for own in widths)
        self.register_buffer("units", None)
        self.register_load_state_dict_pre_hook(TriNet._add_units)

    def in_units(self, levels: Sequence[Tensor], power: int = -1) -> Sequence[Tensor]:
        """Divide by the units, or at a power of 1 undo that."""
        if self.units is None:
            return levels
        return [level * unit**power for level, unit in zip(levels, self.units, strict=True)]

    def encode(self, levels: Sequence[Tensor]) -> Tensor:
        levels = self.in_units(levels)
        merged = self.merges[0](levels[0])
        for merge, level, size in zip(self.merges[1:], levels[1:], self.sizes[1:], strict=True):
            merged = merge(torch.cat([F.adaptive_avg_pool2d(merged, size), level], 1))
        return self.to_code(F.adaptive_avg_pool2d(merged, self.coded_size))

    def decode(self, codes: Tensor) -> Sequence[Tensor]:
        hidden, levels = self.from_code(codes), []
        for split, output, size in zip(
            self.splits[::-1], self.outputs[::-1], self.sizes[::-1], strict=True
        ):
            hidden = hidden.contiguous(memory_format=torch.channels_last)
            hidden = split(F.interpolate(hidden, size))
            levels.append(output(hidden))
        return self.in_units(levels[::-1], 1)

    def _add_units(self, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        self.units = next(self.parameters()).new_ones(len(self.sizes))
        state.setdefault(f"{prefix}units", self.units)  # Older files have none.


def _block(inputs: int, outputs: int, size: tuple[int, int]) -> nn.Module:
    # A side of 1 has no neighbours, and neither has a list of tokens.
    kernel = 3 if min(size) > 1 else 1
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())
