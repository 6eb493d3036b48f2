"""Would more labels help? The winner is fitted again to a half and a quarter of them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from univfast.common.records import Record
from univfast.common.sampling import Rows, hold_out
from univfast.evaluation.compare import VDC_FACTOR, resample, score
from univfast.evaluation.plan.models import Model
from univfast.evaluation.plan.settings import Run
from univfast.evaluation.plan.tasks import PreparedTask
from univfast.evaluation.probe import learning_curve
from univfast.metrics.confidence import intervals

_SHARES = 1 / 2, 1 / 4
_SMALL_GAIN = 2  # In points.


class Point(NamedTuple):
    images: int
    score: float
    low: float
    high: float


class Curve(NamedTuple):
    """`gains` has, for each point but the last, what all the images add to its score."""

    points: list[Point]
    gains: list[Point]

    @property
    def verdict(self) -> str:
        """One of `yes`, `probably`, `little` and `unclear`, which go by the last doubling."""
        last = self.gains[-1]
        if last.low > 0:
            return "yes"
        if min(last.high, 100 - self.points[-1].low) < _SMALL_GAIN:
            return "little"
        return "probably" if last.score > 0 and self.gains[0].low > 0 else "unclear"


def measure_curve(
    model: Model, encoder: str, task: PreparedTask, decisions: NDArray, run: Run
) -> Curve | None:
    """`decisions` are those after training on all. None if no image can be spared."""
    settings = run.settings
    if not (subsets := nested_subsets(task, settings.seed)):
        return None
    outcomes = [*learning_curve(model, encoder, task, run, subsets), decisions]
    sizes = [*map(len, subsets), len(task.task.train)]

    def measure() -> Record:
        scores = pd.DataFrame({task.name: [score(own, task, settings) for own in outcomes]})
        scores.index = scores.index.astype(str)
        spans = intervals(
            [resample(outcomes, task, settings)], scores, scores.index[-1], VDC_FACTOR
        )
        points = scores, spans.scores.low, spans.scores.high
        gains = scores.iloc[-1] - scores, -spans.gains.high, -spans.gains.low
        return Record({"points": np.hstack(points), "gains": np.hstack(gains)})

    key = "curve", task.digest, task.name, outcomes, settings.metric, settings.seed
    arrays = run.cached(key, measure).arrays
    points, gains = (
        [Point(size, *row) for size, row in zip(sizes, arrays[name].tolist(), strict=True)]
        for name in ("points", "gains")
    )
    return Curve(points, gains[:-1])


def nested_subsets(task: PreparedTask, seed: int) -> list[Rows]:
    """Training rows, the fewest first. Each has its share of every class, in whole groups."""
    train, rows = task.task.train, np.arange(len(task.task.train))
    subsets: list[Rows] = []
    for share in _SHARES:
        if (surplus := 1 - share * len(train) / len(rows)) <= 0:  # Large groups overshot it.
            break
        groups = None if train.groups is None else train.groups[rows]
        digests = [task.digests[row] for row in rows]
        if (dropped := hold_out(train.labels[rows], surplus, seed, groups, digests)).any():
            subsets.insert(0, rows := rows[~dropped])
    return subsets
