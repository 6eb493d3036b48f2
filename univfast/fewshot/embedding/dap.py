"""Direct attribute prediction (Lampert, Nickisch and Harmeling, 2009)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.common.arrays import on_host
from univfast.estimators.affine import AffineSolver
from univfast.estimators.settings import check_positive
from univfast.fewshot.embedding.attributes import answers, attribute_threshold, telling_attributes
from univfast.fewshot.embedding.descriptions import refuse_classes
from univfast.fewshot.embedding.interface import Lesson, SemanticEmbedding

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

    def _learn(self, lesson: Lesson) -> Tensor:
        penalty = 0.5 / check_positive("C", self.C)
        self.threshold_ = attribute_threshold(lesson.vocabulary)
        trained = lesson.sizes > 0
        self.attributes_ = on_host(telling_attributes(lesson.vectors[trained], self.threshold_))
        has, lacks = self._answers(lesson.vectors)
        known = has + lacks
        refuse_classes(self.classes_, ~known.any(1), "has no known attribute that can be learned")

        def loss(logits: Tensor, rows: slice) -> Tensor:
            own = lesson.labels[rows]
            losses = F.binary_cross_entropy_with_logits(logits, has[own], reduction="none")
            return (losses * known[own]).sum(1)

        solver = AffineSolver(
            lesson.features, lesson.weights, has.shape[1], loss, _CURVATURE, whiten=True
        )
        self.coef_, self.intercept_ = map(on_host, solver.solve(penalty * lesson.variance))
        self.priors_ = on_host(has[trained].sum(0) / known[trained].sum(0))
        return self._as_points(lesson.vectors)

    def _embed(self, features: Tensor) -> Tensor:
        coef, intercept, priors = map(
            features.new_tensor, (self.coef_, self.intercept_, self.priors_)
        )
        logits = torch.addmm(intercept, features, coef)
        posteriors = F.logsigmoid(torch.cat([logits, -logits], 1)).clamp(min=_LOG_CLIP)
        return F.pad(posteriors - torch.cat([priors, 1 - priors]).log(), (0, 1))

    def _as_points(self, vectors: Tensor) -> Tensor:
        given = torch.cat(self._answers(vectors), 1)
        # A last coordinate, which is 0 for items, makes up the length that unknown answers lack.
        return torch.cat([given, (len(self.attributes_) - given.sum(1, True)).sqrt()], 1)

    def _answers(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        return answers(vectors[:, self.attributes_], self.threshold_)
