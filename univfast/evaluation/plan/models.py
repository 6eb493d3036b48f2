"""The models of an evaluation. Each joins one or more parts: networks, or ready features."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from univfast.common.devices import PRECISIONS
from univfast.common.records import Record, digest
from univfast.data.images.reduced import least_side
from univfast.evaluation.cache import Cache
from univfast.features import Backbone, load_backbone
from univfast.features.backbones.backbone import own_preprocessing
from univfast.features.backbones.cost import count_multiply_adds
from univfast.features.backbones.descriptor_grids import LOCAL_DESCRIPTORS
from univfast.features.backbones.hf.loading import build_digest
from univfast.features.backbones.names import (
    SHORT_NAMES,
    ModelName,
    check_model_name,
    sized_backbone,
    weight_files,
)
from univfast.features.backbones.own_heads import check_own_head
from univfast.features.backbones.precision import tuned_if_faithful
from univfast.features.backbones.sizes import original_state
from univfast.features.backbones.wrappers import unwrap

READY_PREFIX = "features/"

PartSource = str | nn.Module | Backbone
ModelSource = PartSource | tuple[PartSource, ...]
Models = PartSource | Iterable[ModelSource] | Mapping[str, ModelSource]

_BARE_NAMES = "|".join([*LOCAL_DESCRIPTORS, *SHORT_NAMES])
_PREFIXES = f"timm/|torchvision/|hf/|{READY_PREFIX}"
NAME_START = re.compile(rf"{_PREFIXES}|(?:{_BARE_NAMES})(?:[+@=]|$)")
# A plus sign joins only before a name or after a saved file, since a path may have one too.
_JOIN = re.compile(rf"\+(?={NAME_START.pattern})|(?<=\.safetensors)\+|(?<=\dpx)\+|(?<=\d%)\+")
# It also joins a saved file to a name that is plainly complete.
_NAME_THEN_FILE = re.compile(
    rf"({_BARE_NAMES}|(?:{_PREFIXES})[^=+]+(?:=.+?\.(?:pth?|bin|ckpt))?)"
    r"\+(.+\.safetensors)"
)
_WEIGHT_LOCATIONS = ("HOME", "XDG_CACHE_HOME", "TORCH_HOME", "HF_HOME", "HF_HUB_CACHE")


class Part:
    """One network, which is loaded only if its card or some of its features are not cached.

    The card is all that is known of it without loading it, ready for JSON. `size` is the side of
    its input, unless its name gives one.
    """

    def __init__(
        self, name: str, source: PartSource, cache: Cache, size: int | None = None
    ) -> None:
        self.name, self.source, self._cache, self._size = name, source, cache, size
        self._loaded: Backbone | None = None
        self._tuned: Backbone | None = None
        self.card: dict[str, Any] = {}
        self.behaviour = ""
        self.seconds_per_image: float | None = None  # Not on the card, which is in cache keys.
        self.ready_features: str | None = None
        if isinstance(source, str) and source.startswith(READY_PREFIX):
            self.ready_features = source.removeprefix(READY_PREFIX)
            self.card = {"ready_features": self.ready_features}
        elif isinstance(source, str):
            parsed = ModelName.at_size(source, size)
            if parsed != ModelName.parse(source):
                self.source = source = str(parsed)
            self._size = parsed.size
            self.card = self._remembered_card(source)
            if not self.card:
                check_model_name(source)

    def complete_card(self) -> None:
        if not self.card:
            self.backbone()

    def backbone(self) -> Backbone:
        if self._loaded is None:
            self._loaded = as_backbone(self.name, self.source, self._size)
            self._describe(self._loaded)
        return self._loaded

    def try_bfloat16(self, device: torch.device) -> bool:
        """Whether that keeps its features. If so, the copy that was tried is the one to be used."""
        self._tuned = tuned_if_faithful(self.backbone(), device)
        return self._tuned is not None

    def tuned(self) -> Backbone:
        """For inference in the card's precision. It takes the original's place in memory."""
        precision = PRECISIONS[self.card.get("precision", "float32")]
        self._tuned = self._tuned or self.backbone().for_inference(precision)
        self._loaded = None
        return self._tuned

    def release(self) -> None:
        self._loaded = self._tuned = None

    def _describe(self, backbone: Backbone) -> None:
        if self.card:
            if weights_digest(backbone) != self.card["weights"]:
                raise ValueError(f"the weights of {self.name} have just changed: run it again")
            return
        self.card = json.loads(json.dumps(_card(backbone)))  # As the cache will return it.
        if self._size:
            self.card["size"] = self._size
        if isinstance(self.source, str):
            parsed = ModelName.parse(self.source)
            self.card["source"] = str(parsed)
            if parsed.library == "hf":
                self.card["build"] = build_digest(parsed.model)
            if files := _file_digests(weight_files(self.source)):
                self._cache.put(_card_key(self.source), Record({}, {"files": files, **self.card}))
        else:
            check_own_head(backbone)
            self.behaviour = _behaviour(backbone)

    def _remembered_card(self, name: str) -> dict[str, Any]:
        if record := self._cache.get(_card_key(name)):
            files = record.notes.pop("files")
            if files == _file_digests(map(Path, files)):
                return record.notes
        return {}


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    parts: tuple[Part, ...]


def name_models(models: Models) -> list[tuple[str, list[PartSource]]]:
    """Return each model's name, with the sources of its parts."""
    if isinstance(models, Mapping):
        return [(str(name), _part_sources(source)) for name, source in models.items()]
    sources = [models] if isinstance(models, PartSource) else models
    return [("+".join(map(_name, parts)), parts) for parts in map(_part_sources, sources)]


def make_models(
    named: Iterable[tuple[str, list[PartSource]]], cache: Cache, size: int | None
) -> list[Model]:
    """Check every name, and load nothing yet. Models that share a source share the part."""
    parts: dict[PartSource, Part] = {}
    models = []
    for name, sources in named:
        for source in sources:
            if source not in parts:
                own = name if len(sources) == 1 else _name(source)
                parts[source] = Part(own, source, cache, size)
        models.append(Model(name, tuple(parts[source] for source in sources)))
    return models


def as_backbone(name: str, source: PartSource, size: int | None = None) -> Backbone:
    """`size` is for a module or a `Backbone`. A name says its own."""
    if isinstance(source, str):
        return load_backbone(source)
    if size is None:
        return source if isinstance(source, Backbone) else Backbone(name, source)
    if isinstance(source, Backbone):
        return sized_backbone(source.name, source.network, source.preprocessing, source.layer, size)
    return sized_backbone(name, unwrap(source)[0], own_preprocessing(source), None, size)


def weights_digest(backbone: Backbone, prefix: str = "") -> str:
    return digest({prefix + name: t for name, t in original_state(backbone.network).items()})


def describe_map(backbone: Backbone) -> dict[str, Any] | None:
    """The card's entry for the map."""
    if backbone.map_layer is None:
        return None
    return {key: value for key, value in vars(backbone.map_layer).items() if key != "cells"}


def _part_sources(source: ModelSource) -> list[PartSource]:
    if isinstance(source, tuple) and source:
        return [part for item in source for part in _part_sources(item)]
    if not isinstance(source, PartSource):
        raise TypeError(
            "a model must be a name, an nn.Module, a Backbone or a tuple of them, "
            f"got {type(source).__name__}"
        )
    return [*_split_names(source)] if isinstance(source, str) else [source]


def _split_names(joined: str) -> Iterator[str]:
    for name in _JOIN.split(joined):
        yield from pair.groups() if (pair := _NAME_THEN_FILE.fullmatch(name)) else [name]


def _name(source: PartSource) -> str:
    if isinstance(source, str):
        return source
    return source.name if isinstance(source, Backbone) else type(source).__name__


def _card(backbone: Backbone) -> dict[str, Any]:
    return {
        "weights": weights_digest(backbone),
        "parameters": sum(parameter.numel() for parameter in backbone.network.parameters()),
        "multiply_adds": count_multiply_adds(backbone),
        "preprocessing": asdict(backbone.preprocessing)
        | {"least_side": least_side(backbone.preprocessing)},
        "layer": backbone.layer,
        "map_layer": describe_map(backbone),
        "stages": list(map(asdict, backbone.stages)),
        "has_classifier": backbone.has_classifier,
    }


def _behaviour(backbone: Backbone) -> str:
    """Tells apart modules with the same weights, which may still run any code at all."""
    images = backbone.test_pattern()
    with backbone.frozen_on(images.device):
        return digest(repr(backbone.network), vars(backbone(images)))


def _card_key(name: str) -> object:
    parsed, places = ModelName.parse(name), [os.environ.get(v) for v in _WEIGHT_LOCATIONS]
    return "card", str(parsed), places, parsed.library == "hf" and version("transformers")


def _file_digests(files: Iterable[Path]) -> dict[str, str]:
    try:
        return {str(file): digest(file.read_bytes()) for file in files}
    except OSError:
        return {}
