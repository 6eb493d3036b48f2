import _thread
import multiprocessing
import threading
import warnings
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import ridge_regression
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from univfast import AveragedLinearSVM, LinearSVM, LinearSVMCV, ops
from univfast.common.sampling import stratified_folds
from univfast.estimators import _svm_newton, _svm_solver
from univfast.estimators.svm import _thin_negatives
from univfast.ops import backends, products

pytestmark = pytest.mark.filterwarnings(
    "error::sklearn.exceptions.ConvergenceWarning", "error::RuntimeWarning"
)

LOSSES = ["squared_hinge", "hinge"]
FORMS = {"rows": (400, np.asarray), "gram": (60, np.asarray), "csr": (400, scipy.sparse.csr_array)}


def digits(count, classes=10):
    X, y = load_digits(n_class=classes, return_X_y=True)
    return normalize(X[:count, 1:]), y[:count]


def liblinear(**settings):
    return LinearSVC(tol=1e-9, max_iter=10**6, random_state=0, **settings)


def objectives(svm, X, y):
    """Each binary problem's primal objective, in float64."""
    w, b = svm.coef_.astype(float), np.asarray(svm.intercept_, float)
    signs = np.where(y[:, None] == svm.classes_[-len(w) :], 1, -1)
    losses = np.maximum(0, 1 - signs * (X @ w.T + b)) ** (1 if svm.loss == "hinge" else 2)
    return ((w**2).sum(1) + b**2) / 2 + svm.C * losses.sum(0)


def assert_same_planes(ours, theirs, atol=1e-5):
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=atol)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, atol=atol)


def as_if_large(large=True):
    """Small tables would go straight to the C++ form of Newton's method."""
    return mock.patch.object(_svm_newton, "_KERNEL_PRODUCTS", 0 if large else 1 << 40)


@pytest.fixture(params=backends.CPU_BACKENDS)
def backend(request, monkeypatch):
    monkeypatch.setattr(backends, "cpu", backends.CPU_BACKENDS[request.param])


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("loss", LOSSES)
def test_reaches_liblinears_objective(loss, form, dtype):
    count, convert = FORMS[form]
    X, y = digits(count, classes=4)
    for C in 0.01, 1, 100:
        with as_if_large():
            ours = LinearSVM(C, loss).fit(convert(X.astype(dtype)), y)
        best = objectives(liblinear(C=C, loss=loss).fit(X, y), X, y)
        assert ours.converged_
        np.testing.assert_allclose(objectives(ours, X, y), best, rtol=1.1 * ours.tol)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1, 1), (7, 5), (101, 530), (200, 1100)])
@pytest.mark.parametrize("products_per_call", [1 << 21, 1 << 36])
def test_row_products(shape, dtype, products_per_call, monkeypatch):
    monkeypatch.setattr(products, "_PRODUCTS_PER_CALL", products_per_call)
    # Small integers, whose sums are exact in any order.
    left, right = torch.randint(-9, 9, (2, *shape), generator=torch.manual_seed(0)).to(dtype)
    assert torch.equal(products.row_products(left[:13], right), left[:13] @ right.T)
    assert torch.equal(products.row_products(left, left), left @ left.T)


@pytest.mark.parametrize("C", [0.1, 0.4, 3])
def test_two_points_have_the_closed_form(C):
    for loss, w in ("hinge", min(1, 2 * C)), ("squared_hinge", 4 * C / (1 + 4 * C)):
        svm = LinearSVM(C, loss, fit_intercept=False, tol=1e-14).fit([[1.0], [-1.0]], [1, 0])
        assert (svm.coef_.item(), svm.intercept_.item()) == pytest.approx((w, 0))


@given(
    st.integers(2, 40),
    st.integers(1, 70),
    st.sampled_from([0, 3]),
    st.sampled_from([1e-3, 0.1, 3]),
    st.sampled_from(LOSSES),
    st.booleans(),
    st.booleans(),
)
def test_the_gap_bounds_the_excess(count, dim, offset, C, loss, fit_intercept, sparse):
    X = np.random.default_rng(count).normal(offset, 1, (count, dim)) / dim**0.5
    X[0], X[-1] = 0, X[-2]  # a blank row, and a repeat with the other label
    y = np.arange(count) % 2
    ours = LinearSVM(C, loss, fit_intercept=fit_intercept, tol=1e-3)
    with as_if_large():
        ours.fit(scipy.sparse.csr_array(X) if sparse else X, y)
    best = objectives(liblinear(C=C, loss=loss, fit_intercept=fit_intercept).fit(X, y), X, y)
    assert objectives(ours, X, y) <= best * (1 + ours.dual_gap_ + 1e-12)


@pytest.mark.parametrize("convert", [np.asarray, np.float32, scipy.sparse.csr_array])
def test_badly_scaled_features_converge(convert):
    X, y = load_breast_cancer(return_X_y=True)
    ours = LinearSVM().fit(convert(X), y)
    assert objectives(ours, X, y) <= objectives(liblinear().fit(X, y), X, y) * (1 + ours.tol)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
def test_small_tables_reach_liblinears_objective_in_a_few_steps(load):
    X, y = load(return_X_y=True)
    X = (X - X.mean(0)) / X.std(0)
    for C in 0.01, 1, 100:
        ours, best = LinearSVM(C).fit(X, y), liblinear(C=C).fit(X, y)
        np.testing.assert_allclose(objectives(ours, X, y), objectives(best, X, y), rtol=ours.tol)
        assert ours.n_iter_ < 25


@pytest.mark.parametrize("large", [False, True])
@given(
    st.integers(0, 999), st.integers(6, 120), st.sampled_from([1, 3, 40, 300]), st.integers(0, 3)
)
def test_newton_reaches_the_minimum_whatever_the_scales(large, seed, count, features, decades):
    random = np.random.default_rng(seed)
    X = random.normal(1, 1, (count, features)) * 10 ** random.uniform(0, decades, features)
    X[:, -1], y = X[:, 0], np.arange(count) % 3  # two equal columns leave the curvature singular
    with (
        mock.patch.object(_svm_solver, "_passes_before_newton", return_value=1),
        as_if_large(large),
    ):
        ours = LinearSVM().fit(X, y)
    # The objective is 1-strongly convex, so it exceeds its minimum by |gradient|^2 / 2 at most.
    rows, planes = np.c_[X, np.ones(count)], np.c_[ours.coef_, ours.intercept_]
    signs = np.where(y == ours.classes_[:, None], 1, -1)
    gradients = planes - 2 * (signs * np.maximum(0, 1 - signs * (planes @ rows.T))) @ rows
    assert ((gradients**2).sum(1) / 2 <= ours.tol * objectives(ours, X, y)).all()


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_newton_reaches_the_minimum_under_weights_of_many_sizes(large, seed):
    X, y = load_wine(return_X_y=True)
    weights = np.random.default_rng(seed).lognormal(0, 3, len(y))
    with as_if_large(large):
        ours = LinearSVM(100).fit(X, y, weights)
    rows, planes = np.c_[X, np.ones(len(X))], np.c_[ours.coef_, ours.intercept_]
    for plane, signs in zip(planes, np.where(y == ours.classes_[:, None], 1, -1), strict=True):
        # Only the minimum solves the ridge regression on the rows inside its own margin.
        inside = signs * (rows @ plane) < 1
        best = ridge_regression(
            rows[inside], signs[inside], 0.5 / 100, sample_weight=weights[inside], solver="svd"
        )
        np.testing.assert_allclose(plane, best, atol=0.01 * np.linalg.norm(best))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("count", "offset", "scale", "C"), [(3, 0, 30, 1e-3), (150, 100, 0.1, 1)])
def test_the_hinge_converges_on_labels_that_are_noise(count, offset, scale, C, seed):
    X = scale * np.random.default_rng(seed).normal(offset, 1, (count, 1))
    y = np.arange(count) % 2
    ours = LinearSVM(C, "hinge").fit(X, y)
    assert objectives(ours, X, y) <= C * count * (1 + ours.tol)  # which w = 0 reaches


def test_float32_is_widened_where_it_would_mislead():
    X, y = digits(60, classes=2)
    X = np.float32(300 * (X + 10))
    assert LinearSVM().fit(X / 3e4, y).coef_.dtype == np.float32
    ours, exact = (LinearSVM().fit(rows, y) for rows in (X, X.astype(float)))
    assert_same_planes(ours, exact, atol=0)


def test_a_shared_offset_does_not_slow_descent():
    X, y = digits(400)
    assert LinearSVM().fit(X + 1, y).n_iter_ <= 2 * LinearSVM().fit(X - X.mean(0), y).n_iter_


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("class_weight", ["balanced", {0: 5, 1: 0.5}])
@pytest.mark.parametrize("loss", LOSSES)
def test_weights_mean_what_they_do_in_liblinear(loss, class_weight, classes):
    X, y = digits(150, classes)
    weights = np.random.default_rng(0).integers(0, 4, len(y)) * (1 + y)
    ours = LinearSVM(1, loss, class_weight=class_weight, tol=1e-13).fit(X, y, weights)
    assert_same_planes(ours, liblinear(loss=loss, class_weight=class_weight).fit(X, y, weights))


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_each_label_is_a_binary_problem(class_weight):
    X, y = digits(200)
    labels = np.stack([y % 2, y > 6, y < 0], axis=1)
    svm = LinearSVM(class_weight=class_weight, tol=1e-13).fit(X, scipy.sparse.csr_array(labels))
    for column in 0, 1:
        theirs = liblinear(class_weight=class_weight).fit(X, labels[:, column])
        np.testing.assert_allclose(svm.coef_[column], theirs.coef_[0], atol=1e-5)
        np.testing.assert_array_equal(svm.predict(X)[:, column], theirs.predict(X))
    assert not svm.predict(X)[:, 2].any()


@pytest.mark.parametrize("loss", LOSSES)
def test_says_when_it_has_not_converged(loss):
    with pytest.warns(ConvergenceWarning, match="duality gap"):
        svm = LinearSVM(100, loss, max_iter=2).fit(*digits(400))
    assert (svm.converged_, svm.n_iter_) == (False, 2)
    with pytest.warns(ConvergenceWarning, match="some folds"):
        LinearSVMCV([100], loss=loss, max_iter=2, tol=1e30).fit(*digits(400))


@pytest.mark.parametrize("form", FORMS)
def test_threads_and_batches_change_nothing(form, monkeypatch):
    count, convert = FORMS[form]
    X, y = digits(count)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        together = LinearSVMCV().fit(convert(X), y)
        torch.set_num_threads(1)
        monkeypatch.setattr(_svm_solver, "_BATCH_ELEMENTS", 1)
        apart = LinearSVMCV().fit(convert(X), y)
    finally:
        torch.set_num_threads(threads)
    np.testing.assert_array_equal(apart.cv_scores_, together.cv_scores_)
    assert_same_planes(apart, together, atol=1e-9)


def test_fits_in_a_forked_child():
    X, y = digits(400)
    parent = LinearSVM().fit(X, y)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same_planes(pool.apply_async(LinearSVM().fit, (X, y)).get(60), parent)


def test_an_endless_fit_can_be_interrupted(request):
    X = np.random.default_rng(0).normal(size=(2000, 20))
    timer = threading.Timer(0.2, _thread.interrupt_main)
    request.addfinalizer(timer.cancel)  # If the fit fails at once, it would stop the whole run.
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        LinearSVM(1e6, "hinge", tol=0, max_iter=10**15).fit(X, np.arange(2000) % 3)


def test_takes_what_content_sparsity_gives():
    X, y = digits(100)
    dense, sparse = (ops.content_sparsity(torch.tensor(X), sparse=s) for s in (False, True))
    assert_same_planes(LinearSVM(tol=1e-13).fit(sparse, y), liblinear().fit(dense.numpy(), y))


@pytest.mark.parametrize("C", [1e-30, 1e30])
@pytest.mark.parametrize("loss", LOSSES)
def test_extreme_values_of_c_give_a_classifier(C, loss):
    X, y = digits(60, classes=2)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        svm = LinearSVM(C, loss, class_weight="balanced").fit(X.astype(np.float32), y)
    assert svm.score(X, y) > 0.9


def test_takes_tensors_strings_and_repeated_sparse_entries():
    X, y = digits(100)
    plain = LinearSVM().fit(X, y)
    assert_same_planes(LinearSVM().fit(torch.tensor(X, requires_grad=True), torch.tensor(y)), plain)
    assert list(LinearSVM().fit(X, y.astype(str)).predict(X)) == list(map(str, plain.predict(X)))
    half = scipy.sparse.csr_array(X / 2)
    twice = scipy.sparse.csr_array((half.data.repeat(2), half.indices.repeat(2), 2 * half.indptr))
    assert_same_planes(LinearSVM(tol=1e-13).fit(twice, y), liblinear().fit(X, y))
    assert twice.nnz == 2 * half.nnz


@pytest.mark.parametrize("estimator", [LinearSVM, LinearSVMCV, AveragedLinearSVM])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e200, "too large")]
)
def test_bad_values_are_named(estimator, form, value, message):
    count, convert = FORMS[form]
    X, y = digits(count)
    X[5, 7] = value
    with pytest.raises(ValueError, match=message):
        estimator().fit(convert(X), y)


@pytest.mark.parametrize(
    ("estimator", "arguments", "message"),
    [
        (LinearSVM(), {"y": [7] * 4}, "one class: 7"),
        (LinearSVMCV(), {"sample_weight": [1, 0, 1, 0]}, "one class: 0"),
        (LinearSVM(), {"sample_weight": [1, 1, -1, 1]}, "must not be negative"),
        (LinearSVM(), {"y": [[0, 2]] * 4}, "only 0 and 1"),
        (LinearSVM(C=0), {}, "C must be positive"),
        (LinearSVM(C=np.nan), {}, "C must be finite"),
        (LinearSVM(loss="log"), {}, "loss must be 'squared_hinge' or 'hinge'"),
        (LinearSVM(class_weight={0: -1}), {}, "class_weight must be"),
        (LinearSVMCV(Cs=[]), {}, "Cs must be a sequence"),
        (LinearSVMCV(cv=1), {}, "cv must be at least 2"),
        (LinearSVMCV(cv=[]), {}, "cv must give a split"),
        (AveragedLinearSVM(negative_fraction=2), {}, "negative_fraction must be"),
    ],
)
def test_bad_arguments_are_named(estimator, arguments, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(**{"X": np.eye(4), "y": [0, 1, 0, 1]} | arguments)


def test_sparse_indices_out_of_range_are_refused():
    X = scipy.sparse.csr_array(np.eye(4))
    X.indices[2] = 9
    with pytest.raises(ValueError, match="indices"):
        LinearSVM().fit(X, [0, 1, 0, 1])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("passes_before_newton", [1, 300])
def test_cross_validation_matches_a_grid_search(form, classes, passes_before_newton, monkeypatch):
    monkeypatch.setattr(_svm_solver, "_passes_before_newton", lambda rows: passes_before_newton)
    count, convert = FORMS[form]
    X, y = digits(min(count, 150), classes)
    X += np.random.default_rng(0).normal(0, 0.2, X.shape)
    cv = StratifiedKFold(3)
    ours = LinearSVMCV(cv=cv, tol=1e-13, cv_tol=1e-10, class_weight="balanced").fit(convert(X), y)
    search = GridSearchCV(liblinear(class_weight="balanced"), {"C": ours.Cs}, cv=cv).fit(X, y)
    np.testing.assert_allclose(ours.cv_scores_, search.cv_results_["mean_test_score"])
    assert_same_planes(ours, liblinear(C=ours.C_, class_weight="balanced").fit(X, y))
    assert ours.cv_scores_[ours.Cs.index(ours.C_)] == pytest.approx(search.best_score_)


def test_multilabel_cross_validation_scores_each_label():
    X, y = digits(150)
    labels = np.stack([y % 2, y > 6], axis=1)
    ours = LinearSVMCV(cv=KFold(3), cv_tol=1e-10).fit(X, labels)
    search = GridSearchCV(liblinear(), {"C": ours.Cs}, cv=KFold(3))
    scores = [search.fit(X, column).cv_results_["mean_test_score"] for column in labels.T]
    np.testing.assert_allclose(ours.cv_scores_, np.mean(scores, axis=0))


def test_mostly_single_rows_skip_validation():
    svm = LinearSVMCV(Cs=(100, 0.01, 2)).fit(np.eye(5), [0, 1, 2, 2, 2])
    assert svm.C_ == 2
    assert np.isnan(svm.cv_scores_).all()


@given(st.lists(st.integers(0, 5), min_size=1), st.integers(0, 9))
def test_folds_are_balanced_and_always_leave_every_class_to_train_on(labels, seed):
    labels = np.array(labels)
    folds = stratified_folds(labels, 3, seed)
    for label in set(labels):
        members = folds[labels == label]
        held_out = [(members == fold).sum() for fold in range(3)]
        assert max(held_out) - min(held_out) <= 1
        assert max(held_out) < len(members)


def test_one_full_round_is_the_plain_svm():
    X, y = digits(200)
    svm = AveragedLinearSVM(n_rounds=1, negative_fraction=1, max_iter=1000, tol=1e-13)
    assert_same_planes(svm.fit(X, y), liblinear().fit(X, y))


def test_rounds_are_averaged():
    X, y = digits(400)
    ours = AveragedLinearSVM(negative_fraction=0.3, max_iter=1000, tol=1e-13).fit(X, y)
    generator, rounds = np.random.default_rng(0), []
    for _ in range(3):
        costs = np.where(y == 0, 1.0, -1.0)
        _thin_negatives(costs, 0.3, generator)
        assert ((costs > 0).sum(), (costs < 0).sum()) == (
            (y == 0).sum(),
            round((y > 0).sum() * 0.3),
        )
        rounds.append(liblinear().fit(X, y == 0, abs(costs)).decision_function(X))
    np.testing.assert_allclose(ours.decision_function(X)[:, 0], np.mean(rounds, axis=0), atol=1e-5)


def test_rounds_that_would_all_be_the_same_are_solved_once(monkeypatch):
    draws = []
    monkeypatch.setattr("univfast.estimators.svm._thin_negatives", lambda *own: draws.append(own))
    AveragedLinearSVM(negative_fraction=1).fit(*digits(200, classes=4))
    assert len(draws) == 4


def test_stopping_early_is_silent_and_keeps_two_classes_balanced():
    X, y = digits(200, classes=2)
    svm = AveragedLinearSVM(C=100, max_iter=2).fit(X, y)
    assert svm.n_iter_ == 2
    assert svm.score(X, y) > 0.98
