"""Work out which cell of the image each entry of a layer's output stands for.

A shape alone does not say: channels may be as many as the side, and class tokens may come first or
last. So the network is shown three images, and the changes in its outputs settle it.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, TypeGuard

import torch
from torch import Tensor

_MAX_UNSEEN_TOKENS = 8  # Class tokens that are no longer constant, as in a later stage.
_CLEARLY_BETTER = 1.25
_LEAST_CELLS_TO_JUDGE = 16
_LOCAL_SHARE = 0.8


@dataclass(frozen=True)
class MapLayer:
    """A submodule whose output is a grid of descriptors, and how that output is laid out.

    Attributes:
        layout: "tokens" end with the cells in reading order, "indexed" tokens have them at
            `cells`, and "NCL" has the channels first and then the cells.
    """

    name: str
    layout: Literal["NCHW", "NHWC", "NCL", "tokens", "indexed"]
    channels: int
    height: int
    width: int
    cells: tuple[int, ...] = field(default=(), repr=False)

    @property
    def is_sequence(self) -> bool:
        return self.layout in ("tokens", "indexed")

    def view(self, output: Tensor) -> Tensor:
        """The layer's output as `[B, C, H, W]`."""
        if self.layout == "NCHW":
            return output
        if self.layout == "NHWC":
            return output.permute(0, 3, 1, 2)
        if self.layout == "indexed":
            output = output[:, list(self.cells)]
        elif self.layout == "tokens":
            output = output[:, -self.height * self.width :]
        return (output if self.layout == "NCL" else output.mT).unflatten(2, (self.height, -1))

    def to_map(self, output: Tensor | tuple[Tensor, ...]) -> Tensor:
        """Copy `view(output)` in float32, since later layers may work in place."""
        output = output[0] if isinstance(output, tuple) else output
        return self.view(output).to(torch.float32, memory_format=torch.channels_last, copy=True)


def probe_images(image: Tensor) -> Tensor:
    """One image, the same with its top right quarter changed, and one that differs throughout."""
    other, planted = -image.flip(1), image.clone()
    _top_right(planted).copy_(_top_right(other))
    return torch.cat([image, planted, other])


class GridReader:
    """Reads the tensors of one forward pass on `probe_images`, in the order that they arise."""

    def __init__(self, images: Tensor) -> None:
        self._batch, self._aspect = images.shape[:1], images.shape[3] / images.shape[2]
        self._sizes: dict[int, tuple[int, int]] = {}  # of the maps so far, by number of cells
        self._patches: dict[int, list[int]] = {}  # by number of tokens

    def notice(self, tensor: object) -> None:
        """Where a sequence first appears, its class and register tokens are still constants."""
        if self._is_batch(tensor) and tensor.ndim == 3 and tensor.shape[1] not in self._patches:
            varies = (tensor[0] != tensor[2]).any(dim=1)
            self._patches[len(varies)] = varies.nonzero()[:, 0].tolist()

    def read(self, name: str, output: object, order: list[int] | None = None) -> MapLayer | None:
        """Read an output as a grid of several cells with the images' proportions, if it is one.

        `order` gives the token of each cell, where the network's library knows it.
        """
        if not self._is_batch(output):
            return None
        self.notice(output)
        layers = self._readings(name, output.shape[1:], order)
        layers = [layer for layer in layers if layer.height * layer.width > 1]
        # Much else is `[B, C, N]` too, such as a state-space model's states.
        layers = [layer for layer in layers if layer.layout != "NCL" or _is_local(layer, output)]
        if not layers:
            return None
        best, *others = layers
        for other in others:
            shares = [_share_in_place(_change(layer, output)) for layer in (best, other)]
            best = other if shares[1] > _CLEARLY_BETTER * shares[0] else best
        if output.ndim == 4:
            self._sizes[best.height * best.width] = best.height, best.width
        return best

    def _is_batch(self, tensor: object) -> TypeGuard[Tensor]:
        if not isinstance(tensor, Tensor) or tensor.is_nested:
            return False
        return tensor.shape[:1] == self._batch and tensor.is_floating_point()

    def _readings(self, name: str, shape: torch.Size, order: list[int] | None) -> list[MapLayer]:
        """Those that the shape allows, the usual one first."""
        layers = []
        match tuple(shape):
            case (first, second, third):
                if self._fits(second, third):
                    layers.append(MapLayer(name, "NCHW", first, second, third))
                if self._fits(first, second):
                    layers.append(MapLayer(name, "NHWC", third, first, second))
            case (tokens, channels) if channels > 1:  # With one, it is a pooled vector.
                if found := self._token_grid(tokens):
                    size, cells = found[0], order or found[1]
                    if cells == list(range(tokens - len(cells), tokens)):
                        layers.append(MapLayer(name, "tokens", channels, *size))
                    else:
                        layers.append(MapLayer(name, "indexed", channels, *size, tuple(cells)))
                if channels in self._sizes:
                    layers.append(MapLayer(name, "NCL", tokens, *self._sizes[channels]))
        return layers

    def _token_grid(self, tokens: int) -> tuple[tuple[int, int], list[int]] | None:
        """The height and width of the patches among so many tokens, and their indices."""
        patches = self._patches[tokens]
        if len(patches) < tokens:
            if size := self._size_of(len(patches)):
                return size, patches
            if not patches:  # Learned queries, which stand for no place.
                return None
        counts = range(tokens, max(0, tokens - _MAX_UNSEEN_TOKENS - 1), -1)
        for count in [*(count for count in counts[:3] if count in self._sizes), *counts]:
            if size := self._size_of(count):
                return size, list(range(tokens - count, tokens))
        return None

    def _size_of(self, cells: int) -> tuple[int, int] | None:
        if cells in self._sizes:
            return self._sizes[cells]
        near = round(math.sqrt(cells / self._aspect))
        heights = [h for h in (near, near - 1, near + 1) if h > 0 and cells % h == 0]
        return next(((h, cells // h) for h in heights if self._fits(h, cells // h, 0)), None)

    def _fits(self, height: int, width: int, border: int = 2) -> bool:
        """Each side is rounded, and convolutions without padding take `border` cells off both."""
        slack = max(1, self._aspect) + border * abs(self._aspect - 1)
        return abs(height * self._aspect - width) < slack


def is_scrambled(layer: MapLayer, output: Tensor) -> bool:
    """Whether the planted change stays within a quarter of the tokens, but not the right ones."""
    if output.ndim != 3 or layer.height * layer.width < _LEAST_CELLS_TO_JUDGE:
        return False
    change = _change(layer, output)
    largest = change.flatten().topk(_top_right(change).numel()).values.sum() / change.sum()
    return bool(largest > _LOCAL_SHARE and _share_in_place(change) < largest * 2 / 3)


def _is_local(layer: MapLayer, output: Tensor) -> bool:
    """Whether the planted change shows most in the cells where it is."""
    change = _change(layer, output)
    return _share_in_place(change) > _CLEARLY_BETTER * _share_in_place(torch.ones_like(change))


def _change(layer: MapLayer, output: Tensor) -> Tensor:
    """How much each cell feels the planted change, relative to its length."""
    before, after = layer.view(output[:2]).float()
    lengths = before.norm(dim=0) + after.norm(dim=0)
    return (after - before).norm(dim=0) / lengths.clamp_min(torch.finfo().tiny)


def _share_in_place(change: Tensor) -> float:
    return float(_top_right(change).sum() / change.sum())


def _top_right(grid: Tensor) -> Tensor:
    height, width = grid.shape[-2:]
    return grid[..., : (height + 1) // 2, width // 2 :]
