"""How networks were read when version 1 results and modules were stored.

What was fitted to those features holds only for them, also where they were the wrong ones.
"""

import copy
import math
from typing import Any

from torch import Tensor, nn

from univfast.features.backbones.backbone import Backbone
from univfast.features.backbones.grids import MapLayer
from univfast.features.backbones.layers import output_of
from univfast.features.backbones.readout import Readout


def as_in_version_1(backbone: Backbone, wrapped: bool) -> Backbone:
    """A copy with the pooled output and logits of that time, and the map of a chosen layer.

    `wrapped` says whether the network then came inside DataParallel or the like.
    """
    old = copy.copy(backbone)
    images = backbone.as_input(backbone.test_pattern())
    with backbone.frozen_on(images.device):
        if backbone.layer is None:
            old.readout = Readout() if wrapped else _readout(backbone.network)
            output, _ = old.readout.run(backbone.network, images)
        else:
            output = output_of(backbone.network, backbone.layer, images)
            old.map_layer = _grid_by_shape(backbone.layer, output, images)
    old.channels_last = getattr(output, "ndim", None) == 3
    return old


def _readout(network: Any) -> Readout:
    if hasattr(network, "pretrained_cfg") and hasattr(network, "forward_head"):
        return Readout(pre_logits=True, has_logits=bool(network.num_classes))
    if type(network).__module__.startswith("torchvision.models."):
        *_, (name, last) = network.named_modules()
        if type(network).__name__ == "SqueezeNet":
            return Readout(classifier="classifier", has_logits=True)
        if isinstance(last, nn.Linear):
            return Readout(classifier=name, has_logits=True)
    return Readout()


def _grid_by_shape(name: str, output: object, images: Tensor) -> MapLayer | None:
    aspect = images.shape[3] / images.shape[2]
    match tuple(getattr(output, "shape", ())[1:]):
        case (channels, height, width) if abs(height * aspect - width) < max(1, aspect):
            layer = MapLayer(name, "NCHW", channels, height, width)
        case (height, width, channels) if abs(height * aspect - width) < max(1, aspect):
            layer = MapLayer(name, "NHWC", channels, height, width)
        case (tokens, channels):
            height = math.isqrt(round(tokens / aspect))
            layer = MapLayer(name, "tokens", channels, height, round(height * aspect))
        case _:
            return None
    return layer if layer.height * layer.width > 1 else None
