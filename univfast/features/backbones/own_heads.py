"""A linear layer at the end of a user's own module may be a projection or a classifier."""

import re
import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from univfast.features.backbones.backbone import Backbone
from univfast.features.backbones.readout import Readout, final_linear

_LEAST_INPUTS, _MOST_OUTPUTS, _LEAST_NARROWING = 128, 32, 16
_HEAD = re.compile(r"(?<![a-z])(fc|heads?|logits?|out(put)?|cls|clf|last|final)(?![a-z])|class")


def check_own_head(backbone: Backbone) -> None:
    """Raise if its output looks like class scores, and warn if only a layer's name suggests so.

    This is for a module about to be evaluated. What was fitted to its output goes on reading that.
    """
    if backbone.layer is not None or backbone.readout != Readout():
        return
    network, images = backbone.network, backbone.as_input(backbone.test_pattern())
    with backbone.frozen_on(images.device):
        if not (name := final_linear(network, images)):
            return
        linear: Any = network.get_submodule(name)
        inputs, outputs = linear.in_features, linear.out_features
        narrows = inputs >= max(_LEAST_INPUTS, _LEAST_NARROWING * outputs)
        scores = narrows and outputs <= _MOST_OUTPUTS
        if not scores and not _HEAD.search(name.lower()):
            return
        source = _source_of_input(network, linear, images)

    ending = f"{backbone.name} ends in {name!r}, a linear layer from {inputs} values to {outputs}"
    choice = f"layer={source!r}" if source else "as layer= an nn.Identity that you put before it"
    before = f"if it is a classifier, read its input: give uf.features.Backbone {choice}"
    if scores:
        raise ValueError(f"{ending}; {before}; if its output is the representation, layer={name!r}")
    warnings.warn(f"{ending}, whose output is taken as the representation; {before}", stacklevel=2)


def _source_of_input(network: nn.Module, linear: nn.Module, images: Tensor) -> str | None:
    """The last layer that, chosen as `layer`, gives the vector that `linear` takes."""
    pooled: dict[str, Tensor] = {}
    taken: list[Tensor] = []

    def keep(name: str, module: nn.Module, inputs: tuple[Tensor, ...], output: object) -> None:
        if module is linear:
            taken.extend(inputs)
        elif isinstance(output, Tensor) and output.is_floating_point() and output.ndim in (2, 3, 4):
            places = {3: (1,), 4: (2, 3)}.get(output.ndim)
            pooled.setdefault(name, output.mean(places) if places else output.clone())

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):  # These take no hooks.
                hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        network(images)
    for name, vector in reversed(pooled.items()):
        if vector.shape == taken[-1].shape and torch.allclose(
            vector.to(taken[-1]), taken[-1], 1e-4
        ):
            return name
    return None
