"""Video segment augmentation, after Fu et al., "Embodied One-Shot Video Recognition"."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from univfast.common.checks import check_integer, check_number, check_shape
from univfast.features import Embedder
from univfast.fewshot.augmentation.augmenter import AnyBackbone, SupportBatch
from univfast.fewshot.augmentation.base_training import BaseTrainer
from univfast.fewshot.augmentation.gallery import GalleryAugmenter
from univfast.fewshot.augmentation.inputs import InputDataset, in_batches
from univfast.training import Training

_BODY_RATE, _SECOND_STAGE_RATE = 0.1, 0.1
_FRAMES_PER_SWAP = 16
_BLOCK_ELEMENTS = 2**22


class VideoSegments(GalleryAugmenter):
    """Makes a clip for each segment of a probe, in which the closest gallery segment replaces it.

    Items are clips `[n, frames, 3, H, W]`, or without a backbone frame features `[n, frames, D]`.
    A clip's feature is the mean of its frames' unit-length features. `fit` trains a backbone as a
    classifier of clips, and then at a tenth of the rate on clips with replaced segments.

    Args:
        segment: Frames in a segment.
        smoothing: How much the distances from the segments before and after count.
    """

    default_training = Training(6, batch_size=8, learning_rate=1e-3, schedule="constant")
    _takes_clips, _gallery_per_class = True, 10

    def __init__(
        self,
        backbone: AnyBackbone | None = None,
        *,
        segment: int = 2,
        smoothing: float = 0.1,
        base_classes: Iterable[Any] = (),
    ) -> None:
        super().__init__(backbone, base_classes)
        self.segment = check_integer("segment", segment, 1)
        self.smoothing = check_number("smoothing", smoothing, 0)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"segment": self.segment, "smoothing": self.smoothing}

    def forward(self, inputs: Tensor) -> Tensor:
        """Each clip's feature."""
        return self._segments(inputs).mean(1)

    @torch.no_grad()
    def replace_segments(self, items: Any) -> Tensor:
        """The clips `[n, segments, frames, ...]` behind `augment`. Pixels are in [0, 1]."""
        self.eval()._check_ready()
        clips = self._items(items)

        def replaced(inputs: Tensor) -> Tensor:
            partners = self._partners(self._segments(inputs))
            count, segments = partners.shape
            places = torch.arange(segments, device=self.device).repeat(count)[:, None]
            copies = inputs.repeat_interleave(segments, 0)
            synthetic = self._swapped(copies, places, partners.view(-1, 1))
            return clips.as_pixels(synthetic).unflatten(0, partners.shape)

        return clips.map(replaced)

    def _segments(self, inputs: Tensor) -> Tensor:
        """Features `[n, segments, D]`."""
        if not inputs.shape[1] or inputs.shape[1] % self.segment:
            raise ValueError(
                f"clips must be a whole number of segments of {self.segment} frames, "
                f"got {inputs.shape[1]} frames"
            )
        frames = F.normalize(in_batches(super().forward, inputs.flatten(0, 1)), dim=1)
        return frames.unflatten(0, (len(inputs), -1, self.segment)).mean(2)

    _gallery_features = _segments

    def _partners(self, segments: Tensor, fingerprints: Tensor | None = None) -> Tensor:
        """Numbers of gallery segments `[n, segments]`, never from clips with `fingerprints`."""
        gallery = self.gallery.features.flatten(0, 1)
        check_shape("the segments' features", segments, "n", "segments", gallery.shape[1])
        owners = self.gallery.fingerprints.repeat_interleave(self.gallery.features.shape[1])
        step, partners = max(1, _BLOCK_ELEMENTS // (segments.shape[1] * len(gallery))), []
        for start in range(0, len(segments), step):
            distances = torch.cdist(segments[start : start + step], gallery)
            costs = distances.clone()
            costs[:, 1:].add_(distances[:, :-1], alpha=self.smoothing)
            costs[:, :-1].add_(distances[:, 1:], alpha=self.smoothing)
            if fingerprints is not None:
                costs.masked_fill_(
                    fingerprints[start : start + step, None, None] == owners, math.inf
                )
            partners.append(costs.argmin(2))
        return torch.cat(partners)

    def _swapped(self, inputs: Tensor, places: Tensor, partners: Tensor) -> Tensor:
        """Overwrite the clips' segments at `places [n, k]` with gallery segments `[n, k]`."""
        segments = self.gallery.stored.flatten(0, 1).unflatten(0, (-1, self.segment))
        clips = inputs.unflatten(1, (-1, self.segment))
        rows = torch.arange(len(clips), device=self.device)[:, None]
        clips[rows, places] = self._items(segments[partners.flatten()])[
            torch.arange(partners.numel()).view_as(partners)
        ]
        return inputs

    def _precompute(self, items: InputDataset, rows: Tensor) -> Tensor:
        """The new clips' features follow from the segments', with no second pass."""

        def features(inputs: Tensor) -> Tensor:
            own = self._segments(inputs)
            partners = self.gallery.features.flatten(0, 1)[self._partners(own)]
            return own.mean(1, keepdim=True) + (partners - own) / own.shape[1]

        return items.map(features, rows)

    def _synthesize(self, support: SupportBatch) -> Tensor:
        return support.precomputed

    def _fit(self, trainer: BaseTrainer) -> None:
        self._update_gallery(trainer)
        if self.embedder is None:
            return
        items, network = trainer.items, _FrameMean(self.embedder)
        head = trainer.head(self.embedder.dim)
        options: dict[str, Any] = {
            "rates": {network: _BODY_RATE},
            "validate": self._validator(trainer),
        }
        trainer.train_classifier("video_plain", network, head, items.__getitem__, **options)

        self._update_gallery(trainer)
        partners = self._partners(items.map(self._segments), items.fingerprints)
        segments, stretch = partners.shape[1], max(1, _FRAMES_PER_SWAP // self.segment)
        starts = torch.arange(0, segments, stretch, device=self.device)
        lengths = (segments - starts).clamp(max=stretch)

        def inputs(rows: Tensor) -> Tensor:
            if not trainer.augment:
                return items[rows]
            places = starts + (torch.rand(len(rows), len(starts)).to(self.device) * lengths).long()
            return self._swapped(items[rows], places, partners[rows].gather(1, places))

        rate = _SECOND_STAGE_RATE * trainer.training.learning_rate
        slower = replace(trainer.training, learning_rate=rate)
        trainer.train_classifier("video_replaced", network, head, inputs, slower, **options)
        self._update_gallery(trainer)


class _FrameMean(nn.Module):
    """For the classifier of base classes, whose logits unit-length features would keep small."""

    def __init__(self, embedder: Embedder) -> None:
        super().__init__()
        self.embedder = embedder

    def forward(self, clips: Tensor) -> Tensor:
        return self.embedder(clips.flatten(0, 1)).unflatten(0, clips.shape[:2]).mean(1)
