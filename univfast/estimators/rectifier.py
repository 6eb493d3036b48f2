"""Corrects experts' predictions by the true labels of similar predictions that they made before."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from univfast import ops
from univfast.common.arrays import Array, as_tensor, on_host
from univfast.common.checks import check_integer, check_number
from univfast.estimators._predictions import as_columns, as_predictions
from univfast.estimators.storage import Stored
from univfast.estimators.validation import like
from univfast.nn.rectifier import AdaptiveRectification, keys_of
from univfast.ops.reference.neighbors import vote_weights

_CHUNK_ROWS = 8192


class Explanation(NamedTuple):
    """How Q predictions were rectified, in NumPy arrays. Bank items come nearest first.

    `rectified` is `(1 - alpha) * fused`, plus each item's share in the column of its label.

    Attributes:
        fused: [Q, C], before.
        rectified: [Q, C], after.
        settings: [Q, 3]: k, alpha and bandwidth.
        items: [Q, K], rows of what `fit` was given.
        labels: [Q, K], of those items.
        shares: [Q, K], which sum to alpha.
    """

    fused: Array
    rectified: Array
    settings: Array
    items: Array
    labels: Array
    shares: Array


class Rectifier(ClassifierMixin, Stored, BaseEstimator):
    """Blends the experts' fused probabilities with a vote of the nearest items in a bank.

    The bank is what `fit` gets: probabilities [n, C] or [n, experts, C] on images that the experts
    were not trained on, with their labels. Every setting of `ops.rectify` in the grid is scored on
    each bank item by Brier loss, with that item left out.

    Args:
        adaptive: Whether each prediction takes the setting with the least loss on its nearest
            bank items. Otherwise all take the one with the least loss on the whole bank.
        weights: The experts' shares, such as `WeightedFusion.weights_`. By default equal.
        ks: The grid's numbers of neighbours.
        alphas: Its shares for the vote. Of settings that tie, the smallest alpha wins.
        bandwidths: Its temperatures, as shares of the k-th squared distance.
        n_judges: How many bank items choose an adaptive setting.

    Attributes:
        settings_: The grid, as rows of (k, alpha, bandwidth).
        losses_: [n, settings].
        k_: Of the best setting on the whole bank.
        alpha_: Of that setting.
        bandwidth_: Of that setting.
    """

    def __init__(
        self,
        adaptive: bool = True,
        *,
        weights: Any = None,
        ks: Sequence[int] = (5, 10, 20, 50),
        alphas: Sequence[float] = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1),
        bandwidths: Sequence[float] = (0.1, 0.3, 1),
        n_judges: int = 50,
    ) -> None:
        self.adaptive = adaptive
        self.weights = weights
        self.ks = ks
        self.alphas = alphas
        self.bandwidths = bandwidths
        self.n_judges = n_judges

    def fit(self, P: Array, y: Array) -> Self:
        """Makes these predictions the bank. It stays on their device."""
        check_integer("n_judges", self.n_judges, 1)
        ks = _axis("ks", self.ks, check_integer, 1)
        alphas = _axis("alphas", self.alphas, check_number, 0, 1)
        bandwidths = _axis("bandwidths", self.bandwidths, check_number, 0)
        bank = as_predictions(P, True)
        classes, labels = as_columns(y, bank)
        weights = bank.new_tensor(_shares(self.weights, bank.shape[1]))
        votes = bank.new_tensor(list(itertools.product(ks, bandwidths)))
        blends = bank.new_tensor(alphas)

        keys, reach = keys_of(bank), min(ks[-1], len(bank) - 1)
        chunks = []
        for rows in torch.arange(len(bank), device=bank.device).split(_CHUNK_ROWS):
            distances, indices = _nearest_others(keys, rows, reach)
            fused = (weights[:, None] * bank[rows]).sum(1)
            chunks.append(_losses(fused, labels[rows], distances, labels[indices], votes, blends))
        losses = torch.cat(chunks)

        self.classes_, self.weights_ = classes, weights.numpy(force=True)
        self.bank_keys_, self.bank_labels_, self.losses_ = map(_kept, (keys, labels, losses))
        self.settings_ = np.array([(k, a, b) for a in alphas for k in ks for b in bandwidths])
        k, self.alpha_, self.bandwidth_ = self.settings_[int(losses.mean(0).argmin())].tolist()
        self.k_ = int(k)
        return self

    def predict_proba(self, P: Array) -> Array:
        """The rectified probabilities [n, C], in the kind of array that P is."""
        queries, layer = self._prepare(P)
        return like(P, torch.cat([layer(some) for some in queries.split(_CHUNK_ROWS)]))

    def predict(self, P: Array) -> Array:
        """The most probable class of each prediction, once rectified."""
        columns = on_host(self.predict_proba(P).argmax(1))
        return self.classes_[columns]

    def explain(self, P: Array) -> Explanation:
        """Which bank items moved each prediction, and by how much."""
        queries, layer = self._prepare(P)
        found = layer.look_up(queries)
        k, alpha, bandwidth = found.settings.split(1, 1)
        labels = self.classes_[on_host(layer.bank_labels[found.indices])]
        shares = alpha * vote_weights(found.distances, k, bandwidth)
        parts = found.fused, layer.vote(found), found.settings, found.indices, labels, shares
        return Explanation(*map(on_host, parts))

    def as_layer(self) -> AdaptiveRectification:
        """A torch layer that computes `predict_proba`, with its own copy of the bank."""
        check_is_fitted(self)
        return copy.deepcopy(self._layer())

    def _layer(self) -> AdaptiveRectification:
        keys = as_tensor("bank_keys_", self.bank_keys_)
        best = [(self.k_, self.alpha_, self.bandwidth_)]
        return AdaptiveRectification(
            keys,
            as_tensor("bank_labels_", self.bank_labels_),
            keys.new_tensor(self.weights_),
            keys.new_tensor(self.settings_ if self.adaptive else best),
            as_tensor("losses_", self.losses_) if self.adaptive else None,
            self.n_judges,
        )

    def _prepare(self, P: Array) -> tuple[Tensor, AdaptiveRectification]:
        check_is_fitted(self)
        queries = as_predictions(P, True, (len(self.weights_), len(self.classes_)))
        return queries, self._layer().to(queries.device)


def _axis(name: str, values: Any, check: Any, *limits: float) -> list[Any]:
    if np.ndim(values) != 1 or len(values) == 0:
        raise ValueError(f"{name} must be a sequence of at least one value, got {values!r}")
    return sorted({check(f"each of {name}", value, *limits) for value in values})


def _shares(weights: Any, experts: int) -> Array:
    shares = np.ones(experts) if weights is None else np.asarray(on_host(weights), np.float64)
    if shares.shape != (experts,) or not (shares.min() >= 0 and 0 < shares.sum() < np.inf):
        raise ValueError(
            f"weights must be {experts} numbers, one for each expert, none negative and not all "
            f"zero, got {weights!r}"
        )
    return shares / shares.sum()


def _kept(tensor: Tensor) -> Array:
    return tensor.numpy() if tensor.is_cpu else tensor


def _nearest_others(keys: Tensor, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Among duplicates an item need not be its own nearest, so it is left out by its index."""
    distances, indices = ops.knn(keys[rows], keys, k + 1)
    past_itself = (indices[:, :k] == rows[:, None]).cumsum(1)
    others = torch.arange(k, device=rows.device) + past_itself
    return distances.gather(1, others), indices.gather(1, others)


def _losses(
    fused: Tensor, truth: Tensor, distances: Tensor, voters: Tensor, votes: Tensor, alphas: Tensor
) -> Tensor:
    """Brier losses [n, alphas * votes], where `votes` holds rows of (k, bandwidth).

    With errors e of the experts and v of the vote, the loss |(1 - alpha) e + alpha v|^2 is a
    quadratic in alpha. Its terms need only the voters' classes, never a row of all classes.
    """
    own = fused.gather(1, truth[:, None])
    errors = fused.scatter(1, truth[:, None], own - 1)
    errors_at_voters, agrees = errors.gather(1, voters), voters == truth[:, None]
    # The voters of one class share a slot: the first place at which that class comes.
    places = torch.arange(voters.shape[1], device=voters.device).expand_as(voters)
    firsts = torch.empty_like(fused, dtype=torch.int64)
    slots = firsts.scatter_reduce_(1, voters, places, "amin", include_self=False).gather(1, voters)

    e_e, e_v, v_v = errors.square().sum(1)[:, None, None], [], []
    for k, bandwidth in votes:
        weights = vote_weights(distances, k.expand(len(fused), 1), bandwidth)
        by_class = torch.zeros_like(weights).scatter_add_(1, slots, weights)
        e_v.append((weights * errors_at_voters).sum(1, keepdim=True) - (own - 1))
        v_v.append((by_class.square() - 2 * weights * agrees).sum(1, keepdim=True) + 1)
    alpha = alphas[:, None]
    mixed, vote_only = torch.stack(e_v, 2), torch.stack(v_v, 2)
    losses = (1 - alpha) ** 2 * e_e + 2 * alpha * (1 - alpha) * mixed + alpha**2 * vote_only
    return losses.flatten(1)
