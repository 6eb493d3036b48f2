"""The arguments of the classes that ours stand in for are honoured, accepted or refused by name."""

import numpy as np
import pytest
import scipy.sparse
from sklearn import mixture
from sklearn.datasets import load_digits, make_blobs
from sklearn.svm import LinearSVC

import univfast as uf
from univfast.estimators import _svm_solver

DIGITS, LABELS = load_digits(n_class=3, return_X_y=True)
DIGITS = DIGITS / 64 + 0.1
BLOBS, _ = make_blobs(600, 2, centers=9, cluster_std=0.6, random_state=1)
SVMS = [uf.LinearSVM, uf.LinearSVMCV, uf.AveragedLinearSVM]


@pytest.mark.parametrize("kind", SVMS)
def test_the_svms_take_every_argument_of_linear_svc(kind):
    settings = LinearSVC(dual=False, verbose=1).get_params()
    if kind is uf.LinearSVMCV:
        del settings["C"]
    assert kind(**settings).fit(DIGITS, LABELS).score(DIGITS, LABELS) > 0.95


@pytest.mark.parametrize("scaling", [0.2, 7, 300])
@pytest.mark.parametrize(
    ("rows", "convert", "newton"),
    [
        (300, np.asarray, False),
        (60, np.asarray, False),
        (300, scipy.sparse.csr_array, False),
        (300, np.asarray, True),
    ],
    ids=["rows", "gram", "csr", "newton"],
)
def test_intercept_scaling_is_liblinears(monkeypatch, scaling, rows, convert, newton):
    monkeypatch.setattr(_svm_solver, "_passes_before_newton", lambda _: 1 if newton else 10_000)
    X, y = convert(DIGITS[:rows]), LABELS[:rows]
    ours = uf.LinearSVM(intercept_scaling=scaling, tol=1e-12).fit(X, y)
    theirs = LinearSVC(intercept_scaling=scaling, tol=1e-14, dual=False).fit(X, y)
    assert ours.converged_
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-4)


def test_the_folds_scale_the_intercept_too():
    padded = np.hstack([DIGITS, np.full((len(DIGITS), 1), 5)])
    settings = {"Cs": (1e-4, 1e-3, 0.01), "cv_tol": 1e-9}
    scaled = uf.LinearSVMCV(intercept_scaling=5, **settings).fit(DIGITS, LABELS)
    by_hand = uf.LinearSVMCV(fit_intercept=False, **settings).fit(padded, LABELS)
    np.testing.assert_array_equal(scaled.cv_scores_, by_hand.cv_scores_)


@pytest.mark.parametrize("kind", SVMS)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("penalty", "l1"),
        ("multi_class", "crammer_singer"),
        ("dual", "no"),
        ("intercept_scaling", 0),
    ],
)
def test_what_an_svm_cannot_do_is_named(kind, name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*got '?{value}"):
        kind(**{name: value}).fit(DIGITS, LABELS)


def test_the_mixture_has_scikit_learns_defaults_but_for_the_covariances():
    theirs = mixture.GaussianMixture().get_params()
    assert uf.GaussianMixture().get_params() == theirs | {"covariance_type": "diag", "device": None}


def test_more_starts_keep_the_best():
    """This seed's first start leads to a poor optimum."""
    fits = [
        uf.GaussianMixture(9, n_init=count, init_params="random_from_data", random_state=6).fit(
            BLOBS
        )
        for count in (1, 3, 12)
    ]
    scores = [fit.score(BLOBS) for fit in fits]
    assert scores == [fit.lower_bound_ for fit in fits] == sorted(scores)
    assert scores[-1] > scores[0] + 0.05


@pytest.mark.parametrize("start", ["kmeans", "k-means++", "random_from_data", "random"])
def test_each_start_fits_as_well_as_scikit_learns(start):
    settings = {"init_params": start, "n_init": 4, "random_state": 0, "covariance_type": "diag"}
    settings |= {"tol": 1e-6, "max_iter": 1000}  # Random posteriors start at a saddle, for both.
    ours, theirs = (
        kind(4, **settings).fit(BLOBS + 100).score(BLOBS + 100)
        for kind in (uf.GaussianMixture, mixture.GaussianMixture)
    )
    assert ours > theirs - 0.1


@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_a_warm_start_goes_on_from_the_last_fit():
    settings = {"tol": 0, "init_params": "random_from_data", "random_state": 0}
    warm = uf.GaussianMixture(5, 2, warm_start=True, **settings)
    for _ in range(3):
        warm.fit(BLOBS)
    np.testing.assert_array_equal(
        warm.means_, uf.GaussianMixture(5, 6, **settings).fit(BLOBS).means_
    )
    with pytest.raises(ValueError, match="X has 1 features"):
        warm.fit(BLOBS[:, :1])
    with pytest.raises(ValueError, match="goes on from 5 components, but n_components=6"):
        warm.set_params(n_components=6).fit(BLOBS)


@pytest.mark.parametrize(
    ("name", "value"), [("covariance_type", "full"), ("init_params", "grid"), ("n_init", 0)]
)
def test_what_a_mixture_cannot_do_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*got '?{value}"):
        uf.GaussianMixture(**{name: value}).fit(BLOBS)


def test_a_mixture_has_scikit_learns_precisions():
    kinds = uf.GaussianMixture, mixture.GaussianMixture
    ours, theirs = (kind(covariance_type="diag").fit(BLOBS) for kind in kinds)
    np.testing.assert_allclose(ours.precisions_cholesky_, theirs.precisions_cholesky_)
