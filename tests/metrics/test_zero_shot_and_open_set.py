import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as peer

from univfast import metrics

seeds = st.integers(0, 2**32 - 1)


def test_intervals_are_196_standard_errors():
    first, second = np.random.default_rng(0).normal(size=(2, 600))
    assert metrics.mean_interval(first) == pytest.approx((first.mean(), 1.96 * stats.sem(first)))
    gain = metrics.paired_difference(first, second)
    assert 1.96 * gain.mean / gain.margin == pytest.approx(stats.ttest_rel(first, second).statistic)
    assert not gain.excludes_zero
    assert metrics.paired_difference(first - 0.01, first).excludes_zero
    assert str(metrics.mean_interval([1, 3])) == "2.00 ± 1.96"


def test_harmonic_mean_by_hand():
    labels = np.repeat([0, 1], [5, 10])
    scores = np.eye(2)[[0, 0, 0, 0, 1] + [1, 1] + [0] * 8]
    assert metrics.seen_unseen(scores, labels, [0]) == pytest.approx((80, 20, 32))
    assert metrics.seen_unseen(scores, labels, [True, False], gamma=2) == pytest.approx((0, 100, 0))
    assert metrics.seen_unseen(np.eye(2), [1, 0], [0]) == (0, 0, 0)


@settings(max_examples=15)
@given(seeds)
def test_curve_is_calibrated_stacking_at_every_gamma(seed):
    generator = np.random.default_rng(seed)
    labels, seen = np.append(np.arange(5), generator.integers(5, size=12)), np.arange(5) < 3
    scores = generator.integers(4, size=(17, 5)) + np.eye(5)[labels]
    curve = metrics.seen_unseen_curve(scores, labels, seen)
    for gamma, S, U in zip(*curve, strict=True):
        predictions = (scores - gamma * seen).argmax(1)
        recalls = 100 * peer.recall_score(labels, predictions, average=None)
        assert pytest.approx((recalls[:3].mean(), recalls[3:].mean())) == (S, U)
        assert metrics.seen_unseen(scores, labels, seen, gamma)[:2] == pytest.approx((S, U))
        assert metrics.class_accuracy(predictions, labels) == pytest.approx(recalls.mean())
    assert curve.area == pytest.approx(peer.auc(curve.unseen, curve.seen) / 100)


def test_best_gamma_undoes_a_bias():
    scores, labels = np.eye(4) + np.array([5, 5, 0, 0]), np.arange(4)
    curve = metrics.seen_unseen_curve(scores, labels, [0, 1])
    assert (curve.area, curve.best_gamma) == (100, 5)
    assert metrics.seen_unseen(scores, labels, [0, 1]).harmonic == 0


@settings(max_examples=15)
@given(seeds, st.integers(1, 40))
def test_rejection_matches_scikit_learn(seed, levels):
    generator = np.random.default_rng(seed)
    known, correct = np.arange(70) < 40, generator.random(70) < 0.7
    confidence = generator.integers(levels, size=70) + 3 * known
    assert metrics.auroc(confidence, known) == pytest.approx(
        100 * peer.roc_auc_score(known, confidence)
    )
    false, true, _ = peer.roc_curve(known, confidence, drop_intermediate=False)
    assert metrics.fpr_at_tpr(confidence, known) == pytest.approx(100 * false[true >= 0.95][0])
    wins = (1 + np.sign(confidence[known, None] - confidence[~known])) / 2
    assert metrics.oscr(confidence, known, correct) == pytest.approx(
        100 * (wins * correct[known, None]).mean()
    )


def test_open_set_by_hand():
    known = [1, 1, 1, 1, 0, 0]
    assert metrics.auroc(np.zeros(6), known) == 50
    assert metrics.oscr(known, known, [1, 1, 1, 0, 1, 0]) == 75
    assert metrics.openness(10, 10) == 0
    assert metrics.openness(1, 7) == metrics.openness(2, 10, 6) == 50
    ranked = [[7, 3, 299_999], [5, 1, 2]]
    assert [metrics.vocabulary_accuracy(ranked, [299_999, 5], k) for k in (1, 2, 3)] == [
        50,
        50,
        100,
    ]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (metrics.mean_interval, ([1],), "2 or more"),
        (metrics.paired_difference, ([1, 2], [1, 2, 3]), "same episodes"),
        (metrics.seen_unseen, (np.eye(2), [0, 0], [0]), "one unseen class"),
        (metrics.seen_unseen, (np.eye(2), [0, 1], [2]), "columns from 0 to 1"),
        (metrics.auroc, ([1, 2], [1, 1]), "one as unknown"),
        (metrics.auroc, ([1, np.nan], [1, 0]), "NaN"),
        (metrics.auroc, ([1, 2], [1, -1]), "known must be 2 booleans"),
        (metrics.fpr_at_tpr, ([1, 2], [1, 0], 0.95), "percentage"),
        (metrics.vocabulary_accuracy, ([[1, 2]], [1], 5), "5 or more words"),
    ],
)
def test_bad_arguments(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


def test_names_are_not_scored_against_numbers():
    with pytest.raises(TypeError, match="both be names or both be numbers, got 3 and cat"):
        metrics.vocabulary_accuracy([[3, 1]], ["cat"])
    with pytest.raises(TypeError, match="got cat and 3"):
        metrics.class_accuracy(np.array(["cat"], object), [3])
