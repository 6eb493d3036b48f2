import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.svm import SVC

import univfast as uf
from univfast.estimators import LatentSVM, Scene
from univfast.metrics import average_precision, box_iou

SIDE, CELL, OBJECT = 12, 10, 6
BOXES = CELL * np.array(
    [
        (x, y, x + size, y + size)
        for size in range(3, SIDE)
        for x, y in itertools.product(range(SIDE - size + 1), repeat=2)
    ]
)


def planted(count, seed):
    """Positives hold a square of word 0 above word 1. Those words are also scattered,
    thinly in positives and thickly in negatives.
    """
    generator = np.random.default_rng(seed)
    scenes, truths, labels = [], [], np.arange(count) % 2
    for label in labels:
        cells = np.float32(0.3 * generator.random((4, SIDE, SIDE)))
        x, y = generator.integers(0, SIDE - OBJECT + 1, 2)
        if label:
            cells[0, y : y + OBJECT // 2, x : x + OBJECT] = 1
            cells[1, y + OBJECT // 2 : y + OBJECT, x : x + OBJECT] = 1
        cells[:2][generator.random((2, SIDE, SIDE)) < (0.005 if label else 0.025)] = 1
        scenes.append(Scene(cells, BOXES, (SIDE * CELL, SIDE * CELL)))
        truths.append(CELL * np.array([x, y, x + OBJECT, y + OBJECT]))
    return scenes, labels, np.array(truths)


def areas(boxes):
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1) / (SIDE * CELL) ** 2


@pytest.fixture(scope="module")
def fitted():
    return LatentSVM().fit(*planted(60, 0)[:2])


def test_a_planted_pattern_is_recognised_and_found(fitted):
    (train, known, _), (test, labels, truths) = planted(60, 0), planted(100, 1)
    scores, boxes = fitted.locate(test)

    def pyramids(scenes):
        return uf.nn.ObjectCentricPool()(torch.tensor(np.stack([own.map for own in scenes])))

    pyramid = uf.LinearSVMCV().fit(pyramids(train), known).decision_function(pyramids(test))
    clear_gain = average_precision(pyramid, labels) + 12
    assert average_precision(scores[:, 1], labels) > max(95, clear_gain)
    whole_images = LatentSVM(min_areas=(1,)).fit(train, known).decision_function(test)
    assert average_precision(whole_images[:, 1], labels) < clear_gain
    overlaps = box_iou(boxes[:, 1], truths).diagonal()[labels == 1]
    assert np.mean(overlaps >= 0.5) > 0.5  # the whole image overlaps by a quarter


def test_boxes_are_small_only_where_that_classifies_clearly_better(fitted):
    assert fitted.min_area_ == 0.1
    scenes, labels, _ = planted(30, 0)
    for scene, label in zip(scenes, labels, strict=True):
        scene.map[2] += label  # Any part of the image now shows its class.
    svm = LatentSVM().fit(scenes, labels)
    assert svm.min_area_ == 0.4
    assert (areas(svm.locate(scenes)[1]) >= 0.4).all()


def in_habitats(count, seed):
    """An object of its class's word fills 16 cells of 36. Four louder words vary by image alone."""
    generator = np.random.default_rng(seed)
    maps, labels = np.float32(generator.random((count, 32, 6, 6))), np.arange(count) % 2
    maps[:, 2:6] += 12 * generator.random((count, 4, 1, 1))
    for cells, label in zip(maps, labels, strict=True):
        x, y = generator.integers(3, size=2)
        cells[label, y : y + 4, x : x + 4] += 1
    boxes = [(x, y, x + s, y + s) for s in range(2, 6) for x, y in np.ndindex(7 - s, 7 - s)]
    return [Scene(cells, boxes, (6, 6)) for cells in maps], labels


def test_large_objects_are_learned_beside_a_louder_habitat():
    """SGD fits the directions of most variance first, so a short last run misses the objects."""
    test, labels = in_habitats(200, 1)
    scores = LatentSVM().fit(*in_habitats(60, 0)).decision_function(test)
    assert average_precision(scores, np.eye(2)[labels]) > 90


def test_folds_keep_a_model_from_clinging_to_the_clutter_in_its_own_boxes():
    """One cell of 16 holds its class's word. All hold others, by which an image can be known."""
    generator = np.random.default_rng(0)
    rows, labels, places = np.arange(40), np.arange(40) % 2, generator.integers(16, size=40)
    maps = np.float32(generator.random((40, 16, 600)) < 0.02)
    maps[rows, places, labels] = 1.4
    boxes = np.array(
        [(x, y, x + s, y + s) for s in (1, 2, 3) for y in range(5 - s) for x in range(5 - s)]
    )
    scenes = [Scene(own.T.reshape(-1, 4, 4), boxes, (4, 4)) for own in maps]

    def found(folds):
        svm = LatentSVM(min_areas=(0.05,), n_alternations=4, n_folds=folds).fit(scenes, labels)
        return np.mean((svm.boxes_[rows, labels] == boxes[places]).all(1))

    assert found(2) > 0.9
    assert found(1) < 0.3


@pytest.mark.parametrize("floor", [1, 0.6, 0.3])
def test_boxes_obey_the_last_floor(floor, device):
    scenes, labels, _ = planted(12, 0)
    scenes = [own._replace(map=torch.tensor(own.map, device=device)) for own in scenes]
    svm = LatentSVM(min_areas=(0.7, floor), n_alternations=2).fit(scenes, labels)
    assert (areas(svm.boxes_[np.arange(12), labels]) >= floor).all()
    assert np.isnan(svm.boxes_[np.arange(12), 1 - labels]).all()
    assert (areas(svm.locate(scenes)[1]) >= floor).all()


@given(st.integers(0, 1000))
def test_a_score_is_the_maximum_over_stored_features(fitted, seed):
    scene = planted(1, seed)[0][0]
    boxes = np.vstack([[0, 0, SIDE * CELL, SIDE * CELL], BOXES[areas(BOXES) >= 0.1]])
    cells = torch.tensor(boxes / CELL - [0, 0, 1, 1])
    pooled = uf.nn.ObjectCentricPool()(torch.tensor(scene.map)[None], [cells]).numpy()
    expected = (pooled @ fitted.coef_.T + fitted.intercept_).max(0)
    np.testing.assert_allclose(fitted.decision_function([scene])[0], expected, atol=1e-4)


def test_without_proposals_it_solves_the_plain_svm():
    generator = np.random.default_rng(0)
    labels = np.arange(40) % 4 == 0
    rows = generator.random((40, 6)) + np.outer(labels, [0.5, 0, 0, 0, 0, 0])
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    scenes = [Scene(row[:, None, None], [], (1, 1)) for row in rows]
    svm = LatentSVM(3, levels=(1,), min_areas=(1,), n_epochs=10).fit(scenes, labels)
    exact = SVC(C=3, kernel="linear", class_weight="balanced").fit(rows, labels)

    def objective(weight, bias):
        slack = np.maximum(0, 1 - np.where(labels, 1, -1) * (rows @ weight + bias))
        return weight @ weight / 2 + 3 * slack @ exact.class_weight_[labels.astype(int)]

    best = objective(exact.coef_[0], exact.intercept_[0])
    assert objective(svm.coef_[1, :6], svm.intercept_[1]) < 1.02 * best


def test_a_matrix_of_labels_gives_the_same_model():
    scenes, labels, _ = planted(10, 0)
    by_class, by_column = (
        LatentSVM(n_alternations=2).fit(scenes, y) for y in (labels, np.eye(2)[labels])
    )
    np.testing.assert_array_equal(by_column.coef_, by_class.coef_)
    np.testing.assert_array_equal(by_column.predict(scenes), by_class.decision_function(scenes) > 0)


def test_saving(fitted, tmp_path):
    scenes = planted(4, 2)[0]
    fitted.save(tmp_path / "svm")
    np.testing.assert_equal(LatentSVM.load(tmp_path / "svm").locate(scenes), fitted.locate(scenes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"map": np.ones((3, 5, 5))}, r"scenes\[1\].map must have shape \[4, H, W\]"),
        ({"map": np.full((4, 5, 5), np.nan)}, "must be finite"),
        ({"boxes": [[5, 5, 1, 9]]}, "x1 <= x2"),
        ({"boxes": [1, 2, 3, 4]}, r"shape \[n, 4\]"),
        ({"size": (0, 5)}, "positive width and height"),
    ],
)
def test_a_bad_scene_is_named(change, message):
    (first, second), labels, _ = planted(2, 0)
    with pytest.raises(ValueError, match=message):
        LatentSVM().fit([first, second._replace(**change)], labels)
