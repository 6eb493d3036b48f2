"""The control that an augmenter has to beat: random crops and mirror images of the probe."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from univfast.common.checks import check_integer
from univfast.fewshot.augmentation.augmenter import AnyBackbone, Augmenter, SupportBatch
from univfast.fewshot.augmentation.base_training import BaseTrainer
from univfast.fewshot.augmentation.inputs import in_batches
from univfast.training.images import Augmentation


class FlipsAndCrops(Augmenter):
    """Crops and mirrors each probe at random. `fit` trains the backbone as a plain classifier.

    Args:
        copies: New images for each probe.
        min_area: The smallest share of the image that a crop covers.
        flip: Turn it off for text.
    """

    def __init__(
        self,
        backbone: AnyBackbone,
        *,
        copies: int = 8,
        min_area: float = 0.6,
        flip: bool = True,
        base_classes: Iterable[Any] = (),
    ) -> None:
        super().__init__(backbone, base_classes)
        if self.embedder is None:
            raise TypeError("FlipsAndCrops makes images, and so needs a backbone")
        self.copies = check_integer("copies", copies, 1)
        self.jitter = Augmentation(min_area, bool(flip))

    def settings(self) -> dict[str, Any]:
        return super().settings() | vars(self.jitter) | {"copies": self.copies}

    def _check_ready(self) -> None:
        """A trained backbone is enough."""

    def _fit(self, trainer: BaseTrainer) -> None:
        assert self.embedder is not None
        head, validate = trainer.head(self.embedder.dim), self._validator(trainer)
        inputs = trainer.items.__getitem__
        trainer.train_classifier("classifier", self.embedder, head, inputs, validate=validate)

    def _synthesize(self, support: SupportBatch) -> Tensor:
        probes = support.probes(self.copies)
        features = in_batches(lambda batch: self(self.jitter(batch, batch.shape[2:])), probes)
        return features.unflatten(0, (*support.rows.shape, -1))
