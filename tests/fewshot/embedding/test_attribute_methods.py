import numpy as np
import pytest
import torch
from scipy.special import digamma
from sklearn.linear_model import LogisticRegression

from univfast.fewshot import DAP, LatentAttributes
from univfast.fewshot.embedding import topics

ATTRIBUTES = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]], float)


def noisy_copies(table, count=20):
    y = np.arange(len(table)).repeat(count)
    return table[y] + np.random.default_rng(0).normal(size=(len(y), table.shape[1])), y


@pytest.mark.parametrize("unknown", [False, True])
def test_dap_is_the_published_sum_over_logistic_regressions(unknown):
    X, y = noisy_copies(ATTRIBUTES[:4])
    table = np.column_stack([ATTRIBUTES, [1, 1, 1, 1, 0, 1]])  # No base class lacks the last.
    if unknown:
        table[0, 1] = table[5, 0] = np.nan
    scaled, wanted = X / np.sqrt(X.var(0).sum()), 0
    for column in table.T[:3]:
        known = ~np.isnan(column[y])
        peer = LogisticRegression(C=2, tol=1e-9).fit(scaled[known], column[y][known])
        prior = np.nanmean(column[:4])
        ratios = peer.predict_log_proba(scaled) - np.log([1 - prior, prior])
        wanted = wanted + ratios @ [column == 0, column == 1]
    for form in (table, 30 + 50 * table):
        found = DAP(C=2).fit(X, y, form, [4, 5]).decision_function(X)
        np.testing.assert_allclose(found, wanted, atol=0.01)


def test_dap_scores_0_where_posteriors_are_the_priors():
    X, y = np.tile(np.eye(2), (4, 1)), np.arange(4).repeat(2)  # Every class has the same items.
    scores = DAP().fit(X, y, ATTRIBUTES, [4, 5]).decision_function(X)
    np.testing.assert_allclose(scores, 0, atol=1e-3)


def sampled(mixtures, count=15, seed=0):
    """Counts in two modalities. Topic k has words 2k and 2k + 1 in one, and word k in the other."""
    y, generator = np.arange(len(mixtures)).repeat(count), np.random.default_rng(seed)
    shares = generator.gamma(5 * np.asarray(mixtures, float)[y])
    shares /= shares.sum(1, keepdims=True)
    parts = generator.multinomial(200, shares.repeat(2, 1) / 2), generator.multinomial(50, shares)
    return np.hstack(parts), y


def test_each_attribute_gets_its_own_topic_in_both_modalities():
    X, y = sampled(ATTRIBUTES)
    model = LatentAttributes([6, 3], 0, 0).fit(X, y, ATTRIBUTES)
    wanted = np.hstack([np.eye(3).repeat(2, 1) / 2, np.eye(3)])
    np.testing.assert_allclose(model.topics_, wanted, atol=0.03)
    np.testing.assert_array_equal(model.mixtures(X) > 0.02, ATTRIBUTES[y])
    np.testing.assert_allclose(model.mixtures(X * ([9] * 6 + [1] * 3)), model.mixtures(X), 1e-4)
    for missing in ([0] * 6 + [1] * 3, [1] * 6 + [0] * 3):
        assert (model.predict(X * missing) == y).mean() > 0.9


def test_an_unannotated_attribute_stays_allowed():
    X, y = sampled(ATTRIBUTES[[0, 1, 3]])
    table = np.array([[1, 0], [0, 1], [1, np.nan]])
    model = LatentAttributes([6, 3], 0, 0).fit(X, y, table)
    assert model.topics_[0, 2:4].sum() < 0.01
    denied = LatentAttributes([6, 3], 0, 0).fit(X, y, np.nan_to_num(table))
    assert denied.topics_[0, 2:4].sum() > 0.1


def test_inference_follows_the_equations_and_masked_topics_get_nothing():
    generator = np.random.default_rng(0)
    counts, beta = generator.poisson(3.0, 8), generator.dirichlet(np.ones(8), 4)
    gamma = mask = np.array([1.0, 0, 1, 1])
    for _ in range(topics.INFERENCE_STEPS):
        r = (mask * np.exp(digamma(gamma + 1 - mask)))[:, None] * beta
        gamma = 0.1 * mask + (r / r.sum(0)) @ counts
    given = torch.tensor(counts[None] * 1.0), torch.tensor(mask[None] > 0), torch.tensor(beta)
    found = topics.infer_mixtures(*given)[0]
    np.testing.assert_allclose(found, gamma / gamma.sum())
    assert found[1] == 0


@pytest.mark.parametrize(("class_topics", "free_topics"), [(1, 0), (0, 3), (0, 0)])
def test_only_latent_topics_separate_classes_with_equal_attributes(class_topics, free_topics):
    mixtures, table = [[1, 0, 1, 0], [1, 0, 0, 1], [0, 1, 0, 0]], np.eye(2)[[0, 0, 1]]
    model = LatentAttributes([8, 4], class_topics, free_topics).fit(*sampled(mixtures), table)
    X, y = sampled(mixtures[:2], 50, seed=1)
    accuracy = (model.predict(X) == y).mean()
    assert accuracy > 0.95 if class_topics or free_topics else accuracy < 0.7


def test_adapting_finds_the_latent_part_of_a_novel_class():
    """Most novel items show no attribute, only a latent topic that the others link to one."""
    base = sampled(np.eye(5)[[0, 1, 2, 3, 4]])
    table = np.vstack([np.eye(5, 3), np.eye(2, 3)])
    model = LatentAttributes([10, 5], 0, 4).fit(*base, table, novel=[5, 6])
    clear, _ = sampled([[1, 0, 0, 1, 0], [0, 1, 0, 0, 1]], 10)
    faint, y = sampled(np.eye(5)[3:], 20, seed=1)
    adapted = model.adapt(np.vstack([clear, faint]))
    assert (adapted.predict(faint, "novel") == y + 5).all()
    assert (model.predict(faint, "novel") == y + 5).mean() < 0.7


def test_counts_must_fit_the_modalities():
    X, y = sampled(ATTRIBUTES)
    with pytest.raises(ValueError, match="add up to the 9 columns"):
        LatentAttributes([6, 2]).fit(X, y, ATTRIBUTES)
    with pytest.raises(ValueError, match=r"X\[0, \d\] is -1.0"):
        LatentAttributes().fit(X - 1, y, ATTRIBUTES)
    with pytest.raises(ValueError, match="no attribute tells"):
        LatentAttributes().fit(X, y, np.ones((6, 2)))
