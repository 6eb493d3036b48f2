"""Whole evaluations on a GPU, from files to the report and the predictor."""

import json

import numpy as np
import pytest
import torch

from univfast.evaluation import load_predictor
from univfast.evaluation.classifiers.probes import PROBES
from univfast.evaluation.encoders import ENCODERS
from univfast.evaluation.fusion import sample


@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_it_finds_the_planted_accuracy_and_returns_the_module(
    evaluate, make_task, tiny_backbone, card, probe, precision
):
    task, encoders = make_task(mislabelled=1), ["avg", "fused", "spm", "fisher", "super"]
    result = evaluate(task, tiny_backbone, encoders, probe=probe, precision=precision, device=card)
    assert list(result.scores["colours"]) == [90] * len(encoders)
    assert tiny_backbone.network.conv.weight.device.type == "cpu"


def test_the_command_goes_from_files_to_a_report_and_to_predictions(
    univfast, make_task, checkpoint_model, tmp_path, card
):
    task, out = make_task(mislabelled=1), tmp_path / "out"
    options = f"--model={checkpoint_model}", "--encoder=fused", f"--device={card}", f"--out={out}"
    status, _, errors = univfast("evaluate", task, *options)
    assert status == 0, errors
    assert "90.0" in (out / "report.html").read_text("utf-8")
    assert json.loads((out / "results.json").read_bytes())["settings"]["device"] == card
    image = task / "train/blue/0.png"
    status, said, errors = univfast("predict", out, "colours", image, f"--device={card}")
    assert status == 0, errors
    assert "blue" in said.replace(str(image), "")


@pytest.mark.parametrize("probe", [None, "knn"])
def test_the_predictor_gives_the_reported_scores_on_either_device(
    evaluate, hard_task, checkpoint_model, tmp_path, card, probe
):
    options = {"probe": probe, "precision": "float32", "device": card, "out": tmp_path / "out"}
    result = evaluate(hard_task, checkpoint_model, ENCODERS, **options)
    images = sorted(hard_task.glob("test/*/*"))
    for pair, score in result.scores["hard"].items():
        predictor = load_predictor(tmp_path / "out", "hard", pair)
        on_the_cpu = predictor.predict_proba(images)
        right = np.equal(predictor.to(card).predict(images), [i.parent.name for i in images])
        assert 100 * right.mean() == pytest.approx(score)
        if (
            pair.endswith(("avg", "fused")) and not probe
        ):  # Others choose, so rounding can flip them.
            np.testing.assert_allclose(predictor.predict_proba(images), on_the_cpu, atol=0.05)


def test_a_predictor_is_refitted_and_exported(
    evaluate, make_task, checkpoint_model, tmp_path, card
):
    task = make_task()
    evaluate(task, checkpoint_model, ["fused"], device=card, out=tmp_path / "out")
    predictor = load_predictor(tmp_path / "out", "colours", refit=True).to(card)
    assert predictor.predict(sorted(task.glob("train/*/0.png"))) == ["blue", "green", "red"]
    predictor.export(tmp_path / "model.pt2")  # It compares the file with the predictor.
    assert torch.export.load(tmp_path / "model.pt2")


@pytest.mark.parametrize("width", [10, 300])
@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_fused_features_and_ridge_agree_with_the_cpu(
    evaluate, ready_task, monkeypatch, card, width, multilabel, grouped
):
    """Both forms of ridge regression, on more rows than there are landmarks."""
    monkeypatch.setattr(sample, "LANDMARKS", 100)
    generator = np.random.default_rng(0)
    members = np.eye(4, dtype=np.float32)[classes := np.arange(240) % 4]
    arrays = {
        name: members @ generator.normal(size=(4, width))
        + spread * generator.normal(size=(240, width))
        for name, spread in [("good", width**0.4), ("poor", 3 * width**0.4)]
    }
    arrays |= {"labels": members.astype(int) if multilabel else classes}
    arrays |= {"groups": np.arange(240) // 3} if grouped else {}
    task, models = ready_task(**arrays), [("features/good", "features/poor")]
    ours, cpus = (
        evaluate(
            task, models, ["avg", "fused"], probe="ridge", device=device, cache=task.parent / own
        )
        for device, own in [(card, "ours"), ("cpu", "cpus")]
    )
    np.testing.assert_allclose(ours.scores["ready"], cpus.scores["ready"], atol=2)


@pytest.mark.parametrize("probe", ["prototype", "knn", "svm"])
def test_episodes(evaluate, make_task, tiny_backbone, card, probe):
    settings = {"episodes": 20, "ways": 2, "queries": 2, "probe": probe, "device": card}
    result = evaluate(make_task(), tiny_backbone, ["avg", "fused"], **settings)
    assert list(result.scores["colours"]) == [100, 100]
