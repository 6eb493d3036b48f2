"""What a registered op demands of its arguments, so that no caller can send a kernel out of bounds.

The public functions check more, and name the user's own arguments. These checks guard the other way
in: `torch.ops.univfast`, and the compiled or exported programs that call it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from univfast.common.arrays import as_tensor
from univfast.common.checks import check_integer, check_shape
from univfast.ops import backends
from univfast.ops.reference import real_type

ArgumentSpec: TypeAlias = Mapping[str, str | tuple[int, str | None] | Callable[[Any], object]]
"""One clause for each argument that sizes memory, checked in order.

A tensor's clause is its type, then its axes, as in "Real B K D+". The type is T (any float, the
same throughout), Real (the type of sums over T), Wide (float32 or float64) or int64. An axis takes
its size where it is first named; "+" rules out 0, "..." is any leading axes, and "2*K" a product.
"|" separates forms of different ranks. An integer's clause is its least value, and the axis or
argument that bounds it. A function checks a number itself. The first argument may be a list of
maps, which differ only in their last two axes.
"""


_MOST_REMEMBERED = 1024


def argument_checker(
    spec: ArgumentSpec | Callable[..., object], names: Sequence[str]
) -> Callable[[Sequence[Any]], None]:
    """Checks positional arguments. That outlasts a small kernel, so it remembers what passed.

    Where clauses cannot say it, `spec` is a function of all the arguments.
    """
    passed: set[object] = set()

    def check(arguments: Sequence[Any]) -> None:
        signature = tuple(map(_signature, arguments))
        if signature in passed:
            return
        if callable(spec):
            spec(*arguments)
        else:  # Torch leaves out the last arguments where they have their defaults.
            _check_all(spec, dict(zip(names, arguments, strict=False)))
        if len(passed) >= _MOST_REMEMBERED:
            passed.clear()
        passed.add(signature)

    return check


def _signature(value: object) -> object:
    """All that a clause may look at."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device, value.layout
    return tuple(map(_signature, value)) if isinstance(value, list) else value


def _check_all(spec: ArgumentSpec, arguments: Mapping[str, Any]) -> None:
    name, lead = next(iter(arguments.items()))
    if isinstance(lead, list):
        return _check_levels(spec, arguments, name)
    typed = next(arguments[name] for name, clause in spec.items() if _names_t(clause))
    known: dict[str, Any] = {"T": typed.dtype if isinstance(typed, Tensor) else typed}
    if not known["T"].is_floating_point:
        raise TypeError(f"expected a floating-point type, got {known['T']}")
    for name, clause in spec.items():
        value = arguments.get(name)
        if value is None:
            continue
        if callable(clause):
            clause(value)
        elif isinstance(clause, tuple):
            _check_range(name, value, *clause, known, lead)
        elif isinstance(value, Tensor):
            forms = [form.split() for form in clause.split("|")]
            kind, *axes = next((form for form in forms if len(form) == value.ndim + 1), forms[0])
            _check_type(name, as_tensor(name, value, lead), kind, known)
            _check_shape(name, value, axes, known)


def _check_levels(spec: ArgumentSpec, arguments: Mapping[str, Any], name: str) -> None:
    if not (levels := arguments[name]):
        raise ValueError(f"{name} must hold at least one tensor, got none")
    _check_all(spec, {**arguments, name: levels[0]})
    for level in levels:
        _check_type(name, as_tensor(name, level, levels[0]), "T", {"T": levels[0].dtype})
        check_shape(name, level, *levels[0].shape[:-2], "H", "W")


def _names_t(clause: object) -> bool:
    return isinstance(clause, str) and clause.startswith("T")


def _check_range(
    name: str, value: Any, low: int, bound: str | None, known: dict[str, Any], lead: Tensor
) -> None:
    high = math.inf if bound is None else known[bound]
    if bound is not None and lead.is_cuda:  # whatever has a bound is the size of a selection
        high = min(high, backends.MAX_CUDA_SELECTION)
    for integer in value if isinstance(value, list) else [value]:
        known[name] = check_integer(name, integer, low, high)


def _check_type(name: str, tensor: Tensor, kind: str, known: dict[str, Any]) -> None:
    if kind == "T":
        expected = known["T"]
    elif kind == "int64":
        expected = torch.int64
    else:
        expected = real_type(known["T"] if kind == "Real" else tensor.dtype)
    if tensor.dtype != expected:
        raise TypeError(f"{name} must be {expected}, got {tensor.dtype}")


def _check_shape(name: str, tensor: Tensor, axes: list[str], known: dict[str, Any]) -> None:
    expected: list[int | str] = []
    if axes[0] == "...":
        axes = axes[1:]
        expected += known.setdefault("...", tensor.shape[: max(0, tensor.ndim - len(axes))])
    for axis in (axis.rstrip("+") for axis in axes):
        factors = [int(f) if f.isdigit() else known.get(f, -1) for f in axis.split("*")]
        expected.append(axis if -1 in factors else math.prod(factors))
    check_shape(name, tensor, *expected)
    for axis, size in zip(axes, tensor.shape[tensor.ndim - len(axes) :], strict=True):
        if size == 0 and axis.endswith("+"):
            raise ValueError(f"{name} must have {axis[:-1]} > 0, got shape {list(tensor.shape)}")
        known[axis.rstrip("+")] = size
