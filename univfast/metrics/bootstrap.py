"""The Bayesian bootstrap (Rubin, 1981) of test scores: random weights on whole groups of images.

Every model meets the same weights, so differences are paired. No weight is zero, so no class
ever drops out of a resample.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from univfast.common.sampling import Labels, Rows
from univfast.metrics.aggregates import Floats
from univfast.metrics.classification import class_rankings, image_weights

RESAMPLES = 1000
_RESAMPLES_AT_ONCE = 50


@dataclass(frozen=True, eq=False)
class Resamples:
    """Of several models' scores on one task."""

    scores: Floats  # [estimates, RESAMPLES, models]. If there are two, the truth lies between.
    unseen: Floats  # [RESAMPLES]: the share that one more of the heaviest group would have.


def resample_scores(
    decisions: Sequence[NDArray[Any]],
    labels: Labels,
    generator: np.random.Generator,
    groups: Rows | None = None,
    balanced: bool = False,
) -> Resamples:
    """Resample `task_score` of each model's decisions."""
    groups = np.arange(len(labels)) if groups is None else np.unique_inverse(groups)[1]
    weights = image_weights(labels, balanced)
    masses = np.bincount(groups, weights).astype(float)
    if labels.ndim == 1:
        errors = [np.bincount(groups, weights * (d.argmax(axis=1) != labels)) for d in decisions]
        return _resample_errors(np.stack(errors, axis=1), masses, generator)

    rankings = [class_rankings(own, labels, groups) for own in decisions]
    sums, totals = [], []
    for draws in _draws(len(masses), generator):
        sums.append(np.stack([sum(r.resampled(draws) for r in own) for own in rankings], axis=2))
        totals.append(draws @ masses)
    total = np.concatenate(totals)
    scores = (100 * np.concatenate(sums, axis=1) / total[:, None]).clip(0, 100)
    return Resamples(scores, _unseen(masses, total, generator))


def resample_episodes(
    right: Sequence[NDArray[np.bool_]], groups: Rows, generator: np.random.Generator
) -> Resamples:
    """Resample each model's mean of `right [episodes, queries]`, whose images are in `groups`.

    The luck of the test images adds to that of the episodes, and more episodes do not shrink it.
    """
    groups = np.unique_inverse(groups.ravel())[1]
    errors = np.stack([np.bincount(groups, ~own.ravel()) for own in right], axis=1)
    by_image = _resample_errors(errors.astype(float), np.bincount(groups).astype(float), generator)
    rates = np.stack([(~own).mean(axis=1) for own in right], axis=1)
    by_episode = _resample_errors(rates, np.ones(len(rates)), generator)
    luck = by_episode.scores - 100 * (1 - rates.mean(axis=0))
    return replace(by_image, scores=(by_image.scores + luck).clip(0, 100))


def _resample_errors(errors: Floats, masses: Floats, generator: np.random.Generator) -> Resamples:
    """`errors [groups, models]` is the part of each group's mass that is labelled wrongly."""
    table = np.column_stack([masses, errors])
    sums = np.concatenate([draws @ table for draws in _draws(len(masses), generator)])
    scores = (100 * (1 - sums[:, 1:] / sums[:, :1])).clip(min=0)
    return Resamples(scores[None], _unseen(masses, sums[:, 0], generator))


def _draws(groups: int, generator: np.random.Generator) -> Iterator[Floats]:
    for _ in range(RESAMPLES // _RESAMPLES_AT_ONCE):
        yield generator.standard_exponential((_RESAMPLES_AT_ONCE, groups))


def _unseen(masses: Floats, totals: Floats, generator: np.random.Generator) -> Floats:
    mass = masses.max() * generator.standard_exponential(RESAMPLES)
    return mass / (mass + totals)
