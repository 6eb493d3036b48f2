"""Twins of `univfast.ops.neighbors`."""

import torch
from torch import Tensor

from univfast.ops.reference import real_type, rows_per_chunk


def squared_distances(queries: Tensor, neighbors: Tensor) -> Tensor:
    """From queries [Q, D] to neighbors [M, D] or [Q, M, D], giving [Q, M]."""
    real = real_type(queries.dtype)
    return (queries.to(real)[:, None] - neighbors.to(real)).square().sum(-1)


def distances_to(queries: Tensor, bank: Tensor, indices: Tensor) -> Tensor:
    step = rows_per_chunk(indices.shape[1] * bank.shape[1])
    chunks = zip(queries.split(step), indices.split(step), strict=True)
    return torch.cat([squared_distances(some, bank[theirs]) for some, theirs in chunks])


def knn(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    chunks = queries.detach().split(rows_per_chunk(bank.numel()))
    nearest = [
        squared_distances(some, bank.detach()).argsort(stable=True)[:, :k].clone()
        for some in chunks
    ]
    indices = torch.cat(nearest)
    return distances_to(queries, bank, indices), indices


def vote_weights(distances: Tensor, k: Tensor, bandwidth: Tensor) -> Tensor:
    """The weights of neighbours at sorted distances [Q, K], of which the first k [Q, 1] vote."""
    k = k.clamp(max=distances.shape[1]).long()
    logits = -distances / (bandwidth * distances.gather(1, k - 1) + 1e-12)
    beyond = torch.arange(distances.shape[1], device=k.device) >= k
    return logits.masked_fill(beyond, -torch.inf).softmax(1)


def vote(
    scores: Tensor, distances: Tensor, indices: Tensor, labels: Tensor, settings: Tensor
) -> Tensor:
    """Rectifies scores by the neighbours that `knn` found; settings is (k, alpha, bandwidth)."""
    k, alpha, bandwidth = settings.expand(scores.shape[0], 3).split(1, 1)
    weights = vote_weights(distances, k, bandwidth)
    if labels.ndim == 1:
        votes = torch.zeros_like(scores).scatter_add(1, labels[indices], weights)
    else:
        votes = torch.nn.functional.embedding_bag(
            indices, labels, mode="sum", per_sample_weights=weights
        )
    # Weights that are NaN spoil the whole row, not only the classes that they vote for.
    return (1 - alpha) * scores + alpha * votes / weights.sum(1, keepdim=True)
