import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import univfast as uf

# Some checks compare two fits to seven digits.
EXACT = {"tol": 1e-20}


def expected_failures(estimator):
    if not isinstance(estimator, uf.AveragedLinearSVM):
        return {}
    reason = "a row of weight 2 is drawn or dropped whole, unlike two copies of it"
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@estimator_checks.parametrize_with_checks(
    [
        uf.LinearSVM(**EXACT),
        uf.LinearSVMCV(Cs=(0.1, 1), **EXACT),
        uf.AveragedLinearSVM(),
        uf.RidgeClassifierCV(),
        uf.GaussianMixture(2),
        uf.KNeighborsClassifier(),
        uf.KNeighborsClassifier(metric="cosine", weights="distance"),
    ],
    expected_failed_checks=expected_failures,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_estimator_repr,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_mixin_order,
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_parameters_default_constructible,
        estimator_checks.check_set_params,
    ],
)
def test_encoder_passes_the_checks_that_need_no_matrix(check):
    check("MixtureEncoder", uf.MixtureEncoder())


def test_grid_search_over_a_pipeline_of_descriptor_sets():
    generator = np.random.default_rng(0)
    labels = np.arange(60) % 2  # the classes differ only in their spread
    sets = [generator.normal(0, 1 + label, (generator.integers(30, 60), 4)) for label in labels]
    pipeline = make_pipeline(uf.MixtureEncoder(2, random_state=0), uf.LinearSVM())
    grid = {"mixtureencoder__encoding": ["fisher", "super"], "linearsvm__C": [0.1, 1]}
    search = GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(sets, labels)
    assert search.cv_results_["mean_test_score"].min() > 0.95


@pytest.mark.parametrize(
    ("estimator", "convert", "method"),
    [
        (uf.LinearSVMCV(), np.asarray, "decision_function"),
        (uf.LinearSVMCV(), lambda X: np.tile(X, 3), "decision_function"),
        (uf.LinearSVMCV(), scipy.sparse.csr_array, "decision_function"),
        (uf.RidgeClassifierCV(), np.asarray, "decision_function"),
        (uf.RidgeClassifierCV(), lambda X: np.tile(X, 4), "decision_function"),
        (uf.GaussianMixture(3, reg_covar=0.1, random_state=0), np.asarray, "score_samples"),
        (uf.KNeighborsClassifier(metric="cosine"), np.asarray, "predict_proba"),
        (uf.MixtureEncoder(3, random_state=0), lambda X: X.reshape(-1, 16, 4), "transform"),
    ],
)
def test_autocast_and_the_default_device_change_nothing(estimator, convert, method):
    X, y = load_digits(return_X_y=True)
    X, y = convert(np.float32(X[:200] / 16)), y[:200]
    expected = getattr(estimator.fit(X, y), method)(X)
    with torch.autocast("cpu"), torch.device("meta"):
        np.testing.assert_array_equal(getattr(estimator.fit(X, y), method)(X), expected)


def test_pipeline_on_digits():
    X, y = load_digits(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), uf.LinearSVMCV()).fit(X[::2], y[::2])
    assert pipeline.score(X[1::2], y[1::2]) > 0.92
