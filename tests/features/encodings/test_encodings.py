from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture
from torch.distributions import Normal, kl_divergence

from benchmarks import vlfeat
from univfast.features import (
    fit_pca,
    llc_codes,
    llc_pyramid,
    mean_vector,
    spatial_pyramid,
    super_vector,
    vlad,
)

GENERATOR = np.random.default_rng(0)
X, WORDS = GENERATOR.normal(size=(200, 8)), GENERATOR.normal(size=(12, 8))
CENTERS, SIZE = GENERATOR.random((200, 2)) * [60, 40], (40, 60)
MIXTURE = np.full(12, 1 / 12), WORDS, np.ones_like(WORDS)
ENCODINGS = {
    "vlad": partial(vlad, codebook=WORDS),
    "super_vector": partial(super_vector, codebook=WORDS),
    "mean_vector": lambda x: mean_vector(x, *MIXTURE),
}


@pytest.mark.skipif(not vlfeat.available(), reason="VLFeat is not installed")
@pytest.mark.parametrize("normalize", [False, True])
def test_vlad_agrees_with_vlfeat(normalize):
    nearest = np.eye(12)[cdist(X, WORDS).argmin(1)]
    expected = vlfeat.vlad(X, WORDS, nearest, normalize)
    np.testing.assert_allclose(vlad(X, WORDS, normalize), expected, atol=1e-9)

    mixture = GaussianMixture(4, covariance_type="diag", random_state=0).fit(X)
    soft = {"weights": mixture.weights_, "variances": mixture.covariances_}
    expected = vlfeat.vlad(X[:50], mixture.means_, mixture.predict_proba(X[:50]), normalize)
    np.testing.assert_allclose(vlad(X[:50], mixture.means_, normalize, **soft), expected, atol=1e-4)


@given(st.integers(0, 200))
def test_vlad_adds_over_disjoint_sets_and_ignores_the_words_themselves(cut):
    raw = partial(vlad, codebook=WORDS, normalize=False)
    np.testing.assert_allclose(raw(X[:cut]) + raw(X[cut:]), raw(np.vstack([X, WORDS])), atol=1e-9)


def test_super_vector_by_hand():
    x, words = np.array([[1.0], [3.0], [2.0], [11.0]]), np.array([[0.0], [10.0], [50.0]])
    root = 0.75**0.5
    expected = [0.425 * root, 6 / (4 * root), 0.425 * 0.5, 1 / (4 * 0.5), 0, 0]
    np.testing.assert_allclose(super_vector(x, words, normalize=False), expected)
    np.testing.assert_allclose(super_vector(x.repeat(3, 0), words, normalize=False), expected)


@given(st.floats(0, 1e6))
def test_half_the_mean_vectors_square_is_the_divergence_of_the_adapted_gaussian(relevance):
    mean, deviation = torch.tensor(WORDS[:1]), torch.tensor(abs(WORDS[1:2]) + 0.1)
    code = mean_vector(torch.tensor(X), torch.ones(1), mean, deviation**2, False, relevance)
    adapted = (torch.tensor(X).sum(0) + relevance * mean) / (len(X) + relevance)
    divergence = kl_divergence(Normal(adapted, deviation), Normal(mean, deviation)).sum()
    torch.testing.assert_close(code.square().sum() / 2, divergence)


def test_llc_solves_the_constrained_least_squares_problem():
    weights, indices = llc_codes(X, WORDS)
    np.testing.assert_array_equal(indices, cdist(X, WORDS).argsort(1)[:, :5])
    for x, mix, words in zip(X, weights, WORDS[indices], strict=True):
        # A heavy last equation holds the sum at 1.
        ridge = (1e-4 * ((words - x) ** 2).sum()) ** 0.5 * np.eye(5)
        system = np.vstack([words.T, ridge, np.full(5, 1e6)])
        expected = np.linalg.lstsq(system, np.r_[x, np.zeros(5), 1e6])[0]
        np.testing.assert_allclose(mix, expected, atol=1e-6)


@given(st.integers(1, 12), st.floats(-50, 50), st.floats(1e-8, 1e8))
def test_llc_sums_to_one_wherever_the_data_lie(neighbors, shift, scale):
    weights, _ = llc_codes(scale * (X + shift), scale * (WORDS + shift), neighbors)
    np.testing.assert_allclose(weights.sum(1), 1)
    np.testing.assert_allclose(weights, llc_codes(X, WORDS, neighbors)[0], atol=1e-7)


def test_llc_shares_a_descriptor_between_words_that_equal_it():
    weights, _ = llc_codes(torch.zeros(2, 3), torch.zeros(4, 3), 4)
    torch.testing.assert_close(weights, torch.full((2, 4), 0.25))


def test_llc_pyramid_holds_each_cells_maxima():
    cells = llc_pyramid(X, WORDS, CENTERS, SIZE, (1, 2)).reshape(5, 12)
    np.testing.assert_array_equal(cells[0], cells[1:].max(0))
    weights, indices = llc_codes(X, WORDS)
    dense = np.zeros((200, 12))
    np.put_along_axis(dense, indices, weights, 1)
    top_right = dense[(CENTERS[:, 0] >= 30) & (CENTERS[:, 1] < 20)].max(0)
    np.testing.assert_allclose(cells[2] / cells[0].sum(), top_right / dense.max(0).sum())


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_a_pyramid_encodes_each_cell_and_leaves_empty_ones_zero(encode):
    centers = np.array([[60, 0]] * 150 + [[0, 20]] * 50)  # on the edges of two cells
    code = spatial_pyramid(X, encode, centers, SIZE)
    zeros = np.zeros_like(encode(X))
    expected = np.r_[encode(X), zeros, encode(X[:150]), encode(X[150:]), zeros] / 3**0.5
    np.testing.assert_allclose(code, expected, atol=1e-12)


def test_no_descriptors_give_a_pyramid_of_zeros():
    np.testing.assert_array_equal(llc_pyramid(X[:0], WORDS, CENTERS[:0], SIZE), np.zeros(21 * 12))


def test_pca_agrees_with_scikit_learn():
    x = X @ WORDS[:8] + 5
    mean, axes = fit_pca(x, 3)
    np.testing.assert_allclose((x - mean) @ axes, PCA(3).fit_transform(x), atol=1e-9)
    mean, axes = fit_pca(x, 3, whiten=True, regularization=0)
    np.testing.assert_allclose(np.cov(((x - mean) @ axes).T, bias=True), np.eye(3), atol=1e-9)


def test_pca_gives_tensors_that_own_their_memory():
    assert all(part.untyped_storage().resizable() for part in fit_pca(torch.tensor(X), 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: llc_codes(X, WORDS, 13), "neighbors must be between 1 and 12"),
        (lambda: llc_codes(X, WORDS[:, :3]), r"codebook must have shape \[K, 8\]"),
        (lambda: vlad(X * np.nan, WORDS), r"descriptors\[0, 0\] is nan"),
        (lambda: vlad(X, WORDS[:0]), "codebook must not be empty"),
        (lambda: vlad(X, WORDS, weights=MIXTURE[0]), "both weights and variances"),
        (lambda: llc_pyramid(X, WORDS, CENTERS, SIZE[::-1]), "the x of centers"),
        (lambda: llc_pyramid(X, WORDS, CENTERS, SIZE, ()), "levels must be"),
        (lambda: fit_pca(X, 9), "dimension must be between 1 and 8"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
