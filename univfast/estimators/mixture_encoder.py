"""Turns each set of local descriptors into one row: a Fisher vector or a super-coding."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from univfast import ops
from univfast.common.arrays import Array
from univfast.common.checks import check_choice, check_integer, check_number, check_positive
from univfast.common.devices import choose_device
from univfast.estimators.mixture import GaussianMixture
from univfast.estimators.storage import Stored
from univfast.estimators.validation import as_rows, like, seed_from
from univfast.ops.clustering.em import mean_variance

_BATCH_ELEMENTS = 1 << 22  # of the padded descriptors and their codes


class MixtureEncoder(TransformerMixin, Stored, BaseEstimator):
    """Fits a mixture to descriptors, then encodes each set of them as a row of 2 K D values.

    X is a sequence of [N, D] arrays, where N may vary and be 0, or one [sets, N, D] array.

    Args:
        n_components: The number of Gaussians.
        encoding: `"fisher"` for `ops.fisher_vector`, or `"super"` for `ops.super_coding`.
        normalize: As in those ops.
        relevance: As in `ops.super_coding`.
        max_descriptors: The mixture is fitted to a random sample of at most this many.
        max_iter: EM stops here without a warning: the mixture only has to cover the descriptors.
        variance_floor: Added to every variance, as a share of the descriptors' mean variance.
        random_state: Decides the sample and the start of EM.
        device: Where to work; by default where the descriptors are.

    Attributes:
        mixture_: The fitted `GaussianMixture`.
    """

    def __init__(
        self,
        n_components: int = 32,
        encoding: str = "fisher",
        *,
        normalize: bool = True,
        relevance: float = 16.0,
        max_descriptors: int = 256_000,
        max_iter: int = 50,
        variance_floor: float = 1e-4,
        random_state: Any = None,
        device: str | torch.device | None = None,
    ) -> None:
        self.n_components = n_components
        self.encoding = encoding
        self.normalize = normalize
        self.relevance = relevance
        self.max_descriptors = max_descriptors
        self.max_iter = max_iter
        self.variance_floor = variance_floor
        self.random_state = random_state
        self.device = device

    def fit(self, X: Sequence[Array] | Array, y: Array | None = None) -> Self:
        """Fits the mixture."""
        self._op()
        count = check_integer("n_components", self.n_components, 1)
        limit = check_integer("max_descriptors", self.max_descriptors, count)
        floor = check_positive("variance_floor", self.variance_floor)
        seed = seed_from(self.random_state)
        sample = _sample(_as_sets(X), limit, seed)
        if len(sample) < count:
            raise ValueError(f"n_components={count} needs as many descriptors, got {len(sample)}")

        mixture = GaussianMixture(
            count, self.max_iter, reg_covar=floor * mean_variance(sample), random_state=seed
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "GaussianMixture did not", ConvergenceWarning)
            self.mixture_ = mixture.fit(sample.to(choose_device(self.device or sample.device)))
        self.n_features_in_ = sample.shape[1]
        return self

    def transform(self, X: Sequence[Array] | Array) -> Array:
        """One row per set, in the kind of array that the first set is. An empty set gives zeros."""
        check_is_fitted(self)
        encode, sets = self._op(), _as_sets(X, self.n_features_in_)
        device = choose_device(self.device or sets[0].device)
        fitted = self.mixture_.weights_, self.mixture_.means_, self.mixture_.covariances_
        mixture = [torch.tensor(part, device=device) for part in fitted]
        codes = sets[0].new_empty((len(sets), 2 * self.mixture_.means_.size))
        for batch in _batches(sets, codes.shape[1]):
            padded = pad_sequence([sets[i] for i in batch], batch_first=True).to(device)
            lengths = torch.tensor([len(sets[i]) for i in batch], device=device)
            codes[batch] = encode(padded, *mixture, lengths).to(codes.device)
        return like(next(iter(X)), codes)

    def get_feature_names_out(self, input_features: Array | None = None) -> Array:
        """Names such as `mean_3_17`, for component 3 and dimension 17."""
        check_is_fitted(self)
        cells = list(np.ndindex(self.mixture_.means_.shape))
        names = [f"{part}_{k}_{d}" for part in ("mean", "variance") for k, d in cells]
        return np.array(names, dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _op(self) -> Callable[..., Tensor]:
        if check_choice("encoding", self.encoding, ("fisher", "super")) == "fisher":
            return functools.partial(ops.fisher_vector, normalize=self.normalize)
        relevance = check_number("relevance", self.relevance, 0)
        return functools.partial(ops.super_coding, normalize=self.normalize, relevance=relevance)


def _as_sets(X: Sequence[Array], dim: int | None = None) -> list[Tensor]:
    """The sets in one type, on the first one's device."""
    if not hasattr(X, "__len__"):
        raise TypeError(f"X must be a sequence of descriptor sets, got {type(X).__name__}")
    if len(X) == 0:
        raise ValueError("X must hold at least one set of descriptors, got none")
    sets = []
    for i, descriptors in enumerate(X):
        if np.ndim(descriptors) != 2:
            raise ValueError(
                f"X must be a sequence of [N, D] descriptor sets, but X[{i}] has shape "
                f"{list(np.shape(descriptors))}; for a single set, pass [descriptors]"
            )
        sets.append(as_rows(f"X[{i}]", descriptors, min_rows=0))
        dim = dim or sets[0].shape[1]
        if sets[i].shape[1] != dim:
            raise ValueError(f"X[{i}] has {sets[i].shape[1]} features, expected {dim}")
    # An empty set is often a bare np.empty((0, D)), whose float64 means nothing.
    dtypes = {one.dtype for one in sets if len(one)} or {sets[0].dtype}
    return [one.to(sets[0].device, functools.reduce(torch.promote_types, dtypes)) for one in sets]


def _sample(sets: list[Tensor], limit: int, seed: int) -> Tensor:
    starts = np.cumsum([0, *map(len, sets)])
    if starts[-1] <= limit:
        return torch.cat(sets)
    chosen = np.sort(np.random.default_rng(seed).choice(starts[-1], limit, replace=False))
    by_set = np.split(chosen, np.searchsorted(chosen, starts[1:-1]))
    return torch.cat([sets[i][rows - starts[i]] for i, rows in enumerate(by_set)])


def _batches(sets: list[Tensor], code_size: int) -> Iterator[list[int]]:
    """Groups the sets' indices by length, so that little is padding."""
    order = sorted(range(len(sets)), key=lambda i: -len(sets[i]))
    start = 0
    while start < len(order):
        size = max(1, _BATCH_ELEMENTS // (sets[order[start]].numel() + code_size))
        yield order[start : start + size]
        start += size
