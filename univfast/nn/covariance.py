"""Second-moment pooling, with the matrix square root of iSQRT-COV (Li et al., 2018)."""

import math
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from univfast.common.checks import check_integer, check_values
from univfast.nn.descriptors import as_descriptors, unpadded
from univfast.ops.reference import real_type

# Each iteration reaches eigenvalues 2.25 times smaller. Past these counts it would reach those that
# rounding has made negative, and diverge.
_MOST_FLOAT32_ITERATIONS, _MOST_ITERATIONS = 10, 32


def covariance_root(descriptors: Tensor, iterations: int = 5) -> Tensor:
    """Descriptors [B, N, D] to the square roots of their mean outer products, [B, D (D + 1) / 2].

    A row is the upper triangle, with sqrt(2) on the entries off the diagonal, so that the dot
    product of two rows is that of their matrices. It is plain torch, in float32 at least.

    Args:
        iterations: Of Newton-Schulz. The root is exact along the axes that hold more than about
            `5 / 2.25**iterations` of the trace, and damped along the others. More than 10 run in
            float64.
    """
    count, dim = descriptors.shape[1:]
    exact = iterations > _MOST_FLOAT32_ITERATIONS
    with torch.autocast(descriptors.device.type, enabled=False):
        x = descriptors.to(torch.float64 if exact else real_type(descriptors.dtype))
        products = x.mT @ x
        trace = products.flatten(1)[:, :: dim + 1].sum(1)[:, None, None]
        blank = trace < torch.finfo(x.dtype).tiny
        trace = trace.masked_fill(blank, 1)
        root = _unit_trace_root(products / trace, min(iterations, _MOST_ITERATIONS))
        root = root * (trace / max(count, 1)).sqrt().masked_fill(blank, 0)
        rows, columns = torch.triu_indices(dim, dim, device=x.device)
        triangle = root.flatten(1).index_select(1, rows * dim + columns)
        return torch.where(rows == columns, triangle, math.sqrt(2) * triangle).to(descriptors.dtype)


def _unit_trace_root(root: Tensor, iterations: int) -> Tensor:
    identity = torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)
    inverse_root = step = 1.5 * identity - 0.5 * root
    for done in range(1, iterations):
        root = root @ step
        inverse_root = step @ inverse_root if done > 1 else inverse_root
        step = torch.baddbmm(identity, inverse_root, root, beta=1.5, alpha=-0.5)
    return root @ step


class CovariancePool(nn.Module):
    """Maps [B, dim, H, W] or descriptors [B, N, dim] to the square roots of their second moments.

    The output, [B, K (K + 1) / 2], is each matrix's upper triangle, scaled so that the dot product
    of two rows is that of their matrices.

    Args:
        dim: The input's channels. Only a projection needs them.
        n_components: K, the channels after a trainable projection. Without one, K is `dim`.
        iterations: Of Newton-Schulz. Few damp the weak axes; 10 come close to the exact root.
        center: Whether to subtract each image's mean descriptor, which gives the covariance.
        normalize: Whether to scale the output to unit length.
    """

    def __init__(
        self,
        dim: int | None = None,
        n_components: int | None = None,
        *,
        iterations: int = 5,
        center: bool = False,
        normalize: bool = True,
    ) -> None:
        super().__init__()
        self.dim = None if dim is None and n_components is None else check_integer("dim", dim, 1)
        self.n_components, self.projection = n_components, None
        if self.dim and n_components is not None:
            self.n_components = check_integer("n_components", n_components, 1, self.dim)
            self.projection = nn.Parameter(torch.empty(self.n_components, self.dim))
        self.iterations = check_integer("iterations", iterations, 1)
        self.center, self.normalize = center, normalize
        side = self.n_components or self.dim
        self.out_features = side and side * (side + 1) // 2
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Random orthonormal axes. `fit` gives a better start."""
        if self.projection is not None:
            nn.init.orthogonal_(self.projection)

    @torch.no_grad()
    def fit(self, x: Tensor, lengths: Tensor | None = None) -> Self:
        """Overwrites the projection, if there is one, with the principal axes of a sample."""
        if self.projection is not None:
            rows = self._prepared(as_descriptors(x, self.dim, lengths), lengths).flatten(0, 1)
            check_values("x", rows, torch.finfo(rows.dtype).min)
            rows = rows.cpu().double()
            axes = torch.linalg.eigh(rows.T @ rows).eigenvectors
            self.projection.copy_(axes.T.flip(0)[: self.n_components])
        return self

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """`lengths` [B] counts the descriptors that are not padding."""
        x = as_descriptors(x, self.dim, lengths)
        with torch.autocast(x.device.type, enabled=False):
            rows = self._prepared(x, lengths)
            if self.projection is not None:
                rows = F.linear(rows, self.projection.to(rows.dtype))
            roots = covariance_root(rows, self.iterations)
            return (F.normalize(roots) if self.normalize else roots).to(x.dtype)

    def extra_repr(self) -> str:
        names = "dim", "n_components", "iterations", "center", "normalize"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _prepared(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        """Descriptors whose mean outer product, padding included, is the wanted matrix."""
        x = x.to(real_type(x.dtype))
        x = x - x[:, :1] if self.center else x  # so that a constant map gives exactly zero
        if lengths is None:
            return x - x.mean(1, keepdim=True) if self.center else x
        real = unpadded(x, lengths)[..., None]
        x, counts = x.where(real, 0), real.sum(1, keepdim=True).clamp(min=1).to(x.dtype)
        if self.center:
            x = (x - x.sum(1, keepdim=True) / counts).where(real, 0)
        return x * (x.shape[1] / counts).sqrt()
