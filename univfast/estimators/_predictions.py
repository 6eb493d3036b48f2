"""Several experts' predictions [n, experts, C] and their labels, checked."""

from typing import Any

import numpy as np
import torch
from sklearn.utils import column_or_1d
from torch import Tensor

from univfast.common.arrays import Array, as_tensor, is_device_array, on_host
from univfast.common.checks import check_shape, check_values
from univfast.ops.reference import real_type

_SUM_TOLERANCE = 0.02  # which rows of bfloat16 need


def as_predictions(P: Any, probabilities: bool, shape: tuple[int, int] | None = None) -> Tensor:
    """Finite floats [n, experts, C], left on their device. `shape` is the fitted (experts, C)."""
    table = as_tensor("P", P if is_device_array(P) else np.asarray(P)).detach()
    if table.is_complex():
        raise TypeError(f"P must hold real numbers, got {table.dtype}")
    if not probabilities and table.ndim == 3 and table.shape[2] == 1:  # binary decisions
        table = torch.nn.functional.pad(table, (1, 0))
    if table.ndim not in (2, 3) or 0 in table.shape[1:] or table.shape[-1] < 2:
        raise ValueError(
            "P must have shape [n, classes] or [n, experts, classes], with two classes or more, "
            f"got {list(table.shape)}"
        )
    table = table.to(real_type(table.dtype) if table.is_floating_point() else torch.float32)
    if probabilities:
        check_values("P", table, 0)
        sums = table.sum(-1)
        for where in ((sums - 1).abs() > _SUM_TOLERANCE).nonzero()[:1].tolist():
            raise ValueError(
                f"P must hold probabilities, but P{where} sums to {sums[tuple(where)]:.3g}. "
                "WeightedFusion(inputs='scores') turns scores into probabilities."
            )
    elif not table.isfinite().all():
        raise ValueError("P contains NaN or infinity")
    table = table[:, None] if table.ndim == 2 else table
    if shape:
        check_shape("P", table, "n", *shape)
    return table


def is_clearly_more(hits: int, others: int, count: int) -> bool:
    """Among `count` rows, by twice the largest standard error that the difference can have."""
    return hits > others + 2 * count**0.5


def as_columns(y: Any, predictions: Tensor) -> tuple[Array, Tensor]:
    """The class of each column, and each row's true column.

    Whole numbers below the column count name columns, so some classes may be absent. Any other
    labels are matched to the columns in sorted order, as scikit-learn's classifiers have them.
    """
    count, _, width = predictions.shape
    y = column_or_1d(on_host(y), warn=True)
    if len(y) != count or count < 2:
        raise ValueError(f"P and y must have the same two rows or more, got {count} and {len(y)}")
    classes, columns = np.unique(y, return_inverse=True)
    if y.dtype.kind in "iuf" and np.isin(classes, np.arange(width)).all():
        best = on_host(predictions.mean(1).argmax(1))
        if classes[0] > 0 and is_clearly_more(np.sum(best == y - 1), np.sum(best == y), count):
            raise ValueError(
                f"y has no {width}, so it would name the columns of P from 0, but it matches them "
                "as if counted from 1: pass y - 1"
            )
        classes, columns = np.arange(width), y
    if len(classes) != width:
        raise ValueError(
            f"y must hold column numbers from 0 to {width - 1}, or one distinct label for each of "
            f"the {width} columns of P, got {len(classes)} from {classes[0]} to {classes[-1]}"
        )
    return classes, torch.tensor(columns, dtype=torch.int64, device=predictions.device)
