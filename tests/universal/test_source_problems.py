"""Grouping and splitting find the structure that was planted."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score

from univfast.data import Hierarchy
from univfast.features import embed_images
from univfast.universal import (
    SourceProblem,
    bucbam,
    group_at_random,
    group_by_clustering,
    group_by_depth,
    group_by_level,
    split_by_bucbam,
)


def labelled(labels):
    return SourceProblem.of(torch.zeros(len(labels), 3, 1, 1), labels)


@given(st.integers(3, 40), st.data())
def test_random_groups_are_of_near_equal_size_and_keep_classes_whole(classes, data):
    groups, problem = data.draw(st.integers(2, classes - 1)), labelled([*range(classes)] * 2)
    sizes = [*map(len, group_at_random(problem, groups).members(problem).values())]
    assert (len(sizes), sum(sizes)) == (groups, classes)
    assert max(sizes) - min(sizes) <= 1


def test_random_groups_follow_the_seed():
    first, again, other = (group_at_random(labelled(range(30)), 5, s).labels for s in (0, 0, 1))
    assert np.array_equal(first, again)
    assert adjusted_rand_score(first, other) < 0.3


def test_clustering_finds_families_that_show_only_in_the_class_means():
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(12), [20, 200] * 6)  # Sums would go by the classes' sizes.
    noise = 50 * generator.normal(size=(len(labels) // 2, 1, 8)) * [[1], [-1]]
    features = 1 + np.eye(8)[labels % 3] + noise.reshape(-1, 8)
    grouped = group_by_clustering(labelled(labels), features, 3)
    assert adjusted_rand_score(labels % 3, grouped.labels) == 1


def test_groups_may_be_given_by_name():
    problem = labelled(["猫", "é", "a/b", "é"])
    grouped = problem.grouped({"é": "x", "猫": "y", "a/b": "y"}, "mine")
    assert grouped.members(problem) == {"x": ["é"], "y": ["a/b", "猫"]}
    assert labelled([1, 2, 10]).grouped({1: "x", 2: "y", 10: "y"}, "mine").labels.tolist() == [
        0,
        1,
        1,
    ]


@pytest.mark.usefixtures("wordnet")
def test_wordnet_groups_by_level_and_by_depth():
    names = ["beagle.n.01", "pug.n.01", "wolf.n.01", "limousine.n.01", "convertible.n.01"]
    problem, hierarchy = labelled(names), Hierarchy.from_wordnet(names)

    def groups(grouped):
        return [grouped.classes[label].partition(".")[0] for label in grouped.labels]

    assert groups(group_by_level(problem, hierarchy)) == ["dog", "dog", "wolf", "car", "car"]
    broad = ["animal"] * 3 + ["vehicle"] * 2
    assert groups(group_by_level(problem, hierarchy, "superordinate")) == broad
    assert groups(group_by_depth(problem, hierarchy, 4)) == ["living_thing"] * 3 + ["artifact"] * 2
    parents = ["hound", "dog", "canine", "car", "car"]
    assert groups(group_by_depth(problem, hierarchy, height=1)) == parents
    with pytest.raises(ValueError, match="at least two classes"):
        group_by_depth(problem, hierarchy, 0)
    with pytest.raises(ValueError, match="joins none of the 5 classes"):
        group_by_depth(problem, hierarchy, 30)


def looks(sizes, centres, spread):
    """Features around each centre, and the index of each one's centre."""
    truth = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(0).normal(size=(len(truth), centres.shape[1]))
    return centres[truth] + spread * noise, truth


def test_bucbam_finds_how_many_looks_each_class_has_and_dissolves_strays():
    centres = np.eye(16)[:7]
    centres[6, 0] = 0.5  # Three strays, which are nearest to the first look.
    features, truth = looks([90] * 6 + [3], centres, 0.03)
    problem = labelled(np.array(list("aaabbca"))[truth])
    finer = split_by_bucbam(problem, features, clusters=12, min_size=10)
    assert [*map(len, problem.members(finer).values())] == [3, 2, 1]
    assert adjusted_rand_score(truth % 6, finer.labels) == 1


@pytest.mark.filterwarnings("ignore:BUCBAM split no class")
def test_only_asymmetric_merging_joins_a_look_to_its_exaggeration():
    # The first look lies about halfway from the other class to the second.
    angles = np.radians([48, 90, 0])
    features, truth = looks([40, 40, 100], np.stack([np.cos(angles), np.sin(angles)], 1), 0.01)
    problem = labelled(truth // 2)
    counts = {
        merging: len(problem.members(split_by_bucbam(problem, features, merging, clusters=2))["0"])
        for merging in ("SS", "AS")
    }
    assert counts == {"SS": 2, "AS": 1}


def test_bucbams_scores_are_those_of_scikit_learns_logistic_regression():
    features, truth = looks([10, 25, 60], np.eye(5)[:3], 0.4)
    rows, own = torch.tensor(features).float(), torch.tensor(truth < 2)
    scores = bucbam._affinities(rows[own], truth[truth < 2], rows[~own])
    for cluster in range(2):
        used = np.isin(truth, [cluster, 2])
        weights = 1 / np.bincount(truth)[truth[used]]
        peer = LogisticRegression(C=1 / bucbam._PENALTY, tol=1e-8)
        peer.fit(features[used], truth[used] == cluster, weights)
        means = [peer.predict_proba(features[truth == other])[:, 1].mean() for other in range(2)]
        assert scores[cluster].tolist() == pytest.approx(means, abs=0.01)


@pytest.mark.parametrize("features", [np.ones((8, 4)), np.eye(8)])
def test_bucbam_says_when_it_splits_nothing(features):
    with pytest.warns(UserWarning, match="split no class"):
        assert split_by_bucbam(labelled([0, 1] * 4), features).classes == ("0/0", "1/0")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: group_at_random(p, 1), "groups must be between 2 and 3"),
        (lambda p: group_by_clustering(p, np.ones((3, 2)), 2), "features for each of 4"),
        (lambda p: group_by_clustering(p, np.full((4, 2), np.nan), 2), "NaN"),
        (lambda p: group_by_depth(p, Hierarchy({"0": "a"})), "either depth or height"),
        (lambda p: group_by_level(p, Hierarchy({"0": "a"})), "'1' is not in the hierarchy"),
        (lambda p: p.relabelled([0.5, 1, 2, 3], "x"), "names or whole numbers"),
        (lambda p: p.relabelled(["a", "b", "a", np.nan], "x"), "item 3 is missing"),
        (lambda p: p.grouped({"0": "a", "1": "b"}, "x"), "lacks 2 classes, such as '2'"),
        (lambda p: group_by_level(p, {"0": "a"}), "must be a Hierarchy"),
        (lambda p: p.relabelled([0, 1], "x"), "one class for each of 4"),
        (lambda p: p.members(labelled(range(4))), "the same images"),
        (lambda p: split_by_bucbam(p.labels, None), "expected a SourceProblem"),
        (lambda p: SourceProblem.of(torch.zeros(4, 8, 8, 3), p.labels), r"\[N, 3, H, W\]"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(labelled(range(4)))


def test_a_problems_deep_images_share_one_scale():
    ramp = np.arange(256).reshape(16, 16).repeat(4, 0).repeat(4, 1)
    grey = [ramp.astype(np.uint8), (ramp // 4).astype(np.uint8)]
    deep = [np.rint(image * (1023 / 255)).astype(np.uint16) for image in grey]
    found, expected = (
        SourceProblem.of(x, [0, 1]).features(torch.nn.Identity()) for x in (deep, grey)
    )
    assert found.equal(expected)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy, lambda x: x / np.float32(255)])
def test_a_batch_has_the_features_of_the_same_pictures_in_a_list(kind):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 20, 30, 3), np.uint8)
    problem = SourceProblem.of(kind(pixels.transpose(0, 3, 1, 2)), [0, 1])
    expected = embed_images(torch.nn.Identity(), list(map(Image.fromarray, pixels)))
    assert problem.features(torch.nn.Identity()).equal(expected)


def test_a_normalised_batch_has_no_features():
    with pytest.raises(ValueError, match="not normalised yet"):
        SourceProblem.of(torch.randn(2, 3, 8, 8), [0, 1]).features(torch.nn.Identity())
