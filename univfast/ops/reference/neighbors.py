"""Twins of `univfast.ops.neighbors`."""

import torch
from torch import Tensor

from univfast.ops.reference import real_type, rows_per_chunk


def squared_distances(queries: Tensor, neighbors: Tensor) -> Tensor:
    """From queries [Q, D] to neighbors [M, D] or [Q, M, D], giving [Q, M]."""
    real = real_type(queries.dtype)
    return (queries.to(real)[:, None] - neighbors.to(real)).square().sum(-1)


def unit_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows at unit length, and the factors [..., 1] that make them so: 0 for a row of zeros."""
    rows = rows.to(real_type(rows.dtype))
    unit = rows.detach().abs().amax(-1, keepdim=True)  # so that no square overflows
    empty = unit < torch.finfo(rows.dtype).tiny
    unit = unit.masked_fill(empty, 1)
    lengths = torch.linalg.vector_norm(rows / unit, dim=-1, keepdim=True).masked_fill(empty, 1)
    factors = (1 / lengths / unit).masked_fill(empty, 0)
    return rows / unit / lengths * ~empty, factors


def inner_products(queries: Tensor, neighbors: Tensor) -> Tensor:
    real = real_type(queries.dtype)
    return (queries.to(real)[:, None] * neighbors.to(real)).sum(-1)


def knn(queries: Tensor, bank: Tensor, k: int, metric: str = "l2") -> tuple[Tensor, Tensor]:
    if metric == "cosine":
        queries, bank = unit_rows(queries)[0], unit_rows(bank)[0]
    measure, sign = (squared_distances, 1) if metric == "l2" else (inner_products, -1)
    nearest = []
    for some in queries.detach().split(rows_per_chunk(bank.numel())):
        distances = sign * measure(some, bank.detach())
        # On CUDA, torch.sort ranks a NaN whose sign bit is set lowest.
        distances.masked_fill_(distances.isnan(), torch.nan)
        nearest.append(distances.argsort(stable=True)[:, :k].clone())
    indices, step = torch.cat(nearest), rows_per_chunk(k * bank.shape[1])
    chunks = zip(queries.split(step), indices.split(step), strict=True)
    return torch.cat([measure(some, bank[theirs]) for some, theirs in chunks]), indices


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
