"""MetaIRNet, after Tsutsui et al., "Meta-Reinforced Synthetic Data for One-Shot Fine-Grained
Visual Recognition"."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.common.checks import check_integer
from univfast.common.progress import show_progress
from univfast.fewshot.augmentation.augmenter import AnyBackbone, SupportBatch
from univfast.fewshot.augmentation.base_training import BaseTrainer
from univfast.fewshot.augmentation.episodic import EpisodeShape, PrototypeLoss, with_synthetic
from univfast.fewshot.augmentation.generator_tuning import GeneratorTuner
from univfast.fewshot.augmentation.image_augmenter import WIDTHS, ImageAugmenter, WeightNetwork
from univfast.fewshot.augmentation.inputs import InputDataset
from univfast.training import Training
from univfast.training.settings import seeded


class MetaIRNet(ImageAugmenter):
    """Blends a probe with an image from a generator that was tuned to it, under learned weights.

    In `fit`, the queries' prototype loss alone trains the weights and the backbone together.

    Args:
        samples: Generated images kept for each probe.
        copies: Fused images for each probe, each with one of those.
        widths: Of the blocks in the two encoders that choose the weights.
        ways: Classes in a training episode.
        shots: Its support images of each.
        queries: Its queries of each.
    """

    default_training = Training(100, learning_rate=1e-3, weight_decay=0, optimizer="adam")

    def __init__(
        self,
        backbone: AnyBackbone,
        tuner: GeneratorTuner,
        *,
        samples: int = 10,
        copies: int = 1,
        widths: Sequence[int] = WIDTHS,
        ways: int = 5,
        shots: int = 1,
        queries: int = 16,
        base_classes: Iterable[Any] = (),
    ) -> None:
        super().__init__(backbone, base_classes)
        if not isinstance(tuner, GeneratorTuner):
            raise TypeError(
                f"tuner must be a GeneratorTuner(generator, latent_dim), got {type(tuner).__name__}"
            )
        self.tuner = GeneratorTuner(**tuner.settings())  # A copy, since it moves with this module.
        self.samples = check_integer("samples", samples, 1)
        self.copies = check_integer("copies", copies, 1)
        self.widths, self.episode = tuple(widths), EpisodeShape(ways, shots, queries)
        self.weigher = self._new_weigher(0)

    def settings(self) -> dict[str, Any]:
        names = ("tuner", "samples", "copies", "widths")
        return super().settings() | vars(self.episode) | {n: getattr(self, n) for n in names}

    def _new_weigher(self, seed: int) -> WeightNetwork:
        with seeded(seed):
            size = self.preprocessing.input_size[1:]
            return WeightNetwork(size, self.widths, stacked=False).to(self.device).eval()

    def _precompute(self, items: InputDataset, rows: Tensor, shown: bool = False) -> Tensor:
        """Generated images `[rows, samples, C, h, w]`, as bytes."""
        with show_progress(shown) as progress:
            progress.start("tuning the generator", len(rows))

            def generate(inputs: Tensor) -> Tensor:
                pixels = self.tuner.variations(items.as_pixels(inputs), self.samples)
                progress.advance(len(inputs))
                return (255 * pixels).round().byte()

            return items.map(generate, rows)

    def _pair(self, support: SupportBatch) -> tuple[Tensor, Tensor]:
        probes = support.probes(self.copies)
        owners = torch.arange(len(probes), device=probes.device) // self.copies
        pixels = support.precomputed.flatten(0, 1)[owners, torch.randint_like(owners, self.samples)]
        pixels = F.interpolate(pixels / 255, probes.shape[2:], mode="bilinear", antialias=True)
        return probes, support.items.as_inputs(pixels)

    def _fusion_weights(self, probes: Tensor, partners: Tensor) -> Tensor:
        return self.weigher(probes, partners)

    def _fit(self, trainer: BaseTrainer) -> None:
        items, shape = trainer.items, self.episode
        shape.draw(trainer.class_names, 1)  # Fail before the slow part.
        self.weigher = self._new_weigher(trainer.training.seed)
        labels = shape.support_labels(self.device)
        query_loss, precompute = PrototypeLoss(self.device), None
        if trainer.augment:
            generated = self._precompute(items, torch.arange(len(items)), trainer.training.progress)
            trainer.options["generated images"] = generated
            precompute = cache(self._precompute_support)
            if trainer.validation:
                precompute(*trainer.validation)  # Once, and not inside the training loop.

        def loss(rows: Tensor, queries: Tensor) -> Tensor:
            images = [items[rows.flatten()], items[queries.flatten()]]
            if trainer.augment:  # `_pair` needs no features.
                support = SupportBatch(items, rows, labels, torch.empty(0), generated[rows])
                images.append(self._blend(*self._pair(support)))
            features = self(trainer.jittered(torch.cat(images))).split([len(x) for x in images])
            real, query_features, *fused = (part.unflatten(0, (len(rows), -1)) for part in features)
            synthetic = fused[0].unflatten(1, (len(labels), -1)) if fused else None
            center = query_features.float().mean((0, 1))  # The base classes' moves at every step.
            return query_loss(*with_synthetic(real, synthetic, labels), query_features, center)

        parts, validate = (
            [self.embedder, self.weigher, query_loss],
            self._validator(trainer, precompute),
        )
        trainer.train_episodic("metairnet", parts, shape, loss, validate=validate)
