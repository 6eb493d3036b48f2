"""Pretrained backbones by name: `timm/<name>` and `torchvision/<name>[.<weights>]`."""

from difflib import get_close_matches

import timm
import torch
import torchvision
from torchvision.models import WeightsEnum

from univfast.features.backbone import Backbone
from univfast.features.preprocessing import Preprocessing


def check_model_name(name: str) -> None:
    """Raise unless `name` has published weights. Nothing is downloaded."""
    known = _known_names()
    if name in known:
        return
    guesses = get_close_matches(name, known, n=3)
    hint = f"; did you mean {' or '.join(guesses)}?" if guesses else ""
    raise ValueError(
        f"unknown model {name!r}: expected a pretrained timm/<name> or torchvision/<name>{hint}"
    )


def load_backbone(name: str) -> Backbone:
    """Build the named model with its published weights and preprocessing."""
    check_model_name(name)
    library, _, model = name.partition("/")
    try:
        if library == "timm":
            network, preprocessing = timm.create_model(model, pretrained=True), None
        else:
            architecture, _, tag = model.partition(".")
            weights = torchvision.models.get_model_weights(architecture)[tag or "DEFAULT"]
            network = torchvision.models.get_model(architecture, weights=weights)
            preprocessing = torchvision_preprocessing(weights)
    except Exception as error:  # Hub clients and checkpoint readers share no exception type.
        raise OSError(f"cannot load the weights of {name}: {error}") from error
    return Backbone(name, network.to(memory_format=torch.channels_last), preprocessing)


def torchvision_preprocessing(weights: WeightsEnum) -> Preprocessing:
    """The equivalent of `weights.transforms()`."""
    preset = weights.transforms()
    (crop,), (resize,) = preset.crop_size, preset.resize_size
    return Preprocessing(
        input_size=(3, crop, crop),
        crop_pct=crop / resize,
        interpolation=preset.interpolation.value,
        mean=tuple(preset.mean),
        std=tuple(preset.std),
    )


def _known_names() -> set[str]:
    tagged = [f"timm/{name}" for name in timm.list_pretrained()] + [
        f"torchvision/{architecture}.{weights.name}"
        for architecture in torchvision.models.list_models(torchvision.models)
        for weights in torchvision.models.get_model_weights(architecture)
    ]
    # Without a tag, each library picks its default weights.
    return {*tagged, *(name.partition(".")[0] for name in tagged)}
