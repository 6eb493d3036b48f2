"""IDeMe-Net, after Chen et al., "Image Deformation Meta-Networks for One-Shot Learning"."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.common.checks import check_integer
from univfast.evaluation import Episodes
from univfast.fewshot.augmentation.augmenter import AnyBackbone, Augmenter, SupportBatch
from univfast.fewshot.augmentation.base_training import BaseTrainer
from univfast.fewshot.augmentation.episodic import EpisodeShape, PrototypeLoss, with_synthetic
from univfast.fewshot.augmentation.gallery import GalleryAugmenter, draw_partners
from univfast.fewshot.augmentation.image_augmenter import WIDTHS, ImageAugmenter, WeightNetwork
from univfast.fewshot.augmentation.inputs import InputDataset
from univfast.training.settings import seeded

_BLENDED_SHARE = 2 / 3  # of the images in the warm-up
_BODY_RATE = 0.1


class IDeMeNet(ImageAugmenter, GalleryAugmenter):
    """Blends a probe with gallery images near its class's prototype, under learned weights.

    `fit` warms the backbone up as a classifier, and then learns the weights from the queries'
    prototype loss. Each alternation tunes the backbone on deformed images, then the weights again.

    Args:
        copies: New images for each probe.
        candidates: The gallery images nearest to a prototype, among which partners are drawn.
        flip: Mirror half of the probes first. Turn it off for text.
        sigmoid: Keep the weights within [0, 1].
        widths: Of the deformation network's blocks.
        warmup_epochs: The other stages each take `training.epochs`.
        ways: Classes in a training episode.
        shots: Its support images of each.
        queries: Its queries of each.
    """

    def __init__(
        self,
        backbone: AnyBackbone,
        *,
        copies: int = 5,
        candidates: int = 30,
        flip: bool = True,
        sigmoid: bool = False,
        widths: Sequence[int] = WIDTHS,
        warmup_epochs: int = 35,
        alternations: int = 0,
        ways: int = 5,
        shots: int = 1,
        queries: int = 15,
        base_classes: Iterable[Any] = (),
    ) -> None:
        super().__init__(backbone, base_classes)
        self.copies = check_integer("copies", copies, 1)
        self.candidates = check_integer("candidates", candidates, 1)
        self.flip, self.sigmoid, self.widths = bool(flip), bool(sigmoid), tuple(widths)
        self.warmup_epochs = check_integer("warmup_epochs", warmup_epochs, 0)
        self.alternations = check_integer("alternations", alternations, 0)
        self.episode = EpisodeShape(ways, shots, queries)
        self.deformation = self._new_deformation(0)

    def settings(self) -> dict[str, Any]:
        names = ["copies", "candidates", "flip", "sigmoid", "widths"]
        names += ["warmup_epochs", "alternations"]
        return super().settings() | vars(self.episode) | {n: getattr(self, n) for n in names}

    def _new_deformation(self, seed: int) -> WeightNetwork:
        with seeded(seed):
            size = self.preprocessing.input_size[1:]
            return WeightNetwork(size, self.widths, True, self.sigmoid).to(self.device).eval()

    def _check_ready(self) -> None:
        Augmenter._check_ready(self)  # A gallery is not enough.

    def _pair(self, support: SupportBatch, excluded: Tensor | None = None) -> tuple[Tensor, Tensor]:
        scores = self._gallery_logits(support)
        if excluded is not None:
            scores = scores.masked_fill(excluded[:, None], -math.inf)
        rows = draw_partners(scores, support.labels, self.candidates, self.copies)
        probes = support.probes(self.copies)
        if self.flip:
            mirrored = torch.rand(len(probes), 1, 1, 1, device=probes.device) < 0.5
            probes = torch.where(mirrored, probes.flip(3), probes)
        return probes, self._gallery_inputs(rows.flatten())

    def _fusion_weights(self, probes: Tensor, partners: Tensor) -> Tensor:
        return self.deformation(probes, partners)

    def _fit(self, trainer: BaseTrainer) -> None:
        self.episode.draw(trainer.class_names, 1)  # Fail before training.
        self._update_gallery(trainer)
        stages = _TrainingStages(self, trainer)
        self.deformation = self._new_deformation(trainer.training.seed)
        stages.warm_up()
        for alternation in range(self.alternations + 1):
            if alternation:
                stages.tune_embedding(alternation)
            if trainer.augment:
                stages.train_deformation(alternation)


class _TrainingStages:
    """The stages of `IDeMeNet.fit`."""

    def __init__(self, model: IDeMeNet, trainer: BaseTrainer) -> None:
        self.model, self.trainer = model, trainer
        self.head = trainer.head(model.embedder.dim)
        labels = dict(
            zip(trainer.items.fingerprints.tolist(), trainer.labels.tolist(), strict=True)
        )
        self.gallery_labels = trainer.labels.new_tensor(
            [labels.get(item, -1) for item in model.gallery.fingerprints.tolist()]
        )
        known, ways = self.gallery_labels.unique(), model.episode.ways
        if known.min() >= 0 and len(known) <= ways:
            raise ValueError(
                f"{ways}-way training needs gallery images from outside an episode's classes, "
                f"but the gallery has only {len(known)} base classes"
            )
        if trainer.augment and trainer.validation:
            model._check_queries(*trainer.validation)

    def warm_up(self) -> None:
        model, trainer = self.model, self.trainer
        by_class, sizes = trainer.labels.argsort(stable=True), trainer.labels.bincount()
        starts = sizes.cumsum(0) - sizes

        def inputs(rows: Tensor) -> Tensor:
            images = trainer.items[rows]
            if trainer.augment:  # A batch comes in random order.
                labels = trainer.labels[rows[: math.ceil(_BLENDED_SHARE * len(rows))]]
                count, device = len(labels), labels.device
                places = starts[labels] + (torch.rand(count, device=device) * sizes[labels]).long()
                weights = torch.rand(count, 3, 3, device=device)
                images[:count] = model.fusion(
                    images[:count], trainer.items[by_class[places]], weights
                )
            return images

        training = replace(trainer.training, epochs=model.warmup_epochs)
        validate = model._validator(trainer)
        trainer.train_classifier(
            "ideme_warmup", model.embedder, self.head, inputs, training, validate=validate
        )
        self._update_features()

    def train_deformation(self, alternation: int) -> None:
        """The queries' prototype loss trains the weights and a scale. The backbone is fixed."""
        model, trainer = self.model, self.trainer
        query_loss = PrototypeLoss(model.device)

        def loss(rows: Tensor, queries: Tensor) -> Tensor:
            support = self._support(rows)
            synthetic = model(self._deformed(support)).unflatten(0, (*rows.shape, -1))
            features, labels = with_synthetic(support.features, synthetic, support.labels)
            return query_loss(features, labels, self.features[queries], self.center)

        trainer.train_episodic(
            f"ideme_deformation_{alternation}",
            [model.deformation, query_loss, model.embedder],
            model.episode,
            loss,
            rates={model.embedder: 0},
            in_eval_mode=[model.embedder],
            validate=model._validator(trainer, model._precompute_support),
        )

    def tune_embedding(self, alternation: int) -> None:
        """The base classes' cross-entropy on enlarged support sets trains the backbone."""
        model, trainer = self.model, self.trainer

        def loss(rows: Tensor, _queries: Tensor) -> Tensor:
            images, labels = trainer.items[rows.flatten()], trainer.labels[rows.flatten()]
            if trainer.augment:
                with torch.no_grad():
                    synthetic = self._deformed(self._support(rows))
            else:
                synthetic = images.repeat_interleave(model.copies, 0)
            logits = self.head(model(trainer.jittered(torch.cat([images, synthetic]))))
            return F.cross_entropy(
                logits, torch.cat([labels, labels.repeat_interleave(model.copies)])
            )

        def precompute(items: InputDataset, episodes: Episodes) -> Tensor:
            model._update_gallery(trainer)
            return model._precompute_support(items, episodes)

        trainer.train_episodic(
            f"ideme_embedding_{alternation}",
            [model.embedder, self.head],
            model.episode,
            loss,
            rates={model.embedder: _BODY_RATE},
            in_eval_mode=[model.embedder],
            validate=model._validator(trainer, precompute if trainer.augment else None),
        )
        self._update_features()

    def _update_features(self) -> None:
        self.model._update_gallery(self.trainer)
        self.model._update_center(self.trainer)
        self.features = self.trainer.items.map(self.model)
        self.gallery_features, self.center = self.model.gallery.features, self.model.center

    def _support(self, rows: Tensor) -> SupportBatch:
        labels, nothing = self.model.episode.support_labels(rows.device), torch.empty(0)
        return SupportBatch(self.trainer.items, rows, labels, self.features[rows], nothing)

    def _deformed(self, support: SupportBatch) -> Tensor:
        """As for novel classes, no partner is of the episode's classes, and so none is a query."""
        excluded = (self.trainer.labels[support.rows, None] == self.gallery_labels).any(1)
        # Validation may have moved these on.
        self.model.gallery.features, self.model.center = self.gallery_features, self.center
        return self.model._blend(*self.model._pair(support, excluded))
