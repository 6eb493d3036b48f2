"""A model, its fitted encoder and its probe for one task, as one module."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from univfast.common.records import Record
from univfast.data import ImageSource
from univfast.data.images import GreyRange, with_grey_range
from univfast.data.images.decoding import AnyImage, ImageFiles, as_sources
from univfast.data.images.reduced import ReducedImage
from univfast.evaluation.classifiers.heads import load_head
from univfast.evaluation.encoders import REGION_ENCODER, concatenate, encode
from univfast.evaluation.extract import CHUNK_IMAGES
from univfast.evaluation.plan.settings import default_batch_size
from univfast.features import Backbone, Outputs
from univfast.features.encodings.vocabulary import Vocabulary


class Predictor(nn.Module):
    """Labels images as the evaluation did. It is frozen, and `.to(device)` moves it.

    Attributes:
        classes: The name of each column of the decisions.
        multilabel: Whether each positive decision names a label, and not just the highest.
        grey_range: Black and white in images of more than 8 bits.
    """

    def __init__(
        self,
        backbones: Sequence[Backbone | None],
        least_sides: Sequence[int | None],
        encoder: str,
        fitted: Record,
        classes: Sequence[str],
        multilabel: bool,
        grey_range: GreyRange | None,
    ) -> None:
        super().__init__()
        self.classes, self.multilabel, self.grey_range = tuple(classes), multilabel, grey_range
        self.parts = nn.ModuleList(
            _UnitLength()
            if backbone is None
            else _Encoded(
                backbone, least_sides[index], encoder, fitted.tensors(f"vocabulary{index}")
            )
            for index, backbone in enumerate(backbones)
        )
        self.head = load_head(fitted.tensors("head"))

    def forward(self, *batches: Tensor) -> Tensor:
        """Return decisions `[B, classes]` for preprocessed images, or for ready features.

        A concatenation takes one batch for each of its parts, as `batches` yields them.
        """
        if len(batches) != len(self.parts):
            raise ValueError(f"expected {len(self.parts)} batch(es), one per part: {len(batches)}")
        features = [part(batch) for part, batch in zip(self.parts, batches, strict=True)]
        return self.head(concatenate(features))

    def batches(
        self, images: ImageFiles, batch_size: int | None = None
    ) -> Iterator[tuple[Tensor, ...]]:
        """Decode and preprocess image files, and yield the arguments of `forward`."""
        sources, device = self._sources(images), next(self.head.buffers()).device
        batch_size = batch_size or default_batch_size(device)
        streams = [
            part.backbone.preprocessing.batches(part.reduced(sources), batch_size, device)
            for part in self._image_parts()
        ]
        return zip(*streams, strict=True)

    def predict(self, images: ImageFiles) -> list[str] | list[list[str]]:
        """Return each file's class, or its list of labels in a multi-label task."""
        sources, device = self._sources(images), next(self.head.buffers()).device
        rows: list[Tensor] = []
        for start in range(0, len(sources), CHUNK_IMAGES):
            chunk = sources[start : start + CHUNK_IMAGES]
            features = [part.read(chunk, device) for part in self._image_parts()]
            rows += self.head(concatenate(features)).cpu()
        if self.multilabel:
            return [[self.classes[label] for label in (row > 0).nonzero()] for row in rows]
        return [self.classes[row.argmax()] for row in rows]

    def _sources(self, images: ImageFiles) -> list[ImageSource]:
        return [with_grey_range(image, self.grey_range) for image in as_sources(images)]

    def _image_parts(self) -> list["_Encoded"]:
        parts = [part for part in self.parts if isinstance(part, _Encoded)]
        if not parts:
            raise ValueError("this model was fitted to ready features, and cannot read images")
        return parts


class _Encoded(nn.Module):
    def __init__(
        self,
        backbone: Backbone,
        least_side: int | None,
        encoder: str,
        vocabulary: dict[str, Tensor],
    ) -> None:
        super().__init__()
        self.backbone, self.least_side, self.encoder = backbone, least_side, encoder
        self.network = backbone.network  # As a submodule, it moves with the rest.
        self.vocabulary = Vocabulary(**vocabulary) if vocabulary else None

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        with self.backbone.frozen_on(images.device):
            return self._encode(self.backbone(images, self.encoder == REGION_ENCODER))

    def read(self, images: Sequence[ImageSource], device: torch.device) -> Tensor:
        """Encode image files by the path that the evaluation took."""
        regions = self.encoder == REGION_ENCODER
        with self.backbone.frozen_on(device):
            batches = self.backbone.stream(
                self.reduced(images), default_batch_size(device), device, regions
            )
            return torch.cat([self._encode(outputs) for outputs in batches])

    def reduced(self, images: Sequence[ImageSource]) -> Sequence[AnyImage]:
        return [ReducedImage(i, self.least_side) for i in images] if self.least_side else images

    def _encode(self, outputs: Outputs) -> Tensor:
        return encode(outputs, [self.encoder], self.vocabulary)[self.encoder]


class _UnitLength(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features.float())
