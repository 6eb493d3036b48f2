"""The `fused` encoder: the experts of a model's parts, weighted for one task.

Each expert's unit rows are centred, and scaled to a variance that is its weight. Side by side they
are too wide to keep for many images, so a probe gets their coordinates in the span of some training
images, the landmarks (Nystrom's method). All of this is affine, and a linear probe absorbs it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from univfast.common.records import as_arrays
from univfast.common.sampling import Labels, Rows
from univfast.evaluation.classifiers.heads import Head, LinearHead
from univfast.evaluation.fusion.basis import Basis
from univfast.evaluation.fusion.weights import evidence_weights, fixed_weights, pruned
from univfast.features.backbones.experts import OUTPUT, Expert, every_expert
from univfast.features.encodings.stage_poolings import pooled_dimension
from univfast.ops.products import products

# Experts are cached in float16, whose rounding must not be scaled up into a signal.
_VARIANCE_FLOOR = 1e-5
_ROWS_AT_ONCE = 512


class _Member(NamedTuple):
    part: int
    expert: Expert
    start: int  # In its part's table.
    width: int

    def read(self, tables: Sequence[Tensor], rows: slice) -> Tensor:
        return tables[self.part][rows, self.start : self.start + self.width]


@dataclass(frozen=True, eq=False)
class Fusion:
    """Takes a table of experts for each part, as `ExpertReader` gives them."""

    weights: dict[_Member, float]
    centre: Tensor  # [D], for the columns of the members that have weight.
    scale: Tensor  # [D]
    basis: Basis
    for_neighbors: bool  # Then the rows are short, and of unit length.

    @classmethod
    def fit(
        cls,
        tables: Sequence[Tensor],
        cards: Sequence[Mapping[str, Any]],
        labels: Labels,
        weighed: Rows,
        *,
        is_sample: bool,
        for_neighbors: bool,
        device: torch.device,
    ) -> tuple[Self, Tensor]:
        """Fit to the landmarks' tables, and return their rows too.

        Args:
            labels: Of the landmarks.
            weighed: The landmarks to weigh the experts on. Too few leave the weights fixed.
            is_sample: Whether there are other training images. The landmarks do not span those, so
                the networks' outputs are then kept whole, and a probe has all that `avg` gives.
        """
        members, prior = _members(tables, cards)
        truth = _informative(labels[weighed]) if len(members) > 1 else None
        weighed = weighed[:0] if truth is None else weighed
        centres, variances, grams = _moments(tables, members, weighed, device)
        # The evidence has nothing against an expert that is the same for every image.
        constant = variances < 1.1 * _VARIANCE_FLOOR
        shares = F.normalize(prior.to(device) * torch.where(constant, 1e-6, 1), p=1, dim=0)
        if truth is not None:
            shares = evidence_weights(grams, truth.to(device), shares)
        del grams
        shares = pruned(shares)

        weights = dict(zip(members, shares.tolist(), strict=True))
        widths = torch.tensor([member.width for member in members], device=device) * (shares > 0)
        centre = torch.cat(list(compress(centres, weights.values())))
        scale = (shares / variances).sqrt().repeat_interleave(widths)
        rows = _columns(tables, weights, slice(None), device).sub_(centre).mul_(scale)
        if for_neighbors:
            basis, rows = Basis.principal(rows)
        else:
            whole = torch.tensor([is_sample and member.expert == OUTPUT for member in members])
            basis, rows = Basis.spanning(rows, whole.to(device).repeat_interleave(widths))
        fusion = cls(weights, centre, scale, basis, for_neighbors)
        return fusion, fusion._finished(rows)

    def __call__(self, tables: Sequence[Tensor]) -> Tensor:
        """The rows that a probe takes, on the CPU."""
        chunks = []
        for start in range(0, len(tables[0]), _ROWS_AT_ONCE):
            own = slice(start, start + _ROWS_AT_ONCE)
            rows = _columns(tables, self.weights, own, self.centre.device)
            chunks.append(self._finished(self.basis(rows.sub_(self.centre).mul_(self.scale))))
        return torch.cat(chunks)

    def absorbed_by(self, head: Head, parts: int) -> dict[str, NDArray]:
        """What a predictor stores: a head, and perhaps a projection, of the concatenated parts."""
        if isinstance(head, LinearHead):
            weight, shift = self._pull_back(head.weight, parts)
            state = {**head.state_dict(), "weight": weight, "bias": head.bias + shift}
            return as_arrays("head", state)
        weight, bias = self._pull_back(torch.eye(len(self.basis.axes)).to(self.scale), parts)
        return as_arrays("head", head) | as_arrays("projection", {"weight": weight, "bias": bias})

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
            for (part, (stage, pooling), *_), weight in self.weights.items()
        ]

    def _finished(self, rows: Tensor) -> Tensor:
        return (F.normalize(rows) if self.for_neighbors else rows).cpu()

    def _pull_back(self, weight: Tensor, parts: int) -> tuple[Tensor, Tensor]:
        """A linear map of the rows, as an affine one of what `concatenate` makes of the experts."""
        weight = self.basis.pull_back(weight) * self.scale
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
            members.append(_Member(part, expert, start, stop - start))
            start = stop
        depths = [0.0 if expert.stage is None else expert.stage + 1.0 for expert in experts]
        weights.append(fixed_weights(torch.tensor(depths)) / len(tables))
    return members, torch.cat(weights)


def _informative(labels: Labels) -> Tensor | None:
    """`[rows, classes]` of bool, if some class has two rows and lacks another."""
    members = labels != 0 if labels.ndim == 2 else labels[:, None] == np.unique(labels)
    sizes = members.sum(0)
    return torch.from_numpy(members) if ((sizes > 1) & (sizes < len(members))).any() else None


def _moments(
    tables: Sequence[Tensor], members: Sequence[_Member], weighed: Rows, device: torch.device
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Each member's mean, its variance, and the Gram matrix of `weighed` at unit variance."""
    centres, variances = [], torch.empty(len(members), device=device)
    grams = torch.empty(len(members), len(weighed), len(weighed), device=device)
    for index, member in enumerate(members):
        rows = member.read(tables, slice(None)).to(device, torch.float32, copy=True)
        centres.append(rows.mean(0))
        rows -= centres[-1]
        variances[index] = rows.norm(dim=1).square().mean() + _VARIANCE_FLOOR
        if len(rows := rows[torch.from_numpy(weighed)]):
            torch.div(products(rows, rows), variances[index], out=grams[index])
    return centres, variances, grams


def _columns(
    tables: Sequence[Tensor], weights: Mapping[_Member, float], rows: slice, device: torch.device
) -> Tensor:
    """Those of the members that have weight, in float32."""
    kept = [member.read(tables, rows) for member, weight in weights.items() if weight]
    return torch.cat(kept, dim=1).to(device, torch.float32)
