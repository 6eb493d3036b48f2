"""Find the layer of any network that holds its local descriptors, by watching one forward pass.

That layer is a convolutional network's stride-16 stage, or a transformer's last patch tokens.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

_WANTED_STRIDE = 16


@dataclass(frozen=True)
class MapLayer:
    """A submodule whose output is a grid of descriptors, and how that output is laid out."""

    name: str
    layout: Literal["NCHW", "NHWC", "tokens"]
    channels: int
    height: int
    width: int

    def to_map(self, output: Tensor) -> Tensor:
        """Copy the layer's output as `[B, C, H, W]`, since later layers may work in place."""
        if self.layout == "tokens":  # Class and register tokens come before the patches.
            patches = output[:, -self.height * self.width :]
            output = patches.unflatten(1, (self.height, self.width))
        if self.layout != "NCHW":
            output = output.permute(0, 3, 1, 2)
        return output.to(torch.float32, memory_format=torch.channels_last, copy=True)


def find_map_layer(
    network: nn.Module, run: Callable[[Tensor], object], images: Tensor
) -> MapLayer | None:
    """Return the map layer among those that `run(images)` calls, or None if none gives a grid."""
    grids = _trace_grids(network, run, images)
    if not grids:
        return None

    def last_outermost(layers: list[MapLayer]) -> MapLayer:
        # A whole stage is called from further out than the blocks inside it or the next one.
        return min(reversed(layers), key=grids.__getitem__)

    def octaves_off(layer: MapLayer) -> int:
        return abs(round(math.log2(images.shape[2] / layer.height / _WANTED_STRIDE)))

    final = last_outermost(list(grids))
    if final.layout == "tokens":
        return final
    nearest = min(map(octaves_off, grids))
    return last_outermost([layer for layer in grids if octaves_off(layer) == nearest])


def _trace_grids(
    network: nn.Module, run: Callable[[Tensor], object], images: Tensor
) -> dict[MapLayer, int]:
    """Give each layer that outputs a grid its call depth, in the order that they finish."""
    last_calls: dict[str, tuple[MapLayer | None, int]] = {}
    depth = 0

    def enter(*_: object) -> None:
        nonlocal depth
        depth += 1

    def leave(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        nonlocal depth
        depth -= 1
        last_calls.pop(name, None)  # Of a reused layer, only the last output can be read later.
        last_calls[name] = as_grid(name, output, images), depth

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # These take no hooks.
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(partial(leave, name)))
        run(images)
    return {layer: depth for layer, depth in last_calls.values() if layer is not None}


def as_grid(name: str, output: object, images: Tensor) -> MapLayer | None:
    """Read an output as a grid of several cells with the images' proportions, if it is one."""
    if not isinstance(output, Tensor) or output.shape[:1] != images.shape[:1]:
        return None
    aspect = images.shape[3] / images.shape[2]
    match tuple(output.shape[1:]):
        case (channels, height, width) if abs(height * aspect - width) < max(1, aspect):
            layer = MapLayer(name, "NCHW", channels, height, width)
        case (height, width, channels) if abs(height * aspect - width) < max(1, aspect):
            layer = MapLayer(name, "NHWC", channels, height, width)
        case (tokens, channels):
            height = math.isqrt(round(tokens / aspect))
            layer = MapLayer(name, "tokens", channels, height, round(height * aspect))
        case _:
            return None
    return layer if layer.height * layer.width > 1 else None
