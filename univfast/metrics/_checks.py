"""Checks of settings. Those of the ops would load torch, which scoring does not need."""

import numbers


def check_count(name: str, value: int) -> None:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")


def check_threshold(value: float) -> None:
    if not isinstance(value, numbers.Real) or not 0 < value <= 1:
        raise ValueError(f"threshold must be above 0 and at most 1, got {value!r}")
