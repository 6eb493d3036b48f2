"""Narrow wide rows to their coordinates in the span of some of them: Nystrom's method."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from univfast.ops.products import products

NEIGHBOR_AXES = 128  # A vote cannot absorb its axes, and has to store them.

_JITTER = 1e-3
_LEAST_SHARE = 2 / 3  # Of the landmarks, beside columns that are kept whole.


@dataclass(frozen=True, eq=False)
class Basis:
    """A linear map of rows `[N, D]`, to some of their own columns and then the coordinates."""

    whole: Tensor  # The numbers of those columns.
    landmarks: Tensor  # [L, D], zero in those columns.
    axes: Tensor  # [coordinates, L], for products with the landmarks.

    @classmethod
    def spanning(cls, rows: Tensor, whole: Tensor) -> tuple[Self, Tensor]:
        """Return the narrowed `rows` too, whose inner products stay as they are if no column is
        marked as `whole`. They are overwritten."""
        if whole.all() or rows.shape[1] <= len(rows):
            every = torch.arange(rows.shape[1], device=rows.device)
            return cls(every, rows[:0], rows[:0, :0]), rows
        columns = whole.nonzero()[:, 0]
        kept, count = rows[:, columns], max(len(rows) - len(columns), int(_LEAST_SHARE * len(rows)))
        gram = products(rows.index_fill_(1, columns, 0), rows)[:, :count].contiguous()
        identity = torch.eye(count).to(gram)
        factor = torch.linalg.cholesky(torch.add(gram[:count], identity, alpha=_JITTER))
        axes = torch.linalg.solve_triangular(factor, identity, upper=False).contiguous()
        return cls(columns, rows[:count], axes), torch.cat([kept, products(gram, axes)], dim=1)

    @classmethod
    def principal(cls, rows: Tensor) -> tuple[Self, Tensor]:
        """As `spanning`, but with only the first `NEIGHBOR_AXES` principal axes."""
        gram = products(rows, rows)
        variances, axes = (own[..., -NEIGHBOR_AXES:] for own in torch.linalg.eigh(gram))
        axes = (axes / (variances.relu() + _JITTER).sqrt()).T.contiguous()
        return cls(rows.new_empty(0, dtype=torch.int64), rows, axes), products(gram, axes)

    def __call__(self, rows: Tensor) -> Tensor:
        if not len(self.landmarks):
            return rows
        coordinates = products(products(rows, self.landmarks), self.axes)
        return torch.cat([rows[:, self.whole], coordinates], dim=1)

    def pull_back(self, weight: Tensor) -> Tensor:
        """A linear map of the narrowed rows, as one of the wide ones."""
        own, rest = weight.tensor_split([len(self.whole)], dim=1)
        return (rest @ self.axes @ self.landmarks).index_copy_(1, self.whole, own)
