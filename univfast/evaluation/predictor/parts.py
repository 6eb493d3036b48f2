"""The parts of a model: each gives the features that the evaluation got from it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from univfast.data.images.decoding import AnyImage
from univfast.data.images.reduced import PixelStore, ReducedImage
from univfast.evaluation.encoders import REGION_ENCODER, encode
from univfast.evaluation.plan.settings import default_batch_size
from univfast.features import Backbone, Outputs
from univfast.features.backbones.experts import Expert, ExpertReader
from univfast.features.encodings.vocabulary import Vocabulary


class ImagePart(nn.Module):
    """A network and its fitted encoder. Under `fused`, it computes only the `experts` given."""

    def __init__(
        self,
        backbone: Backbone,
        least_side: int | None,
        encoder: str,
        vocabulary: dict[str, Tensor],
        experts: Sequence[Expert] | None,
    ) -> None:
        super().__init__()
        self.idle = experts == []
        self.experts = ExpertReader(backbone.stages, experts) if experts else None
        self.backbone = backbone.with_experts(self.experts)
        self.least_side, self.encoder = least_side, encoder
        self.network = backbone.network  # As a submodule, it moves with the rest.
        self.vocabulary = Vocabulary(**vocabulary) if vocabulary else None

    def forward(self, images: Tensor) -> Tensor:
        if self.idle:
            return images.new_zeros(images.shape[0], 0)
        images = images.contiguous(memory_format=torch.channels_last)
        with self.backbone.frozen_on(images.device):
            return self._encode(self.backbone(images, self.encoder == REGION_ENCODER))

    def read(self, images: Sequence[AnyImage], device: torch.device) -> Tensor:
        """Encode what `reduced` gave, by the path that the evaluation took."""
        if self.idle:
            return torch.zeros(len(images), 0, device=device)
        regions = self.encoder == REGION_ENCODER
        with self.backbone.frozen_on(device):
            batches = self.backbone.stream(images, default_batch_size(device), device, regions)
            return torch.cat([self._encode(outputs) for outputs in batches])

    def reduced(
        self, images: Sequence[AnyImage], store: PixelStore | None = None
    ) -> Sequence[AnyImage]:
        """The images at the size that the evaluation decoded them at."""
        if self.least_side is None:
            return images
        return [ReducedImage(i, self.least_side, store, str(n)) for n, i in enumerate(images)]

    def _encode(self, outputs: Outputs) -> Tensor:
        return encode(outputs, [self.encoder], self.vocabulary)[self.encoder].float()


class ReadyPart(nn.Module):
    """Stands for features that the task held."""

    def __init__(self, name: str, experts: Sequence[Expert] | None) -> None:
        super().__init__()
        self.name, self.idle = name, experts == []

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features.float())[:, : 0 if self.idle else None]
