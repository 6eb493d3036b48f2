"""Against scikit-learn, and against faults that were planted."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from univfast.data import Split, Task
from univfast.evaluation.diagnose import curve
from univfast.evaluation.diagnose.curve import Curve, Point, nested_subsets
from univfast.evaluation.plan.tasks import PreparedTask


def blobs(labels, apart, generator, width=24):
    marks = labels if labels.ndim == 2 else np.eye(labels.max() + 1)[labels]
    return generator.normal(apart * np.pad(marks, ((0, 0), (0, width - marks.shape[1]))))


def mislabel(labels, share, generator):
    wrong, given = generator.random(len(labels)) < share, labels.copy()
    if labels.ndim == 2:
        given[wrong, generator.integers(labels.shape[1], size=wrong.sum())] ^= 1
    else:
        count = labels.max() + 1
        given[wrong] = (labels[wrong] + generator.integers(1, count, wrong.sum())) % count
    return given, np.flatnonzero(wrong)


@pytest.mark.parametrize("probe", ["svm", "ridge", "logistic", "knn"])
@pytest.mark.parametrize(("classes", "share"), [(2, 0.12), (6, 0.04), (6, 0.2), (6, 0)])
def test_planted_wrong_labels_are_doubted(evaluate, ready_task, probe, classes, share):
    generator, truth = np.random.default_rng(0), np.arange(300) % classes
    given, planted = mislabel(truth, share, generator)
    train, test = (blobs(truth, 7, generator) for _ in range(2))
    task = ready_task(train_labels=given, train_x=train, test_labels=truth, test_x=test)
    doubts = evaluate(task, probe=probe).doubtful_labels
    rows = [int(name.removeprefix("train row ")) for name in doubts.image]
    assert set(rows) <= set(planted)
    assert len(rows) >= 0.7 * len(planted)
    assert list(doubts.label) == list(given[rows].astype(str))
    assert list(doubts.suggested) == list(truth[rows].astype(str))


def test_planted_wrong_tags_are_doubted(evaluate, ready_task):
    generator = np.random.default_rng(0)
    truth = (generator.random((400, 4)) < 0.4).astype(int)
    given, planted = mislabel(truth, 0.05, generator)
    train, test = (blobs(truth, 12, generator) for _ in range(2))
    task = ready_task(train_labels=given, train_x=train, test_labels=truth, test_x=test)
    expected = {
        (f"train row {row}", *[f"no {tag}", f"{tag}"][:: 1 if truth[row, tag] else -1])
        for row, tag in np.argwhere(given != truth)
    }
    doubts = evaluate(task).doubtful_labels
    found = set(zip(doubts.image, doubts.label, doubts.suggested, strict=True))
    assert len(found & expected) >= 0.8 * max(len(planted), len(found))


@pytest.mark.parametrize("multilabel", [False, True])
def test_a_class_that_cannot_be_learnt_is_not_doubted(evaluate, ready_task, multilabel):
    generator, looks = np.random.default_rng(0), np.arange(300) % 3
    labels = np.where(np.arange(300) < 6, 3, looks)
    if multilabel:
        labels = np.eye(4, dtype=int)[labels] | np.eye(4, dtype=int)[looks]
    train, test = (blobs(looks, 12, generator) for _ in range(2))
    task = ready_task(train_labels=labels, train_x=train, test_labels=labels, test_x=test)
    assert evaluate(task, metric="accuracy").doubtful_labels.empty


def test_copies_do_not_vouch_for_their_wrong_label(evaluate, ready_task):
    generator, truth = np.random.default_rng(0), np.arange(60) % 3
    given, rows = np.r_[1, truth[1:]], blobs(truth, 6, generator)
    task = ready_task(
        train_labels=given.repeat(4),
        train_x=generator.normal(rows.repeat(4, axis=0), 0.01),
        train_groups=np.arange(60).repeat(4),
        test_labels=truth,
        test_x=blobs(truth, 6, generator),
        test_groups=60 + np.arange(60),
    )
    doubts = evaluate(task, probe="knn").doubtful_labels
    assert sorted(doubts.image) == [f"train row {row}" for row in range(4)]


def test_a_misfiled_image_is_pictured(evaluate, make_task, tiny_backbone):
    task = make_task()
    for colour in "red", "green", "blue":
        more = make_task(f"more {colour}", test_seed=ord(colour[0]))
        for image in more.glob("test/*/*.png"):
            image.rename(task / "train" / image.parent.name / f"{colour}-{image.name}")
    misfiled = (task / "train/red/0.png").rename(task / "train/green/misfiled.png")
    result = evaluate(task, tiny_backbone)
    (doubt,) = result.doubtful_labels.itertuples()
    assert (doubt.image, doubt.label, doubt.suggested) == (str(misfiled), "green", "red")
    assert f'alt="{misfiled}"' in result.report.partition('id="data"')[2]


def test_classes_and_predictions_are_the_predictors(evaluate, ready_task):
    generator = np.random.default_rng(0)
    labels = np.r_[np.arange(12).repeat(4), generator.integers(12, size=200)]
    train, test = (blobs(labels, 2, generator).astype(np.float32) for _ in range(2))
    result = evaluate(
        ready_task(train_labels=labels, train_x=train, test_labels=labels, test_x=test)
    )
    predictor = result.predictor("ready")
    decisions = predictor(torch.tensor(test))
    predicted, found = decisions.argmax(1).numpy(), result.details["diagnoses"]["ready"]

    recalls = 100 * metrics.recall_score(labels, predicted, average=None)
    assert found["classes"] == pytest.approx({str(c): own for c, own in enumerate(recalls)})
    assert list(found["classes"].values()) == sorted(found["classes"].values())
    assert found["top5"] == pytest.approx(
        100 * metrics.top_k_accuracy_score(labels, decisions, k=5)
    )
    counts = metrics.confusion_matrix(labels, predicted) * (1 - np.eye(12))
    commonest = result.confusions["ready"]
    assert [own.count for own in commonest] == sorted(counts.flat, reverse=True)[:4]
    assert all(counts[int(own.truth), int(own.prediction)] == own.count for own in commonest)
    expected = {
        "task": "ready",
        "image": [f"test row {row}" for row in range(len(labels))],
        "label": labels.astype(str),
        "predicted": predicted.astype(str),
        "confidence": predictor.probabilities(decisions).amax(1).double(),
    }
    pd.testing.assert_frame_equal(
        result.predictions, pd.DataFrame(expected), atol=1e-4, check_dtype=False
    )


def test_each_tag_has_its_average_precision(evaluate, ready_task):
    generator = np.random.default_rng(0)
    labels = (generator.random((150, 3)) < 0.3).astype(int)
    train, test = (blobs(labels, 2, generator).astype(np.float32) for _ in range(2))
    result = evaluate(
        ready_task(train_labels=labels, train_x=train, test_labels=labels, test_x=test)
    )
    decisions = result.predictor("ready")(torch.tensor(test)).numpy()
    precisions = 100 * metrics.average_precision_score(labels, decisions, average=None)
    found = result.details["diagnoses"]["ready"]["classes"]
    assert found == pytest.approx({str(c): own for c, own in enumerate(precisions)})
    for column, marks in ("label", labels), ("predicted", decisions > 0):
        tags = [";".join(np.flatnonzero(row).astype(str)) for row in marks]
        assert list(result.predictions[column]) == tags


def test_episodes_find_the_class_and_the_image_that_fail(evaluate, ready_task):
    generator, labels = np.random.default_rng(0), np.arange(5).repeat(8)
    train, test = (blobs(labels, 20, generator) for _ in range(2))
    test[17] = blobs(labels, 20, generator)[0]
    task = ready_task(train_labels=labels, train_x=train, test_labels=labels, test_x=test)
    result = evaluate(task, episodes=20, queries=8)
    recalls = result.details["diagnoses"]["ready"]["classes"]
    assert list(recalls.items())[:2] == [("2", 87.5), ("0", 100)]
    assert result.report.count("missed in 100%") == 1
    assert "test row 17" in result.report
    with pytest.raises(ValueError, match=r"no predictions\.csv: episodes"):
        _ = result.predictions


def test_the_curve_is_what_fewer_labels_score(evaluate, ready_task, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        curve, "nested_subsets", lambda *given: drawn.extend(nested_subsets(*given)) or drawn
    )
    generator, labels = np.random.default_rng(0), np.arange(400) % 10
    train, test = (blobs(labels, 3, generator, width=300) for _ in range(2))
    tested = {"test_labels": labels, "test_x": test}
    result = evaluate(ready_task(train_labels=labels, train_x=train, **tested), probe="ridge")
    points, subsets = result.details["diagnoses"]["ready"]["learning_curve"], drawn.copy()
    assert [point["images"] for point in points] == [100, 200, 400]
    interval = result.intervals.scores
    whole = [table.iat[0, 0] for table in (result.scores, interval.low, interval.high)]
    assert list(points[-1].values())[1:] == pytest.approx(whole)
    assert "<b>Yes.</b>" in result.report

    monkeypatch.undo()
    for point, rows in zip(points, subsets, strict=False):
        fewer = ready_task(train_labels=labels[rows], train_x=train[rows], **tested)
        assert point["score"] == pytest.approx(evaluate(fewer, probe="ridge").scores.iat[0, 0])


@pytest.mark.parametrize(
    ("score", "from_quarter", "from_half", "verdict"),
    [
        (80, (9, 5, 13), (4, 1, 7), "yes"),
        (80, (6, 2, 10), (2, -1, 5), "probably"),
        (80, (6, 2, 10), (-1, -5, 3), "unclear"),
        (80, (3, -2, 8), (2, -2, 6), "unclear"),
        (80, (2, 1, 3), (0, -1, 1), "little"),
        (100, (0, -9, 9), (0, -9, 9), "little"),
    ],
)
def test_a_curve_promises_only_what_its_intervals_show(score, from_quarter, from_half, verdict):
    gains = [Point(10, *from_quarter), Point(20, *from_half)]
    assert Curve([Point(40, score, score - 1, 100)], gains).verdict == verdict


def test_a_perfect_score_on_few_images_does_not_rule_out_a_gain():
    gains = [Point(4, 83, -3, 99), Point(8, 50, -9, 90)]
    assert Curve([Point(16, 100, 53, 100)], gains).verdict == "unclear"


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 30)), min_size=1, max_size=80),
    st.booleans(),
    st.randoms(),
)
def test_subsets_are_nested_and_keep_classes_and_groups_in_any_order(rows, multilabel, random):
    def draw(order):
        labels, groups = np.array(rows)[order].T
        labels = np.eye(4, dtype=int)[labels] | (groups[:, None] % 9 == 0) if multilabel else labels
        split = Split((), labels, groups=groups)
        task = PreparedTask(Task("", "", (), split, split), list(map(str, order)), [], None, None)
        return [set(np.array(order)[own]) for own in nested_subsets(task, seed=0)]

    order = list(range(len(rows)))
    subsets = draw(order)
    for smaller, larger in zip(subsets, [*subsets[1:], set(order)], strict=False):
        assert smaller < larger
        groups = {rows[row][1] for row in smaller}
        assert smaller == {row for row in order if rows[row][1] in groups}
        assert multilabel or {rows[row][0] for row in smaller} == {label for label, _ in rows}
    random.shuffle(order)
    assert draw(order) == subsets
