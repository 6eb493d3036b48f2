"""Direct attribute prediction (Lampert, Nickisch and Harmeling, 2009)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.common.arrays import on_host
from univfast.common.checks import check_positive
from univfast.fewshot.embedding.attributes import (
    attribute_threshold,
    binarise,
    discriminative_attributes,
)
from univfast.fewshot.embedding.descriptions import check_classes
from univfast.fewshot.embedding.interface import SemanticEmbedding, TrainingSet

_LOG_CLIP = math.log(1e-6)
_CURVATURE = 1 / 32  # Half of p (1 - p), at a p of about 0.93.


class DAP(SemanticEmbedding):
    """A logistic regression for each attribute. A class z with attributes a^z scores

        sum_m log p(a_m = a^z_m | x) - log p(a_m = a^z_m)

    where the prior is the attribute's mean over the classes trained on. An attribute that is
    unknown (NaN) for a class is left out of that class's sum, and is not learned from its items.

    Args:
        C: As in scikit-learn's `LogisticRegression`, on features scaled to a total variance of 1.
    """

    def __init__(self, C: float = 10.0) -> None:
        self.C = C

    def _fit(self, train: TrainingSet) -> Tensor:
        penalty = 0.5 / check_positive("C", self.C)
        self.threshold_ = attribute_threshold(train.vocabulary)
        seen = train.class_counts > 0
        self.attributes_ = on_host(discriminative_attributes(train.vectors[seen], self.threshold_))
        has, lacks = self._binarise(train.vectors)
        known = has + lacks
        check_classes(self.classes_, ~known.any(1), "has no known attribute that can be learned")

        def loss(logits: Tensor, rows: slice) -> Tensor:
            labels = train.labels[rows]
            losses = F.binary_cross_entropy_with_logits(logits, has[labels], reduction="none")
            return (losses * known[labels]).sum(1)

        fitted = train.fit_affine(has.shape[1], loss, penalty, _CURVATURE)
        self.coef_, self.intercept_ = map(on_host, fitted)
        self.priors_ = on_host(has[seen].sum(0) / known[seen].sum(0))
        return self._embed_descriptions(train.vectors)

    def _embed_items(self, features: Tensor) -> Tensor:
        coef, intercept, priors = map(
            features.new_tensor, (self.coef_, self.intercept_, self.priors_)
        )
        logits = torch.addmm(intercept, features, coef)
        posteriors = F.logsigmoid(torch.cat([logits, -logits], 1)).clamp(min=_LOG_CLIP)
        return F.pad(posteriors - torch.cat([priors, 1 - priors]).log(), (0, 1))

    def _embed_descriptions(self, vectors: Tensor) -> Tensor:
        signatures = torch.cat(self._binarise(vectors), 1)
        # A last coordinate, which is 0 for items, makes up the length that unknown attributes lack.
        return torch.cat([signatures, (len(self.attributes_) - signatures.sum(1, True)).sqrt()], 1)

    def _binarise(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        return binarise(vectors[:, self.attributes_], self.threshold_)
