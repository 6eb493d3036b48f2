"""Checks of the settings that several estimators share."""

import numbers
from collections.abc import Collection
from typing import Any

from sklearn.utils import check_random_state

from univfast.common.checks import check_integer, check_number


def check_positive(name: str, value: Any, high: float = float("inf")) -> float:
    if isinstance(value, numbers.Real) and float(value) <= 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return check_number(name, value, 0, high)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")
    return value


def seed_from(random_state: Any) -> int:
    if isinstance(random_state, numbers.Integral):
        return check_integer("random_state", random_state, 0, 2**32 - 1)
    return int(check_random_state(random_state).randint(2**31))
