"""Backbones by name: `timm/<name>` or `torchvision/<name>`, then `@<layer>`, `@<size>px` and
`@<crop>%` in any order, then `=<file>#<key>`. `hf/<hub id or folder>` takes no file.

The local descriptors have bare names, and no weights. A saved module goes by its file's path.
"""

import re
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from torch import nn

from univfast.data.images.preprocessing import Preprocessing
from univfast.features.backbones import storage
from univfast.features.backbones.architectures import (
    TimmArchitecture,
    TorchvisionArchitecture,
    torchvision_preprocessing,
    torchvision_weights,
)
from univfast.features.backbones.backbone import Backbone, own_preprocessing
from univfast.features.backbones.checkpoints import load_checkpoint
from univfast.features.backbones.descriptor_grids import LOCAL_DESCRIPTORS, local_network
from univfast.features.backbones.hf.loading import load_network
from univfast.features.backbones.published import local_files, timm_weights
from univfast.features.backbones.sizes import at_size

# From fast to accurate. With one resize and crop, their fusion takes one input.
SHORT_NAMES = {
    "mobilenetv3-small": "timm/mobilenetv3_small_100.lamb_in1k@100%",
    "resnet-50": "timm/resnet50.a1_in1k@100%",
    "dinov2-small": "timm/vit_small_patch14_dinov2.lvd142m@224px",
}

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SAVED_MODULE = re.compile(r"(?!(timm|torchvision)/.*=)(.+\.safetensors)((?:@\d+px|@[\d.]+%)*)")
_SIZE, _CROP = re.compile(r"(\d+)px"), re.compile(r"(\d+(?:\.\d+)?)%")


@dataclass(frozen=True)
class ModelName:
    """The parts of `<library>/<model>[@<layer>][@<size>px][@<crop>%][=<checkpoint>[#<key>]]`.

    A saved module has a checkpoint and no library. `crop` is the share of the resized image's side
    that the central crop keeps, in percent.
    """

    library: str
    model: str
    layer: str | None = None
    checkpoint: Path | None = None
    key: str | None = None
    size: int | None = None
    crop: float | None = None

    @classmethod
    def parse(cls, name: str) -> Self:
        if saved := _SAVED_MODULE.fullmatch(name):
            path = Path(saved[2]).expanduser().absolute()
            return cls("", "", checkpoint=path, **_options(saved[3], name))
        if name.startswith("hf/"):
            source, options = _hub_id_or_folder(name.removeprefix("hf/"))
            return cls("hf", source, **_options(options, name))
        head, _, checkpoint = name.partition("=")
        head, _, options = head.partition("@")
        head, _, preset = SHORT_NAMES.get(head, head).partition("@")
        library, _, model = head.partition("/")
        key = ""
        if "#" in Path(checkpoint).name and not Path(checkpoint).expanduser().is_file():
            checkpoint, _, key = checkpoint.rpartition("#")
        file = Path(checkpoint).expanduser().absolute() if checkpoint else None
        given = _options(preset, name) | _options(options, name)
        return cls(library, model, checkpoint=file, key=key or None, **given)

    @classmethod
    def at_size(cls, name: str, size: int | None) -> Self:
        """With that size, unless one is written in `name`. A short name's own gives way."""
        parsed, (head, *options) = cls.parse(name), name.partition("=")[0].split("@")
        is_preset = head in SHORT_NAMES and not any(map(_SIZE.fullmatch, options))
        return replace(parsed, size=size) if size and (is_preset or not parsed.size) else parsed

    def __str__(self) -> str:
        """The name in a form that holds in any working directory."""
        options = self.layer, self.size and f"{self.size}px", self.crop and f"{self.crop:g}%"
        suffix = "".join(f"@{option}" for option in options if option)
        if self.checkpoint and not self.library:
            return f"{self.checkpoint}{suffix}"
        checkpoint = f"={self.checkpoint}" if self.checkpoint else ""
        model = f"/{self.model}" if self.model else ""
        key = f"#{self.key}" if self.key else ""
        return f"{self.library}{model}{suffix}{checkpoint}{key}"


def _hub_id_or_folder(text: str) -> tuple[str, str]:
    """And the options after it. A folder comes first, and its name may have an `@` too."""
    words = text.split("@")
    for count in range(len(words), 0, -1):
        folder = "@".join(words[:count])
        if folder and Path(folder).expanduser().is_dir():
            return str(Path(folder).expanduser().absolute()), "@".join(words[count:])
    return words[0], "@".join(words[1:])


def _options(text: str, name: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for word in filter(None, text.split("@")):
        value: object = word
        kind = "layer"
        if found := _SIZE.fullmatch(word):
            kind, value = "size", int(found[1])
        elif found := _CROP.fullmatch(word):
            kind, value = "crop", float(found[1])
        if kind in options:
            raise ValueError(f"{name} has more than one {kind}")
        options[kind] = value
    if options.get("size") == 0 or not 0 < options.get("crop", 100) <= 100:
        raise ValueError(f"{name} must have a size of at least 1px, and a crop of at most 100%")
    return options


def check_model_name(name: str, pretrained: bool = True) -> None:
    """Raise unless `name` has published weights or a checkpoint. Nothing is downloaded."""
    parsed = ModelName.parse(name)
    if str(replace(parsed, size=None, crop=None)) in LOCAL_DESCRIPTORS:
        return
    if _SAVED_MODULE.fullmatch(name):
        if not (parsed.checkpoint and parsed.checkpoint.is_file()):
            raise ValueError(f"the saved module {parsed.checkpoint} is not a file")
        return
    if parsed.library == "hf":
        if not ((parsed.model and Path(parsed.model).is_dir()) or _HUB_ID.fullmatch(parsed.model)):
            raise ValueError(f"{name} names neither a folder nor a model on the Hub")
        if not find_spec("transformers"):
            raise ValueError(f"{name} needs transformers: pip install 'univfast[hf]'")
        return
    known = _known_names(pretrained and parsed.checkpoint is None)
    if (model := f"{parsed.library}/{parsed.model}") not in known:
        guesses = get_close_matches(model, [*known, *SHORT_NAMES], n=3)
        of_another_owner = parsed.library not in ("timm", "torchvision") and parsed.model
        if (of_another_owner and _HUB_ID.fullmatch(model)) or Path(name, "config.json").is_file():
            guesses = [f"hf/{name}", *get_close_matches(model, known, n=1, cutoff=0.85)]
        hint = f"; did you mean {' or '.join(guesses)}?" if guesses else ""
        raise ValueError(
            f"unknown model {name!r}: expected a pretrained timm/<name> or torchvision/<name>, "
            "hf/<hub id or folder>, a saved <file>.safetensors, or one of "
            f"{', '.join([*SHORT_NAMES, *LOCAL_DESCRIPTORS])}{hint}"
        )
    if parsed.checkpoint and not parsed.checkpoint.is_file():
        raise ValueError(f"the checkpoint {parsed.checkpoint} is not a file")


def load_backbone(name: str, pretrained: bool = True) -> Backbone:
    """Build the named model with its published preprocessing, and its weights or random ones."""
    storage.check_not_named_by_file(name)
    check_model_name(name, pretrained)
    parsed = ModelName.parse(name)
    if parsed.checkpoint and not pretrained:
        raise ValueError(f"{name} names a file of weights, so pretrained must be True")
    preprocessing: Preprocessing | None
    if parsed.library in LOCAL_DESCRIPTORS:
        network, preprocessing = local_network(parsed.library)
    elif parsed.checkpoint and not parsed.library:
        network, preprocessing = storage.load(parsed.checkpoint), None
    else:
        try:
            network, preprocessing = _build(parsed, pretrained)
        except Exception as error:  # Hub clients and checkpoint readers share no exception type.
            raise OSError(f"cannot load the weights of {name}: {error}") from error
    preprocessing = preprocessing or own_preprocessing(network)
    if parsed.crop:
        preprocessing = replace(preprocessing, crop_pct=parsed.crop / 100)
    return sized_backbone(name, network, preprocessing, parsed.layer, parsed.size)


def sized_backbone(
    name: str, network: nn.Module, preprocessing: Preprocessing, layer: str | None, size: int | None
) -> Backbone:
    """A `Backbone` for squares of `size` pixels, or without one for what `preprocessing` gives."""
    if size is not None:
        try:
            network = at_size(network, size)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise ValueError(f"{name} cannot take images of {size} pixels: {error}") from error
        preprocessing = replace(preprocessing, input_size=(3, size, size))
    return Backbone(name, network, preprocessing, layer)


def weight_files(name: str) -> list[Path]:
    """The files that decided what `load_backbone(name)` got; none if that is unknown."""
    parsed = ModelName.parse(name)
    return [parsed.checkpoint] if parsed.checkpoint else local_files(parsed.library, parsed.model)


def _build(name: ModelName, pretrained: bool) -> tuple[nn.Module, Preprocessing | None]:
    if name.checkpoint:
        architecture = TimmArchitecture if name.library == "timm" else TorchvisionArchitecture
        built = load_checkpoint(architecture(name.model), name.checkpoint, name.key)
        return built.network, built.preprocessing
    if name.library == "hf":
        return load_network(name.model, pretrained)
    if name.library == "timm":
        import timm

        file = timm_weights(name.model) if pretrained else None
        overlay = {"file": str(file), "custom_load": False} if file else None
        return timm.create_model(name.model, pretrained, pretrained_cfg_overlay=overlay), None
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
