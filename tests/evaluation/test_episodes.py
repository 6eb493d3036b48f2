import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from sklearn.svm import LinearSVC

from univfast import fewshot

quick = settings(max_examples=20, deadline=None, derandomize=True)
PEERS = [
    ("prototype", {}, NearestCentroid()),
    ("knn", {}, KNeighborsClassifier(1)),
    ("knn", {"k": 4}, KNeighborsClassifier(4)),
    ("svm", {}, LinearSVC(tol=1e-10, dual=False)),
    ("svm", {"C": 30.0}, LinearSVC(C=30, tol=1e-10, dual=False)),
]


def clusters(classes=8, size=25, dim=16, spread=0.5):
    generator = np.random.default_rng(0)
    labels = generator.permutation(np.arange(classes).repeat(size))
    centers = spread * generator.normal(size=(classes, dim))
    return (centers[labels] + generator.normal(size=(len(labels), dim))).astype(np.float32), labels


@quick
@given(st.integers(2, 6), st.integers(1, 4), st.integers(1, 4), st.integers(0, 1000))
def test_episodes_hold_distinct_items_of_their_classes(ways, shots, queries, seed):
    names = np.repeat(list("abcdef"), [8, 9, 255, 256, 300, 8])
    labels = np.random.default_rng(seed).permutation(names)
    episodes = fewshot.draw_episodes(labels, 30, ways, shots, queries, seed=seed)
    assert (labels[episodes.support] == episodes.classes[:, episodes.support_labels]).all()
    assert (labels[episodes.queries] == episodes.classes[:, episodes.query_labels]).all()
    for classes, *items in zip(episodes.classes, episodes.support, episodes.queries, strict=True):
        assert len(set(classes)) == ways
        assert len(set(np.concatenate(items))) == ways * (shots + queries)
    fewer = fewshot.draw_episodes(labels, 7, ways, shots, queries, seed=seed)
    assert (fewer.queries == episodes[:7].queries).all()


def test_every_ordered_draw_is_equally_likely():
    episodes = fewshot.draw_episodes(np.arange(3).repeat(4), 20_000, 2, 1, 2)
    draws = np.column_stack([episodes.classes, episodes.support[:, :1], episodes.queries[:, :2]])
    _, counts = np.unique(draws, axis=0, return_counts=True)
    assert len(counts) == 3 * 2 * 4 * 3 * 2
    assert stats.chisquare(counts).pvalue > 0.01


def test_queries_can_come_from_a_second_set():
    train, test = np.array([0, 1, 2]), np.array([2, 2, 1, 1, 0, 0])
    episodes = fewshot.draw_episodes(torch.from_numpy(train), 20, 2, 1, 2, query_labels=test)
    assert (train[episodes.support] == episodes.classes).all()
    assert (test[episodes.queries] == episodes.classes.repeat(2, axis=1)).all()


def test_errors_name_the_class():
    labels = ["ant"] * 20 + ["bee"] * 3
    with pytest.raises(ValueError, match="'bee' has 3 images, but an episode needs 16"):
        fewshot.draw_episodes(labels, 5, 2)
    with pytest.raises(ValueError, match=r"'bee' has 0 images.*queries"):
        fewshot.draw_episodes(labels, 5, 2, query_labels=labels[:20])
    with pytest.raises(ValueError, match="'bee' is both base and novel"):
        fewshot.draw_episodes(labels, 5, 2, 1, 1, base={"cat", "bee"})
    with pytest.raises(ValueError, match="7 is both validation and novel"):
        fewshot.check_disjoint(base=range(5), validation=[6, 7], novel=torch.tensor([7, 8]))
    with pytest.raises(ValueError, match="need 5 classes, got 2"):
        fewshot.draw_episodes(labels, 5)


@pytest.mark.filterwarnings(
    "ignore::RuntimeWarning", "ignore::UserWarning"
)  # The peers', at 1 shot.
@pytest.mark.parametrize(("classifier", "options", "peer"), PEERS)
@pytest.mark.parametrize(("ways", "shots", "dim"), [(5, 1, 16), (5, 5, 70), (2, 9, 3), (7, 6, 5)])
def test_predictions_are_scikit_learns(classifier, options, peer, ways, shots, dim):
    features, labels = clusters(dim=dim)
    episodes = fewshot.draw_episodes(labels, 8, ways, shots, 6)
    support, queries = features[episodes.support], features[episodes.queries]
    expected = [
        peer.fit(own, episodes.support_labels).predict(asked)
        for own, asked in zip(support, queries, strict=True)
    ]
    assert (fewshot.classify_episodes(features, episodes, classifier, **options) == expected).all()
    predictions = fewshot.classify(support, episodes.support_labels, queries, classifier, **options)
    assert (predictions == expected).all()


@pytest.mark.parametrize("classifier", ["prototype", "knn", "svm"])
def test_random_features_score_chance(classifier):
    features, labels = clusters(classes=50, size=200, spread=0)
    episodes = fewshot.draw_episodes(labels, 300)
    accuracy = episodes.accuracy(fewshot.classify_episodes(features, episodes, classifier))
    mean, margin = fewshot.mean_interval(accuracy)
    assert abs(mean - 20) < 4 * margin / 1.96


def test_prototype_logits_and_their_gradients():
    support = torch.tensor([[[0.0, 0], [2, 0], [0, 3]]], dtype=torch.float64, requires_grad=True)
    queries = torch.tensor([[[1.0, 1]]], dtype=torch.float64, requires_grad=True)
    labels = torch.tensor([[0, 0, 1]])
    assert fewshot.prototype_logits(support, labels, queries).tolist() == [[[-1, -5]]]
    assert torch.autograd.gradcheck(fewshot.prototype_logits, (support, labels, queries))
