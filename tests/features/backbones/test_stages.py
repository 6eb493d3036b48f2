import pytest
import timm
import torch
from torch import nn

from univfast.features import Backbone, Preprocessing
from univfast.features.backbones.experts import OUTPUT, Expert, ExpertReader
from univfast.features.encodings.stage_poolings import POOLINGS, StagePool

SMALL = Preprocessing(input_size=(3, 64, 64))


def read(backbone, images, experts=None):
    reading = backbone.with_experts(ExpertReader(backbone.stages, experts))
    with reading.frozen_on(images.device):
        return reading(images).experts


@pytest.fixture(scope="module")
def resnet():
    return Backbone("resnet", timm.create_model("resnet18"), SMALL)


def test_a_resnet_is_read_at_each_resolution_and_between_the_late_ones(resnet):
    names = [stage.name for stage in resnet.stages]
    assert names == ["layer1", "layer2", "layer3.0", "layer3", "layer4.0", "layer4"]


def test_a_transformer_is_read_after_whole_blocks():
    network = timm.create_model("vit_tiny_patch16_224", img_size=64)
    *blocks, last = Backbone("vit", network, SMALL).stages
    assert last.name == "norm"
    assert [stage.name for stage in blocks] == [f"blocks.{i}" for i in (2, 5, 7, 8, 10)]
    assert {(stage.channels, stage.height, stage.width) for stage in blocks} == {(192, 4, 4)}


def test_stages_end_at_a_chosen_layer(resnet):
    stages = Backbone("resnet", resnet.network, SMALL, layer="layer3").stages
    assert stages[-1].name == "layer3"


def test_experts_are_the_poolings_of_the_maps_that_timm_gives(resnet):
    images = torch.randn(2, 3, 64, 64)
    with resnet.frozen_on(images.device):
        maps = resnet.network.forward_intermediates(images, intermediates_only=True)[2]
    experts = [Expert(1, name) for name in POOLINGS]
    expected = torch.cat(StagePool(*maps.shape[1:], list(POOLINGS))(maps), dim=1)
    torch.testing.assert_close(read(resnet, images, experts), expected)


def test_fewer_experts_give_their_own_columns(resnet):
    images = torch.randn(2, 3, 64, 64)
    every = read(resnet, images)
    some = read(resnet, images, [Expert(0, "spread"), OUTPUT])
    torch.testing.assert_close(some, torch.cat([every[:, 576:640], every[:, -512:]], dim=1))


def test_a_layer_that_runs_twice_is_no_stage():
    relu = nn.ReLU(inplace=True)
    network = nn.Sequential(nn.Conv2d(3, 4, 2, 2), relu, nn.Conv2d(4, 6, 2, 2), relu)
    backbone = Backbone("own", network, SMALL)
    assert [stage.name for stage in backbone.stages] == ["0", ""]
    assert read(backbone, torch.randn(2, 3, 64, 64)).isfinite().all()
