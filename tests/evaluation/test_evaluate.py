import json
import os
from functools import partial

import pandas as pd
import pytest
import torch
from torch import nn

import univfast as uf
from univfast.features import Backbone
from univfast.metrics import read_scores

evaluate = partial(uf.evaluate, progress=False, device="cpu")


@pytest.fixture
def blind_backbone(tiny_backbone):
    """Gives every image the same features, and so the same class."""
    return Backbone(
        "blind", nn.Sequential(nn.Flatten(), nn.Threshold(1e9, 1.0)), tiny_backbone.preprocessing
    )


def test_scores_are_the_planted_accuracies(make_task, tiny_backbone):
    tasks = [make_task("one", mislabelled=1), make_task("three", mislabelled=3)]
    result = evaluate(tasks, tiny_backbone, ["avg", "spm", "fisher", "super"])
    assert result.scores.to_dict(orient="list") == {"one": [90] * 4, "three": [70] * 4}


def test_ranks_by_gain_over_the_weakest_pair_in_any_order(make_task, tiny_backbone, blind_backbone):
    task = make_task(mislabelled=1)
    result = evaluate(task, [blind_backbone, tiny_backbone])
    assert result.reference == "blind:avg"
    assert list(result.metrics.index) == list(result.scores.index) == ["tiny:avg", "blind:avg"]
    blind = result.scores.loc["blind:avg", "colours"]
    assert list(result.metrics["mNRG"]) == pytest.approx([100 * (90 - blind) / (100 - blind), 0])
    pd.testing.assert_frame_equal(
        evaluate(task, [tiny_backbone, blind_backbone]).metrics, result.metrics
    )
    chosen = evaluate(task, [tiny_backbone, blind_backbone], reference="tiny:avg")
    assert chosen.metrics.loc["blind:avg", "RG"] == blind - 90


def test_modules_are_named_by_their_class_or_by_a_dict(make_task):
    task, colour = make_task(mislabelled=1), nn.AdaptiveAvgPool2d(1)
    assert list(evaluate(task, colour).scores.index) == ["AdaptiveAvgPool2d:avg"]
    assert list(evaluate(task, {"mean": colour}).scores.index) == ["mean:avg"]


def test_an_impossible_pair_is_skipped_with_a_notice(make_task, tiny_backbone):
    with pytest.warns(UserWarning, match="skipping tiny:cbs: tiny has no classifier"):
        result = evaluate(make_task(mislabelled=1), tiny_backbone, ["cbs", "avg"])
    assert list(result.scores.index) == ["tiny:avg"]
    assert list(result.details["skipped"]) == ["tiny:cbs"]


def test_a_perfect_reference_still_gives_saved_results(make_task, tiny_backbone, tmp_path):
    with pytest.warns(UserWarning, match="perfect there: =été"):
        result = evaluate(make_task("=été"), tiny_backbone, out=tmp_path / "new/out")
    pd.testing.assert_frame_equal(read_scores(tmp_path / "new/out/scores.csv"), result.scores)
    record = json.loads((tmp_path / "new/out/results.json").read_bytes())
    assert record["format_version"] == 1
    assert record["scores"] == {"tiny:avg": {"=été": 100}}
    assert record["metrics"]["tiny:avg"]["mNRG"] is None
    assert record["models"]["tiny"]["preprocessing"]["input_size"] == [3, 16, 16]
    assert record["tasks"]["=été"]["classes"] == ["blue", "green", "red"]


def test_a_failed_save_leaves_the_earlier_files(make_task, tiny_backbone, tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("no space left")

    out = tmp_path / "out"
    evaluate(make_task("first", mislabelled=1), tiny_backbone, out=out)
    before = {path: path.read_bytes() for path in out.iterdir()}
    later = evaluate(make_task("second", mislabelled=2), tiny_backbone)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space left"):
        later.save(out)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_non_finite_features_name_the_model(make_task, tiny_backbone):
    nn.init.constant_(tiny_backbone.network.conv.bias, torch.nan)
    with pytest.raises(ValueError, match="tiny gives NaN or infinite features on colours"):
        evaluate(make_task(), tiny_backbone)


def damage_last_image(task):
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
        (lambda task: {"seed": -1}, "seed"),
        (lambda task: {"out": task / "test/red/0.png"}, "cannot write results.*not a folder"),
        (damage_last_image, r"cannot read the image .*4\.png"),
    ],
)
def test_mistakes_are_refused_before_any_image_is_run(make_task, tiny_backbone, mistake, message):
    task = make_task()
    tiny_backbone.network.register_forward_pre_hook(lambda *_: pytest.fail("the work started"))
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        evaluate(**{"tasks": task, "models": tiny_backbone, **mistake(task)})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_runs_on_cuda_and_returns_the_module(make_task, tiny_backbone):
    encoders = ["avg", "spm", "fisher", "super"]
    result = evaluate(make_task(mislabelled=1), tiny_backbone, encoders, device="cuda")
    assert list(result.scores["colours"]) == [90] * 4
    assert tiny_backbone.network.conv.weight.device.type == "cpu"
