"""Semfeat's bank: one linear classifier for each concept, on a frozen network's features."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.common.arrays import Array, as_tensor, is_array
from univfast.common.checks import check_positive, check_shape
from univfast.estimators import LinearSVM
from univfast.estimators.validation import as_rows, like
from univfast.features.backbones.storage import StoredModule
from univfast.ops.products import row_products
from univfast.ops.reference import real_type

# A score is one half this many standard deviations above the negatives' mean.
MIDPOINT = 4.0
MIN_NEGATIVES = 10
_SAME_IMAGE = 1 - 1e-4  # As a cosine: another batch or precision moves features a little.
_LEAST_SPREAD = 1e-6  # Less is rounding.
_AT_ONCE = 1024


class ConceptBank(StoredModule):
    """Maps features `[..., dim]` to a score in [0, 1] for each concept, in the order of `names`.

    A concept's classifier depends on its own images and on `negatives`, and on no other concept,
    so the bank grows without retraining. Features are scaled to unit length, and a score is
    `sigmoid(z - 4)`, with z the decision standardised on the negatives.

    Args:
        negatives: The features of diverse images, which all concepts share. A concept's own
            images are left out of them, so they may be a sample of all the concepts' images.
        C: Of each `LinearSVM`, whose two classes weigh the same.
        names: Room for that many concepts, for `load_state_dict` to fill.
    """

    negatives: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, negatives: Array, C: float = 0.1, *, names: Sequence[str] = ()) -> None:
        super().__init__()
        self.C = check_positive("C", C)
        self.names = tuple(names)
        pool = as_rows("negatives", negatives, MIN_NEGATIVES).to(torch.float32, copy=True)
        self.dim = pool.shape[1]
        self.register_buffer("negatives", pool, persistent=False)
        self.register_buffer("weight", pool.new_zeros(len(names), self.dim))
        self.register_buffer("bias", pool.new_zeros(len(names)))

    def add(self, features: Array, labels: Iterable[str | Sequence[str]]) -> Self:
        """Learn a new concept for each name in `labels`, which gives a row one name or several."""
        rows = self._unit_rows("features", features)
        members = _rows_by_name(labels, len(rows))
        self._check_new(list(members))
        pool = self._unit_rows("negatives", self.negatives)
        planes = [self._learn(name, rows[own], pool) for name, own in members.items()]
        return self._append(list(members), planes)

    def add_classifiers(self, names: Iterable[str], weight: Array) -> Self:
        """Take in linear classifiers `[concepts, dim]` trained elsewhere, such as a network's own.

        Calibration replaces their biases.
        """
        names, directions = list(names), self._unit_rows("weight", weight)
        check_shape("weight", directions, len(names), self.dim)
        self._check_new(names)
        pool = self._unit_rows("negatives", self.negatives)
        return self._append(names, [_calibrate(part, pool) for part in directions.split(_AT_ONCE)])

    def forward(self, features: Tensor) -> Tensor:
        """The scores `[..., concepts]`, with gradients."""
        unit = self._scaled(features)
        # Calibration would magnify the rounding errors of a 16-bit product.
        with torch.autocast(features.device.type, enabled=False):
            return F.linear(unit, self.weight, self.bias).sigmoid_()

    @torch.no_grad()
    def transform(self, features: Array) -> Array:
        """The same scores, sooner and without gradients, in the kind of array that comes."""
        rows = as_features(features).to(self.weight.device)
        if not (rows.is_cpu and self.names and self.weight.itemsize >= 4):
            return like(features, self(rows))
        unit = self._scaled(rows)
        scores = row_products(unit.reshape(-1, self.dim).contiguous(), self.weight)
        scores = scores.add_(self.bias).sigmoid_().view(*unit.shape[:-1], len(self.names))
        return like(features, scores)

    def settings(self) -> dict[str, Any]:
        return {"negatives": self.negatives, "C": self.C, "names": self.names}

    def extra_repr(self) -> str:
        return f"dim={self.dim}, concepts={len(self.names)}"

    @torch.autocast("cpu", enabled=False)
    def _learn(self, name: str, positives: Tensor, pool: Tensor) -> Tensor:
        own = torch.stack([(pool @ part.T).amax(1) for part in positives.split(_AT_ONCE)]).amax(0)
        others = own < _SAME_IMAGE
        if others.sum() < MIN_NEGATIVES:
            raise ValueError(
                f"{str(name)!r} needs {MIN_NEGATIVES} negatives that are not its own images, "
                f"and has {int(others.sum())}: make the bank with more diverse negatives"
            )
        negatives = pool if others.all() else pool[others]
        rows = torch.cat([positives, negatives])
        svm = LinearSVM(self.C, class_weight="balanced")
        svm.fit(rows, torch.arange(len(rows)) < len(positives))
        return _calibrate(torch.from_numpy(svm.coef_).float(), negatives)

    def _scaled(self, features: Tensor) -> Tensor:
        if not isinstance(features, Tensor):
            raise TypeError(f"a call takes a tensor, got {type(features).__name__}: use transform")
        if features.shape[-1:] != (self.dim,):
            raise ValueError(
                f"features must have shape [..., {self.dim}] like the bank's negatives, "
                f"got {list(features.shape)}"
            )
        exact = features.to(real_type(self.weight.dtype))  # In float16, a zero row would give NaN.
        return F.normalize(exact, dim=-1).to(self.weight.dtype)

    def _unit_rows(self, name: str, values: Array) -> Tensor:
        rows = as_rows(name, values)
        check_shape(name, rows, "rows", self.dim)
        return F.normalize(rows.to("cpu", torch.float32))

    def _check_new(self, names: Sequence[str]) -> None:
        taken = set(self.names)
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"a concept's name must be a string, got {name!r}")
            if name in taken:
                raise ValueError(f"the bank can hold only one concept named {name!r}")
            taken.add(name)

    def _append(self, names: Sequence[str], parts: list[Tensor]) -> Self:
        planes = torch.cat(parts)
        if flat := (~planes.isfinite().all(dim=1)).nonzero().flatten().tolist():
            raise ValueError(
                f"{str(names[flat[0]])!r} gives all negatives one score, so it cannot be "
                "calibrated: are the negatives all alike, or its weights all zero?"
            )
        self.names += tuple(map(str, names))
        self.weight = torch.cat([self.weight, planes[:, :-1].to(self.weight)])
        self.bias = torch.cat([self.bias, planes[:, -1].to(self.bias)])
        return self


def as_features(features: Array) -> Tensor:
    """Finite numbers of any shape, from whatever the bank can learn from."""
    rows = as_tensor("features", features if is_array(features) else np.asarray(features))
    if rows.numel():
        as_rows("features", rows.reshape(-1, *rows.shape[-1:]))
    return rows


@torch.autocast("cpu", enabled=False)
def _calibrate(directions: Tensor, negatives: Tensor) -> Tensor:
    """`[concepts, dim + 1]`: the weights, then the bias, that give `z - MIDPOINT`."""
    unit = F.normalize(directions)
    spread, mean = torch.std_mean(unit @ negatives.T, dim=1, keepdim=True)
    spread = spread.masked_fill(spread < _LEAST_SPREAD, torch.nan)
    return torch.cat([unit / spread, -mean / spread - MIDPOINT], dim=1)


def _rows_by_name(labels: Iterable[str | Sequence[str]], rows: int) -> dict[str, list[int]]:
    if isinstance(labels, str):
        raise TypeError(f"labels must have an entry for each row, got the string {labels!r}")
    if len(labels := list(labels)) != rows:
        raise ValueError(f"labels must have an entry for each of {rows} rows, got {len(labels)}")
    members = defaultdict(list)
    for row, label in enumerate(labels):
        for name in label if isinstance(label, list | tuple | set | frozenset) else [label]:
            if not isinstance(name, str):
                raise TypeError(f"labels must be names or lists of names, got {name!r}")
            members[name].append(row)
    if not members:
        raise ValueError("labels must name at least one concept, got none")
    return members
