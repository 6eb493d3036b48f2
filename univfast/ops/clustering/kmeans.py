"""k-means: seeds, then Lloyd's iterations as EM steps under very narrow Gaussians."""

import math
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from univfast.ops.clustering.em import Mixture, em_step, restart_starved
from univfast.ops.neighbors import knn
from univfast.ops.products import row_products

_SAMPLE_PER_COMPONENT = 64
_MIN_SAMPLE = 4096
_SAMPLE_ITERATIONS, _FULL_ITERATIONS = 15, 20
_SHARPNESS = 1e4  # posteriors under Gaussians this much narrower than the clusters are 0 or 1
_TOLERANCE = 1e-6  # of the centres' squared move, against the clusters' variance


def kmeans(
    rows: Tensor,
    count: int,
    seed: int,
    device: torch.device | None = None,
    *,
    init: Literal["k-means++", "random"] = "k-means++",
    max_iter: int = _FULL_ITERATIONS,
) -> Mixture:
    """The shares, centres and variances of `count` clusters of finite rows `[N, D]`.

    It settles on a sample, then on all rows, each in at most `max_iter` iterations. With hundreds
    of clusters, k-means++ takes longer than those do; `"random"` starts from distinct rows.
    """
    device = device or rows.device
    sample, seeds, variance = choose_seeds(rows, count, seed, init)
    clusters = _lloyd(sample, seeds, variance, min(max_iter, _SAMPLE_ITERATIONS), device)
    return clusters if sample is rows else _lloyd(rows, clusters.means, variance, max_iter, device)


def choose_seeds(
    rows: Tensor, count: int, seed: int, init: Literal["k-means++", "random"]
) -> tuple[Tensor, Tensor, float]:
    """A sample of the rows, `count` seeds among them, and the sample's variance about those."""
    generator = np.random.default_rng(seed)
    sample, size = rows, max(_MIN_SAMPLE, _SAMPLE_PER_COMPONENT * count)
    if len(rows) > size:
        sample = rows[np.sort(generator.choice(len(rows), size, replace=False))]
    choose = _random_seeds if init == "random" else _kmeans_plusplus
    return sample, *choose(sample, count, generator)


def kmeans_labels(rows: Tensor, count: int, seed: int) -> NDArray[np.int64]:
    """Each row's cluster. There are no more clusters than distinct rows."""
    if (count := min(count, len(rows.unique(dim=0)))) == 1:
        return np.zeros(len(rows), np.int64)
    restart_starved(clusters := kmeans(rows, count, seed), len(rows))
    return knn(rows, clusters.means.to(rows), 1)[1][:, 0].cpu().numpy()


def nearest_mixture(rows: Tensor, centers: Tensor, device: torch.device) -> Mixture:
    """The weights, means and variances of the rows nearest to each centre."""
    return _lloyd(rows, centers, _sampled_variance(rows, centers), 1, device)


def _random_seeds(
    sample: Tensor, count: int, generator: np.random.Generator
) -> tuple[Tensor, float]:
    """Equal seeds would never part, so rows repeat only once there are no others."""
    rows, distinct = sample.cpu(), {}
    for row in generator.permutation(len(rows)).tolist():
        distinct[tuple(rows[row].tolist())] = row
        if len(distinct) == count:
            break
    seeds = rows[np.resize(list(distinct.values()), count)].double()
    return seeds, _sampled_variance(rows, seeds)


def _kmeans_plusplus(
    sample: Tensor, count: int, generator: np.random.Generator
) -> tuple[Tensor, float]:
    """Greedy k-means++. Also gives the variance of the sample about the seeds."""
    sample = sample.cpu().double()
    centered = (sample - sample.mean(0)).contiguous()
    squares = torch.linalg.vector_norm(centered, dim=1).square()

    def distances_from(rows: Tensor | slice) -> Tensor:
        products = row_products(-2 * centered[rows], centered)
        return products.add_(squares).add_(squares[rows, None])

    chosen = [int(generator.integers(len(sample)))]
    distances = distances_from(slice(chosen[0], chosen[0] + 1))[0].clamp_(min=0)
    for draws in torch.from_numpy(generator.random((count - 1, 2 + int(math.log(count))))):
        totals = distances.cumsum(0)
        candidates = torch.searchsorted(totals, draws * totals[-1]).clamp(max=len(sample) - 1)
        outcomes = distances_from(candidates).clamp_(max=distances)
        best = outcomes.sum(1).argmin()
        chosen.append(int(candidates[best]))
        distances = outcomes[best].clamp_(min=0)

    return sample[chosen], _variance_about(distances, squares.mean().item(), sample.shape[1])


def _sampled_variance(rows: Tensor, centers: Tensor) -> float:
    sample = rows[:: -(-len(rows) // _MIN_SAMPLE)].cpu().double()
    distances = torch.cdist(sample, centers).amin(1).square()
    return _variance_about(distances, sample.var(0, correction=0).sum().item(), sample.shape[1])


def _variance_about(squared_distances: Tensor, total_variance: float, dim: int) -> float:
    floor = 1e-12 * total_variance  # keeps float32 costs finite
    return max(squared_distances.mean().item(), floor) / dim or 1.0


def _lloyd(
    rows: Tensor, centers: Tensor, variance: float, iterations: int, device: torch.device
) -> Mixture:
    weights = centers.new_ones(len(centers))
    narrow = torch.full_like(centers, max(variance / _SHARPNESS, torch.finfo(torch.float32).tiny))
    for _ in range(iterations):
        clusters = em_step(rows, Mixture(weights, centers, narrow), device)
        moved = (clusters.means - centers).square().mean()
        centers = clusters.means
        if moved <= _TOLERANCE * variance:
            break
    return clusters
