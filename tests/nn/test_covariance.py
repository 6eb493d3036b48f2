"""CovariancePool against SciPy's matrix square root."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from univfast import nn
from univfast.nn.covariance import covariance_root


def triangle(matrix):
    rows, columns = np.triu_indices(len(matrix))
    return torch.tensor(matrix[rows, columns] * np.where(rows == columns, 1, math.sqrt(2)))


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(
    ("dtype", "iterations", "error"), [(torch.float64, 20, 1e-12), (torch.float32, 10, 1e-5)]
)
def test_it_is_the_square_root(device, center, dtype, iterations, error):
    maps = torch.randn(3, 8, 7, 9, dtype=torch.float64).relu()
    layer = nn.CovariancePool(iterations=iterations, center=center, normalize=False)
    sets = maps.flatten(2).numpy()
    moments = [np.cov(x, bias=True) if center else x @ x.T / x.shape[1] for x in sets]
    roots = np.stack([scipy.linalg.sqrtm(matrix) for matrix in moments])
    pooled = layer(maps.to(device, dtype)).cpu().double()
    assert_close(pooled, torch.stack([triangle(root) for root in roots]), rtol=0, atol=error)
    assert_close(
        pooled @ pooled.T, torch.tensor(np.einsum("aij,bij->ab", roots, roots)), rtol=error, atol=0
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    count=st.sampled_from([1, 3, 49, 3136]),
    dim=st.sampled_from([1, 5, 64]),
    distinct=st.sampled_from([1, 2, 1000]),
    iterations=st.sampled_from([1, 5, 10, 11, 100]),
    scale=st.sampled_from([1e-12, 1, 1e12]),
)
def test_any_rank_and_scale_stay_below_the_true_root(count, dim, distinct, iterations, scale):
    cells = torch.rand(distinct, dim, generator=torch.Generator().manual_seed(0))
    x = cells[torch.arange(count) % distinct][None]
    pooled = covariance_root(x * scale, iterations) / scale
    assert_close(pooled, covariance_root(x, iterations), rtol=0, atol=1e-2)
    share = pooled.square().sum() / x.square().sum(2).mean()  # |root|^2 is the trace
    assert (0.999 if iterations > 10 else 0.1) < share < 1.001


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("value", [0, 0.1, 1e4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_constant_maps_give_finite_values_and_gradients(device, center, value, dtype):
    maps = torch.full((2, 6, 7, 7), value, device=device, dtype=dtype, requires_grad=True)
    layer = nn.CovariancePool(6, 4, center=center).to(device)
    pooled = layer(maps)
    pooled.sum().backward()
    assert maps.grad.isfinite().all()
    assert layer.projection.grad.isfinite().all()
    lengths = pooled.float().norm(dim=1).tolist()
    assert lengths == pytest.approx([0, 0] if center or not value else [1, 1], abs=1e-3)


@pytest.mark.parametrize("center", [False, True])
def test_padding_is_ignored(device, center):
    layer = nn.CovariancePool(5, 3, center=center, normalize=False).to(device)
    x, lengths = torch.randn(3, 9, 5, device=device), [9, 4, 0]
    expected = torch.cat([layer(own[None, :n]) for own, n in zip(x, lengths, strict=True)])
    x[1, 4:] = x[2] = math.nan
    assert_close(layer(x, torch.tensor(lengths, device=device)), expected)
    assert expected.shape == (3, layer.out_features)
    assert not expected[2].any()


def test_fit_finds_the_axes_that_vary(device):
    x = torch.randn(20, 30, 6, device=device) * torch.tensor([0, 9, 0, 0, 3, 0], device=device)
    layer = nn.CovariancePool(6, 2).to(device).fit(x)
    assert layer.projection.abs().argmax(1).tolist() == [1, 4]
    ours, whole = layer(x), nn.CovariancePool()(x)
    assert_close(ours @ ours.T, whole @ whole.T)


def test_it_learns_which_channels_go_together():
    """The classes have the same means and variances, so that average pooling sees nothing."""
    torch.manual_seed(0)
    maps, labels = torch.randn(200, 8, 4, 4), torch.arange(200) % 2
    maps[:, 5] = maps[:, 2] * (2 * labels - 1)[:, None, None]
    network = torch.nn.Sequential(nn.CovariancePool(8, 2), torch.nn.Linear(3, 2))
    optimizer = torch.optim.Adam(network.parameters(), 0.1)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(maps[:100]), labels[:100]).backward()
        optimizer.step()
    assert (network(maps[100:]).argmax(1) == labels[100:]).float().mean() > 0.95


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.CovariancePool(n_components=3), "dim must be an integer"),
        (lambda: nn.CovariancePool(4, 5), "n_components must be between 1 and 4"),
        (lambda: nn.CovariancePool(iterations=0), "iterations must be at least 1"),
        (lambda: nn.CovariancePool()(torch.ones(2, 3)), r"\[B, D, H, W\] or \[B, N, D\]"),
        (lambda: nn.CovariancePool(4)(torch.ones(2, 3, 4, 4)), r"\[B, 4, H, W\]"),
        (lambda: nn.CovariancePool()(torch.ones(1, 3, 4), torch.tensor([4])), r"lengths\[0\] is 4"),
        (lambda: nn.CovariancePool(1, 1).fit(torch.full((1, 2, 1), math.nan)), "is nan"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
