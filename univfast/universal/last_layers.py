"""Find, renew and narrow the last layers of any network."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from univfast.common.checks import check_integer
from univfast.features import Embedder
from univfast.features.backbones.layers import check_layer_name

_WEIGHT_LAYERS = (nn.Linear, nn.Conv2d)
_WIDTHS = {
    nn.Linear: "out_features",
    nn.Conv2d: "out_channels",
    nn.BatchNorm1d: "num_features",
    nn.BatchNorm2d: "num_features",
}


def without_classifier(embedder: Embedder) -> Embedder:
    """A copy without what a timm or torchvision network computes after its representation.

    An embedder that has nothing to drop comes back itself.
    """
    if not (embedder.backbone.has_classifier or getattr(embedder.network, "aux_logits", False)):
        return embedder
    network: Any = copy.deepcopy(embedder.backbone.network)
    readout = embedder.backbone.readout
    if readout.has_logits and readout.pre_logits:
        network.reset_classifier(0)
    elif readout.has_logits:
        network.set_submodule(readout.classifier, nn.Identity())
    if getattr(network, "aux_logits", False):  # In training, they make the output a tuple.
        network.aux_logits = False
        for name in {"aux1", "aux2", "AuxLogits"} & dict(network.named_children()).keys():
            setattr(network, name, None)
    bare = Embedder(network, embedder.preprocessing, embedder.backbone.layer)
    images = embedder.backbone.test_pattern()
    with embedder.backbone.frozen_on(images.device), bare.backbone.frozen_on(images.device):
        before, after = embedder(images), bare(images)
    # A softmax after the classifier would now act on the features. Such a head has to stay.
    return bare if before.shape == after.shape and torch.allclose(before, after) else embedder


def last_layers(embedder: Embedder, which: int | str | Sequence[str]) -> list[nn.Module]:
    """The modules with parameters, in the named submodules or from the n-th last weight layer on.

    A weight layer is a convolution or a linear layer, counted in the order in which they run.
    """
    if isinstance(which, str | list | tuple) and which:
        names = [which] if isinstance(which, str) else which
        for name in names:
            check_layer_name(embedder.backbone.name, embedder.network, name)
        parts = (m for name in names for m in embedder.network.get_submodule(name).modules())
        return [module for module in parts if _has_parameters(module)]

    called: dict[nn.Module, None] = {}
    images = embedder.backbone.test_pattern()
    with embedder.backbone.frozen_on(images.device), ExitStack() as hooks:
        for module in filter(_has_parameters, embedder.modules()):
            hooks.enter_context(module.register_forward_pre_hook(lambda m, _: called.setdefault(m)))
        embedder(images)
    starts = [i for i, module in enumerate(called) if isinstance(module, _WEIGHT_LAYERS)]
    return list(called)[starts[-check_integer("renew", which, 1, len(starts))] :]


@torch.no_grad()
def reinitialize(modules: Iterable[nn.Module]) -> None:
    """Forget what the modules' own tensors have learned, and let them learn again."""
    for module in modules:
        reset = getattr(module, "reset_parameters", None)
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(parameter.is_floating_point())
            if reset is None and parameter.requires_grad:  # A class token, say: keep its scale.
                parameter.normal_(parameter.mean().item(), parameter.std(correction=0).item())
        if reset is not None:
            reset()


def narrowed(embedder: Embedder, width: int) -> Embedder | None:
    """A copy whose last weight layer has `width` outputs, or None if the network needs them all."""
    narrow = copy.deepcopy(embedder)
    for layer in last_layers(narrow, 1):
        if type(layer) not in _WIDTHS or getattr(layer, _WIDTHS[type(layer)]) != embedder.dim:
            return None
        setattr(layer, _WIDTHS[type(layer)], width)
        for tensor in layer.state_dict(keep_vars=True).values():
            if tensor.ndim:
                tensor.data, tensor.grad = tensor.data[:width].clone(), None
    try:
        narrow = Embedder(narrow.network, narrow.preprocessing, narrow.backbone.layer)
    except ValueError:  # It is added to a shortcut, for instance.
        return None
    return narrow if narrow.dim == width else None


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None
