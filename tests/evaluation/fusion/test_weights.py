import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import null_space
from scipy.optimize import minimize
from scipy.special import softmax

from univfast.evaluation.fusion import sample, weights
from univfast.evaluation.fusion.sample import draw_sample
from univfast.evaluation.fusion.weights import evidence_weights, pruned

LABELS = np.arange(120) % 4
MEMBERS = torch.from_numpy(LABELS[:, None] == np.arange(4))


def expert(signal, seed):
    generator = np.random.default_rng(seed)
    rows = generator.normal(size=(120, 30)) + signal * generator.normal(size=(4, 30))[LABELS]
    rows -= rows.mean(0)
    return rows @ rows.T / (rows**2).sum(1).mean()


def weigh(*grams):
    prior = torch.full((len(grams),), 1 / len(grams), dtype=torch.float64)
    return evidence_weights(torch.tensor(np.array(grams)), MEMBERS, prior).numpy()


def test_the_one_expert_that_knows_the_classes_gets_most_weight():
    assert weigh(*(expert(0, seed) for seed in range(9)), expert(0.6, 9))[-1] > 0.5


def test_copies_of_an_expert_share_its_weight():
    first, second = expert(0.4, 0), expert(0.4, 1)
    assert weigh(first, *[second] * 5)[0] == pytest.approx(weigh(first, second)[0], abs=0.1)


def test_the_steps_lead_to_the_maximum_of_the_restricted_likelihood(monkeypatch):
    monkeypatch.setattr(weights, "PRIOR_STRENGTH", 0.0)
    monkeypatch.setattr(weights, "_STEPS", 100)
    grams = np.array([expert(0.2, 0), expert(0.3, 1), expert(0.4, 2)])
    contrasts = null_space(np.ones((1, 120)))
    targets = contrasts.T @ MEMBERS.numpy()

    def negative_log_evidence(logs):
        summed = np.tensordot(softmax(logs[:3]), grams, 1) + np.exp(logs[3]) * np.eye(120)
        covariance = contrasts.T @ summed @ contrasts
        squares = (targets * np.linalg.solve(covariance, targets)).sum()
        return 119 * np.log(squares) + np.linalg.slogdet(covariance)[1]

    best = softmax(minimize(negative_log_evidence, np.zeros(4)).x[:3])
    np.testing.assert_allclose(weigh(*grams), best, atol=0.01)


def test_constant_experts_leave_finite_weights():
    found = weigh(np.zeros((120, 120)), np.zeros((120, 120)))
    np.testing.assert_allclose(found, [0.5, 0.5])


def test_pruning_drops_only_the_lightest_twentieth():
    found = pruned(torch.tensor([0.02, 0.5, 0.01, 0.4, 0.07]))
    torch.testing.assert_close(found, torch.tensor([0, 0.5, 0, 0.4, 0.07]) / 0.97)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(2, 300), st.integers(1, 12), st.integers(0, 2**16))
def test_a_sample_follows_the_images_and_weighs_one_of_a_group_in_a_class(count, classes, seed):
    generator = np.random.default_rng(seed)
    labels, groups = generator.integers(classes, size=count), generator.integers(20, size=count)
    digests = np.array([f"{number:032x}" for number in range(count)])
    landmarks, weighed = draw_sample(labels, groups, list(digests), seed)
    assert sorted(landmarks) == list(range(count))
    pairs = list(zip(groups[landmarks[weighed]], labels[landmarks[weighed]], strict=True))
    assert sorted(pairs) == sorted(set(zip(groups, labels, strict=True)))

    order = generator.permutation(count)
    again, _ = draw_sample(labels[order], groups[order], list(digests[order]), seed)
    assert list(digests[order][again]) == list(digests[landmarks])


def test_with_many_classes_some_are_weighed_on_several_images_each(monkeypatch):
    monkeypatch.setattr(sample, "WEIGHED_IMAGES", 64)
    labels = np.arange(2000) % 100
    landmarks, weighed = draw_sample(labels, None, [f"{n:032x}" for n in range(2000)], 0)
    assert np.unique_counts(labels[landmarks[weighed]]).counts.tolist() == [8] * 8
