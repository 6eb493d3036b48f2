"""The representations that source problems give: one network, and several side by side."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from univfast.common.checks import check_choice, check_integer
from univfast.features import Embedder, Preprocessing
from univfast.features.backbones.backbone import has_only_known_layers
from univfast.features.backbones.embedder import ImageModel
from univfast.features.backbones.storage import StoredModule
from univfast.universal.last_layers import narrowed, without_classifier

_NORMS = {"max": torch.inf, "l2": 2}


class SourceNetwork(StoredModule):
    """Maps images to their penultimate features `[B, dim]`; `logits` goes on to the classes.

    Args:
        embedder: A classifier of its own is dropped.
        width: Fewer features than the embedder has. Its last layer is narrowed where the network
            allows it, and is else followed by a linear layer and a ReLU.
    """

    preprocessing: Preprocessing

    def __init__(self, embedder: Embedder, classes: Sequence[str], width: int | None = None):
        super().__init__()
        embedder = without_classifier(embedder)
        self.dim = embedder.dim if width is None else check_integer("width", width, 1, embedder.dim)
        if self.dim < embedder.dim:
            embedder = narrowed(embedder, self.dim) or embedder
        self.embedder, self.preprocessing = embedder, embedder.preprocessing
        self.classes = list(classes)
        self.projection = nn.Sequential()
        if self.dim < embedder.dim:
            self.projection.extend([nn.Linear(embedder.dim, self.dim), nn.ReLU()])
        self.classifier = nn.Linear(self.dim, len(self.classes))
        if has_only_known_layers(embedder):
            for layer in embedder.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """The features `[B, dim]` of a preprocessed batch."""
        return self.projection(self.embedder(images))

    def logits(self, images: Tensor) -> Tensor:
        """The scores `[B, classes]` of a preprocessed batch."""
        return self.classifier(self(images))

    def settings(self) -> dict[str, Any]:
        return {"embedder": self.embedder, "classes": self.classes, "width": self.dim}


class MulDiPNet(StoredModule):
    """Concatenates the features of several networks, each scaled per image to a norm of one.

    Args:
        networks: Models that take the same images. Modules from a recipe are held, not copied.
        norm: "max" for the largest magnitude, or "l2". Features that are all zero stay so.
    """

    has_map = False  # Each network has its own.

    def __init__(self, networks: Iterable[ImageModel], norm: str = "max") -> None:
        super().__init__()
        self.norm = check_choice("norm", norm, _NORMS)
        parts = [n if isinstance(n, StoredModule) else Embedder.of(n) for n in networks]
        if not parts:
            raise ValueError("networks must hold at least one network, got none")
        first, *others = (part.preprocessing for part in parts)
        if other := next((other for other in others if other != first), None):
            raise ValueError(f"the networks must take the same images, got {first} and {other}")
        self.networks, self.preprocessing = nn.ModuleList(parts), first
        self.training = any(network.training for network in self.networks)

    def forward(self, images: Tensor) -> Tensor:
        """The joined features of a preprocessed batch."""
        blocks = (network(images).float() for network in self.networks)
        return torch.cat([F.normalize(block, _NORMS[self.norm]) for block in blocks], 1)

    def settings(self) -> dict[str, Any]:
        return {"networks": list(self.networks), "norm": self.norm}
