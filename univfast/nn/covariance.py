"""Second-moment pooling, with the matrix square root of iSQRT-COV (Li et al., 2018)."""

import math

import torch
from torch import Tensor

from univfast.ops.reference import real_type

_JITTER = 4  # in roundings: the iteration diverges on an eigenvalue that has fallen below zero


def covariance_root(descriptors: Tensor, iterations: int = 5, center: bool = False) -> Tensor:
    """Descriptors [B, N, D] to the square roots of their mean outer products, [B, D (D + 1) / 2].

    A row is the upper triangle, with sqrt(2) on the entries off the diagonal, so that the dot
    product of two rows is that of their matrices. It is plain torch, in float32 at least.

    Args:
        iterations: Of Newton-Schulz. The first few give the root along the strong axes and damp
            the weak ones; each further one reaches eigenvalues about half as large.
        center: Whether to subtract each image's mean descriptor, which gives the covariance.
    """
    count, dim = descriptors.shape[1:]
    with torch.autocast(descriptors.device.type, enabled=False):
        x = descriptors.to(real_type(descriptors.dtype))
        x = x - x.mean(1, keepdim=True) if center else x
        trace = x.square().sum((1, 2), keepdim=True)
        blank = trace < torch.finfo(x.dtype).tiny
        trace = trace.masked_fill(blank, 1)
        root = _unit_trace_root(x.mT @ x / trace, iterations)
        root = root * (trace / count).sqrt().masked_fill(blank, 0)
        rows, columns = torch.triu_indices(dim, dim, device=x.device)
        triangle = root.flatten(1).index_select(1, rows * dim + columns)
        return torch.where(rows == columns, triangle, math.sqrt(2) * triangle).to(descriptors.dtype)


def _unit_trace_root(matrices: Tensor, iterations: int) -> Tensor:
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    root = matrices + _JITTER * torch.finfo(matrices.dtype).eps * identity
    inverse_root = step = 1.5 * identity - 0.5 * root
    for done in range(1, iterations):
        root = root @ step
        inverse_root = step @ inverse_root if done > 1 else inverse_root
        step = torch.baddbmm(identity, inverse_root, root, beta=1.5, alpha=-0.5)
    return root @ step
