"""The intervals against exact ones, and their coverage and power in seeded simulations."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from univfast.metrics.bootstrap import resample_scores
from univfast.metrics.classification import task_score
from univfast.metrics.confidence import intervals


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def analyse(tasks, labels, generator, groups=None, reference=-1):
    """`tasks` holds each model's decisions. Return scores and intervals, the best model first."""
    scores = pd.DataFrame([[task_score(d, labels, True) for d in own] for own in tasks]).T
    scores = scores.loc[scores.mean(axis=1).sort_values(ascending=False, kind="stable").index]
    resamples = [
        resample_scores([own[model] for model in scores.index], labels, generator, groups, True)
        for own in tasks
    ]
    return scores, intervals(resamples, scores, range(len(scores))[reference], 2)


def deciding(labels, right):
    classes = max(2, labels.max() + 1)
    return np.eye(classes)[np.where(right, labels, (labels + 1) % classes)]


def wrong_on(labels, rows):
    return deciding(labels, ~np.isin(np.arange(len(labels)), rows))


def ends(interval, column=0):
    return interval.low[column].iloc[0], interval.high[column].iloc[0]


def coverage(truth, draw, runs, generator, groups=None):
    found = [
        ends(analyse([[d]], y, generator, groups)[1].scores) for d, y in map(draw, range(runs))
    ]
    return np.mean([low <= truth <= high for low, high in found])


@pytest.mark.parametrize(("images", "errors"), [(20, 0), (20, 1), (20, 20), (60, 30), (400, 80)])
def test_the_interval_of_an_accuracy_is_clopper_and_pearsons(images, errors, generator):
    labels = np.arange(images) % 2
    _, found = analyse([[wrong_on(labels, range(errors))]], labels, generator)
    exact = 100 * np.array(stats.binomtest(images - errors, images).proportion_ci())
    for interval, column in (found.scores, 0), (found.metrics, "Avg"):
        np.testing.assert_allclose(ends(interval, column), exact, atol=0.1 * np.ptp(exact))


def test_perfect_tasks_together_are_as_sure_as_one_of_their_size(generator):
    labels = np.arange(20) % 2
    _, found = analyse([[wrong_on(labels, [])]] * 6, labels, generator)
    exact = 100 * stats.binomtest(120, 120).proportion_ci().low
    assert ends(found.metrics, "Avg") == (pytest.approx(exact, abs=0.5), 100)
    assert found.metrics.low["mNRG"].isna().all()


@pytest.mark.parametrize("images", [20, 50])
def test_every_true_accuracy_is_covered(images, generator):
    labels, hits = np.arange(images) % 2, np.arange(images + 1)
    found = [analyse([[wrong_on(labels, range(k, images))]], labels, generator)[1] for k in hits]
    low, high = np.array([ends(own.scores) for own in found]).T
    for truth in np.linspace(0.5, 99.5, 100):
        assert (
            stats.binom.pmf(hits, images, truth / 100) @ ((low <= truth) & (truth <= high)) > 0.93
        )


@pytest.mark.parametrize(
    ("sizes", "recalls"),
    [([194, 6], [0.95, 0.8]), ([1] * 40, [0.9] * 40), ([60, 3, 3, 3], [0.99, 0.9, 0.5, 0.1])],
)
def test_a_mean_of_recalls_is_covered_with_rare_classes(sizes, recalls, generator):
    labels = np.repeat(np.arange(len(sizes)), sizes)

    def draw(_):
        return deciding(labels, generator.random(len(labels)) < np.take(recalls, labels)), labels

    assert coverage(100 * np.mean(recalls), draw, 60, generator) >= 0.92


def test_images_that_share_their_luck_count_as_one(generator):
    groups = np.arange(24).repeat(10)

    def draw(_):
        return deciding(groups % 2, (generator.random(24) < 0.8)[groups]), groups % 2

    assert coverage(80, draw, 60, generator, groups) >= 0.92
    assert coverage(80, draw, 30, generator) < 0.7


@pytest.mark.parametrize(
    ("classes", "positives", "signal", "siblings"),
    [(20, 3, 1.6, 1), (2, 3, 1.6, 1), (10, 1, 1, 1), (8, 3, 1.6, 4), (3, 30, 1.5, 1)],
)
def test_map_is_covered_however_few_the_positives(classes, positives, signal, siblings, generator):
    def draw(_, scale=1):
        column = np.arange(100 * scale) < positives * scale
        labels = generator.permuted(np.tile(column, (classes, 1)), axis=1).T.astype(int)
        return generator.normal(signal * labels).repeat(siblings, 0), labels.repeat(siblings, 0)

    truth, groups = task_score(*draw(0, scale=500)), np.arange(100).repeat(siblings)
    assert coverage(truth, draw, 14, generator, groups) >= 0.92


def test_the_interval_of_map_narrows_with_many_positives(generator):
    labels = (generator.random((2000, 4)) < 0.25).astype(int)
    _, found = analyse([[generator.normal(1.5 * labels)]], labels, generator)
    assert np.ptp(ends(found.scores)) < 5


@pytest.mark.parametrize(("won", "lost"), [(4, 0), (8, 0), (10, 5), (16, 4), (30, 22), (40, 18)])
def test_two_models_differ_when_mcnemars_exact_test_says_so(won, lost, generator):
    labels = np.arange(400) % 2
    shared = range(won + lost, won + lost + 50)
    models = [wrong_on(labels, [*own, *shared]) for own in (range(won, won + lost), range(won))]
    _, found = analyse([models], labels, generator)
    differ = stats.binomtest(won, won + lost).pvalue < 0.05
    assert found.gains.excludes_zero.iloc[0, 0] == differ
    assert list(found.gaps.excludes_zero[["Avg", "mNRG"]].iloc[1]) == [differ] * 2


@pytest.mark.parametrize(("models", "tasks"), [(2, 1), (10, 1), (6, 3)])
def test_equal_models_are_seldom_called_behind(models, tasks, generator):
    labels, runs = np.arange(200) % 4, 60

    def run():
        right = generator.random((tasks, models, 200)) < 0.75
        gaps = analyse([[deciding(labels, r) for r in own] for own in right], labels, generator)
        return gaps[1].gaps.excludes_zero[["Avg", "mNRG"]].any()

    assert (sum(run() for _ in range(runs)) <= stats.binom.ppf(0.95, runs, 0.05)).all()


def test_a_real_gap_is_still_seen_among_many_models(generator):
    labels, accuracies, seen = np.arange(600) % 4, np.array([0.8] * 9 + [0.65]), 0
    for _ in range(20):
        right = generator.random((10, 600)) < accuracies[:, None]
        _, found = analyse([[deciding(labels, own) for own in right]], labels, generator)
        seen += found.gaps.excludes_zero.at[9, "Avg"]
    assert seen == 20
