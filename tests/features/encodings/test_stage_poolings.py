import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import sqrtm

from univfast.features.encodings import stage_poolings
from univfast.features.encodings.stage_poolings import POOLINGS, StagePool, pooled_dimension


def pool(maps, poolings=tuple(POOLINGS)):
    return dict(zip(poolings, StagePool(*maps.shape[1:], poolings)(maps), strict=True))


def unit(values):
    return values / np.linalg.norm(values)


def test_poolings_are_the_statistics_that_they_are_named_after(monkeypatch):
    monkeypatch.setattr(stage_poolings, "ROOT_ITERATIONS", 20)
    maps = torch.randn(2, 6, 7, 10, generator=torch.Generator().manual_seed(0)) + 3
    found = {name: rows.numpy() for name, rows in pool(maps).items()}
    y, x = np.meshgrid(np.linspace(-1, 1, 7), np.linspace(-1, 1, 10), indexing="ij")
    window = np.exp(-(x**2 + y**2) / (2 * 0.45**2)).ravel()

    for prefix, weights in ("", None), ("centre ", window):
        matrices = [np.cov(own.flatten(1), aweights=weights, bias=True) for own in maps]
        spreads = [unit(np.sqrt(matrix.diagonal())) for matrix in matrices]
        np.testing.assert_allclose(found[f"{prefix}spread"], spreads, atol=1e-5)
        # Narrowing only turns so few channels, which keeps inner products.
        first, second = (unit(sqrtm(matrix)) for matrix in matrices)
        cosine = np.dot(*found[f"{prefix}covariance"])
        assert cosine == pytest.approx((first * second).sum(), abs=1e-5)
    cosine = torch.dot(*F.normalize(F.adaptive_avg_pool2d(maps, 3).flatten(1))).item()
    assert np.dot(*found["grid"]) == pytest.approx(cosine, abs=1e-5)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 200), st.integers(1, 9), st.integers(2, 9), st.floats(1e-3, 1e3))
def test_rows_have_their_length_whatever_the_scale_and_the_batch(channels, height, width, scale):
    maps = torch.randn(3, channels, height, width, generator=torch.Generator().manual_seed(1))
    alone = pool(scale * maps[1:2])
    for name, rows in pool(maps).items():
        assert rows.shape == (3, pooled_dimension(name, channels))
        torch.testing.assert_close(rows.norm(dim=1), torch.ones(3))
        torch.testing.assert_close(rows[1:2], alone[name], atol=1e-3, rtol=0)


@pytest.mark.parametrize("value", [0.0, 2.0])
def test_a_blank_map_has_no_spread(value):
    for name, rows in pool(torch.full((1, 8, 4, 4), value)).items():
        assert rows.isfinite().all()
        assert name == "grid" or not rows.any()


def test_the_axes_that_stored_classifiers_rely_on_never_change():
    axes = StagePool(300, 2, 2, []).axes
    torch.testing.assert_close(axes.T @ axes, torch.eye(128), atol=1e-5, rtol=0)
    assert axes[[0, 17, 299], [0, 40, 127]].tolist() == pytest.approx(
        [0.087481, -0.017834, 0.099206], abs=1e-5
    )
