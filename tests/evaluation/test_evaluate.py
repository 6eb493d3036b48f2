import errno
import json
import os

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import average_precision_score
from torch import nn

from univfast.features import Backbone
from univfast.metrics.tables import read_scores


@pytest.fixture
def blind_backbone(tiny_backbone):
    """Gives every image the same features, and so the same class."""
    return Backbone(
        "blind", nn.Sequential(nn.Flatten(), nn.Threshold(1e9, 1.0)), tiny_backbone.preprocessing
    )


def test_scores_are_the_planted_accuracies(evaluate, make_task, tiny_backbone):
    tasks = [make_task("one", mislabelled=1), make_task("three", mislabelled=3)]
    result = evaluate(tasks, tiny_backbone, ["avg", "spm", "fisher", "super"])
    assert result.scores.to_dict(orient="list") == {"one": [90] * 4, "three": [70] * 4}


def test_gains_are_from_the_first_pair_unless_one_is_named(
    evaluate, make_task, tiny_backbone, blind_backbone
):
    task = make_task(mislabelled=1)
    result = evaluate(task, [blind_backbone, tiny_backbone])
    assert result.reference == "blind:avg"
    assert list(result.metrics.index) == list(result.scores.index) == ["tiny:avg", "blind:avg"]
    blind = result.scores.loc["blind:avg", "colours"]
    assert list(result.metrics["mNRG"]) == pytest.approx([100 * (90 - blind) / (100 - blind), 0])
    named = evaluate(task, [tiny_backbone, blind_backbone], reference="blind:avg")
    pd.testing.assert_frame_equal(named.metrics, result.metrics)
    assert (result.ranked_by, named.ranked_by) == ("Avg", "mNRG")
    assert evaluate(task, [tiny_backbone, blind_backbone]).metrics["RG"].iloc[1] == blind - 90


def test_modules_are_named_by_their_class_or_by_a_dict(evaluate, make_task):
    task, colour = make_task(mislabelled=1), nn.AdaptiveAvgPool2d(1)
    assert list(evaluate(task, colour).scores.index) == ["AdaptiveAvgPool2d:avg"]
    assert list(evaluate(task, {"mean": colour}).scores.index) == ["mean:avg"]


def test_a_home_made_classifiers_scores_are_not_taken_for_features(evaluate, make_task):
    layers = nn.Conv2d(3, 256, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 2)
    with pytest.raises(ValueError, match=r"from 256 values to 2.*layer="):
        evaluate(make_task(), nn.Sequential(*layers))


def test_an_impossible_pair_is_skipped_with_a_notice(evaluate, make_task, tiny_backbone):
    with pytest.warns(UserWarning, match="skipping tiny:cbs: tiny has no classifier"):
        result = evaluate(make_task(mislabelled=1), tiny_backbone, ["cbs", "avg"])
    assert list(result.scores.index) == ["tiny:avg"]
    assert list(result.details["skipped"]) == ["tiny:cbs"]


def test_a_perfect_reference_still_gives_saved_results(
    evaluate, make_task, tiny_backbone, tmp_path
):
    with pytest.warns(UserWarning, match="perfect there: =été"):
        result = evaluate(make_task("=été"), tiny_backbone, out=tmp_path / "new/out")
    pd.testing.assert_frame_equal(read_scores(tmp_path / "new/out/scores.csv"), result.scores)
    record = json.loads((tmp_path / "new/out/results.json").read_bytes())
    assert record["format_version"] == 2
    assert record["scores"] == {"tiny:avg": {"=été": 100}}
    assert record["metrics"]["tiny:avg"]["mNRG"] is None
    assert record["models"]["tiny"][0]["preprocessing"]["input_size"] == [3, 16, 16]
    assert record["tasks"]["=été"]["classes"] == ["blue", "green", "red"]


def test_a_failed_save_leaves_the_earlier_files(
    evaluate, make_task, tiny_backbone, tmp_path, monkeypatch
):
    def disk_full(_):
        raise OSError(errno.ENOSPC, "no space left")

    out = tmp_path / "out"
    evaluate(make_task("first", mislabelled=1), tiny_backbone, out=out)
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    later = evaluate(make_task("second", mislabelled=2), tiny_backbone)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space left"):
        later.save(out)
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before


def test_non_finite_features_name_the_model(evaluate, make_task, tiny_backbone):
    nn.init.constant_(tiny_backbone.network.conv.bias, torch.nan)
    with pytest.raises(ValueError, match="tiny gives NaN or infinite features on colours"):
        evaluate(make_task(), tiny_backbone)


def damage_two_images(task):
    (task / "train/red/1.png").write_bytes(b"")
    (task / "test/red/4.png").write_bytes(b"")
    return {}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda task: {"tasks": [task, task / "nowhere"]}, "nowhere does not exist"),
        (lambda task: {"tasks": [task, task]}, "2 tasks are named 'colours'"),
        (lambda task: {"tasks": []}, "at least one task"),
        (lambda task: {"models": [nn.Flatten(), nn.Flatten()]}, "2 models are named 'Flatten'"),
        (lambda task: {"models": {"net": 3}}, "a model must be a name"),
        (lambda task: {"encoders": "vlad"}, "unknown encoder 'vlad'"),
        (lambda task: {"encoders": "cbs"}, "no model suits any encoder"),
        (lambda task: {"reference": "tiny"}, "'tiny' is not one of tiny:avg"),
        (lambda task: {"encoders": ["avg", "cbs"], "reference": "tiny:cbs"}, "no classifier"),
        (lambda task: {"device": "abacus"}, "cannot use the device 'abacus'"),
        (lambda task: {"device": "cuda:99"}, "cannot use the device 'cuda:99'"),
        (lambda task: {"batch_size": 0}, "batch_size"),
        (lambda task: {"shots": 0}, "shots"),
        (lambda task: {"metric": "f1"}, "metric must be balanced or accuracy"),
        (lambda task: {"probe": "tree"}, "unknown probe 'tree'"),
        (lambda task: {"precision": "int8"}, "precision must be"),
        (lambda task: {"models": "features/dino"}, "colours, which holds only images"),
        (lambda task: {"cache": task / "test/red/0.png"}, "cannot write the cache"),
        (lambda task: {"seed": -1}, "seed"),
        (lambda task: {"out": task / "test/red/0.png"}, "cannot write results.*not a folder"),
        (damage_two_images, r"cannot read the image .*1\.png.*4\.png"),
    ],
)
def test_mistakes_are_refused_before_any_image_is_run(
    evaluate, make_task, tiny_backbone, images_run, mistake, message
):
    task = make_task()
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        evaluate(**{"tasks": task, "models": tiny_backbone, **mistake(task)})
    assert not images_run


def test_test_images_that_are_trained_on_are_left_out_and_named(evaluate, make_task, tiny_backbone):
    task = make_task(mislabelled=1)
    Image.open(task / "train/red/0.png").save(task / "test/red/same pixels.bmp")
    (task / "test/red/repeat.png").write_bytes((task / "test/red/0.png").read_bytes())
    with pytest.warns(UserWarning, match=r"leaving out 1 test image.*same pixels\.bmp"):
        result = evaluate(task, tiny_backbone)
    assert result.scores.iloc[0, 0] == pytest.approx(100 * (5 / 5 + 4 / 6) / 2)
    assert result.details["tasks"]["colours"]["left_out"] == {
        str(task / "test/red/same pixels.bmp"): str(task / "train/red/0.png")
    }


@pytest.mark.parametrize("probe", ["svm", "logistic", "knn"])
def test_one_shot_is_enough_for_every_probe(evaluate, make_task, tiny_backbone, probe):
    result = evaluate(make_task(mislabelled=2), tiny_backbone, probe=probe, shots=1)
    assert result.details["tasks"]["colours"]["train_images"] == 3
    assert result.scores.iloc[0, 0] == 80


@pytest.fixture
def halves(tmp_path):
    """Ready features, of which `row` tells one bit of the class and `column` the other."""
    generator, folder = np.random.default_rng(0), tmp_path / "halves"
    folder.mkdir()
    for split in ("train", "test"):
        labels = np.arange(200) % 4
        np.save(folder / f"{split}_labels.npy", labels)
        for name, bit in (("row", labels // 2), ("column", labels % 2)):
            np.save(folder / f"{split}_{name}.npy", generator.normal(np.eye(2)[bit], 0.05))
    return folder


def test_a_concatenation_knows_what_either_part_knows(evaluate, halves):
    both = "features/row+features/column"
    result = evaluate(halves, ["features/row", "features/column", both])
    assert result.scores["halves"].to_dict() == {
        f"{both}:avg": 100,
        "features/row:avg": pytest.approx(50, abs=10),
        "features/column:avg": pytest.approx(50, abs=10),
    }
    assert result.tied_with_best == []


def test_models_that_are_equally_good_are_within_noise(evaluate, halves):
    result = evaluate(halves)
    assert len(result.scores) == 2
    assert result.tied_with_best == [result.scores.index[1]]


@pytest.mark.parametrize("probe", ["svm", "logistic", "knn"])
def test_a_multi_label_task_is_scored_by_map(evaluate, tmp_path, probe):
    generator = np.random.default_rng(0)
    labels = generator.random((2, 120, 4)) < 0.3
    features = generator.normal(labels, 0.4).astype(np.float32)
    for split, rows, truth in zip(("train", "test"), features, labels, strict=True):
        np.save(tmp_path / f"{split}_x.npy", rows)
        np.save(tmp_path / f"{split}_labels.npy", truth)
    result = evaluate(tmp_path, probe=probe)
    decisions = result.predictor(tmp_path.name)(torch.from_numpy(features[1]))
    expected = 100 * average_precision_score(labels[1], decisions)
    assert result.scores.iloc[0, 0] == pytest.approx(expected)
    assert 75 < expected < 100


@pytest.mark.parametrize(("shots", "components"), [(1, 2), (8, 6)])
def test_few_training_images_get_a_small_mixture(
    evaluate, hard_task, tiny_backbone, shots, components
):
    probes = evaluate(hard_task, tiny_backbone, "fisher", shots=shots).details["probes"]
    assert probes["tiny:fisher"]["hard"]["dimension"] == 2 * components * 8


def test_running_out_of_memory_points_to_the_batch_size(evaluate, hard_task, tiny_backbone):
    def allocate(_, inputs):
        if len(inputs[0]) > 1:
            raise torch.OutOfMemoryError

    tiny_backbone.network.register_forward_pre_hook(allocate)
    with pytest.raises(MemoryError, match="try a batch size under 5"):
        evaluate(hard_task, tiny_backbone, batch_size=5)
