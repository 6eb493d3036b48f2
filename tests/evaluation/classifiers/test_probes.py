import copy

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC
from sklearn.utils.class_weight import compute_sample_weight

from univfast.common.sampling import stratified_folds
from univfast.evaluation.classifiers.heads import NeighborHead
from univfast.evaluation.classifiers.probes import FOLDS, PROBES, fit_probe


def clusters(class_sizes, dimension, noise):
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    rows = generator.normal(generator.normal(size=(len(class_sizes), dimension))[labels], noise)
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32), labels


def fit(name, rows, labels):
    """Return the decisions on the training rows, the head and its setting."""
    probe = fit_probe(name, torch.from_numpy(rows), labels, seed=0)
    return probe.head(torch.from_numpy(rows)).numpy(), probe.head, probe.setting


def grid_search(estimator, grid, rows, labels):
    folds = PredefinedSplit(stratified_folds(labels, FOLDS, seed=0))
    return GridSearchCV(estimator, grid, cv=folds).fit(rows.astype(float), labels)


@pytest.mark.parametrize("dimension", [10, 300])
@pytest.mark.parametrize("class_sizes", [[27, 9], [21, 12, 6, 6]])
def test_the_svm_matches_a_grid_search(class_sizes, dimension):
    rows, labels = clusters(class_sizes, dimension, noise=2)
    rows[1] = rows[0]  # Repeats make the Gram matrix singular.
    decisions, head, setting = fit("svm", rows, labels)

    search = grid_search(LinearSVC(dual=False), {"C": PROBES["svm"].values}, rows, labels)
    svm, classes = search.best_estimator_, len(search.best_estimator_.coef_)
    assert setting == search.best_params_ != {"C": 0.01}
    np.testing.assert_allclose(head.weight[-classes:], svm.coef_, atol=1e-3)
    np.testing.assert_allclose(head.bias[-classes:], svm.intercept_, atol=1e-3)
    np.testing.assert_array_equal(decisions.argmax(axis=1), svm.predict(rows))


@pytest.mark.parametrize(
    ("name", "estimator"), [("svm", LinearSVC), ("logistic", LogisticRegression)]
)
def test_a_balanced_probe_is_fitted_with_scikit_learns_weights(name, estimator):
    rows, labels = clusters([60, 12, 6], 10, noise=2)
    probe = fit_probe(name, torch.from_numpy(rows), labels, seed=0, balanced=True)
    weights = compute_sample_weight("balanced", labels)
    expected = estimator(**probe.setting, tol=1e-8).fit(rows.astype(float), labels, weights)
    np.testing.assert_allclose(probe.head.weight, expected.coef_, atol=2e-2)


@pytest.mark.parametrize("name", PROBES)
def test_balance_changes_nothing_on_even_classes(name):
    rows, labels = clusters([9, 9, 9], 10, noise=2)
    head = fit_probe(name, torch.from_numpy(rows), labels, seed=0, balanced=True).head
    np.testing.assert_array_equal(head(torch.from_numpy(rows)), fit(name, rows, labels)[0])


@pytest.mark.parametrize("name", ["svm", "logistic"])
def test_siblings_in_other_folds_do_not_reward_learning_by_heart(name):
    generator, groups = np.random.default_rng(0), np.arange(240).repeat(4)
    photos = generator.normal(size=(240, 120))
    photos[:, :10] += 0.5 * (np.arange(240)[:, None] % 2 - 0.5)
    rows = torch.from_numpy(normalize(generator.normal(photos[groups], 0.05))).float()
    settings = (fit_probe(name, rows, groups % 2, 0, given).setting for given in (groups, None))
    sound, leaky = (PROBES[name].values.index(*setting.values()) for setting in settings)
    assert sound < leaky  # The values run from the smoothest probe to the closest fit.


def test_logistic_regression_matches_a_grid_search():
    rows, labels = clusters([42, 24, 12, 12], 30, noise=2)
    decisions, _, setting = fit("logistic", rows, labels)
    exact = LogisticRegression(tol=1e-8, max_iter=1000)
    search = grid_search(exact, {"C": PROBES["logistic"].values}, rows, labels)
    assert setting == search.best_params_ != {"C": 0.1}
    probabilities = torch.from_numpy(decisions).softmax(dim=1)
    np.testing.assert_allclose(probabilities, search.predict_proba(rows), atol=2e-3)


@pytest.mark.parametrize(
    ("name", "estimator"), [("svm", LinearSVC), ("logistic", LogisticRegression)]
)
def test_several_labels_get_one_binary_classifier_each(name, estimator):
    rows, classes = clusters([30, 30, 30], 10, noise=2)
    labels = np.array([[1, 0, 1], [0, 1, 1], [0, 1, 0]])[classes]
    decisions, _, setting = fit(name, rows, labels)
    expected = OneVsRestClassifier(estimator(**setting, tol=1e-8)).fit(rows.astype(float), labels)
    np.testing.assert_allclose(decisions, expected.decision_function(rows), atol=1e-2)


def test_knn_matches_a_grid_search():
    rows, labels = clusters([42, 24, 12, 12], 10, noise=2)
    decisions, _, setting = fit("knn", rows, labels)
    voter = KNeighborsClassifier(metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
    search = grid_search(voter, {"n_neighbors": PROBES["knn"].values}, rows, labels)
    assert setting == {"k": search.best_params_["n_neighbors"]}
    np.testing.assert_allclose(decisions + 0.5, search.predict_proba(rows), atol=1e-4)


def test_a_knn_head_searches_the_bank_that_it_has_now():
    torch.manual_seed(0)
    members, k = torch.eye(3, dtype=torch.bool).repeat(200, 1), torch.tensor(2)
    head, other = (NeighborHead(torch.randn(600, 20), members, k) for _ in range(2))
    queries = torch.randn(30, 20)
    assert not head(queries).equal(other(queries))
    head.load_state_dict(other.state_dict())
    assert head(queries).equal(other(queries))
    head.bank = -head.bank
    assert copy.deepcopy(head)(-queries).equal(other(queries))


@pytest.mark.parametrize("name", ["svm", "logistic"])
def test_ties_go_to_the_smallest_c(name):
    assert fit(name, *clusters([6, 6], 20, noise=0.01))[2] == {"C": min(PROBES[name].values)}


@pytest.mark.parametrize("name", PROBES)
@pytest.mark.parametrize("class_sizes", [[1, 1], [1, 2], [2, 2, 2], [1, 1, 1, 2]])
def test_takes_classes_smaller_than_the_number_of_folds(name, class_sizes):
    rows, labels = clusters(class_sizes, 20, noise=0.01)
    np.testing.assert_array_equal(fit(name, rows, labels)[0].argmax(axis=1), labels)


@pytest.mark.parametrize("name", PROBES)
def test_blank_features_predict_the_commonest_class(name):
    decisions, _, _ = fit(name, np.zeros((8, 20), np.float32), np.repeat([0, 1], [2, 6]))
    assert set(decisions.argmax(axis=1)) == {1}
