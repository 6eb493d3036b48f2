import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge

from univfast.estimators.affine import AffineSolver


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("shape", [(600, 8), (12, 40)])
def test_squared_errors_give_ridge_regression_for_one_penalty_after_another(shape, whiten):
    random = np.random.default_rng(0)
    X, Y = random.normal(3, 1, shape), random.normal(size=(shape[0], 70))
    weights = random.uniform(0.5, 2, len(X))

    def loss(outputs, rows):
        return (outputs - torch.tensor(Y[rows])).square().sum(1)

    solver = AffineSolver(torch.tensor(X), torch.tensor(weights), 70, loss, 1, whiten, tol=1e-10)
    for penalty in 100, 1, 10:
        matrix, bias = solver.solve(penalty)
        ridge = Ridge(penalty).fit(X, Y, weights)
        np.testing.assert_allclose(matrix, ridge.coef_.T, atol=1e-4)
        np.testing.assert_allclose(bias, ridge.intercept_, atol=1e-3)


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
def test_a_loss_with_no_minimum_ends_once_it_is_negligible():
    def loss(logits, _):
        return F.softplus(logits).sum(1)

    matrix, bias = AffineSolver(torch.eye(3), torch.ones(3), 2, loss, 0.1).solve(1)
    assert matrix.isfinite().all()
    assert (bias.sigmoid() < 1e-6).all()
