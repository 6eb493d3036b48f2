"""What every embedding method offers. Its uses differ only in the classes that may be predicted."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from univfast.common.arrays import Array, on_host
from univfast.common.checks import check_choice, check_integer, check_shape
from univfast.common.labels import as_labels, check_disjoint
from univfast.estimators.affine import AffineSolver
from univfast.estimators.storage import Stored
from univfast.estimators.validation import as_rows, like
from univfast.fewshot.embedding.descriptions import Descriptions, check_classes


@dataclass(frozen=True)
class TrainingSet:
    """Features and class descriptions. The base (seen) classes come first, then the novel ones."""

    features: Tensor  # [n, D]
    labels: Tensor  # [n], rows of `vectors`
    vectors: Tensor  # [classes, d]
    vocabulary: Descriptions

    @property
    def class_counts(self) -> Tensor:
        return self.labels.bincount(minlength=len(self.vectors))

    @property
    def sample_weights(self) -> Tensor:
        """For each item, with mean 1. Classes weigh the same, or a single shot would be lost."""
        shares = 1 / self.class_counts[self.labels]
        return shares / shares.mean()

    def fit_affine(
        self,
        outputs: int,
        loss: Callable[[Tensor, slice], Tensor],
        penalty: float,
        curvature: float,
        others: Sequence[Tensor] = (),
    ) -> tuple[Tensor, Tensor]:
        """W and b, by `AffineSolver`. `penalty` is for features of total variance 1."""
        features, weights = self.features, self.sample_weights
        if (features == features[0]).all():
            raise ValueError("the items of X are all the same")
        solver = AffineSolver(features, weights, outputs, loss, curvature, whiten=True, tol=1e-4)
        return solver.solve(penalty * float(solver.variances.sum() / weights.sum()), others)


class SemanticEmbedding(Stored, BaseEstimator, ABC):
    """Maps items and class descriptions to one space, where a score is an inner product.

    Attributes:
        classes_: The base classes in sorted order, then the novel ones in the order given.
        n_base_: How many of them are base classes.
        prototypes_: Each class's embedding.
    """

    def fit(
        self,
        X: Array,
        y: Array,
        descriptions: Any,
        novel: Iterable[Any] = (),
        shots: tuple[Array, Array] | None = None,
    ) -> Self:
        """Learn from features `X [n, D]` of the base classes `y [n]`.

        Args:
            descriptions: `WordVectors`, a `DataFrame` or a dict, by class; or, for classes that are
                numbers, an array with a row for each. It may hold any number of further words.
            novel: Classes to recognise that `y` lacks.
            shots: Features and labels of a few items of novel classes.
        """
        features = as_rows("X", X).float()
        labels, novel = as_labels("y", y, len(features)), as_labels("novel", novel)
        check_disjoint(base=labels, novel=novel)
        if len(base := np.unique(labels).tolist()) < 2:
            raise ValueError(f"y must have at least two classes, got only {base[0]!r}")
        if shots is not None:
            shot_features = as_rows("shots", shots[0]).to(features)
            check_shape("the features in shots", shot_features, "n", features.shape[1])
            shot_labels = as_labels("the labels in shots", shots[1], len(shot_features))
            unlisted = ~np.isin(shot_labels, novel)
            check_classes(shot_labels, unlisted, "is in shots, but not in novel")
            features = torch.cat([features, shot_features])
            labels = np.concatenate([labels, shot_labels])
        rows = {name: row for row, name in enumerate(dict.fromkeys(base + novel.tolist()))}
        if len({isinstance(name, str) for name in rows}) > 1:
            raise TypeError(f"y has classes such as {base[0]!r}, but novel has {novel.tolist()}")

        vocabulary = Descriptions(descriptions)
        self.__dict__.pop("prototypes_", None)  # A fit that fails leaves no mixture of two models.
        self.classes_, self.n_base_ = np.array(list(rows)), len(base)
        self.columns_ = vocabulary.columns
        vectors = vocabulary.lookup(self.classes_).to(features.device)
        self.n_features_in_, self.n_dimensions_ = features.shape[1], vectors.shape[1]
        codes = torch.tensor([rows[name] for name in labels.tolist()], device=features.device)
        with torch.inference_mode(False), torch.autocast(features.device.type, enabled=False):
            self.prototypes_ = on_host(self._fit(TrainingSet(features, codes, vectors, vocabulary)))
        return self

    def transform(self, X: Array) -> Array:
        """Each item's embedding."""
        return like(X, self._embed_items(self._features(X)))

    def decision_function(self, X: Array, among: str = "all") -> Array:
        """Scores `[n, classes]` of the "base" classes, the "novel" ones or "all", in order."""
        embeddings = self._embed_items(self._features(X))
        return like(X, embeddings @ embeddings.new_tensor(self.prototypes_[self._columns(among)]).T)

    def predict(self, X: Array, among: str = "all") -> NDArray[Any]:
        """The best class: "base" is supervised, "novel" zero-shot, "all" generalised zero-shot."""
        best = on_host(self.decision_function(X, among).argmax(1))
        return self.classes_[self._columns(among)][best]

    def search(self, X: Array, vocabulary: Any, k: int = 5) -> tuple[NDArray[Any], Array]:
        """Open-set recognition: the k best names `[n, k]` in any table of descriptions, and scores.

        The search is exact, and holds one block of the table at a time.
        """
        embeddings = self._embed_items(self._features(X))
        table = Descriptions(vocabulary, self.columns_)
        if table.vectors.shape[1] != self.n_dimensions_:
            raise ValueError(
                f"the vocabulary has {table.vectors.shape[1]} dimensions, "
                f"but the model was fitted with {self.n_dimensions_}"
            )
        scores, rows = table.nearest(embeddings, check_integer("k", k, 1), self._embed_descriptions)
        if rows.shape[1] < k:
            raise ValueError(f"k is {k}, but the vocabulary has {rows.shape[1]} usable vectors")
        return table.names.to_numpy()[on_host(rows)], like(X, scores)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "prototypes_")

    @abstractmethod
    def _fit(self, train: TrainingSet) -> Tensor:
        """Set what `_embed_items` and `_embed_descriptions` need, and return the prototypes."""

    @abstractmethod
    def _embed_items(self, features: Tensor) -> Tensor:
        """The embeddings of items."""

    @abstractmethod
    def _embed_descriptions(self, vectors: Tensor) -> Tensor:
        """The embeddings of descriptions, all equally long; zero or NaN for an empty one."""

    def _features(self, X: Array) -> Tensor:
        check_is_fitted(self)
        features = as_rows("X", X, min_rows=0).float()
        check_shape("X", features, "n", self.n_features_in_)
        return features

    def _columns(self, among: str) -> slice:
        groups = {"base": slice(self.n_base_), "novel": slice(self.n_base_, None)}
        check_choice("among", among, (*groups, "all"))
        if among == "novel" and self.n_base_ == len(self.classes_):
            raise ValueError("there are no novel classes: name them in fit(..., novel=[...])")
        return groups.get(among, slice(None))
