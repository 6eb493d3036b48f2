"""Score every trial, rank the pairs, and say which differences are more than noise."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from univfast.evaluation.encoders import passes
from univfast.evaluation.plan import Plan, pair_name
from univfast.evaluation.plan.settings import Settings
from univfast.evaluation.plan.tasks import PreparedTask
from univfast.evaluation.probe import Trials
from univfast.metrics import Interval, Intervals, mean_interval, universality
from univfast.metrics.aggregates import gain_metric, rank
from univfast.metrics.bootstrap import Resamples, resample_episodes, resample_scores
from univfast.metrics.classification import task_score
from univfast.metrics.confidence import intervals

VDC_FACTOR = 2


@dataclass(frozen=True, eq=False)
class Comparison:
    """The tables of an `Evaluation`."""

    scores: pd.DataFrame
    metrics: pd.DataFrame
    reference: str
    ranked_by: str
    intervals: Intervals = field(repr=False)
    episodes: dict[str, pd.DataFrame] = field(repr=False)

    @property
    def best(self) -> str:
        """The first row."""
        return self.scores.index[0]

    @property
    def tied_with_best(self) -> list[str]:
        """The other rows whose gap to the first, in `ranked_by`, may be noise."""
        clear = self.intervals.gaps.excludes_zero[self.ranked_by]
        return [pair for pair in self.metrics.index[1:] if not clear[pair]]


def compare(plan: Plan, trials: Trials, settings: Settings) -> Comparison:
    """Neither Avg nor mNRG from a named reference lets a third pair reorder two others."""
    scores = pd.DataFrame(
        [[score(own[t.name].outcome, t, settings) for t in plan.tasks] for own in trials.values()],
        index=pd.Index(list(trials), name="model"),
        columns=[task.name for task in plan.tasks],
    )
    reference = plan.reference or scores.index[0]
    metrics = universality(scores, reference, vdc_factor=VDC_FACTOR)
    ranked_by = gain_metric(metrics) if plan.reference else "Avg"
    costs = {
        pair_name(model.name, encoder): passes(encoder)
        * sum(part.card.get("multiply_adds") or 0 for part in model.parts)
        for model, encoders in plan.encoders.items()
        for encoder in encoders
    }
    metrics = rank(metrics, ranked_by, pd.Series(costs))
    scores = scores.loc[metrics.index]

    resamples, accuracies = [], {}
    for task in plan.tasks:
        outcomes = [trials[pair][task.name].outcome for pair in scores.index]
        resamples.append(resample(outcomes, task, settings))
        if task.episodes:
            by_episode = np.stack([100 * right.mean(axis=1) for right in outcomes], axis=1)
            accuracies[task.name] = pd.DataFrame(by_episode, columns=scores.index)
    spans = intervals(resamples, scores, reference, VDC_FACTOR)
    if accuracies:  # Means have the interval that few-shot papers report.
        gains = {task: own.sub(own[reference], axis=0) for task, own in accuracies.items()}
        spans = replace(spans, scores=_mean_intervals(accuracies), gains=_mean_intervals(gains))
    return Comparison(scores, metrics, reference, ranked_by, spans, accuracies)


def score(outcome: Any, task: PreparedTask, settings: Settings) -> float:
    if task.episodes:
        return 100 * float(outcome.mean())
    return task_score(outcome, task.task.test.labels, settings.balanced)


def resample(outcomes: list[Any], task: PreparedTask, settings: Settings) -> Resamples:
    # A child generator, since this seed has drawn the episodes.
    (generator,) = np.random.default_rng([settings.seed, *task.name.encode()]).spawn(1)
    test = task.task.test
    if not task.episodes:
        return resample_scores(outcomes, test.labels, generator, test.groups, settings.balanced)
    queries = task.episodes.queries - len(task.task.train)
    groups = queries if test.groups is None else test.groups[queries]
    return resample_episodes(outcomes, groups, generator)


def _mean_intervals(by_task: dict[str, pd.DataFrame]) -> Interval:
    means = pd.DataFrame({task: values.mean() for task, values in by_task.items()})
    margins = pd.DataFrame(
        {task: values.apply(lambda v: mean_interval(v).margin) for task, values in by_task.items()}
    )
    return Interval(means - margins, means + margins)
