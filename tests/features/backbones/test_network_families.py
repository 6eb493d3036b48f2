"""Every family of timm and torchvision, with random weights, against the library's own answers."""

import pytest
import timm
import torch
import torchvision
from network_families import SIDES, TIMM, TIMM_OPTIONS, TORCHVISION
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor

from univfast.features import Backbone, Preprocessing
from univfast.features.backbones.cost import count_multiply_adds

QUICK = {
    *(
        "efficientvit_m0",
        "levit_conv_128s",
        "shvit_s1",
        "efficientvim_m1",
        "pit_ti_224",
        "test_mambaout",
    ),
    *("shufflenet_v2_x0_5", "squeezenet1_1", "mobilenet_v3_small"),
}


def members(layers):
    return [
        pytest.param(name, layer, id=name, marks=() if name in QUICK else pytest.mark.large)
        for name, layer in layers.items()
    ]


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def same(actual, expected):
    return actual.shape == expected.shape and torch.dist(actual, expected) <= 1e-3 * expected.norm()


def read(backbone, images):
    with backbone.frozen_on(images.device):
        return backbone(images.contiguous(memory_format=torch.channels_last))


def assert_a_change_shows_where_it_is(backbone):
    """In two places that no flip, transposition or shift would keep."""
    side = backbone.preprocessing.input_size[1]
    places = [(0.8, 0.3), (0.2, 0.5)]
    images = torch.randn(1, 3, side, side).repeat(3, 1, 1, 1)
    for image, (y, x) in zip(images[1:], places, strict=True):
        top, left = int((y - 0.1) * side), int((x - 0.1) * side)
        image[:, top : top + side // 5, left : left + side // 5] += 3
    before, *afters = read(backbone, images).map
    for after, place in zip(afters, places, strict=True):
        change = (after - before).norm(dim=0)
        peak = (change == change.max()).nonzero()[0]
        assert ((peak + 0.5) / len(change)).tolist() == pytest.approx(place, abs=0.2)


@pytest.mark.parametrize(("name", "layer"), members(TIMM))
def test_a_timm_family(name, layer):
    network = timm.create_model(name, num_classes=10, **TIMM_OPTIONS.get(name, {})).eval()
    smaller = Preprocessing(input_size=(3, SIDES[name], SIDES[name])) if name in SIDES else None
    backbone = Backbone(name, network, smaller).for_inference(torch.float32)
    images = torch.randn(1, *backbone.preprocessing.input_size)
    outputs = read(backbone, images)
    assert same(
        outputs.pooled, network.forward_head(network.forward_features(images), pre_logits=True)
    )
    assert same(outputs.logits, network(images))
    assert count_multiply_adds(backbone) > 0
    assert backbone.map_layer.name == layer

    stages = network.forward_intermediates(images, intermediates_only=True)
    assert outputs.map.shape[2] in [stage.shape[2] for stage in stages[len(stages) // 2 - 1 :]]
    if not any(same(outputs.map, stage) for stage in stages[1:]):
        stages = network.forward_intermediates(images, norm=True, intermediates_only=True)
    if not any(same(outputs.map, stage) for stage in stages[1:]):  # timm ends the stage elsewhere.
        assert_a_change_shows_where_it_is(backbone)


@pytest.mark.parametrize(("name", "layer"), members(TORCHVISION))
def test_a_torchvision_family(name, layer):
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    network = torchvision.models.get_model(name, num_classes=10, **options).eval()
    side = 299 if name == "inception_v3" else 224
    backbone = Backbone(name, network, Preprocessing(input_size=(3, side, side)))
    backbone = backbone.for_inference(torch.float32)
    images = torch.randn(1, 3, side, side)
    outputs = read(backbone, images)
    assert same(outputs.logits, network(images))
    assert backbone.map_layer.name == layer

    expected = create_feature_extractor(network, [layer])(images)[layer]
    if name == "swin_t":
        expected = expected.permute(0, 3, 1, 2)
    elif name == "vit_b_32":
        expected = expected[:, 1:].mT.unflatten(2, (7, 7))
    assert same(outputs.map, expected)

    if name == "squeezenet1_1":
        assert same(outputs.pooled, network.features(images).mean(dim=(2, 3)))
    else:
        *_, (last, _) = network.named_modules()
        network.set_submodule(last, nn.Identity())
        assert same(outputs.pooled, network(images))


@pytest.mark.large
def test_no_family_is_left_out():
    from timm.models import list_modules

    for module in list_modules():
        names = timm.list_models(module=module)
        assert not names or TIMM.keys() & names, module

    def families(names):
        return {torchvision.models.get_model_builder(name).__module__ for name in names}

    assert families(TORCHVISION) == families(torchvision.models.list_models(torchvision.models))
