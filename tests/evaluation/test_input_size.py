"""`size` reaches every kind of model, is recorded, and holds for the stored classifier."""

import json

import pytest
import timm
import torch
from safetensors.torch import save_file

from univfast.evaluation import load_predictor


@pytest.fixture
def vit():
    torch.manual_seed(0)
    return timm.create_model("test_vit")


def test_the_option_yields_to_a_name_and_restores(univfast, make_task, vit, tmp_path):
    task, file, out = make_task(), tmp_path / "vit.safetensors", tmp_path / "out"
    save_file(vit.state_dict(), file)
    plain, own = f"timm/test_vit={file}", f"timm/test_vit@32px={file}"
    models = ["--model", plain, "--model", own]
    for size in (64, 48):  # The second run must not take the first's cached card.
        assert univfast("evaluate", task, *models, "--size", size, "--out", out)[0] == 0
    summary = json.loads((out / "results.json").read_bytes())
    assert summary["settings"]["size"] == 48
    for name, size in (plain, 48), (own, 32):
        assert summary["models"][name][0]["preprocessing"]["input_size"] == [3, size, size]
        predictor = load_predictor(out, task.name, f"{name}:avg")
        assert predictor.predict([task / "train/red/0.png"]) == ["red"]


def test_a_module_is_resized_in_a_copy_and_restores(evaluate, make_task, vit, tmp_path):
    task = make_task()
    evaluate(task, {"vit": vit}, size=48, out=tmp_path / "out")
    assert vit.patch_embed.img_size == (160, 160)
    predictor = load_predictor(tmp_path / "out", task.name, network=vit)
    assert predictor.predict([task / "train/red/0.png"]) == ["red"]


def test_a_bad_size_is_refused(evaluate, make_task):
    with pytest.raises(ValueError, match="size"):
        evaluate(make_task(), "color", size=0)
