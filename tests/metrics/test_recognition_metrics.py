import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

from univfast import metrics
from univfast.metrics import Detections, Objects

A, B, FAR = [0, 0, 99, 99], [30, 0, 129, 99], [500, 500, 599, 599]
NOTHING = Detections([], [], [])
seeds = st.integers(0, 2**32 - 1)


def ranked(*boxes, label="cat"):
    return Detections(boxes, [label] * len(boxes), -np.arange(len(boxes)))


def cats(*boxes, difficult=None):
    return Objects(boxes, ["cat"] * len(boxes), difficult)


@given(seeds, st.integers(1, 6))
def test_top_k_error_agrees_with_sklearn(seed, k):
    generator = np.random.default_rng(seed)
    scores, labels = generator.normal(size=(30, 7)), generator.integers(0, 7, 30)
    accuracy = sklearn_metrics.top_k_accuracy_score(labels, scores, k=k, labels=range(7))
    assert metrics.top_k_error(scores, labels, k) == pytest.approx(100 - 100 * accuracy)


def test_constant_scores_are_right_only_for_the_first_classes():
    assert metrics.top_k_error(np.zeros((10, 10)), np.arange(10), 3) == pytest.approx(70)


@pytest.mark.parametrize(
    ("relevant", "eleven_point", "expected"),
    [
        ([1, 0, 1], False, 5 / 6),
        ([1, 0, 1], True, 28 / 33),
        ([0, 1, 1], False, 2 / 3),
        ([-1, 1, 0], False, 1),
        ([1] * 3 + [0] * 10 + [1] * 7, True, (4 + 7 / 2) / 11),  # a recall of exactly 0.3
    ],
)
def test_average_precision_of_worked_rankings(relevant, eleven_point, expected):
    scores = -np.arange(len(relevant))
    assert metrics.average_precision(scores, relevant, eleven_point) == pytest.approx(
        100 * expected
    )


@given(seeds)
def test_average_precision_is_the_envelope_of_sklearns_curve(seed):
    generator = np.random.default_rng(seed)
    scores, relevant = generator.integers(0, 9, 40), np.append(generator.random(39) < 0.3, True)
    precision, recall, _ = sklearn_metrics.precision_recall_curve(relevant, scores)
    expected = -np.diff(recall) @ np.maximum.accumulate(precision[:-1])
    assert metrics.average_precision(scores, relevant) == pytest.approx(100 * expected)


def test_mean_average_precision_skips_classes_without_a_positive():
    scores, relevant = [[2, 2, 2], [1, 1, 1]], [[1, 0, 0], [0, 1, 0]]
    assert metrics.average_precision(scores, relevant) == pytest.approx(75)


@given(seeds)
def test_iou_agrees_with_torchvision(seed):
    boxes = np.sort(np.random.default_rng(seed).random((12, 2, 2)), 1).reshape(12, 4)
    expected = torchvision.ops.box_iou(torch.tensor(boxes[:5]), torch.tensor(boxes[5:]))
    np.testing.assert_allclose(metrics.box_iou(boxes[:5], boxes[5:]), expected)


def test_inclusive_boxes_own_their_last_pixel():
    assert metrics.box_iou([[0, 0, 1, 0]], [[1, 0, 2, 0]], inclusive=True) == pytest.approx(1 / 3)
    assert metrics.box_iou([[0, 0, 1, 0]], [[1, 0, 2, 0]]) == 0


def test_localization_needs_the_label_and_the_box_within_k_guesses():
    guesses = [ranked(FAR, A), ranked(A, label="dog"), NOTHING, ranked(A)]
    truths = [cats(A), cats(A), cats(A), cats(FAR, A)]
    assert metrics.localization_error(guesses, truths) == 50
    assert metrics.localization_error(guesses, truths, k=1) == 75


def test_an_iou_of_one_half_counts_for_corloc_but_not_for_localization():
    guesses, truths = [ranked([0, 0, 10, 5])], [cats([0, 0, 10, 10])]
    assert metrics.corloc(guesses, truths) == 100
    assert metrics.localization_error(guesses, truths) == 100


def test_corloc_takes_the_best_box_and_averages_over_classes():
    guesses = [Detections([A, FAR], ["cat"] * 2, [0, 1]), ranked(A), ranked(A, label="dog")]
    assert metrics.corloc(guesses, [cats(A), cats(A), Objects([A], ["dog"])]) == 75


def test_proposal_recall_counts_true_boxes():
    assert metrics.proposal_recall([[B], []], [[A, FAR, B], [A]]) == 50


@pytest.mark.parametrize("score", [metrics.voc_detection_map, metrics.ilsvrc_detection_map])
def test_rules_that_both_challenges_share(score):
    assert score([ranked(A, A, FAR)], [cats(A, FAR)]) == pytest.approx(500 / 6)  # a duplicate
    assert score([ranked(A), NOTHING], [cats(A), cats(A)]) == 50  # a miss
    assert score([NOTHING], [cats(A)]) == 0
    assert score([ranked(A), ranked(A, label="dog")], [cats(A), cats()]) == 100
    assert score([ranked(FAR, FAR, A)], [cats(A, FAR, difficult=[0, 1])]) == 100


def test_only_ilsvrc_falls_back_on_the_second_best_box():
    assert metrics.voc_detection_map([ranked(A, A)], [cats(A, B)]) == 50
    assert metrics.voc_detection_map([ranked(A, A)], [cats(A, B)], True) == pytest.approx(600 / 11)
    assert metrics.ilsvrc_detection_map([ranked(A, A)], [cats(A, B)]) == 100


@pytest.mark.parametrize(
    ("side", "guess", "expected"),
    [(10, (5, 5), 100), (10, (6, 4), 0), (25, (25, 13), 100), (25, (25, 12), 0)],
)
def test_ilsvrc_spares_small_boxes(side, guess, expected):
    assert (
        metrics.ilsvrc_detection_map([ranked([1, 1, *guess])], [cats([1, 1, side, side])])
        == expected
    )


def test_the_blacklist_drops_both_sides():
    guesses, truths = [ranked(FAR), ranked(A)], [cats(A), cats(A)]
    assert metrics.ilsvrc_detection_map(guesses, truths) == 25
    assert metrics.ilsvrc_detection_map(guesses, truths, blacklist=[(0, "cat")]) == 100


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.top_k_error([[0, 1]], [2]), "integers from 0 to 1"),
        (lambda: metrics.top_k_error([[0, np.nan]], [0]), "NaN"),
        (lambda: metrics.top_k_error([[0, 1]], [0, 1]), "one entry for each"),
        (lambda: metrics.average_precision([1, 2], [0, 0]), "at least one 1"),
        (lambda: metrics.average_precision([1, 2], [1, -1]), "irrelevant items by 0"),
        (lambda: metrics.average_precision([1, 2], [1, 2]), "irrelevant items by 0"),
        (lambda: metrics.corloc([NOTHING], []), "got 1 and 0"),
        (lambda: metrics.corloc([ranked([5, 0, 1, 1])], [cats(A)]), r"detections\[0\].boxes\[0\]"),
        (lambda: metrics.corloc([NOTHING], [Objects([A], [])]), r"truths\[0\].labels"),
        (lambda: metrics.voc_detection_map([ranked(A)], [cats()]), "at least one box"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
