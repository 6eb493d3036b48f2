import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from univfast.ops.clustering.kmeans import kmeans, kmeans_labels


def inertia(rows, centers):
    return torch.cdist(rows.double(), centers).amin(1).square().sum().item()


def test_planted_clusters_are_found():
    rows, truth = make_blobs(5000, 8, centers=6, cluster_std=0.3, random_state=0)
    assert adjusted_rand_score(truth, kmeans_labels(torch.from_numpy(rows), 6, seed=0)) == 1


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_it_is_as_tight_as_scikit_learns_although_half_of_the_rows_are_equal(init):
    rows = np.random.default_rng(0).normal(size=(3000, 8)).astype(np.float32)
    rows[::2] = 0
    peer = KMeans(64, init=init, n_init=1, max_iter=10, random_state=0).fit(rows)
    rows = torch.from_numpy(rows)
    assert inertia(rows, kmeans(rows, 64, 0, init=init, max_iter=10).means) < 1.03 * peer.inertia_


@given(st.integers(1, 6), st.integers(0, 3), st.sampled_from(["k-means++", "random"]))
def test_with_clusters_to_spare_every_distinct_row_is_a_centre(distinct, spare, init):
    rows = torch.eye(6)[:distinct].repeat(4, 1)
    assert inertia(rows, kmeans(rows, distinct + spare, spare, init=init).means) < 1e-9
    assert len(set(kmeans_labels(rows, distinct + spare, spare))) == distinct
