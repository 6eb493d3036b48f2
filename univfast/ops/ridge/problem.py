"""What a ridge classifier is fitted to, and what its primal and dual forms have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from univfast.common.arrays import Array

BLOCK_ELEMENTS = 1 << 21
_MAX_FLOAT32_CONDITION = 3e4
_PANELS, _LEAST_PANEL = 8, 128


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

    def read(self, rows: Tensor | slice) -> Tensor:
        return (
            self.features[rows] if isinstance(rows, slice) else self.features.index_select(0, rows)
        )

    def targets(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        labels = self.labels[rows]
        if self.labels.ndim == 1:
            labels = labels[..., None] == torch.arange(self.classes, device=labels.device)
        return labels.to(dtype).mul_(2).sub_(1)

    def gram(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows' inner products. With an intercept, their origin may be any."""
        gram = torch.zeros(len(rows), len(rows), dtype=dtype, device=rows.device)
        for block, _ in self._column_blocks(rows, dtype):
            add_gram(gram, block)
        return mirrored(gram)

    def combine(self, rows: Tensor, duals: Tensor) -> tuple[Tensor, Tensor]:
        """`duals.T @ features[rows]`, and the origin that `gram` took."""
        parts = [(duals.T @ block, at) for block, at in self._column_blocks(rows, duals.dtype)]
        sums, origins = zip(*parts, strict=True)
        return torch.cat(sums, dim=1), torch.cat(origins)

    def _column_blocks(self, rows: Tensor, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
        step = max(BLOCK_ELEMENTS // len(rows), 1024)
        for start in range(0, self.features.shape[1], step):
            block = self.features[:, start : start + step].index_select(0, rows).to(dtype)
            origin = block.mean(0) * self.intercept  # Far from it, the products would cancel.
            yield block.sub_(origin), origin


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


def add_gram(total: Tensor, rows: Tensor) -> None:
    """Adds `rows @ rows.T` on and below the diagonal, for little over half of the work."""
    step = max(-(-len(rows) // _PANELS), _LEAST_PANEL)
    for start in range(0, len(rows), step):
        end = start + step
        total[start:end, :end].addmm_(rows[start:end], rows[:end].T)


def mirrored(lower: Tensor) -> Tensor:
    return lower.tril_().add_(lower.tril(-1).T)


def check_rounding(products: Tensor, penalty: Tensor | float, dtype: torch.dtype) -> None:
    """Whether `products`, computed in `dtype`, can be inverted with `penalty` on the diagonal."""
    size = torch.linalg.matrix_norm(products)
    if dtype == torch.float64:
        if not size.isfinite():
            raise ValueError("the features hold NaN, infinity or values too large to square")
        return
    shifted = products.to(dtype, copy=True)
    shifted.diagonal().add_(penalty - size / _MAX_FLOAT32_CONDITION)
    if not size.to(dtype).isfinite() or torch.linalg.cholesky_ex(shifted).info:
        raise RoundingError
