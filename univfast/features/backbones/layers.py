"""Read a network at a layer of the user's choice."""

from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate


class _Reached(Exception):
    """Ends a forward pass."""


def check_layer_name(model: str, network: nn.Module, layer: str) -> None:
    """Raise unless `layer` is a submodule, suggesting some that are."""
    names = [name for name, _ in network.named_modules() if name]
    if layer not in names:
        guesses = get_close_matches(layer, names) or [name for name, _ in network.named_children()]
        raise ValueError(f"{model} has no layer {layer!r}; it has {', '.join(guesses)}")


def output_of(network: nn.Module, layer: str, images: Tensor) -> object:
    """Return the layer's first output, without running the layers after it."""

    outputs = []

    def stop(_module: nn.Module, _inputs: object, output: Any) -> None:
        if not torch.compiler.is_exporting():
            outputs.append(output)
            raise _Reached
        # A trace cannot be left midway, and later layers may work in place.
        outputs.append(map_aggregate(output, _copied))

    with suppress(_Reached), network.get_submodule(layer).register_forward_hook(stop):
        network(images)
    if not outputs:
        raise ValueError(f"the layer {layer!r} is never called: choose one inside it or around it")
    features = _only_tensor(outputs[0], images.shape[0])
    if isinstance(features, tuple) and layer in declared_stages(network):
        # DPN's blocks give two halves of one map.
        halves = len(features) == 2 and features[0].shape[2:] == features[1].shape[2:]
        return features if halves else features[0]
    return features


def declared_stages(network: nn.Module) -> set[str]:
    """The layers that timm names as stages. Where one gives a tuple, its map comes first."""
    return {
        f"{name}.{stage['module']}".lstrip(".")
        for name, module in network.named_modules()
        if isinstance(stages := getattr(module, "feature_info", None), list)
        for stage in stages
    }


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _only_tensor(output: object, batch: int) -> object:
    """Blocks also pass on such things as the grid's size, or None for their attention weights."""
    if not isinstance(output, tuple | list | Mapping):
        return output
    parts = output.values() if isinstance(output, Mapping) else output
    tensors = [part for part in parts if isinstance(part, Tensor) and part.shape[:1] == (batch,)]
    return tensors[0] if len(tensors) == 1 else output
