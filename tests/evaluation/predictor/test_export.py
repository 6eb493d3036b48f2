import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import univfast as uf
from univfast.evaluation import load_predictor
from univfast.evaluation.encoders import ENCODERS
from univfast.features import Backbone, Preprocessing

RELEASE = Path(__file__).parents[2] / "released" / "a91f8ff"


@pytest.fixture
def assert_same_without_univfast(tmp_path):
    """Takes {file: (predictor, images)}, and returns what each file says of itself."""

    def check(exported):
        jobs = {str(path): list(map(str, images)) for path, (_, images) in exported.items()}
        (tmp_path / "jobs.json").write_text(json.dumps(jobs))
        script = Path(__file__).with_name("without_univfast.py")
        done = subprocess.run([sys.executable, script, tmp_path / "jobs.json"], capture_output=True)
        assert not done.returncode, done.stderr.decode()
        answers = json.loads(done.stdout)
        for path, (predictor, images) in exported.items():
            found, expected = answers[str(path)], predictor.predict_proba(images)
            assert np.ptp(expected, axis=0).max() > 0.05, path
            np.testing.assert_allclose(found["probabilities"], expected, atol=2e-3, err_msg=path)
            assert found["classes"] == list(predictor.classes)
            assert found["multilabel"] == predictor.multilabel
            assert str(Path(uf.__file__).parent).encode() not in path.read_bytes()
        return list(answers.values())

    return check


def test_every_encoder_runs_without_univfast(
    evaluate, hard_task, tiny_classifier, tmp_path, assert_same_without_univfast
):
    result = evaluate(hard_task, tiny_classifier, ENCODERS, precision="float32")
    images, exported = sorted(hard_task.glob("test/*/*")), {}
    in_onnx = (
        "fused",
        "super",
        "cle",
    )  # It is slow. With the next test, these need every operator.
    for file in (f"{name}.{'onnx' if name in in_onnx else 'pt2'}" for name in ENCODERS):
        predictor = result.predictor("hard", f"tiny:{Path(file).stem}")
        predictor.export(tmp_path / file)
        exported[tmp_path / file] = predictor, images
    assert_same_without_univfast(exported)
    assert tiny_classifier.network.training
    assert tiny_classifier.network.classifier.weight.requires_grad


def test_parts_share_an_input_unless_they_frame_images_differently(
    evaluate, moods, tiny_classifier, tmp_path, assert_same_without_univfast
):
    alike = Preprocessing((3, 20, 20), mean=(0, 0.5, 1), std=(1, 2, 3))
    squashed = Preprocessing((3, 6, 8), 0.9, "squash", "bicubic")
    others = [Backbone(str(i), nn.Conv2d(3, 4, 2), own) for i, own in enumerate([squashed, alike])]
    model = {"three": (tiny_classifier, *others)}
    predictor = evaluate(moods, model, "spm", probe="knn", precision="float32").predictor("moods")
    predictor.export(tmp_path / "new folder" / "moods.onnx")
    images = sorted(moods.parent.glob("test/*/*"))
    (found,) = assert_same_without_univfast(
        {tmp_path / "new folder/moods.onnx": (predictor, images)}
    )
    sizes = {name: how["size"] for name, how in found["preprocessing"].items()}
    assert sizes == {"image0": [20, 20], "image1": [6, 8]}
    given = [np.array(found["classes"])[np.array(p) > 0.5].tolist() for p in found["probabilities"]]
    assert given == predictor.predict(images)


def test_a_fusion_leaves_out_a_part_that_it_gives_no_weight(
    evaluate, hard_task, tiny_classifier, tmp_path, monkeypatch, assert_same_without_univfast
):
    def two_experts(weights):
        """Of the second part, since the first has only its output."""
        return 0.5 * torch.isin(torch.arange(len(weights)), torch.tensor([1, len(weights) - 1]))

    monkeypatch.setattr("univfast.evaluation.fusion.pruned", two_experts)
    wide = nn.Sequential(nn.Flatten(), nn.Linear(300, 1000), nn.ReLU())
    model = {"two": (Backbone("wide", wide, Preprocessing((3, 10, 10))), tiny_classifier)}
    result = evaluate(hard_task, model, "fused", probe="knn", precision="float32")
    predictor, file = result.predictor("hard"), tmp_path / "fused.onnx"
    assert [part.idle for part in predictor.parts] == [True, False]
    predictor.export(file)
    assert_same_without_univfast({file: (predictor, sorted(hard_task.glob("test/*/*")))})
    assert file.stat().st_size < wide[1].weight.nbytes


def test_the_command_exports_results_of_the_release(
    univfast, tmp_path, monkeypatch, assert_same_without_univfast
):
    monkeypatch.chdir(RELEASE)
    images, exported = sorted(RELEASE.glob("images/colour/*")), {}
    for name, task, pair in [
        ("multi-label-knn", "tags", "modules/Embedder.safetensors:avg"),
        ("checkpoint", "colour", "timm/test_efficientnet@blocks.1=checkpoint.safetensors:spm"),
    ]:
        results, out = f"results/{name}", tmp_path / f"{name}.pt2"
        status, text, errors = univfast("export", results, task, "--model", pair, "--out", out)
        assert (status, errors) == (0, "")
        assert str(out) in text
        exported[out] = load_predictor(results, task, pair), images
    assert_same_without_univfast(exported)
    weights = " ".join(torch.export.load(out).state_dict)
    assert "blocks.1." in weights
    assert "blocks.2." not in weights


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("descriptor colour --model color:avg --out a.onnx", "color cannot be exported"),
        (
            "descriptor colour --model hog+modules/Embedder.safetensors:avg --out a.pt2",
            "hog cannot",
        ),
        ("ready-features ready --out a.pt2", "features/rows cannot be exported"),
        ("episodes colour --out a.pt2", "episodes"),
        ("svm colour --out a.pt", "must end in .onnx or .pt2"),
        ("svm colour --out a.onnx", "needs onnxscript: run pip install 'univfast[onnx]'"),
        ("svm colour --out a.pt2 --refit", "evaluate it again"),
        ("svm colour --out a.pt2 --data tasks", "give both"),
    ],
)
def test_what_cannot_be_exported_is_named(univfast, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(RELEASE)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    words = [tmp_path / w if w.startswith("a.") else w for w in f"results/{arguments}".split()]
    status, _, errors = univfast("export", *words)
    assert (status, errors.count("\n")) == (1, 1)
    assert cause in errors
    assert not list(tmp_path.glob("a.*"))


class Branching(nn.Conv2d):
    def forward(self, images):
        return super().forward(images if images.mean() > 0 else -images)


class TwoFaced(nn.Conv2d):
    def forward(self, images):
        return super().forward(-images if torch.compiler.is_exporting() else images)


@pytest.mark.parametrize(
    ("kind", "cause"), [(Branching, "cannot be exported to .pt2"), (TwoFaced, "differ from the")]
)
def test_a_network_that_traces_wrongly_replaces_no_file(evaluate, hard_task, tmp_path, kind, cause):
    torch.manual_seed(0)
    backbone = Backbone("odd", kind(3, 4, 2), Preprocessing(input_size=(3, 6, 6)))
    predictor = evaluate(hard_task, backbone, precision="float32").predictor("hard")
    (tmp_path / "odd.pt2").write_text("earlier")
    with pytest.raises(ValueError, match=cause):
        predictor.export(tmp_path / "odd.pt2")
    assert (tmp_path / "odd.pt2").read_text() == "earlier"
    assert not uf.ops.backends.standalone


def test_a_bfloat16_evaluation_exports_in_float32(evaluate, hard_task, checkpoint_model, tmp_path):
    result = evaluate(hard_task, checkpoint_model, size=32, precision="bfloat16")
    predictor, images = result.predictor("hard"), sorted(hard_task.glob("test/*/*"))
    before = predictor.predict_proba(images)
    predictor.export(tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    assert torch.bfloat16 not in {tensor.dtype for tensor in program.state_dict.values()}
    ((batch,),) = predictor.batches(images, len(images))
    pixels = predictor.parts[0].backbone.preprocessing.as_pixels(batch)
    assert np.abs(program.module()(pixels).numpy() - before).mean() < 0.02
    np.testing.assert_array_equal(predictor.predict_proba(images), before)
