"""Checks rows of any array kind and `random_state`, and gives results in the rows' kind."""

import numbers
from typing import Any

import numpy as np
import torch
from sklearn.utils import assert_all_finite, check_array, check_random_state
from torch import Tensor

from univfast.common.arrays import Array, as_tensor, is_device_array, keeps_array_kind
from univfast.common.checks import check_integer

FLOATS = (np.float64, np.float32)


def is_float_matrix(X: Any) -> bool:
    """Whether `check_array`, which outlasts a small fit's arithmetic, has nothing to convert."""
    return type(X) is np.ndarray and X.dtype in FLOATS and X.ndim == 2 and X.size > 0


def as_rows(name: str, X: Any, min_rows: int = 1) -> Tensor:
    """Finite floats [rows, features], left on their device."""
    if not is_device_array(X):
        if is_float_matrix(X) and len(X) >= min_rows:
            assert_all_finite(X, input_name=name)
        else:
            floats = (*FLOATS, np.float16)
            X = check_array(X, dtype=floats, ensure_min_samples=min_rows, input_name=name)
        return as_tensor(name, X)
    rows = as_tensor(name, X).detach()
    if rows.is_complex():
        raise TypeError(f"{name} must hold real numbers, got {rows.dtype}")
    if rows.ndim != 2 or len(rows) < min_rows or rows.shape[1] == 0:
        raise ValueError(
            f"{name} must be a matrix of at least {min_rows} x 1, got shape {list(rows.shape)}"
        )
    if len(rows) and not torch.stack(rows.aminmax()).isfinite().all():
        raise ValueError(f"{name} contains NaN or infinity")
    return rows if rows.is_floating_point() else rows.float()


def seed_from(random_state: Any) -> int:
    if isinstance(random_state, numbers.Integral):
        return check_integer("random_state", random_state, 0, 2**32 - 1)
    return int(check_random_state(random_state).randint(2**31))


def like(X: Any, result: Tensor) -> Array:
    """`result` in the kind of array that X is, on its device. Lists and tables get NumPy."""
    return _exported(X, result) if is_device_array(X) else result.cpu().numpy()


@keeps_array_kind
def _exported(X: Array, result: Tensor) -> Tensor:
    return result.to(as_tensor("X", X).device)
