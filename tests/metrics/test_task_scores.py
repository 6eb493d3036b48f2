import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, average_precision_score, recall_score

from univfast.metrics.classification import Ranking, task_score

seeds, sizes = st.integers(0, 10**6), st.integers(1, 25)


@given(seeds, sizes)
def test_scores_are_scikit_learns_under_ties_absent_classes_and_left_out_images(seed, images):
    generator = np.random.default_rng(seed)
    decisions = generator.integers(5, size=(images, 3)).astype(np.float32)
    classes, matrix = generator.integers(3, size=images), generator.integers(-1, 2, (images, 3))
    matrix[0, 0], predicted = 1, decisions.argmax(axis=1)

    assert task_score(decisions, classes) == pytest.approx(100 * accuracy_score(classes, predicted))
    recall = recall_score(classes, predicted, labels=np.unique(classes), average="macro")
    assert task_score(decisions, classes, balanced=True) == pytest.approx(100 * recall)
    precisions = [
        average_precision_score(truth[truth >= 0], column[truth >= 0])
        for truth, column in zip(matrix.T, decisions.T, strict=True)
        if (truth == 1).any()
    ]
    assert task_score(decisions, matrix) == pytest.approx(100 * np.mean(precisions))


@given(seeds, sizes)
def test_resampled_precisions_are_those_of_a_plain_loop(seed, images):
    generator = np.random.default_rng(seed)
    decisions, truth = generator.integers(5, size=images), generator.integers(-1, 2, images)
    groups, weights = generator.integers(6, size=images), generator.exponential(size=6)
    truth[0], terms = 1, []
    for positive in np.flatnonzero(truth == 1):
        retrieved = (decisions >= decisions[positive]) & (truth >= 0)
        own = groups == groups[positive]
        counts = np.where(own, 1, weights[groups]) * retrieved
        others = np.average(truth, weights=counts * ~own) if (retrieved & ~own).any() else 0
        usual = np.average(truth, weights=counts)
        terms.append(weights[groups[positive]] * np.array([usual, others]))
    found = Ranking(decisions, truth, groups).resampled(weights[None])
    np.testing.assert_allclose(found[:, 0], np.mean(terms, axis=0), atol=1e-9)
