"""Self-Jig, after Chen et al., "Image Block Augmentation for One-Shot Learning"."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from univfast.common.checks import check_integer
from univfast.fewshot.augmentation.augmenter import AnyBackbone, SupportBatch
from univfast.fewshot.augmentation.base_training import BaseTrainer
from univfast.fewshot.augmentation.gallery import GalleryAugmenter, draw_partners
from univfast.fewshot.augmentation.image_augmenter import ImageAugmenter


class SelfJig(ImageAugmenter, GalleryAugmenter):
    """Swaps a few of a probe's nine blocks for those of a gallery image predicted to be its class.

    With unlabelled images of the novel classes in the gallery, it is semi-supervised. `fit` trains
    the backbone as a classifier, with half of the images treated so. A trained backbone needs only
    `set_gallery`.

    Args:
        copies: New images for each probe.
        candidates: The most confident gallery images of a class, among which partners are drawn.
        blocks: The fewest and the most blocks that are swapped.
    """

    def __init__(
        self,
        backbone: AnyBackbone,
        *,
        copies: int = 8,
        candidates: int = 10,
        blocks: tuple[int, int] = (1, 4),
        base_classes: Iterable[Any] = (),
    ) -> None:
        super().__init__(backbone, base_classes)
        self.copies = check_integer("copies", copies, 1)
        self.candidates = check_integer("candidates", candidates, 1)
        fewest = check_integer("the fewest blocks", blocks[0], 0, 9)
        self.blocks = fewest, check_integer("the most blocks", blocks[1], fewest, 9)

    def settings(self) -> dict[str, Any]:
        names = ("copies", "candidates", "blocks")
        return super().settings() | {name: getattr(self, name) for name in names}

    def _fit(self, trainer: BaseTrainer) -> None:
        def inputs(rows: Tensor) -> Tensor:
            images = trainer.items[rows]
            if trainer.augment:  # A batch comes in random order.
                images[::2] = self._blend(images[::2], images.roll(1, 0)[::2])
            return images

        head, validate = trainer.head(self.embedder.dim), self._validator(trainer)
        trainer.train_classifier("self_jig", self.embedder, head, inputs, validate=validate)
        self._update_gallery(trainer)

    def _pair(self, support: SupportBatch) -> tuple[Tensor, Tensor]:
        logits = self._gallery_logits(support)
        # The odds against the predicted class order as its probability does, and do not saturate.
        predicted = torch.zeros_like(logits, dtype=torch.bool)
        predicted.scatter_(1, logits.argmax(1, keepdim=True), True)
        rivals = logits.masked_fill(predicted, -math.inf).logsumexp(1, keepdim=True)
        confidences = torch.where(predicted, logits - rivals, -math.inf)
        scores = torch.where(predicted.any(2, keepdim=True), confidences, logits)
        rows = draw_partners(scores, support.labels, self.candidates, self.copies)
        return support.probes(self.copies), self._gallery_inputs(rows.flatten())

    def _fusion_weights(self, probes: Tensor, partners: Tensor) -> Tensor:
        count, device = len(probes), probes.device
        swapped = torch.randint(self.blocks[0], self.blocks[1] + 1, (count, 1), device=device)
        return (torch.rand(count, 9, device=device).argsort() >= swapped).float().view(-1, 3, 3)
