import re
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from univfast.data import WordVectors
from univfast.fewshot import SSVoc, WMMVoc
from univfast.fewshot.embedding.weibull import fit_weibull

DIM, BASE, CLASSES = 5, 6, 8
GENERATOR = np.random.default_rng(0)
WORDS = 0.5 + GENERATOR.normal(size=(70, DIM))
Y = np.arange(BASE).repeat(8)
X = WORDS[Y] @ GENERATOR.normal(size=(DIM, 7)) + 2 * GENERATOR.normal(size=(len(Y), 7))


def prototypes(words):
    return np.sqrt(DIM) * normalize(normalize(words) - normalize(words[:BASE]).mean(0))


def outputs(model, X=X):
    return X @ model.coef_ + model.intercept_


@pytest.mark.parametrize("width", [7, 90], ids=["tall", "wide"])
def test_without_margin_or_tolerance_it_is_ridge_regression(width):
    rows, y = np.hstack([X, GENERATOR.normal(size=(len(Y), width - 7))]), Y.clip(1) - 1
    y[0] = 5  # Classes of unequal size weigh the same.
    weights = len(y) / BASE / np.bincount(y)[y]
    variance = np.trace(np.cov(rows.T, aweights=weights, bias=True))
    peer = Ridge(2 * variance).fit(rows, prototypes(WORDS)[y], sample_weight=weights)
    model = SSVoc(alpha=1, epsilon=0, penalty=2).fit(rows, y, WORDS)
    np.testing.assert_allclose(model.coef_, peer.coef_.T, atol=1e-4)
    np.testing.assert_allclose(model.intercept_, peer.intercept_, atol=1e-3)


@pytest.mark.parametrize("warp_penalty", [None, 0.5])
@pytest.mark.parametrize("method", [SSVoc, WMMVoc])
def test_it_minimises_the_documented_objective(method, warp_penalty):
    model = method(0.3, 0.5, 0.2, 2, 1.0, warp_penalty).fit(X, Y, WORDS, range(BASE, CLASSES))
    u = prototypes(WORDS)
    near = np.argsort(-u[:BASE] @ u.T)[:, 1:]
    rivals = np.array([[*row[row < CLASSES][:2], *row[row >= CLASSES][:2]] for row in near])
    u, rows, tolerances = map(torch.tensor, (u, X, model.tolerances_[Y, None]))

    def objective(flat):
        flat = torch.tensor(flat, requires_grad=True)
        W, b, bend = flat.view(-1, DIM).split([7, 1, DIM])
        g, v = rows @ W + b, u + u @ bend * bool(warp_penalty)
        D = (g[:, None] - v).square().sum(2)
        L = ((g - v[Y]).abs() - tolerances).relu().square().sum()
        gaps = D[range(len(Y)), Y, None] - D.gather(1, torch.tensor(rivals[Y]))
        M = (0.5 * DIM + gaps / 2).relu().square().sum() / (2 * DIM)
        total = 0.3 * L + 0.7 * M + X.var(0).sum() * W.square().sum()
        total = total + (warp_penalty or 0) * len(Y) * bend.square().sum()
        total.backward()
        return total.item(), flat.grad.numpy()

    best = scipy.optimize.minimize(objective, np.zeros(13 * DIM), jac=True, method="L-BFGS-B").x
    W, b, bend = np.split(best.reshape(-1, DIM), [7, 8])
    np.testing.assert_allclose(outputs(model), X @ W + b, atol=0.02)
    wanted = normalize(u[:CLASSES].numpy() @ (np.eye(DIM) + bend))
    np.testing.assert_allclose(model.prototypes_, wanted, atol=0.01)


def test_a_copy_of_a_class_is_not_its_rival():
    plain, copied = (SSVoc().fit(X, Y, w) for w in (WORDS, np.vstack([WORDS, 3 * WORDS[:BASE]])))
    np.testing.assert_allclose(copied.coef_, plain.coef_, atol=1e-6)


def test_equal_radii_make_wmm_voc_ss_voc():
    plain, weighted = (method().fit(X, Y, np.eye(BASE)) for method in (SSVoc, WMMVoc))
    np.testing.assert_allclose(weighted.coef_, plain.coef_, atol=1e-3)


@pytest.mark.parametrize("coverage", [False, True])
def test_tolerances_follow_the_weibull_radii(coverage):
    def median(distances):
        return scipy.stats.weibull_min(*scipy.stats.weibull_min.fit(distances, floc=0)).median()

    u = prototypes(WORDS)
    distances = np.sort(np.linalg.norm(u[:BASE, None] - u, axis=2))[:, 1:50]
    radii = np.array([median(0.3 * row) for row in distances])
    if coverage:
        misses = np.linalg.norm(outputs(SSVoc().fit(X, Y, WORDS)) - u[Y], axis=1)
        radii += [median(misses[z == Y]) for z in range(BASE)]
    found = WMMVoc(coverage=coverage).fit(X, Y, WORDS).tolerances_
    np.testing.assert_allclose(found, 0.1 * (radii / radii.mean()) ** 3, rtol=1e-3)


@given(st.floats(0.5, 20), st.floats(1e-3, 1e3))
def test_weibull_fit_recovers_shape_and_scale(shape, scale):
    sample = scipy.stats.weibull_min.ppf((np.arange(2000) + 0.5) / 2000, shape, scale=scale)
    found = fit_weibull(torch.tensor(np.pad(sample, 9)[None]).float())
    assert [value.item() for value in found] == pytest.approx([shape, scale], rel=0.01)


def test_equal_distances_get_the_largest_shape():
    shape, scale = fit_weibull(torch.full((1, 9), 3.0))
    assert (shape.item(), scale.item()) == pytest.approx((100, 3), rel=1e-5)


@pytest.mark.large
def test_300_000_words_take_little_memory():
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    vectors, y = torch.randn(300_000, 300), np.arange(50).repeat(20)
    words, rows = (
        WordVectors(map(str, range(300_000)), vectors),
        vectors[y] + torch.randn(1000, 300),
    )
    SSVoc().fit(X, Y, WORDS)  # so that imports are not counted
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    names, _ = WMMVoc().fit(rows, y.astype(str), words).search(rows, words)
    print(f"the peak rose by {peak() - before:.0f} MiB")
    assert peak() - before < 150  # A copy of the vectors is 343 MiB, and all scores 1,144.
    np.testing.assert_array_equal(names[:, 0], y.astype(str))
