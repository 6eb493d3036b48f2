import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import mixture
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

from univfast import GaussianMixture
from univfast.ops.clustering import em

pytestmark = pytest.mark.filterwarnings("ignore:.*did not converge")


@pytest.fixture(scope="module")
def digits():
    return PCA(12).fit_transform(load_digits().data)


def start(X, count):
    return {
        "weights_init": np.full(count, 1 / count),
        "means_init": X[:count].astype(float),
        "precisions_init": np.tile(1 / X.var(0, dtype=float), (count, 1)),
    }


def planted(count, rows, dim=5):
    generator = np.random.default_rng(0)
    labels = np.arange(rows) % count
    centers = generator.normal(0, 30, (count, dim))
    return generator.normal(centers[labels]).astype(np.float32), labels


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("chunk_elements", [5000, 1 << 25])
def test_follows_scikit_learn_from_the_same_start(
    digits, device, dtype, chunk_elements, monkeypatch
):
    monkeypatch.setattr(em, "_CHUNK_ELEMENTS", chunk_elements)
    settings = {"max_iter": 8, "tol": 0, "reg_covar": 0.01, **start(digits, 10)}
    theirs = mixture.GaussianMixture(10, covariance_type="diag", **settings).fit(digits)
    X = torch.tensor(digits, dtype=dtype, device=device)
    ours = GaussianMixture(10, **settings).fit(X)

    for name in "weights_", "means_", "covariances_", "precisions_":
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-3, 1e-3)
    for name in "score_samples", "predict_proba", "predict":
        result = getattr(ours, name)(X)
        assert result.device == X.device
        np.testing.assert_allclose(result.cpu(), getattr(theirs, name)(digits), atol=2e-3)
    for name in "score", "aic", "bic":
        assert getattr(ours, name)(X) == pytest.approx(getattr(theirs, name)(digits), rel=1e-6)
    assert (ours.n_iter_, ours.lower_bound_) == (8, ours.score(X))


@pytest.mark.parametrize("tol", [1e-2, 1e-3, 1e-4])
def test_stops_about_where_scikit_learn_does(digits, tol):
    settings = {"tol": tol, **start(digits, 10)}
    theirs = mixture.GaussianMixture(10, covariance_type="diag", **settings).fit(digits)
    ours = GaussianMixture(10, **settings).fit(digits)
    assert ours.converged_
    assert ours.score(digits) == pytest.approx(theirs.score(digits), abs=3 * tol)


def test_its_own_start_is_as_good_as_scikit_learns(digits):
    def mean_score(estimator):
        fits = (estimator(16, covariance_type="diag", random_state=seed) for seed in range(5))
        return np.mean([fit.fit(digits).score(digits) for fit in fits])

    assert mean_score(GaussianMixture) > mean_score(mixture.GaussianMixture) - 0.1


@pytest.mark.parametrize("rows", [600, 9000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_finds_planted_clusters(device, rows, dtype):
    X, labels = planted(12, rows)
    X = torch.tensor(X, device=device).to(dtype)
    found = GaussianMixture(12, random_state=0).fit_predict(X)
    assert adjusted_rand_score(labels, found.cpu()) == 1


def test_numpy_rows_can_be_sent_to_a_device(device):
    X, labels = planted(12, 9000)
    fitted = GaussianMixture(12, random_state=0, device=device).fit(X)
    assert isinstance(fitted.predict(X), np.ndarray)
    assert adjusted_rand_score(labels, fitted.predict(X)) == 1


@given(st.integers(5, 200), st.integers(1, 20), st.integers(1, 4))
def test_likelihood_never_falls(rows, dim, count):
    X = np.random.default_rng(rows).standard_t(3, (rows, dim))
    fits = (GaussianMixture(count, steps, 0, 1e-9, 0).fit(X) for steps in range(4))
    assert (np.diff([fit.lower_bound_ for fit in fits]) > -1e-5).all()


def test_one_component_is_the_mean_and_variance(digits):
    X = np.column_stack([digits, np.full(len(digits), 7.0)])
    fitted = GaussianMixture(reg_covar=0.25).fit(X)
    np.testing.assert_allclose(fitted.means_[0], X.mean(0), atol=1e-12)
    np.testing.assert_allclose(fitted.covariances_[0], X.var(0) + 0.25)


def test_float32_does_not_cancel_far_from_the_origin(device):
    X = torch.tensor([[9999.0], [0.0]], device=device)
    np.testing.assert_allclose(GaussianMixture(2, reg_covar=0.1).fit(X).covariances_, 0.1, 1e-6)

    X = torch.randn(2000, 3, generator=torch.manual_seed(0)).to(device)
    X[::2] += 1e4
    single, double = (GaussianMixture(2, random_state=0).fit(rows) for rows in (X, X.double()))
    np.testing.assert_allclose(single.covariances_, double.covariances_, rtol=1e-4)
    assert single.score(X) == pytest.approx(double.score(X.double()), abs=1e-4)


def test_a_far_row_in_many_dimensions_gets_posteriors(device):
    X = torch.tensor(planted(3, 300, dim=512)[0], device=device)
    posteriors = GaussianMixture(3, random_state=0).fit(X).predict_proba(X[:2] + 100)
    np.testing.assert_allclose(posteriors.sum(1).cpu(), 1)


def test_fewer_distinct_rows_than_components(device):
    X = torch.tensor([[0.0, 0], [1, 5], [9, 2]], device=device).repeat(20, 1)
    with pytest.warns(ConvergenceWarning, match="3 distinct rows for 8"):
        fitted = GaussianMixture(8, random_state=0).fit(X)
    np.testing.assert_allclose(fitted.covariances_, 1e-6, rtol=1e-3)
    assert fitted.score(X) == pytest.approx(-np.log(3 * 2 * np.pi * 1e-6), abs=1e-3)


def test_a_starved_component_is_restarted(device):
    X, labels = planted(2, 400)
    fitted = GaussianMixture(2, tol=1e-6, means_init=[X.mean(0), np.full(5, 1e4)], device=device)
    assert adjusted_rand_score(labels, fitted.fit_predict(X)) == 1


def test_says_when_it_has_not_converged(digits):
    with pytest.warns(ConvergenceWarning, match="in 2 iterations"):
        assert not GaussianMixture(10, max_iter=2, random_state=0).fit(digits).converged_


def test_samples_follow_the_mixture():
    fitted = GaussianMixture(3, random_state=0).fit(planted(3, 3000)[0])
    X, labels = fitted.sample(5000)
    np.testing.assert_array_equal(fitted.predict(X), labels)
    assert fitted.score(X) == pytest.approx(fitted.lower_bound_, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "X", "message"),
    [
        ({}, [[0.0], [np.nan]], "NaN"),
        ({}, torch.tensor([[0.0], [np.inf]]), "infinity"),
        ({}, torch.zeros(3), "must be a matrix"),
        ({}, np.float32([[0], [1e30]]), "scale it"),
        ({"n_components": 3}, np.eye(2), "n_components=3 needs as many rows"),
        ({"n_components": 2, "reg_covar": 0}, np.eye(2), "raise reg_covar"),
        ({"covariance_type": "full"}, np.eye(2), "must be 'diag'"),
        ({"means_init": [[0.0]]}, np.eye(2), r"means_init must have shape \[1, 2\]"),
        ({"weights_init": [0.5]}, np.eye(2), "must sum to 1"),
        ({"precisions_init": [[1, 0]]}, np.eye(2), r"precisions_init\[0, 1\] is 0"),
    ],
)
def test_bad_input_is_named(settings, X, message):
    with pytest.raises(ValueError, match=message):
        GaussianMixture(**settings).fit(X)
