"""Where things go in the report's charts, as percentages of their width and height."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import pandas as pd

_MOST_STEPS = 5
_MOST_LOG_TICKS = 7
_DOT_SIZE = 4.5, 7.5  # In percent of a chart's width and height.
_MOST_NUMBERED = 10


@dataclass(frozen=True)
class Axis:
    """Runs from its first tick to its last."""

    ticks: list[float]
    logarithmic: bool = False

    @classmethod
    def linear(cls, values: Iterable[float]) -> Self:
        finite = [value for value in values if math.isfinite(value)]
        low, high = min(finite), max(finite)
        if high - low < 1:
            low, high = (high - 1, high) if high >= 1 else (low, low + 1)
        power = 10 ** math.floor(math.log10((high - low) / _MOST_STEPS))
        step = next(m * power for m in (1, 2, 5, 10) if m * power * _MOST_STEPS >= high - low)
        return cls([n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)])

    @classmethod
    def log(cls, values: Iterable[float]) -> Self:
        values = list(values)
        low, high = min(values) / 1.1, max(values) * 1.1
        powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
        for multiples in (1, 2, 5), (1, 3), (1,):
            ticks = [multiple * 10.0**power for power in powers for multiple in multiples]
            ticks = ticks[sum(t <= low for t in ticks) - 1 : sum(t < high for t in ticks) + 1]
            if len(ticks) <= _MOST_LOG_TICKS:
                break
        return cls(ticks, logarithmic=True)

    def __call__(self, value: float) -> float:
        scale = math.log if self.logarithmic else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return round(100 * (scale(value) - low) / (high - low), 2)


class Dot(NamedTuple):
    pair: str
    rank: int
    cost: float
    x: float
    y: float
    low: float
    high: float
    unbeaten: bool  # No other pair is as good and as cheap, and better in one of the two.
    shift: float | None  # Of its number, sideways, to clear better pairs'. None if it has none.


class Scatter(NamedTuple):
    x: Axis
    y: Axis
    dots: list[Dot]


def scatter(costs: pd.Series, means: pd.Series, low: pd.Series, high: pd.Series) -> Scatter | None:
    """Place each pair that has a cost. All are in the order of the ranking."""
    known = costs.index[costs > 0]
    if known.empty:
        return None
    x, y = Axis.log(costs[known]), Axis.linear([*low[known], *high[known], *means[known]])
    points = {pair: (costs[pair], means[pair]) for pair in known}
    dots: list[Dot] = []
    for pair, (cost, mean) in points.items():
        beaten = any(c <= cost and m >= mean and (c, m) != (cost, mean) for c, m in points.values())
        crowded = beaten and dots and len(points) > _MOST_NUMBERED
        shift = None if crowded else _free_place(dots, x(cost), y(mean))
        rank, heights = list(costs.index).index(pair) + 1, (y(mean), y(low[pair]), y(high[pair]))
        dots.append(Dot(pair, rank, cost, x(cost), *heights, not beaten, shift))
    return Scatter(x, y, dots)


def _free_place(dots: list[Dot], x: float, y: float) -> float | None:
    width, height = _DOT_SIZE
    taken = [d.x + d.shift for d in dots if d.shift is not None and abs(d.y - y) < height]
    shifts = (width * steps for steps in (0, 1, -1, 2, -2, 3, -3) if 0 <= x + width * steps <= 100)
    return next((s for s in shifts if all(abs(x + s - own) > 0.9 * width for own in taken)), None)
