"""Dual TriNet, after Chen et al., "Multi-level Semantic Feature Augmentation for One-shot
Learning"."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from univfast import ops
from univfast.common.checks import check_integer, check_number, check_shape
from univfast.data import WordVectors
from univfast.fewshot.augmentation.augmenter import AnyBackbone, Augmenter, SupportBatch
from univfast.fewshot.augmentation.base_training import BaseTrainer
from univfast.fewshot.augmentation.inputs import InputDataset
from univfast.fewshot.augmentation.intermediate_features import (
    forward_from,
    read_stages,
    stage_shapes,
)
from univfast.fewshot.augmentation.trinet_network import TriNet
from univfast.training.settings import seeded


class DualTriNet(Augmenter):
    """Encodes a probe's features as a word vector, and decodes vectors near it as new features.

    The backbone stays fixed. Only the base classes, whose labels are names, need vectors.

    Args:
        backbone: A trained one; or None, if the items are pooled vectors.
        stages: Its submodules, from shallow to deep. Each decoded one gives a new feature. Without
            a backbone: the widths of the vectors that lie side by side in an item, of which the
            last is the feature.
        vectors: The base classes, and the vocabulary in which neighbours are found.
        gaussian: How many noisy copies of its vector a probe gets.
        neighbors: How many of the nearest words it gets.
        spread: The noise's length, as a share of the distance to the nearest other class.
    """

    vocabulary: Tensor

    def __init__(
        self,
        backbone: AnyBackbone | None,
        stages: Sequence[str] | Sequence[int],
        vectors: WordVectors | tuple[Iterable[str], ArrayLike],
        *,
        gaussian: int = 4,
        neighbors: int = 4,
        spread: float = 0.15,
        dropout: float = 0.5,
        base_classes: Iterable[Any] = (),
    ) -> None:
        super().__init__(backbone, base_classes)
        if not isinstance(vectors, WordVectors | tuple | list):
            raise TypeError(
                "vectors must be WordVectors(words, vectors) or WordVectors.read(path), "
                f"got {type(vectors).__name__}"
            )
        self.vectors = vectors if isinstance(vectors, WordVectors) else WordVectors(*vectors)
        self.neighbors = check_integer("neighbors", neighbors, 0, len(self.vectors))
        self.gaussian = check_integer("gaussian", gaussian, 0 if neighbors else 1)
        self.spread = check_number("spread", spread, 0)
        self.dropout = check_number("dropout", dropout, 0, 1)
        if isinstance(stages, str | int) or not len(stages):
            raise ValueError(f"stages must be a list of one or more, got {stages!r}")
        self.stages: tuple[Any, ...] = tuple(stages)
        self._shapes: Sequence[Sequence[int]]
        if self.embedder is None:
            self._shapes = [(check_integer("a stage's width", s, 1), 1, 1) for s in self.stages]
        else:
            self._shapes = stage_shapes(self.embedder, self.stages)
        self.register_buffer("vocabulary", torch.tensor(self.vectors.vectors), persistent=False)
        # The network works in this unit, so that the vectors' scale does not weight the loss.
        self._unit = float(self.vocabulary.norm()) / math.sqrt(self.vocabulary.numel()) or 1.0
        self.network = self._new_network(0)

    def settings(self) -> dict[str, Any]:
        names = ("stages", "gaussian", "neighbors", "spread", "dropout")
        own = {"vectors": [self.vectors.words, self.vectors.vectors]}
        return super().settings() | own | {name: getattr(self, name) for name in names}

    def forward(self, inputs: Tensor) -> Tensor:
        """The backbone's features of a batch, or without one its last level."""
        if self.embedder is None:
            return self.levels(inputs)[-1].flatten(1)
        return self.embedder(inputs)

    def levels(self, inputs: Tensor) -> list[Tensor]:
        """Each stage's output for preprocessed inputs, as `[B, C, H, W]`."""
        if self.embedder is None:
            check_shape("features", inputs, len(inputs), sum(self.stages))
            return list(inputs[..., None, None].split(self.stages, 1))
        return read_stages(self.embedder, self.stages, inputs)

    def encode(self, levels: Sequence[Tensor]) -> Tensor:
        """Points `[B, d]` among the word vectors."""
        return self.network.encode(levels).float() * self._unit

    def decode(self, vectors: Tensor) -> Tensor:
        """Features `[B, stages, D]`, or `[B, 1, D]` without a backbone."""
        levels = self.network.decode(vectors / self._unit)
        if self.embedder is None:
            return levels[-1].flatten(1)[:, None]
        pairs = zip(self.stages, levels, strict=True)
        return torch.stack([forward_from(self.embedder, *pair) for pair in pairs], 1)

    def nearby(self, codes: Tensor, labels: Tensor) -> Tensor:
        """For support sets' codes `[E, S, d]`: the Gaussian vectors, then the neighbours."""
        distances = torch.cdist(codes, codes, compute_mode="donot_use_mm_for_euclid_dist")
        gaps = distances.masked_fill(labels[:, None] == labels, math.inf).amin(2)
        deviations = self.spread * gaps[..., None, None] / math.sqrt(codes.shape[2])
        around = codes[:, :, None].expand(-1, -1, self.gaussian, -1)
        rows = ops.knn(codes.flatten(0, 1), self.vocabulary, self.neighbors)[1]
        words = self.vocabulary[rows].unflatten(0, codes.shape[:2])
        return torch.cat([around + deviations * torch.randn_like(around), words], 2)

    def _new_network(self, seed: int) -> TriNet:
        with seeded(seed):
            network = TriNet(self._shapes, self.vectors.dim, self.dropout)
        return network.to(memory_format=torch.channels_last).to(self.device).eval()

    def _precompute(self, items: InputDataset, rows: Tensor) -> Tensor:
        return items.map(lambda inputs: self.encode(self.levels(inputs)), rows)

    def _synthesize(self, support: SupportBatch) -> Tensor:
        vectors = self.nearby(support.precomputed, support.labels).flatten(0, 2)
        features = torch.cat([self.decode(v) for v in vectors.split(support.items.batch_size)])
        return features.reshape(*support.rows.shape, -1, features.shape[2])

    def _fit(self, trainer: BaseTrainer) -> None:
        targets = torch.from_numpy(self.vectors.lookup(trainer.classes.tolist())).to(self.device)
        if not trainer.augment:
            return
        self.network = network = self._new_network(trainer.training.seed)
        trainer.options["vectors"] = self.vocabulary
        sample = trainer.items[torch.randperm(len(trainer.items))[: trainer.items.batch_size]]
        units = torch.stack([level.square().mean().sqrt() for level in self.levels(sample)])

        def loss(rows: Tensor) -> Tensor:
            if network.units is None:  # Unless a checkpoint has brought its own.
                network.units = units.where(units > 0, 1)
            with torch.no_grad():
                levels = self.levels(trainer.jittered(trainer.items[rows]))
            codes = network.encode(levels)
            decoded = network.in_units(network.decode(codes))
            semantic = F.mse_loss(codes, targets[trainer.labels[rows]] / self._unit)
            return semantic + sum(map(F.mse_loss, decoded, network.in_units(levels)))

        validate = self._validator(trainer, self._precompute_support)
        trainer.train("trinet", [network], loss, validate=validate)
