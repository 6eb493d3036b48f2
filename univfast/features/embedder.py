"""Any backbone as a module from images to features, to be trained, built upon and saved."""

import copy
from typing import Any, Self

from torch import Tensor, nn

from univfast.features.backbone import Backbone
from univfast.features.preprocessing import Preprocessing
from univfast.features.pretrained import load_backbone
from univfast.features.storage import StoredModule


class Embedder(StoredModule):
    """Maps `[B, 3, H, W]` to the `[B, dim]` that the evaluation reads from `network`.

    The arguments are those of `Backbone`. It holds `network` itself; `Embedder.of` takes a copy.
    """

    preprocessing: Preprocessing

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing | None = None,
        layer: str | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.backbone = Backbone(type(network).__name__, network, preprocessing, layer)
        self.preprocessing = self.backbone.preprocessing
        images = self.backbone.test_pattern()
        with self.backbone.frozen_on(images.device):
            self.dim: int = self(images).shape[1]

    @classmethod
    def of(cls, model: str | nn.Module | Backbone) -> Self:
        """From a name as in `univfast evaluate`, or from a copy of a module or a `Backbone`."""
        if not isinstance(model, str | nn.Module | Backbone):
            raise TypeError(
                f"a model must be a name, an nn.Module or a Backbone, got {type(model).__name__}"
            )
        own = load_backbone(model) if isinstance(model, str) else copy.deepcopy(model)
        if isinstance(own, Backbone):
            return cls(own.network, own.preprocessing, own.layer)
        return own if isinstance(own, cls) else cls(own)

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone.pooled(images)

    def settings(self) -> dict[str, Any]:
        layer = self.backbone.layer
        return {"network": self.network, "preprocessing": self.preprocessing, "layer": layer}
