"""What a ridge classifier is fitted to, and what its primal and dual forms have in common."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from univfast.common.arrays import Array
from univfast.ops.products import products

BLOCK_ELEMENTS = 1 << 21
FLOAT64_ROUNDING = 1e-15  # times a Gram matrix's trace: eigenvalues below that are noise
_MAX_FLOAT32_CONDITION = 3e4
_ORIGIN_ROWS = 64


class RoundingError(ArithmeticError):
    """The equations need float64."""


@dataclass(frozen=True, eq=False)
class Problem:
    """All tensors are on one device. The features are only ever read a block at a time."""

    features: Array  # [rows, D]
    labels: Tensor  # A class for each row, or [rows, classes] of bool.
    classes: int
    weights: Tensor  # [rows], none negative
    groups: Tensor | None = None  # [rows] of integers: those that are left out together.
    intercept: bool = True

    @property
    def needs_float64(self) -> bool:
        return self.features.dtype == torch.float64

    def read(self, rows: Tensor) -> Tensor:
        """It may be a view."""
        return _take(self.features, rows)

    def origin(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """A point among the rows, if an intercept can hide it. From afar, products would cancel."""
        sample = self.read(rows[:: -(-len(rows) // _ORIGIN_ROWS)])
        return sample.mean(0, dtype=dtype) * self.intercept

    def targets(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        labels = self.labels[rows]
        if self.labels.ndim == 1:
            labels = labels[..., None] == torch.arange(self.classes, device=labels.device)
        return labels.to(dtype).mul_(2).sub_(1)

    def gram(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows' inner products. They are taken from `origin`."""
        origin = self.origin(rows, dtype)
        step = max(BLOCK_ELEMENTS // len(rows), len(rows))
        parts = zip(self.features.split(step, dim=1), origin.split(step), strict=True)
        blocks = (_take(columns, rows) - own for columns, own in parts)
        return functools.reduce(Tensor.add_, (products(block, block) for block in blocks))

    def variances(self, rows: Tensor) -> Tensor:
        """Of each column, in float64; without an intercept, about zero."""
        origin = self.origin(rows, torch.float64)
        sums, squares = torch.zeros_like(origin), torch.zeros_like(origin)
        for own in rows.split(max(BLOCK_ELEMENTS // len(origin), 1)):
            block = self.read(own) - origin
            sums += block.sum(0)
            squares += block.square_().sum(0)
        return squares / len(rows) - (sums / len(rows)).square() * self.intercept

    def combine(self, rows: Tensor, duals: Tensor) -> Tensor:
        """`duals.T @ (features[rows] - origin)`"""
        origin = self.origin(rows, duals.dtype)
        step = max(BLOCK_ELEMENTS // len(origin), duals.shape[1])
        parts = zip(rows.split(step), duals.split(step), strict=True)
        return functools.reduce(Tensor.add_, (a.T @ (self.read(own) - origin) for own, a in parts))


def _take(features: Tensor, rows: Tensor) -> Tensor:
    if rows.is_cpu and len(rows) and bool((rows.diff() == 1).all()):
        return features[int(rows[0]) : int(rows[-1]) + 1]
    return features.index_select(0, rows)


class Ridge(ABC):
    """A problem made ready for any penalty.

    The `rows` to leave out are ascending, have weight, and are not all of the weight in one group.
    Each is judged by the model fitted to all rows but its own group's, be they in `rows` or not.
    """

    problem: Problem
    dtype: torch.dtype

    @abstractmethod
    def solve(self, alpha: float) -> tuple[Tensor, Tensor]:
        """The weights [classes, D] and the intercepts."""

    @abstractmethod
    def residuals(self, alphas: Sequence[float], rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Some of the rows at a time, with their targets less their decisions [rows, alphas, C]."""

    def errors(self, alphas: Sequence[float], rows: Tensor) -> Tensor:
        """For each penalty, the weighted sum of the squared residuals."""
        weights = self.problem.weights.double()
        with torch.autocast(rows.device.type, enabled=False):
            sums = [
                weights[own] @ torch.linalg.vector_norm(residuals, dim=2).double().square()
                for own, residuals in self.residuals(alphas, rows)
            ]
        return torch.stack(sums).sum(0)

    def held_out(self, alphas: Sequence[float], rows: Tensor) -> Tensor:
        """The decisions [rows, alphas, classes]."""
        decisions = rows.new_empty(len(rows), len(alphas), self.problem.classes, dtype=self.dtype)
        with torch.autocast(rows.device.type, enabled=False):
            for own, residuals in self.residuals(alphas, rows):
                targets = self.problem.targets(own, self.dtype)
                decisions[torch.searchsorted(rows, own)] = targets[:, None] - residuals
        return decisions


def groups_by_size(groups: Tensor) -> list[Tensor]:
    """For each size that groups have, the positions [groups, size] of their members."""
    _, numbers, sizes = groups.unique(return_inverse=True, return_counts=True)
    order = (sizes[numbers] * len(sizes) + numbers).argsort(stable=True)
    distinct, counts = sizes.unique(return_counts=True)
    parts = order.split((distinct * counts).tolist())
    return [part.view(-1, size) for part, size in zip(parts, distinct.tolist(), strict=True)]


def check_rounding(gram: Tensor, penalty: Tensor, dtype: torch.dtype) -> None:
    """Whether `gram`, computed in `dtype`, can be inverted with `penalty` on its diagonal."""
    size = torch.linalg.matrix_norm(gram)
    if dtype == torch.float64:
        if not size.isfinite():
            raise ValueError("the features hold NaN, infinity or values too large to square")
        return
    margin = penalty - size / _MAX_FLOAT32_CONDITION
    if not margin.to(dtype).isfinite().all():
        raise RoundingError
    if margin.min() < 0 and torch.linalg.cholesky_ex(plus_diagonal(gram, margin).to(dtype)).info:
        raise RoundingError


def plus_diagonal(symmetric: Tensor, diagonal: Tensor) -> Tensor:
    """A copy, laid out by columns as LAPACK wants it."""
    total = symmetric.clone()
    total.diagonal(dim1=-2, dim2=-1).add_(diagonal)
    return total.mT
