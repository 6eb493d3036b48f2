import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.svm import LinearSVC

import univfast as uf
from univfast.common.sampling import NEVER_HELD_OUT, first_of_each, hold_out, stratified_folds


@st.composite
def grouped_labels(draw):
    """Groups of very different sizes, some of one class and some of several."""
    generator = np.random.default_rng(draw(st.integers(0, 10**6)))
    sizes = generator.geometric(0.25, draw(st.integers(2, 40)))
    groups = generator.permutation(np.repeat(7 * np.arange(len(sizes)), sizes))
    classes = draw(st.integers(2, 6))
    mixed = generator.random(len(groups)) < draw(st.sampled_from([0, 0.1, 1]))
    return np.where(mixed, generator.integers(classes, size=len(groups)), groups % classes), groups


@given(grouped_labels(), st.integers(0, 100), st.booleans())
def test_a_drawn_split_keeps_groups_whole_and_trains_on_every_class(data, seed, as_matrix):
    labels, groups = data
    held = hold_out(np.eye(6, dtype=int)[labels] if as_matrix else labels, 0.3, seed, groups)
    assert set(groups[held]).isdisjoint(groups[~held])
    assert set(labels[~held]) == set(labels)


@given(st.lists(st.integers(1, 30), min_size=2, max_size=8), st.integers(0, 100))
def test_a_class_in_two_groups_or_more_is_tested(sizes, seed):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    labels, groups = np.repeat([0, 1], len(groups)), np.concatenate([groups, groups + 10])
    assert set(labels[hold_out(labels, 0.3, seed, groups)]) == {0, 1}


@given(st.integers(0, 100), st.booleans())
def test_a_small_edit_moves_a_split_by_digests_little(seed, grouped):
    generator, rows = np.random.default_rng(seed), np.arange(300)

    def tested(rows):
        groups = rows // 3 if grouped else None
        return set(rows[hold_out(rows // 3 % 4, 0.3, seed, groups, [f"image {r}" for r in rows])])

    assert tested(generator.permutation(rows)) == tested(rows)
    assert len(tested(np.r_[300:303, rows[3:]]) ^ tested(rows)) <= 12


def test_a_split_by_digests_does_not_favour_large_groups():
    groups = np.repeat(np.arange(400), [1, 9] * 200)
    held = hold_out(0 * groups, 0.3, 0, groups, [str(row) for row in range(len(groups))])
    assert np.mean(np.unique(groups[held]) % 2) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("sizes", [[320, 40, 40], [360] + [4] * 10, [380, 20]])
@given(seed=st.integers(0, 100))
def test_a_dominant_group_is_trained_on(sizes, seed):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    np.testing.assert_array_equal(hold_out(np.arange(400) % 4, 0.3, seed, groups), groups > 0)


def test_each_class_gives_its_share_although_groups_mix_them():
    generator = np.random.default_rng(0)
    groups = np.repeat(np.arange(600), generator.geometric(0.2, 600))
    labels = generator.choice(3, len(groups), p=[0.85, 0.12, 0.03])
    held = hold_out(labels, 0.3, 0, groups)
    np.testing.assert_allclose(np.bincount(labels, held) / np.bincount(labels), 0.3, atol=0.04)


@given(grouped_labels(), st.integers(0, 100))
def test_folds_keep_groups_whole_and_never_take_a_classs_only_one(data, seed):
    labels, groups = data
    folds = stratified_folds(labels, 3, seed, groups)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    for label in labels:
        if len(set(groups[labels == label])) == 1:
            assert set(folds[labels == label]) == {NEVER_HELD_OUT}


@given(grouped_labels(), st.integers(1, 6))
def test_shots_come_from_as_many_groups_as_there_are(data, shots):
    labels, groups = data
    rows = first_of_each(labels, shots, 0, groups)
    assert set(rows) <= set(first_of_each(labels, shots + 1, 0, groups))
    for label in labels:
        own, chosen = groups[labels == label], groups[rows][labels[rows] == label]
        assert (len(chosen), len(set(chosen))) == (min(shots, len(own)), min(shots, len(set(own))))


@pytest.fixture
def siblings():
    """Four near-equal rows of each photo, whose label is a coin flip."""
    generator, groups = np.random.default_rng(0), np.arange(90).repeat(4)
    rows = generator.normal(generator.normal(size=(90, 200))[groups], 0.05) / 14
    return rows, generator.integers(2, size=90)[groups], groups


def test_the_svms_folds_keep_groups_whole(siblings):
    rows, labels, groups = siblings
    assert uf.LinearSVMCV().fit(rows, labels).cv_scores_.max() > 0.9
    for given_as in groups, [f"patient {group}" for group in groups]:
        assert uf.LinearSVMCV().fit(rows, labels, groups=given_as).cv_scores_.max() < 0.65


def test_the_svm_hands_groups_to_a_splitter(siblings):
    rows, labels, groups = siblings
    svm = uf.LinearSVMCV(cv=GroupKFold(3), cv_tol=1e-7).fit(rows, labels, groups=groups)
    search = GridSearchCV(LinearSVC(), {"C": svm.Cs_}, cv=GroupKFold(3))
    expected = search.fit(rows, labels, groups=groups).cv_results_["mean_test_score"]
    np.testing.assert_allclose(svm.cv_scores_, expected, atol=0.01)


@pytest.mark.parametrize("groups", [[1, 2], [np.nan] * 360, [None, "a"] * 180])
def test_bad_groups_are_named(siblings, groups):
    with pytest.raises((ValueError, TypeError), match="groups"):
        uf.LinearSVMCV().fit(*siblings[:2], groups=groups)
