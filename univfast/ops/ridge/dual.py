"""Ridge regression from the Gram matrix of few, long rows."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from univfast.ops.ridge.problem import Problem, Ridge, check_rounding, groups_by_size

_FLOAT64_ROUNDING = 1e-15  # times a Gram matrix's trace: how far an eigenvalue may be below zero


def leave_out_residuals(
    gram: Tensor,
    targets: Tensor,
    alpha: Tensor | float,
    weights: Tensor | None = None,
    groups: Tensor | None = None,
    intercept: bool = True,
) -> Tensor:
    """Each row's targets less what a ridge regression without its group predicts. Differentiable.

    Args:
        gram: [..., N, N], the rows' inner products. They need not be centred.
        targets: [N, outputs].
        alpha: The penalty: a number, or [..., 1] to give each Gram matrix its own.
        weights: [N], all positive.
        groups: [N] integers, of which two or more differ. By default each row is its own.

    Returns:
        [..., N, outputs].
    """
    penalty = alpha / (gram.new_ones(len(targets)) if weights is None else weights.to(gram))
    factor = torch.linalg.cholesky(_lifted(gram, intercept) + torch.diag_embed(penalty))
    inverse = torch.cholesky_inverse(factor).mT  # It is symmetric, and stored by columns.
    if intercept:
        sums = inverse.sum(-1, keepdim=True)
        inverse = torch.addcmul(inverse, sums, sums.mT / sums.sum(-2, keepdim=True), value=-1)
    duals = inverse @ targets.to(gram)
    if groups is None:
        return duals / inverse.diagonal(dim1=-2, dim2=-1)[..., None]
    residuals = torch.empty_like(duals)
    for members in groups_by_size(groups):
        blocks = inverse[..., members[:, :, None], members[:, None]]
        residuals[..., members, :] = torch.linalg.solve(blocks, duals[..., members, :])
    return residuals


def _lifted(gram: Tensor, intercept: bool) -> Tensor:
    """Centred rows have a singular Gram matrix. A constant mends it, and the intercept hides it."""
    if not intercept:
        return gram
    diagonal = gram.detach().diagonal(dim1=-2, dim2=-1)
    return gram + diagonal.mean(-1)[..., None, None] / diagonal.shape[-1]


class DualRidge(Ridge):
    """A Cholesky factor for each penalty: a dozen of them cost about one eigendecomposition."""

    def __init__(self, problem: Problem, least_alpha: float, dtype: torch.dtype) -> None:
        self.problem, self.dtype = problem, dtype
        self.rows = problem.weights.nonzero()[:, 0]
        self.weights = problem.weights[self.rows].to(dtype)
        self.targets = problem.targets(self.rows, dtype)
        with torch.autocast(self.rows.device.type, enabled=False):
            self.gram = problem.gram(self.rows, dtype)
        check_rounding(_lifted(self.gram, problem.intercept), least_alpha / self.weights, dtype)
        self.gram.diagonal().add_(_FLOAT64_ROUNDING * self.gram.trace())

    def solve(self, alpha: float) -> tuple[Tensor, Tensor]:
        matrix = _lifted(self.gram, self.problem.intercept) + torch.diag(alpha / self.weights)
        sides = torch.cat([self.targets, torch.ones_like(self.targets[:, :1])], dim=1)
        solved = torch.cholesky_solve(sides, torch.linalg.cholesky(matrix))
        duals, of_ones = solved[:, :-1], solved[:, -1:]
        bias = duals.sum(0) / of_ones.sum() * self.problem.intercept
        with torch.autocast(self.rows.device.type, enabled=False):
            weight, origin = self.problem.combine(self.rows, duals - of_ones * bias)
            return weight, bias - weight @ origin

    def residuals(self, alphas: Sequence[float], rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        groups, intercept = self.problem.groups, self.problem.intercept
        shared = self.weights, None if groups is None else groups[self.rows], intercept
        places = torch.searchsorted(self.rows, rows)
        each = [leave_out_residuals(self.gram, self.targets, a, *shared)[places] for a in alphas]
        yield rows, torch.stack(each, dim=1)
