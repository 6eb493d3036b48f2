import inspect
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import neighbors

import univfast as uf
from univfast.ops import backends

generator = np.random.default_rng(0)
X, QUERIES = np.split(generator.normal(1, 1, (940, 20)), [900])
y = np.array(["cat", "dog", "eel", "fox"])[generator.integers(4, size=len(X))]


def both(X, y, *arguments, **settings):
    kinds = uf.KNeighborsClassifier, neighbors.KNeighborsClassifier
    return [kind(*arguments, **settings).fit(X, y) for kind in kinds]


def test_has_scikit_learns_arguments_and_defaults():
    theirs = neighbors.KNeighborsClassifier().get_params()
    assert uf.KNeighborsClassifier().get_params() == theirs | {"device": None}
    for method in "kneighbors", "kneighbors_graph":
        own, their = (inspect.signature(getattr(one, method)).parameters for one in both(X, y))
        assert list(own) == list(their)


@pytest.mark.parametrize("metric", ["minkowski", "l2", "sqeuclidean", "cosine"])
@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: np.exp(-distances)])
@pytest.mark.parametrize("queries", [QUERIES, None], ids=["new rows", "each row left out"])
def test_agrees_with_scikit_learn(metric, weights, queries):
    ours, theirs = both(X, y, 6, weights=weights, metric=metric)
    for own, their in zip(ours.kneighbors(queries), theirs.kneighbors(queries), strict=True):
        np.testing.assert_allclose(own, their, rtol=1e-9)
    np.testing.assert_allclose(ours.predict_proba(queries), theirs.predict_proba(queries))
    np.testing.assert_array_equal(ours.predict(queries), theirs.predict(queries))


@given(st.integers(2, 60), st.integers(2, 5), st.integers(1, 3), st.data())
def test_agrees_for_any_size_and_outputs(size, dim, outputs, data):
    labels = np.random.default_rng(size).integers(3, size=(size, outputs))
    labels = labels[:, 0] if outputs == 1 else labels
    ours, theirs = both(X[:size, :dim], labels, data.draw(st.integers(1, size)))
    queries = QUERIES[:, :dim]
    np.testing.assert_array_equal(ours.predict(queries), theirs.predict(queries))
    np.testing.assert_allclose(
        *(np.column_stack(one.predict_proba(queries)) for one in (ours, theirs))
    )


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
def test_graph(mode):
    graphs = (one.kneighbors_graph(QUERIES, 3, mode).toarray() for one in both(X, y))
    np.testing.assert_allclose(*graphs)


def test_a_training_row_has_all_the_say_by_distance():
    classifier = uf.KNeighborsClassifier(weights="distance").fit(X.astype(np.float32), y)
    assert (classifier.predict_proba(X).max(1) == 1).all()
    assert classifier.score(X, y) == 1


def test_copies_of_a_row_are_its_neighbours_but_it_is_not():
    indices = uf.KNeighborsClassifier(2).fit(np.ones((4, 2)), y[:4]).kneighbors()[1]
    assert indices.tolist() == [[1, 2], [0, 2], [0, 1], [0, 1]]


def test_the_bank_is_prepared_once_and_is_its_own(monkeypatch):
    rows, calls, run = torch.from_numpy(X.copy()), [], backends.run_on_cpu
    monkeypatch.setattr(backends, "run_on_cpu", lambda *a: calls.append(a[-1]) or run(*a))
    classifier = uf.KNeighborsClassifier(metric="cosine").fit(rows, y)
    rows.zero_()
    one_by_one = [classifier.predict(query[None])[0] for query in torch.from_numpy(QUERIES)]
    assert one_by_one == both(X, y, metric="cosine")[1].predict(QUERIES).tolist()
    assert sum(call is not None for call in calls) == 1


def test_saves_and_pickles_with_several_outputs(tmp_path):
    classifier = uf.KNeighborsClassifier(metric="cosine").fit(X, np.stack([y, y[::-1]], 1))
    expected = classifier.predict(QUERIES)
    classifier.save(tmp_path / "knn.safetensors")
    pickled = pickle.dumps(classifier)
    assert len(pickled) < 1.2 * X.nbytes
    for again in uf.load(tmp_path / "knn.safetensors"), pickle.loads(pickled):
        np.testing.assert_array_equal(again.predict(QUERIES), expected, strict=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"p": 1}, "p must be 2, got 1"),
        ({"metric": "manhattan"}, "metric must be .* got 'manhattan'"),
        ({"metric_params": {"w": [1]}}, "metric_params must be None"),
        ({"weights": "rank"}, "weights must be 'uniform' or 'distance'"),
        ({"weights": np.zeros_like}, "weights must give finite values"),
        ({"weights": np.ravel}, r"weights must give the shape \(40, 5\)"),
        ({"algorithm": "hnsw"}, "algorithm must be"),
        ({"n_neighbors": 901}, "n_neighbors must be at most 900, got 901"),
    ],
)
def test_what_it_cannot_do_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        uf.KNeighborsClassifier(**settings).fit(X, y).predict(QUERIES)


def test_distances_that_overflow_are_refused():
    with pytest.raises(ValueError, match="too wide a range to square in float32"):
        uf.KNeighborsClassifier().fit(np.float32(1e30 * X), y).predict(QUERIES)
