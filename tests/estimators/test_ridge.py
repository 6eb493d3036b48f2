"""RidgeClassifierCV against scikit-learn's, and against fitting again without each group."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import datasets, linear_model, metrics
from sklearn.model_selection import GroupKFold
from torch.utils._python_dispatch import TorchDispatchMode

import univfast as uf
from univfast.estimators import ridge
from univfast.ops.ridge import dual, primal, problem

ALPHAS = (0.1, 10, 1000)


def clusters(count, width, classes, seed=0):
    generator, y = np.random.default_rng(seed), np.arange(count) % classes
    centers = generator.normal(3, 2 / width**0.5, (classes, width))
    return generator.normal(centers[y]), y, generator.uniform(0.2, 3, count)


def refitted(X, y, weights, groups, alpha, intercept=True):
    """Each row's decisions, from scikit-learn's Ridge fitted without its group."""
    targets = 2.0 * np.eye(y.max() + 1)[y] - 1
    decisions = np.empty_like(targets)
    for own in groups == np.unique(groups)[:, None]:
        fitted = linear_model.Ridge(alpha, fit_intercept=intercept)
        decisions[own] = fitted.fit(X[~own], targets[~own], weights[~own]).predict(X[own])
    return decisions


def assert_agree(X, y, weights=None, error=1e-8, **arguments):
    arguments = {"alphas": ALPHAS, "store_cv_results": "cv" not in arguments} | arguments
    ours = uf.RidgeClassifierCV(**arguments).fit(X, y, weights)
    peer = linear_model.RidgeClassifierCV(**arguments).fit(X.astype(float), y, weights)
    assert ours.alpha_ == peer.alpha_
    assert ours.best_score_ == pytest.approx(peer.best_score_, rel=error)
    assert ours.coef_.dtype == X.dtype
    pairs = [(ours.decision_function(X), peer.decision_function(X))]
    pairs += [(ours.coef_.ravel(), peer.coef_.ravel())]
    pairs += [(ours.cv_results_, peer.cv_results_)] if ours.store_cv_results else []
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, rtol=0, atol=error * abs(expected).max())
    np.testing.assert_array_equal(ours.predict(X), peer.predict(X))
    lean = ours.set_params(store_cv_results=False).fit(X, y, weights)
    assert lean.best_score_ == pytest.approx(peer.best_score_, rel=error)
    assert not hasattr(lean, "cv_results_")


shapes = pytest.mark.parametrize("width", [7, 58, 59, 60, 300])  # for 60 rows


@shapes
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-7), (np.float32, 2e-3)])
def test_agrees_with_scikit_learn(width, classes, intercept, dtype, error):
    X, y, weights = clusters(60, width, classes)
    assert_agree(
        X.astype(dtype), np.array(list("dcba"))[y], weights, error, fit_intercept=intercept
    )


@pytest.mark.parametrize("width", [7, 100])
@pytest.mark.parametrize(
    "arguments",
    [{"class_weight": "balanced"}, {"class_weight": {0: 5}}, {"scoring": "accuracy"}, {"cv": 3}],
    ids=str,
)
def test_takes_scikit_learns_arguments(width, arguments):
    X, y, _ = clusters(60, width, 4)
    assert_agree(X, y.clip(max=2), **arguments)


@pytest.mark.parametrize("width", [7, 100])
def test_several_labels_sparse_rows_and_weights_of_zero(width):
    X, y, weights = clusters(60, width, 4)
    assert_agree(X, np.stack([y % 2, y > 0, y == 9], axis=1).astype(int), weights)
    assert_agree(scipy.sparse.csr_array(X * (X > 3.5)), y, weights)
    assert_agree(X, y, weights * (np.arange(60) % 7 > 0))


@pytest.mark.parametrize("tall", [False, True])
def test_badly_conditioned_float32_is_as_good_as_float64(tall):
    X, y = datasets.load_breast_cancer(return_X_y=True)  # Its units differ by 10^5.
    rows = slice(None, None, 1 if tall else 20)
    assert_agree(X[rows].astype(np.float32), y[rows], error=1e-4, alphas=(1e-3, 1))


@pytest.mark.parametrize("width", [7, 100])
def test_a_far_origin_costs_no_accuracy(width):
    X, y, _ = clusters(60, width, 3)
    X = np.round(8 * X).astype(np.float32) / 8
    near, far = (uf.RidgeClassifierCV().fit(X + offset, y) for offset in (0, 1e4))
    np.testing.assert_allclose(far.coef_, near.coef_, atol=1e-5)
    assert far.best_score_ == pytest.approx(near.best_score_, rel=1e-4)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.sampled_from([1, 2, 5, 20]), min_size=3, max_size=8),
    width=st.sampled_from([1, 6, 150]),
    intercept=st.booleans(),
    seed=st.integers(0, 9),
)
def test_leaving_out_a_group_is_fitting_without_it(sizes, width, intercept, seed):
    groups = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    X, y, weights = clusters(len(groups), width, 3, seed)
    ours = uf.RidgeClassifierCV(
        (0.3, 30), fit_intercept=intercept, scoring="accuracy", store_cv_results=True
    ).fit(X, y, weights, groups.astype(str))
    for index, alpha in enumerate(ours.alphas):
        expected = refitted(X, y, weights, groups, alpha, intercept)
        np.testing.assert_allclose(ours.cv_results_[..., index], expected, atol=1e-8)


@pytest.mark.parametrize("cv", [None, 4, GroupKFold(4)], ids=str)
def test_siblings_do_not_make_random_labels_look_learnable(cv):
    groups = np.arange(80).repeat(4)
    X = np.random.default_rng(0).normal(size=(80, 100))[groups]
    y = groups % 2
    estimator = uf.RidgeClassifierCV(scoring="accuracy", cv=cv)
    assert estimator.fit(X, y, groups=groups).best_score_ < 0.65
    assert estimator.set_params(cv=None).fit(X, y).best_score_ == 1


def test_a_scorer_sees_the_true_labels_of_two_classes():
    X, y, _ = clusters(60, 7, 2)
    ours = uf.RidgeClassifierCV((1,), scoring="roc_auc").fit(X, np.array(["no", "yes"])[y])
    decisions = refitted(X, y, np.ones(60), np.arange(60), 1)[:, 1]
    assert ours.best_score_ == pytest.approx(metrics.roc_auc_score(y, decisions))


@pytest.mark.parametrize("width", [20, 2500])
def test_small_blocks_change_nothing(width, monkeypatch):
    X, y, weights = clusters(1200 if width == 20 else 40, width, 3)
    for module in (ridge, primal, problem):
        monkeypatch.setattr(module, "BLOCK_ELEMENTS", 1000)
    monkeypatch.setattr(dual, "_LEAST_PANEL", 3)
    assert_agree(X, y, weights, 1e-7)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        result = op(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not op.is_view:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("group_size", [None, 3, 5000])
def test_streams_a_memory_map_and_validates_on_a_sample(group_size, tmp_path, monkeypatch):
    X, y, _ = clusters(20_000, 40, 50)
    groups = group_size and np.arange(len(y)) // group_size
    np.save(tmp_path / "X.npy", X.astype(np.float16))
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    whole = uf.RidgeClassifierCV((1, 1e6)).fit(X.astype(float), y, groups=groups)
    monkeypatch.setattr(primal, "BLOCK_ELEMENTS", 20_000)
    monkeypatch.setattr(ridge, "_MAX_VALIDATED_DECISIONS", 2000 * 50)
    with LargestTensor() as largest:
        streamed = uf.RidgeClassifierCV((1, 1e6)).fit(X, y, groups=groups)
    assert largest.elements < X.size / 10
    np.testing.assert_allclose(streamed.coef_, whole.coef_, atol=1e-5)
    assert streamed.best_score_ == pytest.approx(whole.best_score_, rel=0.01)


@pytest.mark.parametrize("width", [7, 100])
def test_works_where_the_rows_are(device, width):
    X, y, weights = clusters(60, width, 3)
    groups = np.arange(60) // 4
    rows = torch.tensor(X, dtype=torch.float32, device=device)
    decisions = uf.RidgeClassifierCV().fit(rows, y, weights, groups).decision_function(rows)
    assert (decisions.device, decisions.dtype) == (rows.device, torch.float32)
    expected = uf.RidgeClassifierCV().fit(X, y, weights, groups).decision_function(X)
    np.testing.assert_allclose(decisions.cpu(), expected, atol=1e-3)


@pytest.mark.parametrize("width", [3, 30])
@pytest.mark.parametrize("scale", [0, 1e-20, 1e20])
@pytest.mark.parametrize("groups", [None, np.arange(12) // 2, np.arange(12) % 3])
def test_repeated_rows_at_any_scale(width, scale, groups):
    X = np.float32(scale) * np.eye(width, dtype=np.float32)[np.arange(12) % 3]
    fitted = uf.RidgeClassifierCV().fit(X, np.arange(12) % 3, groups=groups)
    assert np.isfinite(fitted.coef_).all()
    assert np.isfinite(fitted.best_score_)
    assert scale < 1 or fitted.score(X, np.arange(12) % 3) == 1


@pytest.mark.parametrize(
    ("arguments", "given", "message"),
    [
        ({"alphas": ()}, {}, "at least one value"),
        ({"alphas": (1, 0)}, {}, "each of alphas must be positive"),
        ({"cv": 2, "store_cv_results": True}, {}, "needs cv=None"),
        ({"class_weight": {0: -1}}, {}, "class_weight must be finite and not negative"),
        ({}, {"groups": np.zeros(12)}, "two rows or groups"),
        ({}, {"groups": np.zeros(5)}, r"groups must have shape \(12,\)"),
        ({"cv": 2}, {"groups": np.arange(12) % 3}, "only one group"),
        ({}, {"X": np.full((12, 3), np.nan, np.float32)}, "NaN"),
        ({}, {"X": np.full((12, 30), np.inf)}, "infinity"),
    ],
)
def test_mistakes_are_named(arguments, given, message):
    X, y, _ = clusters(12, 3, 3)
    with pytest.raises(ValueError, match=message):
        uf.RidgeClassifierCV(**arguments).fit(**{"X": X, "y": y} | given)


@pytest.mark.parametrize("scale", [1e7, 1e9, 1e12])
@pytest.mark.parametrize(("size", "columns"), [(1, 7), (3, 7), (20, 7), (1, 90)])
def test_a_huge_column_does_not_drown_the_others(scale, size, columns):
    X, y, weights = clusters(60, columns, 3)
    X[:, 3] *= scale  # such as a time in milliseconds
    groups, targets = np.arange(60) // size, 2.0 * np.eye(3)[y] - 1
    ours = uf.RidgeClassifierCV(ALPHAS).fit(X, y, weights, groups)
    # At a scale of 1e4, that column is already as good as free of the penalty.
    tame = X * np.where(np.arange(columns) == 3, 1e4 / scale, 1)
    errors = [(refitted(tame, y, weights, groups, alpha) - targets) ** 2 for alpha in ALPHAS]
    assert ours.best_score_ == pytest.approx(-min((e.T * weights).mean() for e in errors))
    peer = linear_model.RidgeClassifier(ours.alpha_).fit(tame, y, weights)
    np.testing.assert_allclose(ours.decision_function(X), peer.decision_function(tame), atol=1e-5)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_a_huge_column_among_too_many_is_refused_by_its_number(kind):
    X, y, _ = clusters(12, 9000, 3)
    X[:, 5] *= 1e9
    with pytest.raises(ValueError, match="column 5 varies"):
        uf.RidgeClassifierCV().fit(kind(X), y)


def test_wide_sparse_rows_are_never_made_dense():
    generator = np.random.default_rng(0)
    X = scipy.sparse.random(400, 100_000, 1e-3, "csr", random_state=generator)
    tracemalloc.start()
    uf.RidgeClassifierCV().fit(X, np.arange(400) % 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * 100_000 * 8 / 10
