"""A home-made classifier's scores are not evaluated as features in silence."""

import re

import pytest
import timm
import torch
from torch import nn

from univfast.features import Backbone, Embedder, Preprocessing
from univfast.features.backbones.own_heads import check_own_head

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SMALL = Preprocessing(input_size=(3, 32, 32))
IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(1))


class Net(nn.Module):
    def __init__(self, name, inputs, outputs, pool=torch.mean):
        super().__init__()
        self.backbone, self.name, self.pool = nn.Conv2d(3, inputs, 8, 8), name, pool
        self.add_module(name, nn.Linear(inputs, outputs))

    def forward(self, x):
        return self.get_submodule(self.name)(self.pool(self.backbone(x), (2, 3)))


def check(network, layer=None):
    backbone = Backbone("net", network, SMALL, layer)
    check_own_head(backbone)
    with backbone.frozen_on(IMAGES.device):
        return backbone(IMAGES).pooled


def sequential():
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout()
    return nn.Sequential(nn.Conv2d(3, 128, 8, 8), *pooling, nn.Linear(128, 8))


@pytest.mark.parametrize(
    "build", [lambda: Net("fc", 512, 2), lambda: Net("top", 512, 32), sequential]
)
def test_few_outputs_of_a_wide_vector_ask_for_one_of_two_layers_that_work(build):
    network = build().eval()
    with pytest.raises(ValueError, match=r"^net ends in [^\n]*classifier[^\n]*$") as raised:
        check(network)
    before, after = re.findall(r"layer='(.*?)'", str(raised.value))
    trunk = next(network.children())
    torch.testing.assert_close(check(network, before), trunk(IMAGES).mean((2, 3)))
    torch.testing.assert_close(check(network, after), network(IMAGES))


def test_no_layer_is_named_that_would_give_another_vector():
    with pytest.raises(ValueError, match=r"an nn\.Identity that you put before it"):
        check(Net("fc", 512, 2, torch.amax))


@pytest.mark.parametrize(("name", "inputs", "outputs"), [("fc", 64, 2), ("cls_head", 512, 100)])
def test_a_layer_named_like_a_head_gets_a_note(name, inputs, outputs):
    network = Net(name, inputs, outputs)
    with pytest.warns(UserWarning, match="output is taken.*layer='backbone'") as notes:
        torch.testing.assert_close(check(network), network(IMAGES))
    assert len(notes) == 1


def test_projections_library_classifiers_and_recipes_pass_in_silence():
    classifier = Net("fc", 512, 2)
    for network in (Net("projection", 512, 128), Net("embed", 64, 2), Embedder(classifier, SMALL)):
        torch.testing.assert_close(check(network), network(IMAGES))
    assert check(timm.create_model("test_resnet", num_classes=2)).shape == (2, 96)
