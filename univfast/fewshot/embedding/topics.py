"""Variational EM for a topic model in which each item may use only some of the topics.

Counts are `[n, V]`, with the modalities' words side by side. A topic is a row of `[K, V]` that sums
to 1 within each modality. The responsibilities r[v, k] are never stored: with
t = exp(digamma(gamma)), every sum over them is a matrix product with `counts / (t @ topics)`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_DOC_TOPIC_PRIOR, _TOPIC_WORD_PRIOR = 0.1, 0.01
_BLOCK_ROWS = 256
INFERENCE_STEPS = 20


def fit_topics(
    counts: Tensor, allowed: Tensor, widths: Sequence[int], rounds: int, seed: int
) -> Tensor:
    """The topics, from the mask `allowed [n, K]`."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.rand(allowed.shape[1], counts.shape[1], generator=generator).to(counts)
    topics = _normalised(1 + noise, widths)
    for _ in range(rounds):
        totals = torch.zeros_like(topics)
        for block, mask in zip(*(t.split(_BLOCK_ROWS) for t in (counts, allowed)), strict=True):
            weights = _exp_digamma(_infer(block, mask, topics), mask)
            totals.addmm_(weights.T, block / (weights @ topics))
        topics = _normalised(_TOPIC_WORD_PRIOR + topics * totals, widths)
    return topics


def infer_mixtures(counts: Tensor, allowed: Tensor, topics: Tensor) -> Tensor:
    """Each item's mixture `[n, K]` of the topics, which sums to 1."""
    blocks = zip(counts.split(_BLOCK_ROWS), allowed.split(_BLOCK_ROWS), strict=True)
    gamma = torch.cat([_infer(block, mask, topics) for block, mask in blocks])
    return gamma / gamma.sum(1, keepdim=True)


def _infer(counts: Tensor, allowed: Tensor, topics: Tensor) -> Tensor:
    gamma = allowed.to(counts.dtype)
    for _ in range(INFERENCE_STEPS):
        weights = _exp_digamma(gamma, allowed)
        gamma = _DOC_TOPIC_PRIOR * allowed + weights * ((counts / (weights @ topics)) @ topics.T)
    return gamma


def _exp_digamma(gamma: Tensor, allowed: Tensor) -> Tensor:
    return gamma.clamp(min=_DOC_TOPIC_PRIOR).digamma().exp() * allowed


def _normalised(topics: Tensor, widths: Sequence[int]) -> Tensor:
    return torch.cat([part / part.sum(1, keepdim=True) for part in topics.split(widths, 1)], 1)
