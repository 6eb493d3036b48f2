"""Describe a network from timm or torchvision, or a plain layer, so that it can be built again.

A blueprint holds a name and settings, and no weights. Nothing that it can name downloads anything.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

import univfast.nn
from univfast.common.modules import all_children, count_forward_hooks

_LAYER_PACKAGES = {"torch.nn": nn, "univfast.nn": univfast.nn}
_TORCHVISION_GUESSES = 4
_LEAST_SHARE_LEFT = 1 / 50  # Of the parameters. AlexNet without its dense layers has 1 / 25.

Blueprint = tuple[str, dict[str, Any]]


def build(name: str, settings: dict[str, Any]) -> nn.Module:
    """A new module, with random weights."""
    library, _, model = name.partition("/")
    if library == "timm":
        import timm

        if model.partition(".")[0] in timm.list_models():  # Not a path or a hub's address.
            return timm.create_model(model, **_among(settings, "num_classes", "img_size"))
    elif library == "torchvision":
        from torchvision import models

        if model in models.list_models(models):
            known = ("num_classes", "aux_logits", "transform_input", "init_weights")
            return models.get_model(model, **_among(settings, *known))
    else:
        layer = getattr(_LAYER_PACKAGES.get(library), model, None)
        if isinstance(layer, type) and issubclass(layer, nn.Module):
            return layer(**settings)
    raise ValueError(f"{name} is not a network or a layer that is installed here")


def likely_blueprints(module: nn.Module) -> Iterator[Blueprint]:
    """What `module` may have been built from. Check each with `differing_parts`."""
    kind = type(module)
    if kind.__module__.startswith("timm.") and (config := getattr(module, "pretrained_cfg", None)):
        name = ".".join(filter(None, (config["architecture"], config.get("tag"))))
        yield f"timm/{name}", {"num_classes": module.num_classes}
        if size := getattr(getattr(module, "patch_embed", None), "img_size", None):
            yield f"timm/{name}", {"num_classes": module.num_classes, "img_size": size}
    elif kind.__module__.startswith("torchvision.models."):
        yield from _torchvision_blueprints(module)
    for library, package in _LAYER_PACKAGES.items():
        if getattr(package, kind.__name__, None) is kind:
            yield f"{library}/{kind.__name__}", _layer_settings(module)


def differing_parts(built: nn.Module, module: nn.Module, path: str = "") -> list[str]:
    """The outermost submodules in which the two differ, other than by their weights' values."""
    if _outline(built) != _outline(module):
        return [path]
    return [
        part
        for name, child in all_children(module).items()
        for part in differing_parts(built.get_submodule(name), child, f"{path}.{name}".lstrip("."))
    ]


def _among(settings: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: settings[name] for name in names if name in settings}


def _outline(module: nn.Module) -> object:
    tensors = [
        *module.named_parameters(recurse=False, remove_duplicate=False),
        *module.named_buffers(recurse=False, remove_duplicate=False),
    ]
    return (
        type(module),
        {name: value for name, value in vars(module).items() if _is_setting(name, value)},
        {name: tensor.shape for name, tensor in tensors},
        list(all_children(module)),
        count_forward_hooks(module),
    )


def _is_setting(name: str, value: object) -> bool:
    if name.startswith("_") or name == "training":
        return False
    return isinstance(value, bool | int | float | str | tuple) or inspect.isbuiltin(value)


def _layer_settings(layer: nn.Module) -> dict[str, Any]:
    """Layers keep their arguments under the same names, but `bias=True` becomes the bias itself."""
    names = inspect.signature(type(layer).__init__).parameters.keys() - {"device", "dtype"}
    settings = {name: getattr(layer, name) for name in sorted(names) if hasattr(layer, name)}
    if "bias" in settings:
        settings["bias"] = isinstance(settings["bias"], Tensor)
    return settings


def _torchvision_blueprints(network: nn.Module) -> Iterator[Blueprint]:
    """These networks do not know their names: try the members of the family nearest in size."""
    from torchvision import models

    size = sum(parameter.numel() for parameter in network.parameters())
    sizes = {
        name: next(iter(models.get_model_weights(name))).meta["num_params"]
        for name in models.list_models(models)
        if models.get_model_builder(name).__module__ == type(network).__module__
    }
    gaps = {name: abs(own - size) for name, own in sizes.items() if size >= _LEAST_SHARE_LEFT * own}
    names = ("num_classes", "aux_logits", "transform_input")
    settings = {name: getattr(network, name) for name in names if hasattr(network, name)}
    if "aux_logits" in settings:
        settings["init_weights"] = False  # GoogLeNet and Inception warn unless they are told.
    for name in sorted(gaps, key=gaps.__getitem__)[:_TORCHVISION_GUESSES]:
        yield f"torchvision/{name}", settings
