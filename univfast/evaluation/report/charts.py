"""Where things go in the report's charts, as percentages of their width and height."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import pandas as pd

from univfast.metrics import Interval

_MOST_STEPS = 5
_DOT_SIZE = 4.5, 7.5  # In percent of a chart's width and height.


@dataclass(frozen=True)
class Axis:
    """Runs from its first tick to its last."""

    ticks: list[float]
    logarithmic: bool = False

    @classmethod
    def linear(cls, values: Iterable[float]) -> Self:
        finite = [value for value in values if math.isfinite(value)]
        low, high = min(finite), max(finite)
        low = min(low, high - 1)
        power = 10 ** math.floor(math.log10((high - low) / _MOST_STEPS))
        step = next(m * power for m in (1, 2, 5, 10) if m * power * _MOST_STEPS >= high - low)
        return cls([n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)])

    @classmethod
    def log(cls, values: Iterable[float]) -> Self:
        exponents = [math.log10(value) for value in values]
        powers = range(math.floor(min(exponents) - 0.05), math.ceil(max(exponents) + 0.05) + 1)
        return cls([10.0**power for power in powers], logarithmic=True)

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
    shift: float  # Of its label, to the right, to clear the labels of better pairs.


class Scatter(NamedTuple):
    x: Axis
    y: Axis
    dots: list[Dot]


def scatter(costs: Mapping[str, float], means: pd.Series, interval: Interval) -> Scatter:
    """Place each pair that has a cost. `costs` is in the order of the ranking."""
    points = {pair: (cost, means[pair]) for pair, cost in costs.items() if cost > 0}
    low, high = interval.low["Avg"], interval.high["Avg"]
    x, y = Axis.log(cost for cost, _ in points.values()), Axis.linear([*low, *high, *means])
    dots: list[Dot] = []
    for pair, (cost, mean) in points.items():
        beaten = any(c <= cost and m >= mean and (c, m) != (cost, mean) for c, m in points.values())
        shift = 0.0
        while any(_overlap(dot, x(cost) + shift, y(mean)) for dot in dots):
            shift += _DOT_SIZE[0]
        heights = y(mean), y(low[pair]), y(high[pair])
        dots.append(
            Dot(pair, list(costs).index(pair) + 1, cost, x(cost), *heights, not beaten, shift)
        )
    return Scatter(x, y, dots)


def _overlap(dot: Dot, x: float, y: float) -> bool:
    return abs(dot.x + dot.shift - x) < 0.9 * _DOT_SIZE[0] and abs(dot.y - y) < _DOT_SIZE[1]
