"""The mixtures that EM may start from, under scikit-learn's names for them."""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from univfast.ops.clustering.em import Mixture
from univfast.ops.clustering.kmeans import choose_seeds, kmeans

_CHUNK_ELEMENTS = 1 << 20


def _single_rows(
    init: Literal["k-means++", "random"], rows: Tensor, count: int, seed: int, device: torch.device
) -> Mixture:
    """Equal components on single rows, as wide as the rows lie about them."""
    _, means, variance = choose_seeds(rows, count, seed, init)
    return Mixture(means.new_full((count,), 1 / count), means, torch.full_like(means, variance))


def _random_posteriors(rows: Tensor, count: int, seed: int, device: torch.device) -> Mixture:
    generator = np.random.default_rng(seed)
    origin = rows[0].cpu().double()  # among the rows, so that the squares do not cancel
    sums = origin.new_zeros(count, 1 + 2 * len(origin))
    for chunk in rows.split(max(1, _CHUNK_ELEMENTS // max(sums.shape))):
        x = chunk.cpu() - origin
        posteriors = torch.from_numpy(generator.random((len(x), count)))
        posteriors /= posteriors.sum(1, keepdim=True)
        sums.addmm_(posteriors.T, torch.cat([x.new_ones(len(x), 1), x, x.square()], 1))
    shifts, squares = (sums[:, 1:] / sums[:, :1]).chunk(2, 1)
    return Mixture(sums[:, 0] / len(rows), origin + shifts, (squares - shifts**2).clamp(min=0))


STARTS: dict[str, Callable[[Tensor, int, int, torch.device], Mixture]] = {
    "kmeans": kmeans,
    "k-means++": functools.partial(_single_rows, "k-means++"),
    "random_from_data": functools.partial(_single_rows, "random"),
    "random": _random_posteriors,
}
