import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from sklearn.svm import LinearSVC

from univfast import _C, fewshot
from univfast.evaluation.classifiers import few_shot
from univfast.ops import backends

# The peers' complaints about one shot.
pytestmark = pytest.mark.filterwarnings("ignore:::sklearn")
PEERS = [
    ("prototype", {}, NearestCentroid()),
    ("knn", {}, KNeighborsClassifier(1)),
    ("knn", {"k": 4}, KNeighborsClassifier(4)),
    ("svm", {}, LinearSVC(tol=1e-10, dual=False)),
    ("svm", {"C": 30.0}, LinearSVC(C=30, tol=1e-8, dual=True, max_iter=10**5, random_state=0)),
]


def clusters(classes=8, size=25, dim=16, spread=0.5):
    generator = np.random.default_rng(0)
    labels = generator.permutation(np.arange(classes).repeat(size))
    centers = spread * generator.normal(size=(classes, dim))
    return (centers[labels] + generator.normal(size=(len(labels), dim))).astype(np.float32), labels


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
    with pytest.raises(ValueError, match=r"'bee' has 3 image.*an episode needs 16"):
        fewshot.draw_episodes(labels, 5, 2)
    with pytest.raises(ValueError, match=r"'bee' has 0 image.*queries"):
        fewshot.draw_episodes(labels, 5, 2, query_labels=labels[:20])
    with pytest.raises(ValueError, match="'bee' is both base and novel"):
        fewshot.draw_episodes(labels, 5, 2, 1, 1, base={"cat", "bee"})
    with pytest.raises(ValueError, match="7 is both validation and novel"):
        fewshot.check_disjoint(base=range(5), validation=[6, 7], novel=torch.tensor([7, 8]))
    with pytest.raises(ValueError, match="need 5 classes, got 2"):
        fewshot.draw_episodes(labels, 5)


@pytest.mark.parametrize(
    "container",
    [list, iter, pd.Series, pd.Categorical, lambda names: np.array(names, object)],
)
def test_labels_may_come_in_any_container(container):
    names = ["ant", "abeille à miel", "猫"] * 3
    found, wanted = (fewshot.draw_episodes(y, 4, 2, 1, 2) for y in (container(names), names))
    assert found.classes.tolist() == wanted.classes.tolist()
    assert (found.queries == wanted.queries).all()
    for gap in (None, np.nan):
        with pytest.raises(ValueError, match="the label of item 9 is missing"):
            fewshot.draw_episodes(container([*names, *[gap] * 3]), 4, 2, 1, 2)


def test_a_list_of_tensors_holds_their_numbers():
    episodes = fewshot.draw_episodes(list(torch.tensor([4, 4, 7, 7])), 1, 2, 1, 1)
    assert sorted(episodes.classes[0].tolist()) == [4, 7]


@pytest.mark.parametrize("classes", [["ant", "bee"], [10, 11]])
def test_the_classes_own_names_are_not_scored_as_all_wrong(classes):
    episodes = fewshot.draw_episodes(classes * 2, 3, 2, 1, 1)
    with pytest.raises(ValueError, match="number an episode's classes from 0 to 1"):
        episodes.accuracy(episodes.classes[:, episodes.query_labels])


def predictions_of(peer, features, episodes):
    features, pairs = features.astype(float), zip(episodes.support, episodes.queries, strict=True)
    return [peer.fit(features[s], episodes.support_labels).predict(features[q]) for s, q in pairs]


@pytest.mark.parametrize(("classifier", "options", "peer"), PEERS)
@pytest.mark.parametrize(
    ("ways", "shots", "dim", "dtype"),
    [(5, 1, 16, "f4"), (5, 5, 70, "f4"), (2, 9, 3, "f4"), (11, 3, 13, "f8")],
)
def test_predictions_are_scikit_learns(
    classifier, options, peer, ways, shots, dim, dtype, monkeypatch
):
    features, labels = clusters(classes=12, dim=dim)
    features = (features + 1).astype(dtype)
    episodes, untouched = fewshot.draw_episodes(labels, 6, ways, shots, 7), features.copy()
    expected = predictions_of(peer, features, episodes)
    arrays = features[episodes.support], episodes.support_labels, features[episodes.queries]
    for backend in _C.instruction_sets.values():
        monkeypatch.setattr(backends, "cpu", backend)
        for lookup_cost in (10**9, -(10**9)):  # Without a Gram matrix, and with one.
            monkeypatch.setattr(few_shot, "_LOOKUP_COST", lookup_cost)
            assert (fewshot.classify(*arrays, classifier, **options) == expected).all()
            found = fewshot.classify_episodes(features, episodes, classifier, **options)
            assert (found == expected).all()
    assert (features == untouched).all()


@pytest.mark.parametrize(("shots", "dim", "scale"), [(40, 20, 1), (16, 16, 10), (5, 2, 300)])
def test_large_and_badly_scaled_svms(shots, dim, scale):
    features, labels = clusters(size=50, dim=dim)
    episodes = fewshot.draw_episodes(labels, 4, 5, shots, 10)
    expected = predictions_of(LinearSVC(tol=1e-12, dual=False), scale * features, episodes)
    assert (fewshot.classify_episodes(scale * features, episodes, "svm") == expected).all()


@pytest.mark.parametrize(("classifier", "options", "peer"), PEERS[:3])
def test_distances_ignore_a_far_origin(classifier, options, peer):
    features, labels = clusters()
    episodes, far = fewshot.draw_episodes(labels, 6, 5, 2), features + 3000
    expected = predictions_of(peer, far, episodes)
    assert (fewshot.classify_episodes(far, episodes, classifier, **options) == expected).all()


@pytest.mark.parametrize(("classifier", "options", "peer"), PEERS)
def test_each_episode_may_have_its_own_labels(classifier, options, peer, monkeypatch):
    monkeypatch.setattr(few_shot, "_BLOCK_ELEMENTS", 500)
    generator = np.random.default_rng(0)
    support, queries = np.split(generator.normal(size=(5, 30, 6)).astype(np.float16), [10], axis=1)
    labels = generator.permuted(np.tile([0, 0, 0, 0, 0, 0, 1, 1, 1, 2], (5, 1)), axis=1)
    arrays = map(torch.from_numpy, (support, labels, queries))
    found = fewshot.classify(*arrays, classifier, **options)
    for own, truth, asked, predicted in zip(support, labels, queries, found, strict=True):
        assert predicted.tolist() == peer.fit(own.astype(float), truth).predict(asked).tolist()
    assert fewshot.classify(support[:0], labels[:0], queries[:0], classifier).shape == (0, 20)
    assert fewshot.classify(support, labels, queries[:, :0], classifier).shape == (5, 0)


def test_bad_arguments_to_the_classifiers():
    features, labels = clusters()
    episodes, items = fewshot.draw_episodes(labels, 50), np.ones((2, 3, 4))
    with pytest.raises(ValueError, match="but there are 100 items"):
        fewshot.classify_episodes(features[:100], episodes)
    with pytest.raises(ValueError, match="must be finite"):
        fewshot.classify_episodes(np.where(features > 2, np.nan, features), episodes)
    with pytest.raises(ValueError, match="k must be between 1 and 5, got 6"):
        fewshot.classify_episodes(features, episodes, "knn", k=6)
    with pytest.raises(ValueError, match="unknown classifier 'tree'"):
        fewshot.classify_episodes(features, episodes, "tree")
    for function in (fewshot.classify, fewshot.prototype_logits):
        with pytest.raises(ValueError, match="episode 1 has no support item of the class 1"):
            function(items, np.array([[0, 1, 2], [0, 2, 2]]), items)
        with pytest.raises(ValueError, match="from 0, got -1 to 1"):
            function(items, np.array([0, 1, -1]), items)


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
