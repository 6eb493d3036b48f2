"""Figures in words, the same in the report and in the terminal."""

import math
from collections.abc import Mapping
from typing import Any


def number(value: float, sign: str = "") -> str:
    if math.isnan(value):
        return "\N{EN DASH}"
    return f"{value:{sign}z.1f}".replace("-", "\N{MINUS SIGN}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def duration(seconds: float) -> str:
    """To two figures, which is all that a timing is good for."""
    value, unit = (1000 * seconds, "ms") if seconds < 1 else (seconds, "s")
    return f"{float(f'{value:.2g}'):,g} {unit}"


def measure(tasks: Mapping[str, Mapping[str, Any]]) -> str:
    """What the mean score over these tasks is a measure of."""
    kinds = {
        f"{own['episodes']['ways']}-way accuracy" if "episodes" in own else own["metric"]
        for own in tasks.values()
    }
    if len(tasks) == 1:
        return kinds.pop()
    return f"mean {kinds.pop()}" if len(kinds) == 1 and "mAP" not in kinds else "mean score"
