"""The mixture that EM starts from: k-means++ seeds, then Lloyd's iterations."""

import math
import warnings

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from univfast.estimators._em import Mixture, em_step
from univfast.ops.products import row_products

_SAMPLE_PER_COMPONENT = 64
_MIN_SAMPLE = 4096
_SAMPLE_ITERATIONS, _FULL_ITERATIONS = 15, 20
_SHARPNESS = 1e4  # posteriors under Gaussians this much narrower than the clusters are 0 or 1
_TOLERANCE = 1e-6  # of the centres' squared move, against the clusters' variance


def kmeans_mixture(rows: Tensor, count: int, seed: int, device: torch.device) -> Mixture:
    """The weights, means and variances of `count` clusters."""
    generator = np.random.default_rng(seed)
    size = max(_MIN_SAMPLE, _SAMPLE_PER_COMPONENT * count)
    if len(rows) <= size:
        seeds, variance = _seeds(rows, count, generator)
        return _lloyd(rows, seeds, variance, _SAMPLE_ITERATIONS, device)
    sample = rows[np.sort(generator.choice(len(rows), size, replace=False))]
    seeds, variance = _seeds(sample, count, generator)
    centers = _lloyd(sample, seeds, variance, _SAMPLE_ITERATIONS, device).means
    return _lloyd(rows, centers, variance, _FULL_ITERATIONS, device)


def nearest_mixture(rows: Tensor, centers: Tensor, device: torch.device) -> Mixture:
    """The weights, means and variances of the rows nearest to each centre."""
    sample = rows[:: -(-len(rows) // _MIN_SAMPLE)].cpu().double()
    distances = torch.cdist(sample, centers).amin(1).square()
    variance = _variance_about(distances, sample.var(0, correction=0).sum().item(), sample.shape[1])
    return _lloyd(rows, centers, variance, 1, device)


def _seeds(sample: Tensor, count: int, generator: np.random.Generator) -> tuple[Tensor, float]:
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

    if (distinct := len(sample[chosen].unique(dim=0))) < count:
        warnings.warn(
            f"found only {distinct} distinct rows for {count} components, so some will coincide",
            ConvergenceWarning,
            stacklevel=5,
        )
    return sample[chosen], _variance_about(distances, squares.mean().item(), sample.shape[1])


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
