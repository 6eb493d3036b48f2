"""Read a network at a layer of the user's choice."""

from collections.abc import Mapping
from difflib import get_close_matches

from torch import Tensor, nn


class _Reached(Exception):
    """Ends a forward pass, and carries the layer's output."""


def check_layer_name(model: str, network: nn.Module, layer: str) -> None:
    """Raise unless `layer` is a submodule, suggesting some that are."""
    names = [name for name, _ in network.named_modules() if name]
    if layer not in names:
        guesses = get_close_matches(layer, names) or [name for name, _ in network.named_children()]
        raise ValueError(f"{model} has no layer {layer!r}; it has {', '.join(guesses)}")


def output_of(network: nn.Module, layer: str, images: Tensor) -> object:
    """Return the layer's first output, without running the layers after it."""

    def stop(_module: nn.Module, _inputs: object, output: object) -> None:
        raise _Reached(output)

    try:
        with network.get_submodule(layer).register_forward_hook(stop):
            network(images)
    except _Reached as reached:
        return main_tensor(reached.args[0], len(images))
    raise ValueError(f"the layer {layer!r} is never called: choose one inside it or around it")


def main_tensor(output: object, batch: int) -> object:
    """The features among a layer's several outputs, if only one of them can be that.

    Blocks also pass on the grid's size, their class tokens, or no attention weights.
    """
    if not isinstance(output, tuple | list | Mapping):
        return output
    parts = output.values() if isinstance(output, Mapping) else output
    tensors = [part for part in parts if isinstance(part, Tensor) and part.shape[:1] == (batch,)]
    match tensors:
        case [only]:
            return only
        case [Tensor(ndim=4) as grid, Tensor(ndim=3) as tokens] if tokens.shape[2] == grid.shape[1]:
            return grid
    return output
