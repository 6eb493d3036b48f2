"""Saved modules come back whole, with no download and no code from the file."""

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn

import univfast as uf
from univfast.cli import main
from univfast.common import saved_classes
from univfast.common.records import Record
from univfast.data.samples import write_sample_tasks
from univfast.evaluation.plan.models import name_models
from univfast.features import Backbone, Embedder, Preprocessing
from univfast.features.backbones import storage
from univfast.features.backbones.storage import StoredModule
from univfast.universal import MulDiPNet, load

SMALL = Preprocessing((3, 32, 32), 1.0, mean=(0.1, 0.2, 0.3), std=(0.5, 0.6, 0.7))


class Mine(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.convolution = nn.Conv2d(3, width, 3)

    def forward(self, images):
        return self.convolution(images).sin()


class Bank(StoredModule):
    def __init__(self, names, notes):
        super().__init__()
        self.names, self.notes = names, notes
        self.register_buffer("weight", torch.randn(len(names), 3))

    def settings(self):
        return {"names": self.names, "notes": self.notes}


def plain():
    relu = nn.ReLU(inplace=True)
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2, bias=False), nn.BatchNorm2d(4, eps=0.1), relu, nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(196, 8), relu, uf.nn.TopK(3)),
    )


def with_new_head():
    network = torchvision.models.shufflenet_v2_x0_5()
    network.fc = nn.Linear(1024, 7)
    return network


def reloaded(module, tmp_path, *instances):
    storage.save(module, tmp_path / "module.safetensors")
    return load(tmp_path / "module.safetensors", *instances)


@pytest.mark.parametrize(
    ("make", "layer"),
    [
        (plain, None),
        (with_new_head, None),
        (lambda: timm.create_model("test_resnet", num_classes=0), None),
        (lambda: timm.create_model("test_resnet.r160_in1k"), "layer2"),
        (lambda: timm.create_model("test_vit2", img_size=32), None),
    ],
)
def test_a_saved_backbone_gives_the_same_features(make, layer, tmp_path):
    module, images = Embedder(make(), SMALL, layer), torch.randn(4, 3, 32, 32)
    module(images)  # Moves the running statistics.
    state = torch.get_rng_state()
    again = reloaded(module, tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(again(images), module.eval()(images))
    assert again.preprocessing == SMALL
    assert again.dim == module(images).shape[1]


def test_the_evaluation_takes_a_modules_own_preprocessing(tmp_path):
    module = Embedder(Mine(), SMALL)
    assert Backbone("m", module).preprocessing == SMALL
    assert Backbone("m", nn.Sequential(module, nn.ReLU())).preprocessing == SMALL
    layers = plain()
    layers.preprocessing = SMALL
    assert Backbone("m", reloaded(layers, tmp_path)).preprocessing == SMALL


def test_an_embedder_gives_what_the_evaluation_reads_and_leaves_the_model_alone():
    backbone, images = Backbone("m", with_new_head().eval(), SMALL), torch.randn(2, 3, 32, 32)
    module = Embedder.of(backbone)
    features = module(images)
    assert torch.equal(features, backbone(images).pooled)
    features.sum().backward()
    assert module.network.conv1[0].weight.grad is not None
    assert backbone.network.conv1[0].weight.grad is None


def test_the_command_line_evaluates_a_saved_module_and_predicts_with_it(
    tmp_path, monkeypatch, capsys
):
    task = write_sample_tasks(tmp_path)[1]
    module = Embedder(plain()[:7], SMALL).eval()
    module.save(tmp_path / "a=b@c.safetensors")
    monkeypatch.chdir(tmp_path)
    main(["evaluate", str(task), "--model", "a=b@c.safetensors", "--out", "results"])
    expected = uf.evaluate(task, module, progress=False)
    scores = pd.read_csv("results/scores.csv")
    assert scores["photos"].tolist() == pytest.approx(expected.scores["photos"].tolist(), abs=0.01)

    module.save("a+b.safetensors")
    joined = uf.evaluate(task, "a+b.safetensors+a=b@c.safetensors", progress=False)
    assert [len(parts) for parts in joined.details["models"].values()] == [2]

    monkeypatch.chdir(task)
    capsys.readouterr()
    main(["predict", str(tmp_path / "results"), "photos", "train/rocket/00.png"])
    assert "train/rocket/00.png" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"the saved module .* is not a file"):
        uf.evaluate(task, "a=b@c.safetensors")


@pytest.mark.parametrize(
    "parts",
    [
        ["timm/resnet18.a1_in1k@layer3", "runs/a+b.safetensors", "hog", "c.safetensors"],
        ["torchvision/resnet18=a+b.pth", "c.safetensors", "d.safetensors", "features/dino"],
        ["timm/resnet18=a+b.safetensors", "c.safetensors"],
    ],
)
def test_saved_modules_stand_anywhere_in_a_concatenation(parts):
    assert name_models("+".join(parts)) == [("+".join(parts), parts)]


def test_a_file_cannot_name_a_model_to_fetch_or_open(tmp_path, monkeypatch):
    other, joined = tmp_path / "other.safetensors", MulDiPNet([Embedder(plain(), SMALL)])
    joined.networks[0].save(other)
    monkeypatch.setattr(joined, "settings", lambda: {"networks": [str(other)]})
    with pytest.raises(ValueError, match="names the model"):
        reloaded(joined, tmp_path)
    assert Embedder.of(str(other)).dim == 8


def test_the_evaluation_tunes_a_copy_of_a_stored_module():
    module, images = Embedder(plain()[:7], SMALL), torch.randn(4, 3, 32, 32)
    module(images)
    tuned = Backbone("m", module.eval()).for_inference(torch.float32)
    torch.testing.assert_close(tuned(images).pooled, module(images))
    assert [type(m.network[1]) for m in (module, tuned.network)] == [nn.BatchNorm2d, nn.Identity]


def test_a_users_class_is_loaded_into_a_copy_of_an_instance(tmp_path):
    module, images = Embedder(Mine(), SMALL), torch.randn(2, 3, 32, 32)
    with pytest.raises(ValueError, match=r"load\(path, Mine\(\.\.\.\)\)"):
        reloaded(module, tmp_path)
    with pytest.raises(ValueError, match="size mismatch"):
        reloaded(module, tmp_path, Mine(5))
    given = Mine()
    assert torch.equal(reloaded(module, tmp_path, Mine(5), given)(images), module(images))
    assert not torch.equal(given.convolution.weight, module.network.convolution.weight)


def test_a_timm_network_with_other_options_is_never_rebuilt_without_them(tmp_path):
    with pytest.raises(ValueError, match="cannot build its ResNet"):
        reloaded(timm.create_model("test_resnet", global_pool="max"), tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_module_that_grew_keeps_its_size_settings_and_type(dtype, tmp_path, monkeypatch):
    monkeypatch.setitem(saved_classes.HOMES, "Bank", "univfast.universal")
    monkeypatch.setattr(uf.universal, "Bank", Bank, raising=False)
    bank = Bank(["é"], {1: (2.5, None), "a": np.arange(3), "t": torch.ones(2)})
    bank.names.append("dog")
    bank.weight = torch.randn(2, 3).to(dtype)
    again = reloaded(bank, tmp_path)
    assert (again.names, again.notes[1], again.preprocessing) == (["é", "dog"], (2.5, None), None)
    assert again.notes["a"].tolist() == [0, 1, 2]
    assert again.weight.dtype == dtype
    assert torch.equal(again.weight, bank.weight)
    with pytest.raises(ValueError, match="holds a Bank, not a Embedder"):
        Embedder.load(tmp_path / "module.safetensors")


def test_other_files_are_refused_with_the_cause(tmp_path):
    path = tmp_path / "module.safetensors"
    storage.save(nn.Linear(2, 2), path)
    whole = path.read_bytes()
    notes = Record.from_bytes(whole).notes
    unknown = {"blueprint": {"tuple": ["torch.nn/functional", *[{"dict": {"list": []}}] * 2]}}
    for content, cause in [
        (whole[:-3], "damaged"),
        (safetensors.torch.save({"weight": torch.ones(2)}), "univfast did not write it"),
        (Record().to_bytes(), "something else"),
        (Record({}, notes | {"module_version": 2}).to_bytes(), "version 2"),
        (Record({}, notes | {"module": unknown}).to_bytes(), "not a network or a layer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            load(path)
