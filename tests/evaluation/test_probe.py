import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.svm import LinearSVC

from univfast.evaluation.probe import CS, _stratified_folds, fit_probe


def clusters(class_sizes, dimension, noise):
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    rows = generator.normal(generator.normal(size=(len(class_sizes), dimension))[labels], noise)
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32), labels


@pytest.mark.parametrize("dimension", [10, 300])
@pytest.mark.parametrize("class_sizes", [[27, 9], [21, 12, 6, 6]])
def test_matches_a_grid_search_on_the_full_features(class_sizes, dimension):
    rows, labels = clusters(class_sizes, dimension, noise=2)
    rows[1] = rows[0]  # Repeats make the Gram matrix singular.
    probe = fit_probe(rows, labels, seed=0)

    folds = PredefinedSplit(_stratified_folds(labels, seed=0))
    search = GridSearchCV(LinearSVC(dual=False), {"C": CS}, cv=folds).fit(rows, labels)
    svm, classes = search.best_estimator_, len(search.best_estimator_.coef_)
    assert probe.C == svm.C
    assert min(CS) < probe.C
    np.testing.assert_allclose(probe.weight[-classes:], svm.coef_, atol=1e-3)
    np.testing.assert_allclose(probe.bias[-classes:], svm.intercept_, atol=1e-3)
    np.testing.assert_array_equal(probe.predict(rows), svm.predict(rows))


def test_ties_go_to_the_smallest_c():
    assert CS[0] == fit_probe(*clusters([6, 6], 20, noise=0.01), seed=0).C


@pytest.mark.parametrize("class_sizes", [[1, 1], [1, 2], [2, 2, 2], [1, 1, 1, 2]])
def test_takes_classes_smaller_than_the_number_of_folds(class_sizes):
    rows, labels = clusters(class_sizes, 20, noise=0.01)
    np.testing.assert_array_equal(fit_probe(rows, labels, seed=0).predict(rows), labels)


def test_blank_features_predict_the_commonest_class():
    rows = np.zeros((8, 20), np.float32)
    assert set(fit_probe(rows, np.repeat([0, 1], [2, 6]), seed=0).predict(rows)) == {1}


@given(st.lists(st.integers(0, 5), min_size=1), st.integers(0, 9))
def test_folds_are_balanced_and_always_leave_every_class_to_train_on(labels, seed):
    labels = np.array(labels)
    folds = _stratified_folds(labels, seed)
    for label in set(labels):
        members = folds[labels == label]
        held_out = [(members == fold).sum() for fold in range(3)]
        assert max(held_out) - min(held_out) <= 1
        assert max(held_out) < len(members)
