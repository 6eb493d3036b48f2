"""Ridge regression from the Gram matrix of few, long rows."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from univfast.ops.ridge.problem import (
    FLOAT64_ROUNDING,
    Problem,
    Ridge,
    check_rounding,
    groups_by_size,
    plus_diagonal,
)

_PANELS, _LEAST_PANEL = 8, 64


def _lift(gram: Tensor) -> Tensor:
    """Centred rows have a singular Gram matrix. A constant mends it, and the intercept hides it."""
    return gram.diagonal().mean() / len(gram)


class _Solution:
    """With A the inverse of the penalised Gram matrix, the duals are `Q y`, where Q is A or, with
    an intercept, `A - A 1 1' A / 1' A 1`. The residuals of a group g are `Q_gg^-1 duals_g`.
    """

    def __init__(self, gram: Tensor, penalty: Tensor, targets: Tensor, intercept: bool) -> None:
        self.factor = torch.linalg.cholesky(plus_diagonal(gram, penalty))
        sides = torch.cat([targets, torch.ones_like(targets[:, :1])], dim=1)
        halfway = torch.linalg.solve_triangular(self.factor, sides, upper=False)
        solved = torch.linalg.solve_triangular(self.factor.T, halfway, upper=True)
        self.of_ones = solved[:, -1:]
        self.shares = self.of_ones * (intercept / self.of_ones.sum())
        self.bias = self.shares.T @ targets
        self.duals = solved[:, :-1] - self.of_ones * self.bias

    def residuals(self, groups: Tensor | None) -> Tensor:
        root = _triangular_inverse(self.factor).T  # A = root @ root.T
        if groups is None:
            diagonal = torch.linalg.vector_norm(root, dim=-1, keepdim=True).square()
            return self.duals / (diagonal - self.of_ones * self.shares)
        residuals = torch.empty_like(self.duals)
        for members in groups_by_size(groups):
            own, of_ones, shares, duals = (
                part[members] for part in (root, self.of_ones, self.shares, self.duals)
            )
            residuals[members] = torch.linalg.solve(own @ own.mT - of_ones * shares.mT, duals)
        return residuals


def _triangular_inverse(lower: Tensor) -> Tensor:
    """A panel of columns at a time, which skips the zeros above it: a third of the work."""
    count, inverse = len(lower), torch.zeros_like(lower)
    step = max(count // _PANELS, _LEAST_PANEL)
    identity = torch.eye(step, count, dtype=lower.dtype, device=lower.device).T
    for at in range(0, count, step):
        sides = identity[: count - at, : count - at]
        inverse[at:, at : at + step] = torch.linalg.solve_triangular(
            lower[at:, at:], sides, upper=False
        )
    return inverse


class DualRidge(Ridge):
    """A Cholesky factor for each penalty: several of them cost less than one eigendecomposition."""

    def __init__(self, problem: Problem, least_alpha: float, dtype: torch.dtype) -> None:
        self.problem, self.dtype = problem, dtype
        self.rows = problem.weights.nonzero()[:, 0]
        self.weights = problem.weights[self.rows].to(dtype)
        self.targets = problem.targets(self.rows, dtype)
        with torch.autocast(self.rows.device.type, enabled=False):
            self.gram = problem.gram(self.rows, dtype)
        self.gram += _lift(self.gram) * problem.intercept
        check_rounding(self.gram, least_alpha / self.weights, dtype)
        self.gram.diagonal().add_(FLOAT64_ROUNDING * self.gram.trace())

    def solve(self, alpha: float) -> tuple[Tensor, Tensor]:
        with torch.autocast(self.rows.device.type, enabled=False):
            solution = self._solution(alpha)
            weight = self.problem.combine(self.rows, solution.duals)
            return weight, solution.bias[0] - weight @ self.problem.origin(self.rows, self.dtype)

    def residuals(self, alphas: Sequence[float], rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        groups = None if self.problem.groups is None else self.problem.groups[self.rows]
        places = torch.searchsorted(self.rows, rows)
        yield rows, torch.stack([self._solution(a).residuals(groups)[places] for a in alphas], 1)

    def _solution(self, alpha: float) -> _Solution:
        return _Solution(self.gram, alpha / self.weights, self.targets, self.problem.intercept)
