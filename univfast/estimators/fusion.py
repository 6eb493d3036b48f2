"""A weighted sum of calibrated experts: p = sum_e w_e softmax(s_e / T_e)."""

import math
from typing import Self

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from univfast.common.arrays import Array, on_host
from univfast.common.checks import check_choice
from univfast.estimators._predictions import as_columns, as_predictions, is_clearly_more
from univfast.estimators.storage import Stored
from univfast.estimators.validation import like

_SMALLEST_PROBABILITY = 1e-12
_TEMPERATURE_RANGE = 100  # either way from the spread of the scores
_MAX_STEPS, _TOLERANCE = 10_000, 1e-6


class WeightedFusion(ClassifierMixin, Stored, BaseEstimator):
    """Learns a temperature and a weight for each expert, by log loss.

    Fit it to predictions [n, experts, C] on images that the experts were not trained on.

    Args:
        inputs: `"probabilities"`, or `"scores"` such as logits and SVM decisions. Decisions
            between two classes, which are one number each, come as [n, experts, 1].

    Attributes:
        temperatures_: One for each expert.
        weights_: One for each expert. They sum to 1.
    """

    def __init__(self, inputs: str = "probabilities") -> None:
        self.inputs = inputs

    def fit(self, P: Array, y: Array) -> Self:
        """Learns from predictions [n, experts, C] and their true labels."""
        logits = self._logits(P)
        classes, columns = as_columns(y, logits)
        if self.inputs == "scores" and np.ndim(P) == 2 and _are_decisions(logits[:, 0], columns):
            raise ValueError(
                f"P of shape {list(np.shape(P))} would be one expert's scores for each class, but "
                "its columns look like several experts' decisions between two classes. "
                "Pass P[:, :, None] if they are, and P[:, None] if not."
            )
        self.classes_ = classes
        self.temperatures_ = np.array([fit_temperature(own, columns) for own in logits.unbind(1)])
        likelihoods = self._calibrate(logits).take_along_dim(columns[:, None, None], 2)[..., 0]
        self.weights_ = _fit_weights(likelihoods.numpy(force=True))
        return self

    def transform(self, P: Array) -> Array:
        """Each expert's calibrated probabilities [n, experts, C], as `Rectifier` takes them."""
        return like(P, self._calibrated(P))

    def predict_proba(self, P: Array) -> Array:
        """The weighted sum [n, C] of the experts' calibrated probabilities."""
        experts = self._calibrated(P)
        return like(P, (experts.new_tensor(self.weights_)[:, None] * experts).sum(1))

    def predict(self, P: Array) -> Array:
        """The most probable class of each prediction, once fused."""
        columns = on_host(self.predict_proba(P).argmax(1))
        return self.classes_[columns]

    def _logits(self, P: Array, shape: tuple[int, int] | None = None) -> Tensor:
        if check_choice("inputs", self.inputs, ("probabilities", "scores")) == "scores":
            return as_predictions(P, False, shape)
        return as_predictions(P, True, shape).clamp(min=_SMALLEST_PROBABILITY).log_()

    def _calibrate(self, logits: Tensor) -> Tensor:
        return (logits / logits.new_tensor(self.temperatures_)[:, None]).softmax(2)

    def _calibrated(self, P: Array) -> Tensor:
        check_is_fitted(self)
        return self._calibrate(self._logits(P, (len(self.weights_), len(self.classes_))))


def _are_decisions(scores: Tensor, columns: Tensor) -> bool:
    """Whether the sign of a column or of their sum is right clearly more often than the argmax."""
    if len(columns.unique()) != 2:
        return False
    signs = torch.column_stack([scores, scores.sum(1)]) > 0
    hits = (signs == (columns == columns.max())[:, None]).sum(0).max()
    return is_clearly_more(int(hits), int((scores.argmax(1) == columns).sum()), len(scores))


def fit_temperature(logits: Tensor, columns: Tensor) -> float:
    """The T under which softmax(logits / T) has the least log loss."""
    spread = logits.std(1).mean().item() or 1.0

    def loss(log_ratio: float) -> float:
        scaled = logits / (spread * math.exp(log_ratio))
        return torch.nn.functional.cross_entropy(scaled, columns).item()

    limit = math.log(_TEMPERATURE_RANGE)
    best = minimize_scalar(loss, bounds=(-limit, limit), options={"xatol": 1e-3})
    return spread * math.exp(best.x)


def _fit_weights(likelihoods: Array) -> Array:
    """EM on the probabilities [n, experts] that the experts gave the true classes."""
    likelihoods = likelihoods.astype(np.float64).clip(_SMALLEST_PROBABILITY)
    weights = np.full(likelihoods.shape[1], 1 / likelihoods.shape[1])
    for _ in range(_MAX_STEPS):
        growth = (1 / (likelihoods @ weights)) @ likelihoods / len(likelihoods)
        weights *= growth
        if growth.max() - 1 < _TOLERANCE:  # which bounds the loss still to be gained
            break
    return weights / weights.sum()
