import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.svm import LinearSVC

from univfast.estimators._folds import stratified_folds
from univfast.evaluation.probe import CS, FOLDS, fit_probe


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

    folds = PredefinedSplit(stratified_folds(labels, FOLDS, seed=0))
    search = GridSearchCV(LinearSVC(dual=False), {"C": CS}, cv=folds).fit(rows, labels)
    svm = search.best_estimator_
    assert probe.C_ == svm.C
    assert min(CS) < probe.C_
    np.testing.assert_allclose(probe.coef_, svm.coef_, atol=1e-3)
    np.testing.assert_allclose(probe.intercept_, svm.intercept_, atol=1e-3)
    np.testing.assert_array_equal(probe.predict(rows), svm.predict(rows))


def test_ties_go_to_the_smallest_c():
    assert CS[0] == fit_probe(*clusters([6, 6], 20, noise=0.01), seed=0).C_


@pytest.mark.parametrize("class_sizes", [[1, 1], [1, 2], [2, 2, 2], [1, 1, 1, 2]])
def test_takes_classes_smaller_than_the_number_of_folds(class_sizes):
    rows, labels = clusters(class_sizes, 20, noise=0.01)
    np.testing.assert_array_equal(fit_probe(rows, labels, seed=0).predict(rows), labels)


def test_blank_features_predict_the_commonest_class():
    rows = np.zeros((8, 20), np.float32)
    assert set(fit_probe(rows, np.repeat([0, 1], [2, 6]), seed=0).predict(rows)) == {1}
