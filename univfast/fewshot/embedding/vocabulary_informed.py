"""Regression onto word vectors that keeps its distance from rival words.

After "Semi-supervised Vocabulary-informed Learning" (Fu and Sigal, 2016) and "Vocabulary-informed
Zero-shot and Open-set Learning" (Fu et al., 2019).
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from univfast.common.arrays import on_host
from univfast.common.checks import check_integer, check_number, check_positive
from univfast.fewshot.embedding.descriptions import check_classes
from univfast.fewshot.embedding.interface import SemanticEmbedding, TrainingSet
from univfast.fewshot.embedding.weibull import weibull_median
from univfast.ops import knn

_DUPLICATE_DISTANCE = 1e-8  # Unit vectors within this squared distance are one word.
_MARGIN_NEIGHBOURS, _MARGIN_SCALE = 49, 0.3


class SSVoc(SemanticEmbedding):
    """Learns g(x) = x W + b, and scores a class by the cosine of g(x) to its word vector u.

    Word vectors are centred on those of the base classes and scaled to length sqrt(d). With D
    their squared distance from g(x), an item of class z costs `alpha L + (1 - alpha) M`:

        L = sum_j max(0, |g(x)_j - u_zj| - epsilon)^2
        M = sum_a max(0, margin d + D_z / 2 - D_a / 2)^2 / 2d

    The paper's M lacks the 1 / d, without which its weight against L grows with d. Its margin of
    0.07 suits that weight: here so few items would violate it that M would hardly act.

    Args:
        rivals: The a are this many of the nearest other classes, and as many other words.
        penalty: On |W|^2, for features scaled to a total variance of 1.
        warp_penalty: If given, the vectors become u V, and each item also costs this much times
            |V - I|^2.
    """

    def __init__(
        self,
        alpha: float = 0.6,
        margin: float = 0.3,
        epsilon: float = 0.1,
        rivals: int = 5,
        penalty: float = 0.6,
        warp_penalty: float | None = None,
    ) -> None:
        self.alpha, self.margin, self.epsilon = alpha, margin, epsilon
        self.rivals, self.penalty, self.warp_penalty = rivals, penalty, warp_penalty

    def _fit(self, train: TrainingSet) -> Tensor:
        check_positive("alpha", self.alpha, 1)
        check_positive("penalty", self.penalty)
        check_number("margin", self.margin, 0)
        check_number("epsilon", self.epsilon, 0)
        if self.warp_penalty is not None:
            check_positive("warp_penalty", self.warp_penalty)
        lengths = train.vectors.norm(dim=1)
        invalid = ~(lengths.isfinite() & (lengths > 0))
        check_classes(self.classes_, invalid, "has a vector that is zero or not finite")
        self.centre_ = on_host(F.normalize(train.vectors[: self.n_base_]).mean(0))
        invalid = self._directions(train.vectors).norm(dim=1) == 0
        check_classes(self.classes_, invalid, "has the same vector as every base class")
        rivals = self._rivals(train, check_integer("rivals", self.rivals, 0))
        self._solve(train, rivals, self._tolerances(train, rivals))
        return self._embed_descriptions(train.vectors)

    def _tolerances(self, train: TrainingSet, rivals: Tensor) -> Tensor:
        return train.vectors.new_full([len(train.vectors)], self.epsilon)

    def _solve(self, train: TrainingSet, rivals: Tensor, tolerances: Tensor) -> None:
        dim = train.vectors.shape[1]
        targets, rivals = math.sqrt(dim) * self._directions(train.vectors), math.sqrt(dim) * rivals
        present = rivals.any(2) / (2 * dim)
        differences = rivals - targets[:, None]
        # V - I, in units that give it about the curvature of W.
        step = (len(train.labels) * ((self.warp_penalty or 0) + 1)) ** -0.5
        scaled_warp = targets.new_zeros(dim, dim, requires_grad=True)

        def loss(outputs: Tensor, rows: slice) -> Tensor:
            labels = train.labels[rows]
            prototypes, queries, offsets, warp_term = targets[labels], outputs, 0, 0
            if self.warp_penalty is not None:
                change = step * scaled_warp
                classes, inverse = labels.unique(return_inverse=True)
                warped, others = (u[classes] + u[classes] @ change for u in (targets, rivals))
                prototypes, queries = warped[inverse], outputs + outputs @ change.T
                offsets = (warped.square().sum(1, True) - others.square().sum(2))[inverse] / 2
                warp_term = self.warp_penalty * change.square().sum()
            excess = (outputs - prototypes).abs() - tolerances[labels, None]
            data_term = excess.relu().square().sum(1)
            # (D_z - D_a) / 2 = g . (u_a - u_z) + (|u_z|^2 - |u_a|^2) / 2
            rival_gaps = (queries[:, None] @ differences[labels].mT)[:, 0] + offsets
            violations = (self.margin * dim + rival_gaps).relu()
            margin_term = (violations.square() * present[labels]).sum(1)
            return self.alpha * data_term + (1 - self.alpha) * margin_term + warp_term

        others = [] if self.warp_penalty is None else [scaled_warp]
        fitted = train.fit_affine(dim, loss, self.penalty, self.alpha, others)
        self.coef_, self.intercept_ = map(on_host, fitted)
        self.tolerances_ = on_host(tolerances)
        self.warp_ = (
            on_host(torch.eye(dim).to(scaled_warp) + step * scaled_warp) if others else None
        )

    def _outputs(self, features: Tensor) -> Tensor:
        return features @ features.new_tensor(self.coef_) + features.new_tensor(self.intercept_)

    def _warped(self, vectors: Tensor) -> Tensor:
        return vectors if self.warp_ is None else vectors @ vectors.new_tensor(self.warp_)

    def _embed_items(self, features: Tensor) -> Tensor:
        return F.normalize(self._outputs(features))

    def _embed_descriptions(self, vectors: Tensor) -> Tensor:
        directions = self._directions(vectors)
        return directions if self.warp_ is None else F.normalize(self._warped(directions))

    def _directions(self, vectors: Tensor) -> Tensor:
        """Centred, or the direction that all words share would favour the blandest class."""
        sizes = vectors.norm(dim=-1, keepdim=True)
        offsets = torch.addcmul(vectors, sizes, vectors.new_tensor(self.centre_), value=-1)
        lengths = offsets.norm(dim=-1, keepdim=True)
        return offsets.mul_(
            torch.where(lengths > math.sqrt(_DUPLICATE_DISTANCE) * sizes, 1 / lengths, 0)
        )

    def _nearest_words(
        self, train: TrainingSet, count: int, directions: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The directions `[classes, count or fewer, d]` of the words nearest to each class."""
        _, rows = train.vocabulary.nearest(self._directions(train.vectors), count, directions)
        return self._directions(train.vectors.new_tensor(train.vocabulary.vectors[on_host(rows)]))

    def _rivals(self, train: TrainingSet, count: int) -> Tensor:
        """The directions `[classes, rivals, d]` of other classes and words; zero for none."""
        classes = self._directions(train.vectors)
        distances, rows = knn(classes, classes, min(count + 1, len(classes)))
        others = classes[rows[:, 1:]] * (distances[:, 1:, None] > _DUPLICATE_DISTANCE)

        def without_classes(vectors: Tensor) -> Tensor:
            words = self._directions(vectors)
            return words.mul_(knn(words, classes, 1)[0] > _DUPLICATE_DISTANCE)

        return torch.cat([others, self._nearest_words(train, count, without_classes)], 1)


class WMMVoc(SSVoc):
    """`SSVoc` with a tolerance for each class, which is wider where its word is more isolated.

    A class's radius r is the median of a Weibull fit to 0.3 times the distances from its vector to
    the 49 nearest words. Its tolerance is `epsilon (r / mean r)^3`.

    Args:
        coverage: Adds to r the Weibull median of the distances at which `SSVoc` puts the class's
            own items. This takes a second fit.
    """

    def __init__(
        self,
        alpha: float = 0.6,
        margin: float = 0.3,
        epsilon: float = 0.1,
        rivals: int = 5,
        penalty: float = 0.6,
        warp_penalty: float | None = None,
        coverage: bool = False,
    ) -> None:
        super().__init__(alpha, margin, epsilon, rivals, penalty, warp_penalty)
        self.coverage = coverage

    def _tolerances(self, train: TrainingSet, rivals: Tensor) -> Tensor:
        classes = self._directions(train.vectors)
        words = self._nearest_words(train, _MARGIN_NEIGHBOURS + 1, self._directions)
        squares = (words - classes[:, None]).square().sum(2)
        counted = squares > _DUPLICATE_DISTANCE
        counted &= counted.cumsum(1) <= _MARGIN_NEIGHBOURS
        radii = weibull_median(_MARGIN_SCALE * (squares * counted * classes.shape[1]).sqrt())
        if self.coverage:
            self._solve(train, rivals, super()._tolerances(train, rivals))
            targets = math.sqrt(classes.shape[1]) * self._warped(classes)
            residuals = self._outputs(train.features) - targets[train.labels]
            by_class = residuals.norm(dim=1)[train.labels.argsort()].split(
                train.class_counts.tolist()
            )
            radii += weibull_median(nn.utils.rnn.pad_sequence(list(by_class), batch_first=True))
        return self.epsilon * (radii / radii[train.labels].mean()).nan_to_num(1) ** 3
