"""Locality-constrained linear coding: each descriptor as an affine mix of its nearest words."""

from collections.abc import Sequence

import torch
from torch import Tensor

from univfast import ops
from univfast.common.arrays import Array, keeps_array_kind
from univfast.common.checks import check_integer, check_number
from univfast.features.encodings.codebooks import checked_descriptors
from univfast.features.encodings.pyramids import join_cells, pyramid_cells

_CHUNK_ELEMENTS = 1 << 18  # of the offsets to the words, which should stay in the cache


@keeps_array_kind
def llc_codes(
    descriptors: Array, codebook: Array, neighbors: int = 5, regularization: float = 1e-4
) -> tuple[Array, Array]:
    """The weights and the indices, both [N, neighbors], of each descriptor's nearest words.

    With Z the words' offsets from the descriptor and C = Z Z', the weights solve
    (C + regularization tr(C) I) w = 1 and are scaled to sum to 1. They can be negative.

    Args:
        descriptors: [N, D].
        codebook: [K, D].
    """
    x, words = checked_descriptors(descriptors, codebook)
    neighbors = check_integer("neighbors", neighbors, 1, len(words))
    regularization = check_number("regularization", regularization, 1e-6)
    _, indices = ops.knn(x, words, neighbors)
    size = max(1, _CHUNK_ELEMENTS // (neighbors * x.shape[1])) if x.is_cpu else max(1, len(x))
    weights = [
        _affine_weights(words[nearest].sub_(rows[:, None]), regularization)
        for rows, nearest in zip(x.split(size), indices.split(size), strict=True)
    ]
    return torch.cat(weights), indices


@keeps_array_kind
def llc_pyramid(
    descriptors: Array,
    codebook: Array,
    centers: Array,
    size: tuple[int, int],
    levels: Sequence[int] = (1, 2, 4),
    neighbors: int = 5,
) -> Array:
    """Each word's largest weight, or 0, in each cell of `spatial_pyramid`; of unit length."""
    x, words = checked_descriptors(descriptors, codebook)
    cells = pyramid_cells(centers, x, size, levels)
    weights, indices = llc_codes(x, words, neighbors)
    zeros = weights.new_zeros(len(words))
    return join_cells(
        zeros.scatter_reduce(0, indices[rows].flatten(), weights[rows].flatten(), "amax")
        for rows in cells
    )


def _affine_weights(offsets: Tensor, regularization: float) -> Tensor:
    with torch.autocast(offsets.device.type, enabled=False):
        covariances = offsets @ offsets.mT
    # At unit trace, the scale of the data does not matter, and a trace of 0 gives equal weights.
    traces = covariances.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    covariances = covariances / traces.clamp(min=torch.finfo(traces.dtype).tiny)
    covariances.diagonal(dim1=1, dim2=2).add_(regularization)
    weights = torch.linalg.solve(covariances, torch.ones_like(covariances[..., :1]))[..., 0]
    return weights / weights.sum(1, keepdim=True)
