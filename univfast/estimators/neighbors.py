"""Classification by the vote of the nearest training rows."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data
from torch import Tensor

from univfast.common.arrays import Array, as_tensor, on_host
from univfast.common.checks import check_choice, check_integer
from univfast.common.devices import choose_device
from univfast.estimators.storage import Stored
from univfast.estimators.validation import as_rows
from univfast.ops.neighbors import PreparedBank

_METRICS = ("minkowski", "euclidean", "l2", "sqeuclidean", "cosine")
_ALGORITHMS = ("auto", "ball_tree", "kd_tree", "brute")
_CHUNK_PRODUCTS = 1 << 38  # multiplications; Ctrl-C gets through between chunks
_TABLE_ELEMENTS = 1 << 20  # rows times classes, of the votes that `predict` holds at a time


class KNeighborsClassifier(MultiOutputMixin, ClassifierMixin, Stored, BaseEstimator):
    """As scikit-learn's, on the exact search of `ops.knn`.

    The training rows are copied, and prepared for searching once. Rows may be NumPy, torch or CuPy
    arrays; results are NumPy arrays. Of equally near rows, the earlier is the nearer.

    Args:
        n_neighbors: How many rows vote.
        weights: `"uniform"`, `"distance"` for the inverse distances, or a function from the
            distances [rows, n_neighbors] to as many weights.
        algorithm: Has no effect, as all of scikit-learn's find the same neighbours.
        leaf_size: Has no effect.
        p: Only 2, if the metric is `"minkowski"`.
        metric: `"minkowski"`, `"euclidean"` or `"l2"`; `"sqeuclidean"`; or `"cosine"`.
        metric_params: Only `None`.
        n_jobs: Has no effect: the search uses `torch.get_num_threads()` threads.
        device: Where to search; by default where the training rows were.

    Attributes:
        classes_: The classes, or a list of them for each column of a 2-D `y`.
        bank_: The training rows.
        labels_: [rows, columns of `y`]: their classes, as places in `classes_`.
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: str | Callable[[Array], Array] | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: str = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.device = device

    def fit(self, X: Array, y: Array) -> Self:
        """Keeps the dense rows X. `y` holds a class for each, or a column of classes per output."""
        self._check_settings()
        y = validate_data(self, y=on_host(y), multi_output=True)
        y = y.toarray() if scipy.sparse.issparse(y) else y
        outputs_2d = y.ndim == 2 and y.shape[1] > 1
        y = y if outputs_2d else column_or_1d(y, warn=True)[:, None]
        if y.dtype.kind not in "biu":  # which spares few-shot tasks a warning about many classes
            check_classification_targets(y)
        rows = self._rows(X, reset=True)
        check_consistent_length(rows, y)

        classes, labels = zip(*(np.unique(own, return_inverse=True) for own in y.T), strict=True)
        self.classes_ = list(classes) if outputs_2d else classes[0]
        self.labels_, self.outputs_2d_ = np.stack(labels, 1), outputs_2d
        self.bank_ = np.empty(rows.shape, float if rows.dtype == torch.float64 else np.float32)
        torch.from_numpy(self.bank_).copy_(rows)  # on all threads, and from any device
        self.n_samples_fit_ = len(rows)
        self.effective_metric_ = "euclidean" if self.metric == "minkowski" else self.metric
        self._prepare(self.device or rows.device)
        return self

    def kneighbors(
        self, X: Array | None = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Array | tuple[Array, Array]:
        """The distances and indices [rows, n_neighbors] of each row's nearest training rows.

        Without X, those of the training rows, where none is its own neighbour.
        """
        check_is_fitted(self)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        k = check_integer("n_neighbors", k, 1)
        if k > (available := self.n_samples_fit_ - (X is None)):
            raise ValueError(
                f"n_neighbors must be at most {available}, got {k}; "
                f"the fit had n_samples = {self.n_samples_fit_}"
            )
        if X is None:
            distances, indices = self._search(self._prepared().rows, k + 1)
            others = indices != np.arange(len(indices))[:, None]
            others[others.all(1), -1] = False  # Copies of a row may crowd it out.
            distances, indices = distances[others].reshape(-1, k), indices[others].reshape(-1, k)
        else:
            distances, indices = self._search(self._rows(X), k)
        return (distances, indices) if return_distance else indices

    def kneighbors_graph(
        self, X: Array | None = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> scipy.sparse.csr_matrix:
        """[rows, training rows], with 1 or the `"distance"` for each neighbour."""
        check_choice("mode", mode, ("connectivity", "distance"))
        distances, indices = self.kneighbors(X, n_neighbors)
        entries = distances.ravel() if mode == "distance" else np.ones(indices.size)
        starts = np.arange(0, indices.size + 1, indices.shape[1])
        shape = len(indices), self.n_samples_fit_
        return scipy.sparse.csr_matrix((entries, indices.ravel(), starts), shape=shape)

    def predict(self, X: Array | None) -> Array:
        """Each row's class; a tied vote goes to the first. `None` leaves each training row out."""
        columns = []
        for classes, labels, weights in self._ballots(X):
            step = max(1, _TABLE_ELEMENTS // len(classes))
            chunks = (slice(first, first + step) for first in range(0, len(labels), step))
            winners = [_votes(labels[some], weights[some], classes).argmax(1) for some in chunks]
            columns.append(classes[np.concatenate(winners)])
        return np.stack(columns, 1) if self.outputs_2d_ else columns[0]

    def predict_proba(self, X: Array | None) -> Array | list[Array]:
        """The classes' shares of the vote [rows, classes], or a list with those of each output."""
        shares = [
            _votes(labels, weights / weights.sum(1, keepdims=True), classes)
            for classes, labels, weights in self._ballots(X)
        ]
        return shares if self.outputs_2d_ else shares[0]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_bank"}

    def _check_settings(self) -> None:
        check_integer("n_neighbors", self.n_neighbors, 1)
        if not (self.weights is None or callable(self.weights)):
            check_choice("weights", self.weights, ("uniform", "distance"))
        check_choice("algorithm", self.algorithm, _ALGORITHMS)
        if check_choice("metric", self.metric, _METRICS) == "minkowski" and self.p != 2:
            raise ValueError(f"p must be 2, got {self.p!r}")
        if self.metric_params:
            raise ValueError(f"metric_params must be None, got {self.metric_params!r}")

    def _rows(self, X: Array, reset: bool = False) -> Tensor:
        rows = as_rows("X", X)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return rows

    def _prepare(self, device: str | torch.device) -> PreparedBank:
        rows = as_tensor("bank_", self.bank_).to(choose_device(device))
        self._bank = PreparedBank(rows, "cosine" if self.effective_metric_ == "cosine" else "l2")
        return self._bank

    def _prepared(self) -> PreparedBank:
        """Files and pickles hold the rows alone, as the rest suits only one kind of processor."""
        return self._bank if hasattr(self, "_bank") else self._prepare(self.device or "cpu")

    def _search(self, rows: Tensor, k: int) -> tuple[Array, Array]:
        bank = self._prepared()
        chunks = rows.split(max(1, _CHUNK_PRODUCTS // bank.rows.numel()))
        found = [bank.search(chunk.to(bank.rows), k) for chunk in chunks]
        nearness, indices = (torch.cat(parts).cpu().numpy() for parts in zip(*found, strict=True))
        if not np.isfinite(nearness).all():
            raise ValueError(f"X spans too wide a range to square in {self.bank_.dtype}; scale it")
        if self.effective_metric_ == "cosine":
            return np.clip(1 - nearness, 0, 2), indices
        return nearness if self.effective_metric_ == "sqeuclidean" else np.sqrt(nearness), indices

    def _ballots(self, X: Array | None) -> Iterator[tuple[Array, Array, Array]]:
        """For each output: its classes, and the neighbours' labels and weights."""
        distances, indices = self.kneighbors(X)
        weights = self._weights(distances.astype(float))
        for output, classes in enumerate(self.classes_ if self.outputs_2d_ else [self.classes_]):
            yield classes, self.labels_[indices, output], weights

    def _weights(self, distances: Array) -> Array:
        self._check_settings()
        if self.weights == "distance":  # Rows at distance 0 leave the others no say.
            exact = distances == 0
            return np.divide(1, distances, out=exact.astype(float), where=~exact[:, :1])
        if not callable(self.weights):
            return np.ones_like(distances)
        weights = np.asarray(self.weights(distances), float)
        if weights.shape != distances.shape:
            raise ValueError(f"weights must give the shape {distances.shape}, got {weights.shape}")
        if not (np.isfinite(weights).all() and weights.any(1).all()):
            raise ValueError("weights must give finite values, and for no row only zeros")
        return weights


def _votes(labels: Array, weights: Array, classes: Array) -> Array:
    """Sums the weights [rows, k] by their labels, into [rows, classes]."""
    cells = labels + len(classes) * np.arange(len(labels))[:, None]
    return np.bincount(cells.ravel(), weights.ravel(), len(labels) * len(classes)).reshape(
        len(labels), -1
    )
