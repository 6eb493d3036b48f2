"""Weigh experts by the evidence: how probable their weighted Gram matrix makes the labels.

Each class's indicator is a Gaussian process with a free mean, whose covariance is the weighted sum
of the experts' Gram matrices, plus noise. Unlike a score for each expert, this gives little weight
to one that only repeats another.
"""

import torch
from torch import Tensor

OUTPUT_SHARE = 0.25  # Of a part's weight, before any label is seen.
PRIOR_STRENGTH = 2.0  # In images.
LEAST_SHARE_KEPT = 0.95

_STEPS = 8
_NOISE, _LEAST_NOISE = 0.1, 1e-3


def fixed_weights(depths: Tensor) -> Tensor:
    """For one part's experts, from their stages' places, counted from 1. The output has 0."""
    if not depths.any():
        return torch.ones_like(depths)
    return torch.where(depths > 0, (1 - OUTPUT_SHARE) * depths / depths.sum(), OUTPUT_SHARE)


def evidence_weights(grams: Tensor, members: Tensor, prior: Tensor) -> Tensor:
    """Return weights that sum to 1, as `prior` does.

    Each step compares how much of the labels an expert explains with how much it could, which is
    MacKay's fixed point, with `PRIOR_STRENGTH` added to both.

    Args:
        grams: [experts, N, N], each with a mean of about 1 on its diagonal.
        members: [N, classes] of bool.
    """
    count, targets = len(members), members.to(grams) - members.to(grams).mean(0)
    flat, identity = grams.flatten(1), torch.eye(count).to(grams)
    weights, noise = prior, prior.new_tensor(_NOISE)
    for _ in range(_STEPS):
        covariance = (weights @ flat).view(count, count) + noise * identity
        precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
        sums = precision.sum(1)
        precision -= sums.outer(sums / sums.sum())  # The free mean.
        duals = precision @ targets
        explained = duals @ duals.T * ((count - 1) / (targets * duals).sum())

        fit, freedom = flat @ explained.flatten(), flat @ precision.flatten()
        pull = PRIOR_STRENGTH * prior / weights
        weights = weights * ((fit + pull) / (freedom + PRIOR_STRENGTH)).square()
        noise = noise * ((explained.trace() + _NOISE / noise) / (precision.trace() + 1)).square()
        weights, noise = weights / weights.sum(), (noise / weights.sum()).clamp(min=_LEAST_NOISE)
    return weights


def pruned(weights: Tensor) -> Tensor:
    """Zero the lightest, so that a predictor need not compute them."""
    ordered, order = weights.sort(descending=True, stable=True)
    kept = torch.zeros_like(weights).scatter(
        0, order, ordered * (ordered.cumsum(0) - ordered < LEAST_SHARE_KEPT)
    )
    return kept / kept.sum()
