"""The `fused` encoder: the experts of a model's parts, weighted for one task.

Each expert's unit rows are centred, and scaled to a variance that is its weight. Side by side they
are too wide to keep for many images, so a probe gets their coordinates in the span of some training
images, the landmarks (Nystrom's method). All of this is affine, and a linear probe absorbs it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from univfast.common.records import as_arrays
from univfast.common.sampling import Labels, Rows
from univfast.evaluation.classifiers.heads import Head, LinearHead
from univfast.evaluation.fusion.weights import evidence_weights, fixed_weights, pruned
from univfast.features.backbones.experts import OUTPUT, Expert, every_expert
from univfast.features.encodings.stage_poolings import pooled_dimension
from univfast.ops.products import row_products

NEIGHBOR_AXES = 128  # A vote cannot absorb its axes, and has to store them.

# Experts are cached in float16, whose rounding must not be scaled up into a signal.
_VARIANCE_FLOOR = 1e-5
_JITTER = 1e-3
_ROWS_AT_ONCE = 512


class _Member(NamedTuple):
    part: int
    expert: Expert
    columns: slice  # In its part's table.


@dataclass(frozen=True, eq=False)
class Fusion:
    """Takes a table of experts for each part, as `ExpertReader` gives them."""

    members: list[_Member]
    weights: list[float]  # Of each member. D counts the columns of those that have any.
    for_neighbors: bool  # Then the rows are short, and of unit length.
    centre: Tensor  # [D]
    scale: Tensor  # [D]
    landmarks: Tensor | None = None  # [L, D], centred and scaled. None if D is the fewer.
    axes: Tensor | None = None  # From products with the landmarks, to coordinates.

    @classmethod
    def fit(
        cls,
        tables: Sequence[Tensor],
        cards: Sequence[Mapping[str, Any]],
        labels: Labels,
        weighed: Rows,
        for_neighbors: bool,
        device: torch.device,
    ) -> tuple[Self, Tensor]:
        """Fit to the landmarks' tables, and return their rows too.

        Args:
            labels: Of the landmarks.
            weighed: The landmarks to weigh the experts on. Too few leave the weights fixed.
        """
        members, prior = _members(tables, cards)
        centres, variances = [], prior.new_empty(len(members))
        truth = _informative(labels[weighed]) if len(members) > 1 else None
        count = 0 if truth is None else len(weighed)
        grams = torch.empty(len(members), count, count, device=device)
        for index, member in enumerate(members):
            rows = tables[member.part][:, member.columns].to(device, torch.float32, copy=True)
            centres.append(rows.mean(0))
            rows -= centres[-1]
            variances[index] = rows.norm().square() / len(rows) + _VARIANCE_FLOOR
            if count:
                rows = rows[torch.from_numpy(weighed)]
                torch.div(_products(rows, rows), variances[index], out=grams[index])
        # The evidence has nothing against an expert that is the same for every image.
        constant = variances < 1.1 * _VARIANCE_FLOOR
        prior = F.normalize(prior.where(~constant, 1e-6 * prior), p=1, dim=0)
        if truth is not None:
            prior = evidence_weights(grams, truth.to(device), prior.to(device))
        del grams
        weights = pruned(prior).tolist()

        kept = [index for index, weight in enumerate(weights) if weight]
        scale = [
            centres[i].new_full(centres[i].shape, math.sqrt(weights[i] / variances[i]))
            for i in kept
        ]
        centre = torch.cat([centres[index] for index in kept])
        fusion = cls(members, weights, for_neighbors, centre, torch.cat(scale))
        landmarks = fusion._scaled(tables, slice(None))
        if landmarks.shape[1] <= len(landmarks) and not for_neighbors:
            return fusion, landmarks.cpu()
        gram = _products(landmarks, landmarks)
        axes = _principal_axes(gram) if for_neighbors else _cholesky_axes(gram)
        fusion = replace(fusion, landmarks=landmarks, axes=axes)
        return fusion, fusion._coordinates(gram).cpu()

    def __call__(self, tables: Sequence[Tensor]) -> Tensor:
        """The rows that a probe takes, on the CPU."""
        chunks = []
        for start in range(0, len(tables[0]), _ROWS_AT_ONCE):
            rows = self._scaled(tables, slice(start, start + _ROWS_AT_ONCE))
            if self.landmarks is not None:
                rows = self._coordinates(_products(rows, self.landmarks))
            chunks.append(rows.cpu())
        return torch.cat(chunks)

    def absorbed_by(self, head: Head, parts: int) -> dict[str, NDArray]:
        """What a predictor stores: a head, and perhaps a projection, of the concatenated parts."""
        if isinstance(head, LinearHead):
            weight, shift = self._pull_back(head.weight, parts)
            state = {**head.state_dict(), "weight": weight, "bias": head.bias + shift}
            return as_arrays("head", state)
        assert self.axes is not None
        weight, bias = self._pull_back(torch.eye(len(self.axes)).to(self.axes), parts)
        projection = as_arrays("projection", {"weight": weight, "bias": bias})
        return as_arrays("head", head) | projection

    def describe(self, names: Sequence[str], cards: Sequence[Mapping[str, Any]]) -> list[dict]:
        """Every expert with its weight, ready for JSON. `experts_in_use` reads it back."""
        return [
            {
                "part": names[part],
                "stage": "output" if stage is None else cards[part]["stages"][stage]["name"],
                "pooling": pooling,
                "weight": weight,
                "place": [part, stage],
            }
            for (part, (stage, pooling), _), weight in zip(self.members, self.weights, strict=True)
        ]

    @cached_property
    def _kept(self) -> list[_Member]:
        return [member for member, weight in zip(self.members, self.weights, strict=True) if weight]

    def _scaled(self, tables: Sequence[Tensor], rows: slice) -> Tensor:
        scaled = self.centre.new_empty(len(tables[0][rows]), len(self.centre))
        widths = [member.columns.stop - member.columns.start for member in self._kept]
        for member, columns in zip(self._kept, scaled.split(widths, dim=1), strict=True):
            columns.copy_(tables[member.part][rows, member.columns])
        return scaled.sub_(self.centre).mul_(self.scale)

    def _coordinates(self, products: Tensor) -> Tensor:
        assert self.axes is not None
        rows = _products(products, self.axes)
        return F.normalize(rows) if self.for_neighbors else rows

    def _pull_back(self, weight: Tensor, parts: int) -> tuple[Tensor, Tensor]:
        """A linear map of the rows, as an affine one of what `concatenate` makes of the experts."""
        if self.landmarks is not None and self.axes is not None:
            weight = weight @ self.axes @ self.landmarks
        weight = weight * self.scale
        return weight * math.sqrt(parts), -weight @ self.centre


class Projection(nn.Module):
    """What `Fusion.absorbed_by` leaves in front of a head that is not linear."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = nn.Buffer(weight), nn.Buffer(bias)

    def forward(self, experts: Tensor) -> Tensor:
        return F.normalize(F.linear(experts, self.weight, self.bias))


def experts_in_use(described: Sequence[Mapping[str, Any]], part: int) -> list[Expert]:
    """Those of a part that have weight, from what `Fusion.describe` gave."""
    own = (entry for entry in described if entry["place"][0] == part and entry["weight"])
    return [Expert(entry["place"][1], entry["pooling"]) for entry in own]


def _members(
    tables: Sequence[Tensor], cards: Sequence[Mapping[str, Any]]
) -> tuple[list[_Member], Tensor]:
    """With their fixed weights."""
    members, weights = [], []
    for part, (table, card) in enumerate(zip(tables, cards, strict=True)):
        stages, start = card.get("stages", []), 0
        experts = every_expert(len(stages))
        for expert in experts:
            stop = table.shape[1]
            if expert != OUTPUT:
                stop = start + pooled_dimension(expert.pooling, stages[expert.stage]["channels"])
            members.append(_Member(part, expert, slice(start, stop)))
            start = stop
        depths = [0.0 if expert.stage is None else expert.stage + 1.0 for expert in experts]
        weights.append(fixed_weights(torch.tensor(depths)) / len(tables))
    return members, torch.cat(weights)


def _informative(labels: Labels) -> Tensor | None:
    """`[rows, classes]` of bool, if some class has two rows and lacks another."""
    members = labels != 0 if labels.ndim == 2 else labels[:, None] == np.unique(labels)
    sizes = members.sum(0)
    return torch.from_numpy(members) if ((sizes > 1) & (sizes < len(members))).any() else None


def _products(left: Tensor, right: Tensor) -> Tensor:
    return row_products(left, right) if left.is_cpu else F.linear(left, right)


def _cholesky_axes(gram: Tensor) -> Tensor:
    identity = torch.eye(len(gram)).to(gram)
    factor = torch.linalg.cholesky(torch.add(gram, identity, alpha=_JITTER))
    return torch.linalg.solve_triangular(factor, identity, upper=False).contiguous()


def _principal_axes(gram: Tensor) -> Tensor:
    variances, axes = (own[..., -NEIGHBOR_AXES:] for own in torch.linalg.eigh(gram))
    return (axes / (variances.relu() + _JITTER).sqrt()).T.contiguous()
