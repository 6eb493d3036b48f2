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
from univfast.fewshot.augmentation.blending import WIDTHS, ImageAugmenter, WeightNetwork
from univfast.fewshot.augmentation.course import Course, EpisodeShape, PrototypeLoss, enlarged
from univfast.fewshot.augmentation.generator_tuning import GeneratorTuner
from univfast.fewshot.augmentation.interface import AnyBackbone, Support
from univfast.fewshot.augmentation.items import Items
from univfast.training import Training, seeded


class MetaIRNet(ImageAugmenter):
    """Blends a probe with an image from a generator that was tuned to it, under learned weights.

    In `fit`, the queries' prototype loss alone trains the weights and the backbone together.

    Args:
        samples: Generated images kept for each probe.
        copies: Fused images for each probe, each with one of those.
        widths: Of the blocks in the two encoders that choose the weights.
        ways, shots, queries: Of the training episodes.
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

    def _study(self, items: Items, rows: Tensor, shown: bool = False) -> Tensor:
        """Generated images `[rows, samples, C, h, w]`, as bytes."""
        with show_progress(shown) as progress:
            progress.start("tuning the generator", len(rows))

            def generate(inputs: Tensor) -> Tensor:
                pixels = self.tuner.variations(items.as_pixels(inputs), self.samples)
                progress.advance(len(inputs))
                return (255 * pixels).round().byte()

            return items.map(generate, rows)

    def _pair(self, support: Support) -> tuple[Tensor, Tensor]:
        probes = support.probes(self.copies)
        owners = torch.arange(len(probes), device=probes.device) // self.copies
        pixels = support.notes.flatten(0, 1)[owners, torch.randint_like(owners, self.samples)]
        pixels = F.interpolate(pixels / 255, probes.shape[2:], mode="bilinear", antialias=True)
        return probes, support.items.as_inputs(pixels)

    def _weigh(self, probes: Tensor, partners: Tensor) -> Tensor:
        return self.weigher(probes, partners)

    def _fit(self, course: Course) -> None:
        items, shape = course.items, self.episode
        shape.draw(course.names, 1)  # Fail before the slow part.
        self.weigher = self._new_weigher(course.training.seed)
        labels = shape.support_labels(self.device)
        query_loss, notes = PrototypeLoss(self.device), None
        if course.augment:
            generated = self._study(items, torch.arange(len(items)), course.training.progress)
            course.options["generated images"] = generated
            notes = cache(self._study_support)
            if course.validation:
                notes(*course.validation)  # Once, and not inside the training loop.

        def loss(rows: Tensor, queries: Tensor) -> Tensor:
            images = [items[rows.flatten()], items[queries.flatten()]]
            if course.augment:  # `_pair` needs no features.
                support = Support(items, rows, labels, torch.empty(0), generated[rows])
                images.append(self._blend(*self._pair(support)))
            features = self(course.jittered(torch.cat(images))).split([len(x) for x in images])
            real, asked, *fused = (part.unflatten(0, (len(rows), -1)) for part in features)
            made = fused[0].unflatten(1, (len(labels), -1)) if fused else None
            return query_loss(*enlarged(real, made, labels), asked)

        parts, validate = [self.embedder, self.weigher, query_loss], self._validator(course, notes)
        course.learn_episodes("metairnet", parts, shape, loss, validate=validate)
