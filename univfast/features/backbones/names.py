"""Backbones by name: `timm/<name>` or `torchvision/<name>`, then `@<layer>`, then `=<file>#<key>`.

The local descriptors have bare names, and no weights. A saved module goes by its file's path.
"""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Self

import torch
from torch import nn

from univfast.data.images.preprocessing import Preprocessing
from univfast.features.backbones import storage
from univfast.features.backbones.architectures import (
    TimmArchitecture,
    TorchvisionArchitecture,
    torchvision_preprocessing,
    torchvision_weights,
)
from univfast.features.backbones.backbone import Backbone
from univfast.features.backbones.checkpoints import load_checkpoint
from univfast.features.backbones.descriptor_grids import LOCAL_DESCRIPTORS, local_backbone

_SAVED_MODULE = re.compile(r"(?!(timm|torchvision)/.*=).+\.safetensors")


@dataclass(frozen=True)
class ModelName:
    """The parts of `<library>/<model>[@<layer>][=<checkpoint>[#<key>]]`.

    A saved module has only a checkpoint.
    """

    library: str
    model: str
    layer: str | None
    checkpoint: Path | None
    key: str | None = None

    @classmethod
    def parse(cls, name: str) -> Self:
        if _SAVED_MODULE.fullmatch(name):
            return cls("", "", None, Path(name).expanduser().absolute())
        name, _, checkpoint = name.partition("=")
        name, _, layer = name.partition("@")
        library, _, model = name.partition("/")
        key = ""
        if "#" in Path(checkpoint).name and not Path(checkpoint).expanduser().is_file():
            checkpoint, _, key = checkpoint.rpartition("#")
        path = Path(checkpoint).expanduser().absolute() if checkpoint else None
        return cls(library, model, layer or None, path, key or None)

    def __str__(self) -> str:
        """The name in a form that holds in any working directory."""
        if self.checkpoint and not self.library:
            return str(self.checkpoint)
        layer = f"@{self.layer}" if self.layer else ""
        checkpoint = f"={self.checkpoint}" if self.checkpoint else ""
        model = f"/{self.model}" if self.model else ""
        key = f"#{self.key}" if self.key else ""
        return f"{self.library}{model}{layer}{checkpoint}{key}"


def check_model_name(name: str, pretrained: bool = True) -> None:
    """Raise unless `name` has published weights or a checkpoint. Nothing is downloaded."""
    if name in LOCAL_DESCRIPTORS:
        return
    parsed = ModelName.parse(name)
    if _SAVED_MODULE.fullmatch(name):
        if not (parsed.checkpoint and parsed.checkpoint.is_file()):
            raise ValueError(f"the saved module {parsed} is not a file")
        return
    known = _known_names(pretrained and parsed.checkpoint is None)
    if (model := f"{parsed.library}/{parsed.model}") not in known:
        guesses = get_close_matches(model, known, n=3)
        hint = f"; did you mean {' or '.join(guesses)}?" if guesses else ""
        raise ValueError(
            f"unknown model {name!r}: expected a pretrained timm/<name> or torchvision/<name>, "
            f"a saved <file>.safetensors, or one of {', '.join(LOCAL_DESCRIPTORS)}{hint}"
        )
    if parsed.checkpoint and not parsed.checkpoint.is_file():
        raise ValueError(f"the checkpoint {parsed.checkpoint} is not a file")


def load_backbone(name: str, pretrained: bool = True) -> Backbone:
    """Build the named model with its published preprocessing, and its weights or random ones."""
    storage.check_not_named_by_file(name)
    if name in LOCAL_DESCRIPTORS:
        return local_backbone(name)
    check_model_name(name, pretrained)
    parsed = ModelName.parse(name)
    if parsed.checkpoint and not pretrained:
        raise ValueError(f"{name} names a file of weights, so pretrained must be True")
    if not parsed.library:
        return Backbone(name, storage.load(str(parsed)))
    try:
        network, preprocessing = _build(parsed, pretrained)
    except Exception as error:  # Hub clients and checkpoint readers share no exception type.
        raise OSError(f"cannot load the weights of {name}: {error}") from error
    return Backbone(name, network, preprocessing, parsed.layer)


def weight_files(name: str, network: nn.Module) -> list[Path]:
    """The files that decided which weights `load_backbone(name)` got; none if that is unknown."""
    parsed = ModelName.parse(name)
    if parsed.checkpoint:
        return [parsed.checkpoint]
    if parsed.library == "torchvision":
        url = torchvision_weights(parsed.model).url
        return [Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])]

    from huggingface_hub import try_to_load_from_cache

    repository = getattr(network, "pretrained_cfg", {}).get("hf_hub_id")
    found = repository and try_to_load_from_cache(repository, "model.safetensors")
    if not isinstance(found, str):
        return []
    return [Path(found), Path(found).parents[2] / "refs" / "main"]


def _build(name: ModelName, pretrained: bool) -> tuple[nn.Module, Preprocessing | None]:
    if name.checkpoint:
        architecture = TimmArchitecture if name.library == "timm" else TorchvisionArchitecture
        built = load_checkpoint(architecture(name.model), name.checkpoint, name.key)
        return built.network, built.preprocessing
    if name.library == "timm":
        import timm

        return timm.create_model(name.model, pretrained=pretrained), None
    from torchvision.models import get_model

    weights = torchvision_weights(name.model)
    network = get_model(name.model.partition(".")[0], weights=weights if pretrained else None)
    return network, torchvision_preprocessing(weights)


@cache
def _known_names(pretrained: bool) -> set[str]:
    import timm
    from torchvision import models

    timm_names = timm.list_pretrained() + ([] if pretrained else timm.list_models())
    tagged = [f"timm/{name}" for name in timm_names] + [
        f"torchvision/{architecture}.{weights.name}"
        for architecture in models.list_models(models)
        for weights in models.get_model_weights(architecture)
    ]
    # Without a tag, each library picks its default weights.
    return {*tagged, *(name.partition(".")[0] for name in tagged)}
