import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, average_precision_score

from univfast.metrics import intervals, resample_scores, task_score, universality


@given(st.integers(0, 10**6), st.integers(1, 25))
def test_scores_are_scikit_learns_under_ties_weights_and_left_out_images(seed, images):
    generator = np.random.default_rng(seed)
    decisions = generator.integers(5, size=(images, 3)).astype(np.float32)
    counts = generator.integers(3, size=(2, images))
    classes, matrix = generator.integers(3, size=images), generator.integers(-1, 2, (images, 3))
    counts[:, 0], matrix[0, 0] = 1, 1

    for row, weights in enumerate(counts):
        accuracy = accuracy_score(classes, decisions.argmax(axis=1), sample_weight=weights)
        assert task_score(decisions, classes, counts)[row] == pytest.approx(100 * accuracy)
        precisions = [
            average_precision_score(truth[used], column[used], sample_weight=weights[used])
            for truth, column in zip(matrix.T, decisions.T, strict=True)
            if truth[used := (truth >= 0) & (weights > 0)].any()
        ]
        expected = 100 * np.mean(precisions)
        assert task_score(decisions, matrix, counts)[row] == pytest.approx(expected)


def bootstrap(**wrong):
    """Intervals on one task of 400 images, for models that get the given ones wrong."""
    decisions = [np.eye(2)[np.isin(np.arange(400), rows).astype(int)] for rows in wrong.values()]
    resampled = resample_scores(decisions, np.zeros(400, int), np.random.default_rng(0))
    return intervals(resampled[..., None], pd.Index(wrong), pd.Index(["task"]), "base", 2)


def test_the_interval_of_an_accuracy_is_the_binomial_one():
    scores = bootstrap(base=range(80)).scores
    expected = np.array(scipy.stats.binom.interval(0.95, 400, 0.8)) / 4
    np.testing.assert_allclose([scores.low.iloc[0, 0], scores.high.iloc[0, 0]], expected, atol=0.5)


def test_pairing_tells_a_steady_gain_from_an_equal_one_by_luck():
    found = bootstrap(steady=range(70), lucky=range(100, 170), base=range(80))
    assert found.scores.low.loc["steady", "task"] < 80 < found.scores.high.loc["steady", "task"]
    clear = found.gains.excludes_zero["task"]
    assert clear.to_dict() == {"steady": True, "lucky": False, "base": False}
    assert list(found.gaps.excludes_zero["mNRG"]) == [False, False, True]


@pytest.mark.filterwarnings("error")
def test_a_resample_with_a_perfect_reference_is_passed_over_in_silence():
    metrics = bootstrap(flawless=[], base=[0]).metrics
    assert metrics.low.loc["flawless", "mNRG"] == metrics.high.loc["flawless", "mNRG"] == 100
    assert bootstrap(base=[]).metrics.low["mNRG"].isna().all()


def test_every_resample_is_aggregated_as_a_table_of_its_own():
    stack = np.random.default_rng(0).integers(50, 60, (41, 4, 3)).astype(float)
    models = pd.Index(list("abcd"))
    tables = [universality(pd.DataFrame(table, models), "c") for table in stack]
    found = intervals(stack, models, pd.RangeIndex(3), "c", 2).metrics
    np.testing.assert_allclose([found.low, found.high], np.sort(tables, axis=0)[[1, -2]], atol=1e-9)
