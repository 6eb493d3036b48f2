"""Checks of arguments. Those of the ops would load torch, which scoring does not need."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def check_count(name: str, value: int) -> None:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")


def check_threshold(value: float) -> None:
    if not isinstance(value, numbers.Real) or not 0 < value <= 1:
        raise ValueError(f"threshold must be above 0 and at most 1, got {value!r}")


def check_comparable(name: str, predicted: NDArray[Any], labels: NDArray[Any]) -> None:
    """No name equals a number, so a mixture of the two would score 0."""
    first, second = predicted.flat[0], labels.flat[0]
    if isinstance(first, str) != isinstance(second, str):
        raise TypeError(
            f"{name} and labels must both be names or both be numbers, got {first} and {second}"
        )


def as_scores(scores: ArrayLike, ndim: int) -> NDArray[np.floating]:
    table = np.asarray(scores)
    table = table if table.dtype.kind == "f" else table.astype(np.float64)
    if table.ndim != ndim:
        raise ValueError(f"scores must have {ndim} axes, got shape {list(table.shape)}")
    if np.isnan(table).any():
        raise ValueError("scores contains NaN")
    return table


def as_columns(labels: ArrayLike, table: NDArray[np.floating]) -> NDArray[np.integer]:
    """The true column of each row of scores."""
    truth = np.asarray(labels)
    if truth.shape != table.shape[:1] or not len(truth):
        raise ValueError(
            f"labels must have one entry for each of at least one row of scores, got shapes "
            f"{list(truth.shape)} and {list(table.shape)}"
        )
    columns = np.arange(table.shape[1])
    if truth.dtype.kind not in "iu" or not np.isin(truth, columns).all():
        raise ValueError(f"labels must be integers from 0 to {len(columns) - 1}")
    return truth
