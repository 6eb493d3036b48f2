"""After "Learning Multimodal Latent Attributes" (Fu, Hospedales, Xiang and Gong, 2014)."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.common.arrays import Array, on_host
from univfast.common.checks import check_integer, check_positive, check_values
from univfast.estimators.validation import like, seed_from
from univfast.fewshot.embedding.attributes import (
    attribute_threshold,
    binarise,
    discriminative_attributes,
)
from univfast.fewshot.embedding.descriptions import check_classes
from univfast.fewshot.embedding.interface import SemanticEmbedding, TrainingSet
from univfast.fewshot.embedding.topics import fit_topics, infer_mixtures
from univfast.ops import knn


class LatentAttributes(SemanticEmbedding):
    """A topic model of counts, or of any features that are not negative.

    In training, an attribute's topic is forbidden to the classes that lack the attribute (NaN
    leaves it allowed), a class's topics to all other classes, and the free topics to none. An
    item's embedding is the square root of its mixture of all topics, less the base items' mean,
    scaled to length 1.

    The prototype of a class with items is their mean. One without items has only its attributes,
    until `adapt` fills in the rest.

    Args:
        modalities: How many columns of X each has, in order. One that an item lacks is zeros.
        class_topics: For each base class.
        length: The total count to which each modality of each item is scaled.
        rounds: Of EM.
    """

    def __init__(
        self,
        modalities: Sequence[int] | None = None,
        class_topics: int = 1,
        free_topics: int = 10,
        length: float = 1000.0,
        rounds: int = 20,
        random_state: Any = 0,
    ) -> None:
        self.modalities, self.class_topics, self.free_topics = modalities, class_topics, free_topics
        self.length, self.rounds, self.random_state = length, rounds, random_state

    def mixtures(self, X: Array) -> Array:
        """Each item's shares of the topics: those of `attributes_`, of classes, then free ones."""
        return like(X, self._mixtures(self._features(X)))

    def adapt(self, X: Array, neighbors: int = 10) -> Self:
        """A copy that has learned from `X`, unlabelled items of the novel classes.

        The prototype of each class without items becomes the mean of the `neighbors` items that
        are nearest to it in the attributes' topics.
        """
        embeddings = self._embed_items(self._features(X))
        neighbors = check_integer("neighbors", neighbors, 1, len(embeddings))
        signatures = embeddings.new_tensor(self.described_)
        _, rows = knn(signatures, F.normalize(embeddings[:, : signatures.shape[1]]), neighbors)
        adapted = copy.deepcopy(self)
        adapted.prototypes_[self.unseen_] = on_host(F.normalize(embeddings[rows].mean(1)))
        return adapted

    def _fit(self, train: TrainingSet) -> Tensor:
        per_class = check_integer("class_topics", self.class_topics, 0)
        free = check_integer("free_topics", self.free_topics, 0)
        rounds, seed = check_integer("rounds", self.rounds, 1), seed_from(self.random_state)
        self.length_, self.widths_ = check_positive("length", self.length), self._widths()
        self.threshold_ = attribute_threshold(train.vocabulary)
        base = train.vectors[: self.n_base_]
        self.attributes_ = on_host(discriminative_attributes(base, self.threshold_))

        has, lacks = binarise(base[:, self.attributes_], self.threshold_)
        self.priors_ = on_host(has.sum(0) / (has + lacks).sum(0))
        signatures, unseen = self._signatures(train.vectors), train.class_counts == 0
        invalid = unseen & ~signatures.any(1)
        check_classes(self.classes_, invalid, "has no known attribute that can be learned")
        self.unseen_, self.described_ = on_host(unseen), on_host(signatures[unseen])

        class_topics = torch.eye(len(base), device=base.device).repeat_interleave(per_class, 1)
        allowed = torch.cat(
            [1 - lacks, class_topics, class_topics.new_ones(len(base), free)], 1
        ).bool()
        invalid = ~allowed.any(1)
        check_classes(self.classes_[: len(base)], invalid, "has no attribute, and no other topic")
        of_base = train.labels < len(base)
        counts, masks = self._counts(train.features)[of_base], allowed[train.labels[of_base]]
        self.topics_ = on_host(fit_topics(counts, masks, self.widths_, rounds, seed))

        roots = self._mixtures(train.features).sqrt()
        self.centre_ = on_host(centre := roots[of_base].mean(0))
        sums = roots.new_zeros(len(unseen), roots.shape[1])
        sums.index_add_(0, train.labels, F.normalize(roots - centre))
        return torch.where(
            unseen[:, None], self._embed_descriptions(train.vectors), F.normalize(sums)
        )

    def _mixtures(self, features: Tensor) -> Tensor:
        topics = features.new_tensor(self.topics_)
        allowed = features.new_ones(1, dtype=torch.bool).expand(len(features), len(topics))
        return infer_mixtures(self._counts(features), allowed, topics)

    def _embed_items(self, features: Tensor) -> Tensor:
        return F.normalize(self._mixtures(features).sqrt() - features.new_tensor(self.centre_))

    def _embed_descriptions(self, vectors: Tensor) -> Tensor:
        return F.pad(self._signatures(vectors), (0, len(self.topics_) - len(self.attributes_)))

    def _signatures(self, vectors: Tensor) -> Tensor:
        has, lacks = binarise(vectors[:, self.attributes_], self.threshold_)
        return F.normalize(has - (has + lacks) * vectors.new_tensor(self.priors_))

    def _counts(self, features: Tensor) -> Tensor:
        check_values("X", features, 0)
        parts = [F.normalize(part, p=1) for part in features.split(self.widths_, 1)]
        return self.length_ * torch.cat(parts, 1)

    def _widths(self) -> list[int]:
        given = [self.n_features_in_] if self.modalities is None else self.modalities
        widths = [check_integer("a width in modalities", width, 1) for width in given]
        if sum(widths) != self.n_features_in_:
            raise ValueError(
                f"modalities must add up to the {self.n_features_in_} columns of X, got {widths}"
            )
        return widths
