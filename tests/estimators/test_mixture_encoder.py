import numpy as np
import pytest
import torch

from univfast import MixtureEncoder, ops
from univfast.estimators import mixture_encoder


def descriptor_sets(lengths=(40, 0, 300, 7, 41, 1)):
    generator = np.random.default_rng(0)
    return [generator.standard_normal((length, 6), np.float32) for length in lengths]


@pytest.mark.parametrize(
    ("encoding", "op", "settings"),
    [
        ("fisher", ops.fisher_vector, {}),
        ("fisher", ops.fisher_vector, {"normalize": False}),
        ("super", ops.super_coding, {"relevance": 2.0}),
    ],
)
def test_each_row_is_its_sets_encoding(device, encoding, op, settings, monkeypatch):
    monkeypatch.setattr(mixture_encoder, "_BATCH_ELEMENTS", 1000)
    sets = descriptor_sets()
    tensors = [torch.tensor(one, device=device) for one in sets]
    fitted = MixtureEncoder(4, encoding, random_state=0, **settings).fit(tensors)
    mixture = fitted.mixture_.weights_, fitted.mixture_.means_, fitted.mixture_.covariances_
    expected = np.stack([op(one, *mixture, **settings) for one in sets])

    codes = fitted.transform(tensors)
    assert codes.device == tensors[0].device
    np.testing.assert_allclose(codes.cpu(), expected, atol=1e-3)
    np.testing.assert_allclose(
        fitted.set_params(device=device).transform(sets), expected, atol=1e-3
    )
    assert not codes[1].any()
    assert len(set(fitted.get_feature_names_out())) == codes.shape[1] == 2 * 4 * 6


def test_takes_one_array_of_equal_sets():
    sets = descriptor_sets([30] * 5)
    codes = MixtureEncoder(3, random_state=0).fit_transform(np.stack(sets))
    np.testing.assert_array_equal(codes, MixtureEncoder(3, random_state=0).fit_transform(sets))
    assert codes.dtype == np.float32


def test_codes_ignore_the_descriptors_unit():
    sets = descriptor_sets()
    codes = MixtureEncoder(3, random_state=0).fit_transform(sets)
    scaled = MixtureEncoder(3, random_state=0).fit_transform([one / 4096 for one in sets])
    np.testing.assert_allclose(scaled, codes, atol=1e-4)


def test_the_sample_draws_evenly_and_without_repeats():
    sets = list(torch.arange(1000.0)[:, None].split([0, 100, 0, 1, 899, 0]))
    sample = mixture_encoder._sample(sets, 500, seed=0)
    assert len(sample.unique()) == len(sample) == 500
    assert 35 < (sample < 100).sum() < 65


@pytest.mark.parametrize(
    ("settings", "X", "message"),
    [
        ({}, [], "at least one set"),
        ({}, np.eye(3), r"X\[0\] has shape \[3\]; for a single set"),
        ({}, [np.eye(3), np.eye(2)], r"X\[1\] has 2 features, expected 3"),
        ({}, [np.eye(3), np.full((2, 3), np.nan)], r"X\[1\] contains NaN"),
        ({"n_components": 4}, [np.eye(3)], "needs as many descriptors, got 3"),
        ({"encoding": "vlad"}, [np.eye(3)], "'fisher' or 'super'"),
    ],
)
def test_bad_input_is_named(settings, X, message):
    with pytest.raises(ValueError, match=message):
        MixtureEncoder(**settings).fit(X)
