"""Find where a network's representation ends and its class scores begin."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from univfast.common.modules import is_quantized_linear
from univfast.features.backbones.named_outputs import (
    LOGITS,
    representation_key,
    starts_with_class_token,
)
from univfast.features.backbones.storage import StoredModule

_TORCHVISION_HEADS = ("fc", "classifier", "head", "heads")
# Their heads have hidden layers, whose output is a representation once the last layer is cut off.
_DEEP_HEADS = ("AlexNet", "VGG", "MobileNetV3", "MaxVit")
_NOT_OWN = ("timm.", "torchvision.", "univfast.")


@dataclass(frozen=True)
class Readout:
    """How to get a network's representation and logits. By default, its output and none.

    Attributes:
        pre_logits: Whether timm's `forward_head` gives them.
        classifier: The layer that gives the logits. Outside timm, it takes the representation.
        key: The representation's entry, if the network returns a mapping.
        class_token: Whether it is only the first token of that entry.
    """

    pre_logits: bool = False
    classifier: str | None = None
    has_logits: bool = False
    key: str | None = None
    class_token: bool = False

    def run(self, network: Any, images: Tensor) -> tuple[Any, Any]:
        calls: list[tuple[Tensor, Tensor]] = []
        with ExitStack() as hooks:
            if self.classifier is not None:
                hook = network.get_submodule(self.classifier).register_forward_hook(
                    lambda _module, inputs, output: calls.append(
                        (_real(inputs[0]), _scores(output))
                    )
                )
                hooks.enter_context(hook)
            if self.pre_logits:
                features = network.forward_features(images)
                logits = network.forward_head(features) if self.has_logits else None
                representation = network.forward_head(features, pre_logits=True)
            else:
                representation, logits = network(images), None
        if self.key is not None:
            representation, logits = representation[self.key], representation.get(LOGITS)
            representation = representation[:, 0] if self.class_token else representation
        if self.classifier is not None:
            if not calls:
                raise ValueError(f"the classifier {self.classifier!r} did not run, or ran compiled")
            taken, logits = calls[-1]
            representation = representation if self.pre_logits else taken
        return representation, logits if self.has_logits else None


def find_readout(network: nn.Module, images: Tensor) -> Readout:
    """Ask the network's library, or else watch what becomes of its last weight layer's output."""
    if isinstance(network, torch.jit.ScriptModule):
        return Readout()
    if "SqueezeNet" in _library_classes(network, "torchvision"):  # It pools after classifying.
        return Readout(classifier="classifier", has_logits=bool(_head_layers(network)))

    output, called = _watch_weight_layers(network, images)
    if isinstance(output, Mapping) and not _gives_pre_logits(network, images):
        return _readout_of_mapping(network, output, called)
    last = next(reversed(called), None)
    squashed = last is not None and _is_squashed(output, called[last])
    if _gives_pre_logits(network, images):
        has_logits = bool(_head_layers(network)) and getattr(output, "ndim", None) == 2
        return Readout(True, last if squashed else None, has_logits)
    if last is None:
        return Readout()

    heads = {layer for module in network.modules() for layer in _head_layers(module)}
    in_heads = [name for name in called if network.get_submodule(name) in heads]
    family = _library_classes(network, "timm") | _library_classes(network, "torchvision")
    is_linear = isinstance(network.get_submodule(last), nn.Linear)
    classifies = last in in_heads or (is_linear and (family or "classifier" in last.split(".")))
    if squashed or (classifies and _same(output, called[last])):
        return Readout(classifier=last, has_logits=True)
    replaced = family and in_heads and family.isdisjoint(_DEEP_HEADS)
    if replaced and isinstance(output, Tensor | tuple) and not _is_unit_length(output):
        return Readout(classifier=in_heads[-1], has_logits=getattr(output, "ndim", 2) <= 2)
    return Readout()


def _readout_of_mapping(
    network: nn.Module, output: Mapping[Any, Any], called: dict[str, Tensor]
) -> Readout:
    logits = output.get(LOGITS)
    has_logits = isinstance(logits, Tensor) and logits.ndim == 2
    if (key := representation_key(network, output)) is not None:
        class_token = starts_with_class_token(network, output, key)
        return Readout(has_logits=has_logits, key=key, class_token=class_token)
    classifier = next((name for name in reversed(called) if _same(logits, called[name])), None)
    return Readout(classifier=classifier, has_logits=classifier is not None)


def final_linear(network: nn.Module, images: Tensor) -> str | None:
    """The linear layer whose output a user's own network returns."""
    if isinstance(network, torch.jit.ScriptModule) or type(network).__module__.startswith(_NOT_OWN):
        return None
    output, called = _watch_weight_layers(network, images)
    last = next(reversed(called), None)
    is_linear = last is not None and isinstance(network.get_submodule(last), nn.Linear)
    return last if last and is_linear and _same(output, called[last]) else None


def _library_classes(module: nn.Module, library: str) -> set[str]:
    """The names of the library's model classes that `module` is an instance of."""
    if isinstance(module, torch.fx.GraphModule):  # Of its class, it keeps the name alone.
        name = type(module).__name__
        return {name} if hasattr(sys.modules.get(f"{library}.models"), name) else set()
    kinds = type(module).__mro__
    return {kind.__name__ for kind in kinds if kind.__module__.startswith(f"{library}.models.")}


def _gives_pre_logits(network: Any, images: Tensor) -> bool:
    """Not if its head was replaced whole, or if a subclass has a `forward` that this would skip."""
    if not (hasattr(network, "forward_head") and hasattr(network, "forward_features")):
        return False
    if _library_classes(network, "timm"):
        if not type(network).forward.__module__.startswith("timm."):
            return False
    elif not hasattr(network, "pretrained_cfg"):  # Others register their models with timm.
        return False
    try:
        network.forward_head(network.forward_features(images), pre_logits=True)
    except (TypeError, AttributeError, NotImplementedError):
        return False
    return True


def _head_layers(module: Any) -> list[nn.Module]:
    """The weight layers in the place where a library's network has its classifier."""
    heads: Any = []
    if _library_classes(module, "torchvision"):
        heads = list(map(dict(module.named_children()).get, _TORCHVISION_HEADS))
    elif hasattr(module, "forward_head"):
        try:
            heads = module.get_classifier()
        except (AttributeError, TypeError, IndexError):  # Its head was replaced whole.
            heads = getattr(module, "head", None)
    heads = heads if isinstance(heads, list | tuple) else [heads]
    parts = (part for head in heads if isinstance(head, nn.Module) for part in head.modules())
    return [part for part in parts if is_weight_layer(part)]


def is_weight_layer(module: nn.Module) -> bool:
    """Whether it multiplies by a matrix of its own, as a cosine classifier does too."""
    if is_quantized_linear(module) or isinstance(module, nn.Linear | nn.Conv2d):
        return True
    is_leaf = next(module.children(), None) is None
    return is_leaf and any(parameter.ndim == 2 for parameter in module.parameters())


def _watch_weight_layers(network: nn.Module, images: Tensor) -> tuple[object, dict[str, Tensor]]:
    """Return the network's output, and that of each weight layer which gives a row an image."""
    called: dict[str, Tensor] = {}

    def keep(name: str, _module: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        if inputs and isinstance(output, Tensor) and output.shape[:1] == images.shape[:1]:
            called.pop(name, None)
            if output.ndim in (2, 4):
                called[name] = _scores(output)

    # What a recipe computes is its representation, whatever it looks like.
    recipes = [module for module in network.modules() if isinstance(module, StoredModule)]
    skipped = {part for recipe in recipes for part in recipe.modules()}
    with ExitStack() as hooks:
        for name, module in network.named_modules():
            scripted = isinstance(module, torch.jit.ScriptModule)  # These take no hooks.
            if is_weight_layer(module) and module not in skipped and not scripted:
                hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        return network(images), called


def _scores(output: Tensor) -> Tensor:
    """A copy, since what follows may work in place. A convolution's are averaged over space."""
    output = _real(output)
    return output.mean(dim=(2, 3)) if output.ndim == 4 else output.clone()


def _real(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if tensor.is_quantized else tensor


def _same(output: object, scores: Tensor) -> bool:
    if not isinstance(output, Tensor) or output.numel() != scores.numel():
        return False
    return torch.allclose(output.reshape_as(scores).to(scores.dtype), scores, atol=0)


def _is_squashed(output: object, scores: Tensor) -> bool:
    """Whether the output holds a probability, or its logarithm, for each of the scores."""
    if _same(output, scores.sigmoid()):
        return True
    if not isinstance(output, Tensor) or output.shape != scores.shape:
        return False
    return any((p >= 0).all() and _all_one(p.sum(dim=1)) for p in (output, output.exp()))


def _is_unit_length(output: object) -> bool:
    """Embeddings are normalised, and class scores never."""
    return isinstance(output, Tensor) and output.ndim == 2 and _all_one(output.norm(dim=1))


def _all_one(values: Tensor) -> bool:
    return bool(((values - 1).abs() <= max(1e-5, 2 * torch.finfo(values.dtype).eps)).all())


def check_not_a_scripted_classifier(model: str, network: Any) -> None:
    if not isinstance(network, torch.jit.ScriptModule):
        return
    from torchvision import models

    name, last = list[Any](network.named_modules())[-1]
    is_known = hasattr(models, network.original_name)
    in_head = name.partition(".")[0] in _TORCHVISION_HEADS
    if is_known and in_head and last.original_name in ("Linear", "Softmax", "LogSoftmax"):
        raise ValueError(
            f"{model} gives class scores, and TorchScript hides the layers before them: "
            "pass the module that it was made from"
        )
