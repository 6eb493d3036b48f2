"""Any backbone as a module from images to features, to be trained, built upon and saved."""

import copy
from dataclasses import replace
from typing import Any, Self

from torch import Tensor, nn

from univfast.common.checks import check_integer
from univfast.data.images.preprocessing import Preprocessing
from univfast.features.backbones.backbone import Backbone, own_preprocessing
from univfast.features.backbones.names import load_backbone
from univfast.features.backbones.storage import StoredModule
from univfast.features.backbones.version1 import as_in_version_1
from univfast.features.backbones.wrappers import unwrap

ImageModel = str | nn.Module | Backbone

_VERSION = 2  # Raised whenever some network's pooled output changes.


class Embedder(StoredModule):
    """Maps `[B, 3, H, W]` to the `[B, dim]` that the evaluation reads from `network`.

    The arguments are those of `Backbone`. It holds `network` itself; `Embedder.of` takes a copy.
    `version` is 1 for one from an early file, which goes on giving the features that it gave.
    """

    preprocessing: Preprocessing

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing | None = None,
        layer: str | None = None,
        version: int = _VERSION,
    ) -> None:
        super().__init__()
        self.network, self.version = network, version
        self.backbone = Backbone(type(network).__name__, network, preprocessing, layer)
        if version == 1:
            self.backbone = as_in_version_1(self.backbone, bool(self.backbone.wrappers))
        self.preprocessing = self.backbone.preprocessing
        images = self.backbone.test_pattern()
        with self.backbone.frozen_on(images.device):
            self.dim: int = self(images).shape[1]

    @classmethod
    def of(cls, model: ImageModel, size: int | None = None) -> Self:
        """From a name as in `univfast evaluate`, or from a copy of a module or a `Backbone`.

        `size` is the side of its input, if that is not to be the model's own.
        """
        if not isinstance(model, ImageModel):
            raise TypeError(
                f"a model must be a name, an nn.Module or a Backbone, got {type(model).__name__}"
            )
        own = load_backbone(model) if isinstance(model, str) else copy.deepcopy(model)
        if isinstance(own, Embedder):
            network, preprocessing, layer = own.network, own.preprocessing, own.backbone.layer
        elif isinstance(own, Backbone):
            network, preprocessing, layer = own.network, own.preprocessing, own.layer
        else:
            network, preprocessing, layer = unwrap(own)[0], own_preprocessing(own), None
        if size is not None:
            size = check_integer("size", size, 1)
            preprocessing = replace(preprocessing, input_size=(3, size, size))
        version = own.version if isinstance(own, Embedder) else _VERSION
        return cls(network, preprocessing, layer, version)

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(**{"version": 1, **settings})

    def forward(self, images: Tensor) -> Tensor:
        """The features `[B, dim]` of a preprocessed batch, with gradients."""
        return self.backbone.pooled(images)

    def settings(self) -> dict[str, Any]:
        return {
            "network": self.network,
            "preprocessing": self.preprocessing,
            "layer": self.backbone.layer,
            "version": self.version,
        }
