"""Rebuild the network of stored results, and make sure that it gives the features it gave then."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from univfast.evaluation.encoders import FUSED, missing_part
from univfast.evaluation.plan.models import PartSource, describe_map, weights_digest
from univfast.features import Backbone, Preprocessing, load_backbone
from univfast.features.backbones.architectures import has_own_epsilon
from univfast.features.backbones.grids import MapLayer
from univfast.features.backbones.names import ModelName, sized_backbone
from univfast.features.backbones.version1 import as_in_version_1
from univfast.features.backbones.wrappers import unwrap

# What DataParallel and torch.compile added to the names on a version 1 card.
_WRAPPERS = ("", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.")
_ROUNDING = 1e-4
_MAP, _LOGITS = "feature map", "classifier"


def restore_backbone(
    name: str,
    card: Mapping[str, Any],
    source: PartSource | None,
    *,
    encoder: str,
    dimension: int | None,
    format_version: int,
) -> Backbone:
    """Return the backbone that `card` describes, or raise if `encoder` would get other features.

    Args:
        source: The network, or its name. Its weights must be the card's.
        dimension: Of the features that the probe was fitted to, unless they were concatenated.
        format_version: That of the results.
    """
    if source is None:
        raise ValueError(
            f"{name} was a Python module, which results do not hold: "
            "pass it to univfast.evaluation.load_predictor as network"
        )
    has_checkpoint = isinstance(source, str) and _names_checkpoint(source)
    early_checkpoint = format_version == 1 and has_checkpoint
    try:
        backbone = _build(name, card, source)
    except OSError as error:
        if early_checkpoint:
            raise _outdated(name, f"its checkpoint was taken then, but now {error}") from error
        raise

    wrappers = next((w for w in _WRAPPERS if weights_digest(backbone, w) == card["weights"]), None)
    if early_checkpoint and getattr(backbone.network, "transform_input", False):
        raise _outdated(name, "it ran without the transform_input that its weights expect")
    if early_checkpoint and has_own_epsilon(ModelName.parse(str(source)).model):
        raise _outdated(name, "its batch norms ran with another epsilon than its weights expect")
    if wrappers is None:
        problem = f"the weights of {backbone.name} are not the ones that were evaluated"
        if early_checkpoint:
            cause = "the file has changed, or other weights in it were taken, such as an average's"
            raise _outdated(name, f"{problem} ({cause})")
        raise ValueError(problem)

    if encoder == FUSED:
        return _with_recorded_stages(name, backbone, card)
    reads = missing_part({}, encoder)  # What it needs beside the pooled output.
    features = _read(backbone, reads)
    if format_version == 1:
        if not _same(features, _read(_as_recorded(backbone, card, bool(wrappers)), reads)):
            raise _outdated(name, _fault(card, reads))
    elif features is None or (reads == _MAP and describe_map(backbone) != card["map_layer"]):
        raise _outdated(name, "the network no longer has the layers that were read")
    assert features is not None
    if reads is None and dimension not in (None, features.shape[1]):
        raise _outdated(name, f"it gave {dimension} features, and now gives {features.shape[1]}")
    return backbone


def _with_recorded_stages(name: str, backbone: Backbone, card: Mapping[str, Any]) -> Backbone:
    """Whichever stages would be chosen today."""
    restored = copy.copy(backbone)
    restored.stages = tuple(MapLayer(**s | {"cells": tuple(s["cells"])}) for s in card["stages"])
    if (
        not {stage.name for stage in restored.stages}
        <= dict(backbone.network.named_modules()).keys()
    ):
        raise _outdated(name, "the network no longer has the layers that were read")
    return restored


def _names_checkpoint(source: str) -> bool:
    parsed = ModelName.parse(source)
    return bool(parsed.library and parsed.checkpoint)


def _build(name: str, card: Mapping[str, Any], source: PartSource) -> Backbone:
    """With the recorded preprocessing and layer, whatever the source's own are today."""
    fields = [(k, v) for k, v in card["preprocessing"].items() if k != "least_side"]
    settings: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in fields}
    preprocessing, layer = Preprocessing(**settings), card["layer"]
    given = load_backbone(source) if isinstance(source, str) else source
    network = given.network if isinstance(given, Backbone) else unwrap(given)[0]
    layer = layer and _unwrapped(layer, network)
    if isinstance(given, Backbone) and (given.preprocessing, given.layer) == (preprocessing, layer):
        return given
    return sized_backbone(name, network, preprocessing, layer, card.get("size"))


def _unwrapped(layer: str, network: nn.Module) -> str:
    """A recorded layer's name in the bare network. A wrapper's own output is that of ""."""
    names = (f"{layer}.".removeprefix(wrappers).rstrip(".") for wrappers in _WRAPPERS)
    known = dict(network.named_modules())
    return next((name for name in names if name in known), layer)


def _as_recorded(backbone: Backbone, card: Mapping[str, Any], wrapped: bool) -> Backbone:
    old = as_in_version_1(backbone, wrapped)
    if backbone.layer is None:
        old.map_layer = None
        if recorded := card["map_layer"]:
            layer = _unwrapped(recorded["name"], backbone.network)
            old.map_layer = MapLayer(**{**recorded, "name": layer})
    return old


def _read(backbone: Backbone, reads: str | None) -> Tensor | None:
    """What the encoder starts from, for the test pattern."""
    images = backbone.test_pattern()
    with backbone.frozen_on(images.device):
        outputs = backbone(images)
    if reads == _MAP:
        return outputs.map
    if reads == _LOGITS:  # A log-softmax changes logits, but not what is made of them.
        return None if outputs.logits is None else outputs.logits.log_softmax(dim=1)
    return outputs.pooled


def _same(new: Tensor | None, old: Tensor | None) -> bool:
    if new is None or old is None or new.shape != old.shape:
        return False
    return bool(torch.dist(new, old) <= _ROUNDING * old.norm())


def _fault(card: Mapping[str, Any], reads: str | None) -> str:
    if reads == _MAP:
        layer = card["map_layer"]["name"]
        return f"its map, from {layer!r}, was not a late stage with its cells in place"
    if reads == _LOGITS:
        return "what was taken for its class scores was something else"
    return "class scores, or a wrongly pooled tensor, were taken for its features"


def _outdated(name: str, reason: str) -> ValueError:
    return ValueError(f"the classifier of {name} cannot be used, since {reason}: evaluate it again")
