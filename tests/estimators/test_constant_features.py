"""A feature that never varied in training has its variance at the floor, and may vary later."""

import copy

import numpy as np
import pytest
import torch
from sklearn.mixture import GaussianMixture

import univfast as uf
from univfast.features.encodings.vocabulary import Vocabulary

DIM, COMPONENTS = 8, 5
changes = pytest.mark.parametrize("change", [0, 0.05, 1, 100])


def descriptors(change=0.0):
    """Six sets, in which feature 3 is constant."""
    sets = np.random.default_rng(0).normal(size=(6, 200, DIM)).astype(np.float32)
    sets[..., 3] = 5.3 + change
    return sets


def assert_same_codes(single, double):
    """Squared, since the root would magnify the rounding of entries near zero."""
    single, double = (np.float64(codes) * np.abs(codes) for codes in (single, double))
    np.testing.assert_allclose(single, double, rtol=0, atol=2e-5 * np.abs(double).max())


@changes
def test_posteriors_and_densities_are_scikit_learns_in_float64(change):
    ours = uf.GaussianMixture(COMPONENTS, random_state=0).fit(descriptors().reshape(-1, DIM))
    peer, rows = GaussianMixture(COMPONENTS, covariance_type="diag"), descriptors(change)[0]
    peer.weights_, peer.means_ = np.float64(ours.weights_), np.float64(ours.means_)
    peer.precisions_cholesky_ = np.float64(ours.covariances_) ** -0.5
    exact = np.float64(rows)
    np.testing.assert_allclose(ours.predict_proba(rows), peer.predict_proba(exact), atol=2e-5)
    np.testing.assert_array_equal(ours.predict(rows), peer.predict(exact))
    np.testing.assert_allclose(ours.score_samples(rows), peer.score_samples(exact), rtol=1e-5)
    assert ours.predict_proba(rows).dtype == np.float32


@changes
@pytest.mark.parametrize("encoding", ["fisher", "super"])
def test_the_encoder_gives_the_float64_codes(encoding, change):
    encoder = uf.MixtureEncoder(COMPONENTS, encoding, random_state=0).fit(descriptors())
    sets = descriptors(change)
    assert_same_codes(encoder.transform(sets), encoder.transform(np.float64(sets)))


@changes
@pytest.mark.parametrize("kind", [uf.nn.FisherVector, uf.nn.SuperCoding])
def test_the_layers_give_the_float64_codes(kind, change):
    layer, x = kind(DIM, COMPONENTS).fit(torch.tensor(descriptors())), descriptors(change)
    single = layer(torch.tensor(x)).detach().numpy()
    assert_same_codes(single, layer.double()(torch.tensor(x).double()).detach().numpy())


@changes
def test_the_evaluations_vocabulary_gives_the_float64_codes(change):
    training, maps = (torch.tensor(descriptors(c)).mT[..., None] for c in (0, change))
    vocabulary = Vocabulary.fit([training], 0, COMPONENTS)
    exact = copy.deepcopy(vocabulary).double().encode(maps.double())
    for single, double in zip(vocabulary.encode(maps), exact, strict=True):
        assert_same_codes(single.numpy(), double.numpy())
