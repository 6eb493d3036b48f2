"""A model, its fitted encoder and its probe for one task, as one module."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import gettempdir
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from univfast.common.records import Record
from univfast.data.images import GreyRange, list_images, with_grey_range
from univfast.data.images.decoding import AnyImage
from univfast.data.images.reduced import PixelStore
from univfast.data.images.unreadable import Attempt
from univfast.evaluation.classifiers.heads import load_head
from univfast.evaluation.encoders import FUSED, concatenate
from univfast.evaluation.extract import CHUNK_IMAGES
from univfast.evaluation.fusion import Projection, experts_in_use
from univfast.evaluation.plan.settings import default_batch_size
from univfast.evaluation.predictor.export import export_predictor
from univfast.evaluation.predictor.parts import ImagePart, ReadyPart
from univfast.features import Backbone


class Prediction(NamedTuple):
    """What a predictor makes of one image.

    Attributes:
        label: Its class, or its list of labels in a multi-label task.
        confidence: The probability of that class, or a list with that of each label.
    """

    label: Any
    confidence: Any


class Predictor(nn.Module):
    """Labels images as the evaluation did. It is frozen, and `.to(device)` moves it.

    An image is a file, a PIL image, or an array `[H, W]` or `[H, W, channels]`.

    Attributes:
        classes: The name of each column of the decisions and the probabilities.
        multilabel: Whether each positive decision names a label, and not just the highest.
        grey_range: Black and white in images of more than 8 bits.
    """

    def __init__(
        self,
        backbones: Sequence[Backbone | str],
        least_sides: Sequence[int | None],
        encoder: str,
        fitted: Record,
        classes: Sequence[str],
        multilabel: bool,
        grey_range: GreyRange | None,
    ) -> None:
        super().__init__()
        self.classes, self.multilabel, self.grey_range = tuple(classes), multilabel, grey_range
        self.parts = nn.ModuleList()
        for index, (backbone, side) in enumerate(zip(backbones, least_sides, strict=True)):
            experts = experts_in_use(fitted.notes["experts"], index) if encoder == FUSED else None
            if isinstance(backbone, str):
                self.parts.append(ReadyPart(backbone, experts))
            else:
                if fitted.notes.get("with_edges"):  # Early results cut regions from the crop.
                    backbone = backbone.with_edges()
                vocabulary = fitted.tensors(f"vocabulary{index}")
                self.parts.append(ImagePart(backbone, side, encoder, vocabulary, experts))
        projection = fitted.tensors("projection")
        self.projection = Projection(**projection) if projection else nn.Identity()
        self.head = load_head(fitted.tensors("head"), multilabel)

    def forward(self, *batches: Tensor) -> Tensor:
        """Return decisions `[B, classes]` for preprocessed images, or for ready features.

        A concatenation takes one batch for each of its parts, as `batches` yields them.
        """
        if len(batches) != len(self.parts):
            raise ValueError(f"expected {len(self.parts)} batch(es), one per part: {len(batches)}")
        return self._decide([part(batch) for part, batch in zip(self.parts, batches, strict=True)])

    def probabilities(self, decisions: Tensor) -> Tensor:
        """Turn what `forward` gives into what `predict_proba` does."""
        return self.head.probabilities(decisions)

    def batches(
        self, images: Iterable[AnyImage], batch_size: int | None = None
    ) -> Iterator[tuple[Tensor, ...]]:
        """Decode and preprocess images, and yield the arguments of `forward`."""
        sources, batch_size = self._sources(images), batch_size or default_batch_size(self._device)
        streams = [
            part.backbone.preprocessing.batches(part.reduced(sources), batch_size, self._device)
            for part in self._image_parts()
        ]
        return zip(*streams, strict=True)

    def predict(self, images: Iterable[AnyImage]) -> list[str] | list[list[str]]:
        """Return each image's class, or its list of labels in a multi-label task."""
        rows = (row for decisions in self._decisions(images) for row in decisions.numpy(force=True))
        return [self._label(row) for row in rows]

    def predict_proba(self, images: Iterable[AnyImage]) -> NDArray[np.float32]:
        """Return calibrated probabilities `[images, classes]`.

        A row sums to 1, except in a multi-label task, where each label has its own.
        """
        chunks = [self.probabilities(own).numpy(force=True) for own in self._decisions(images)]
        return np.concatenate([np.empty((0, len(self.classes)), np.float32), *chunks])

    def classify(self, images: Iterable[AnyImage]) -> Iterator[Prediction | ValueError]:
        """Yield each image's `Prediction`, or for an unreadable one what `predict` would raise."""
        for decisions, errors in self._chunks(images):
            tables = decisions.numpy(force=True), self.probabilities(decisions).numpy(force=True)
            for error, row, probabilities in zip(errors, *tables, strict=True):
                chosen = row > 0 if self.multilabel else row.argmax()
                yield error or Prediction(self._label(row), probabilities[chosen].tolist())

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the networks, the encoder and the probe as one file that runs without univfast.

        It takes float32 `[B, 3, H, W]` in [0, 1], resized and cropped as its metadata says, and
        gives what `predict_proba` does. It is run and compared with this predictor before it is
        written.

        Args:
            path: Ends in `.onnx`, or in `.pt2` for `torch.export.load`.
        """
        export_predictor(self, Path(path))

    @property
    def _device(self) -> torch.device:
        return next(self.head.buffers()).device

    def _decide(self, features: Sequence[Tensor]) -> Tensor:
        """From the features of each part."""
        return self.head(self.projection(concatenate(features)))

    def _label(self, decisions: NDArray) -> Any:
        if self.multilabel:
            return [self.classes[index] for index in np.flatnonzero(decisions > 0)]
        return self.classes[decisions.argmax()]

    def _decisions(self, images: Iterable[AnyImage]) -> Iterator[Tensor]:
        for decisions, errors in self._chunks(images):
            if error := next(filter(None, errors), None):
                raise error
            yield decisions

    def _chunks(
        self, images: Iterable[AnyImage]
    ) -> Iterator[tuple[Tensor, list[ValueError | None]]]:
        """Decisions for some images at a time, with what kept any of them from being read."""
        sources, parts = self._sources(images), self._image_parts()
        for start in range(0, len(sources), CHUNK_IMAGES):
            chunk = sources[start : start + CHUNK_IMAGES]
            features = []
            errors: list[ValueError | None] = [None] * len(chunk)
            with ExitStack() as stack:  # Several parts share one decode of a large image.
                shared = len(parts) > 1
                store = stack.enter_context(closing(PixelStore(gettempdir()))) if shared else None
                for part in parts:
                    attempts = list(map(Attempt, part.reduced(chunk, store)))
                    features.append(part.read(attempts, self._device))
                    errors = [old or new.error for old, new in zip(errors, attempts, strict=True)]
            yield self._decide(features), errors

    def _sources(self, images: Iterable[AnyImage]) -> list[AnyImage]:
        return [with_grey_range(i, self.grey_range) for i in list_images(images, allow_empty=True)]

    def _image_parts(self) -> list[ImagePart]:
        parts = [part for part in self.parts if isinstance(part, ImagePart)]
        if not parts:
            raise ValueError("this model was fitted to ready features, and cannot read images")
        return parts
