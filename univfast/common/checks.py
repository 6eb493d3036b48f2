"""Argument checks whose errors name the argument, what came and what was expected."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor


def check_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
        value = int(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be {_describe(low, high)}, got {value}")
    return value


def check_number(name: str, value: Any, low: float, high: float = math.inf) -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    value = float(value)
    if not (low <= value <= high and value < math.inf):
        raise ValueError(f"{name} must be finite and {_describe(low, high)}, got {value}")
    return value


def check_positive(name: str, value: Any, high: float = float("inf")) -> float:
    if isinstance(value, numbers.Real) and float(value) <= 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return check_number(name, value, 0, high)


def check_flag(name: str, value: Any) -> bool:
    if type(value) is not bool and not isinstance(value, np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")
    return value


def check_shape(name: str, tensor: Tensor, *expected: int | str) -> None:
    """A string in `expected` names an axis of any size."""
    shape = tensor.shape
    if len(shape) == len(expected):
        for size, wanted in zip(shape, expected, strict=True):
            if type(wanted) is not str and size != wanted:
                break
        else:
            return
    raise ValueError(f"{name} must have shape [{', '.join(map(str, expected))}], got {list(shape)}")


def can_read(tensor: Tensor) -> bool:
    """Whether the host may wait for the values: not while a graph is being traced or captured."""
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def check_values(name: str, tensor: Tensor, low: float, high: float = math.inf) -> None:
    """Checks that all values are finite and in range. On a GPU, this waits for them."""
    if tensor.numel() == 0 or not can_read(tensor):
        return
    least, most = (extreme.item() for extreme in tensor.detach().aminmax())
    if not (low <= least and most <= high and most < math.inf):
        where = (~((tensor >= low) & (tensor <= high) & tensor.isfinite())).nonzero()[0].tolist()
        raise ValueError(
            f"{name}{where} is {tensor[tuple(where)].item()}, "
            f"expected a finite value that is {_describe(low, high)}"
        )


def _describe(low: float, high: float) -> str:
    return f"at least {low}" if high == math.inf else f"between {low} and {high}"
