import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from univfast.experts import (
    AuxiliaryHeads,
    deconvolve,
    deep_expert,
    limit_filters,
    network_in_network,
    picture_unit,
)
from univfast.features import Backbone, Preprocessing


def convolution(weights):
    weights = torch.tensor(weights, dtype=torch.float32)
    layer = nn.Conv2d(weights.shape[1], len(weights), weights.shape[2:], bias=False)
    layer.weight.data = weights
    return layer


@pytest.mark.parametrize(
    ("name", "classes", "parameters"),
    [
        ("nin", 10, 966_986),
        ("zfnet", 1000, 62_357_608),
        ("cnn5", 1000, 62_378_344),
        ("cnn6", 1000, 62_378_344 + 384 * (9 * 384 + 1)),
        ("bignet", 1000, 111_296_232),
        ("alexnet", 1000, 61_100_840),
        ("vgg16", 1000, 138_357_544),
        ("googlenet", 1000, 6_624_904),
    ],
)
def test_sizes(name, classes, parameters):
    with torch.device("meta"):
        network = deep_expert(name, classes)
        assert network(torch.empty(2, 3, 224, 224)).shape == (2, classes)
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters


def test_nin_averages_its_class_maps_at_any_size():
    network, images = deep_expert("nin", 10).eval(), torch.randn(1, 3, 32, 20)
    maps = network.features(images)
    assert maps.shape == (1, 10, 8, 5)
    torch.testing.assert_close(network(images), maps.mean((2, 3)))


def test_a_narrow_nin_with_batch_norm_has_signed_logits():
    torch.manual_seed(0)
    network = network_in_network(10, width=0.25, batch_norm=True)
    norms = [layer.num_features for layer in network.features if isinstance(layer, nn.BatchNorm2d)]
    assert norms == [48, 40, 24, 48, 48, 48, 48, 48]
    assert network(torch.randn(2, 3, 8, 8)).min() < 0


def test_googlenet_with_heads_is_as_large_as_torchvisions():
    with torch.device("meta"):
        model = deep_expert("googlenet", auxiliary_heads=True)
    assert model.layers == ("inception4a", "inception4d")
    assert sum(parameter.numel() for parameter in model.parameters()) == 13_004_888


@pytest.mark.parametrize("name", ["nin", "zfnet", "cnn6", "alexnet", "googlenet"])
def test_heads_fit_their_layers(name):
    with torch.device("meta"):
        model = deep_expert(name, 7, auxiliary_heads=True)
        assert model.loss(torch.empty(2, 3, 224, 224), torch.zeros(2).long()).shape == ()


def test_heads_add_to_the_loss_and_leave_the_network_as_it_was():
    network = network_in_network(3, width=0.05)
    model = AuxiliaryHeads(network, 3).eval()
    images, labels = torch.randn(2, 3, 16, 16), torch.tensor([0, 2])
    maps = network.features[:6](images), network.features[:14](images)
    heads = sum(
        F.cross_entropy(head(own), labels) for head, own in zip(model.heads, maps, strict=True)
    )
    expected = F.cross_entropy(network(images), labels) + 0.3 * heads
    torch.testing.assert_close(model.loss(images, labels), expected)
    assert torch.equal(model(images), network(images))
    assert not any(layer._forward_hooks for layer in network.modules())


@pytest.mark.parametrize(
    ("layers", "message"),
    [(None, "layers must be given"), ({"2": 4}, "no layer '2'"), ({"0": 0}, r"layers\['0'\]")],
)
def test_a_head_without_a_place_is_named(layers, message):
    with pytest.raises(ValueError, match=message):
        AuxiliaryHeads(nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU()), 2, layers)


@pytest.mark.parametrize("layers", [{"0": 5}, {"1": 4}])
def test_a_layer_that_gives_no_such_map_is_named(layers):
    network = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Flatten(2), nn.Flatten())
    with pytest.raises(ValueError, match=f"the output of '{next(iter(layers))}' must have shape"):
        AuxiliaryHeads(network, 2, layers).loss(torch.rand(2, 3, 4, 4), torch.arange(2))


def test_only_large_filters_are_limited():
    layer = convolution([[[[3, -3]]], [[[0.05, 0.01]]]])
    limit_filters(layer)
    torch.testing.assert_close(layer.weight.flatten(), torch.tensor([0.1, -0.1, 0.05, 0.01]))


class Functional(nn.Module):
    def forward(self, x):
        x.relu_()
        return x


@pytest.mark.parametrize("relu", [nn.ReLU(), nn.ReLU(inplace=True), Functional()])
def test_the_deconvnet_ignores_the_forward_mask(relu):
    # Backpropagation, plain or guided, would give 4.
    first, second = convolution([[[[2]]], [[[-1]]]]), convolution([[[[1]], [[1]]]])
    network = nn.Sequential(first, relu, second)
    assert deconvolve(network, "2", 0, torch.ones(1, 1, 1, 1)).item() == 2


def test_the_deconvnet_unpools_rectifies_and_transposes():
    torch.manual_seed(0)
    first, second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 5, 3)
    nn.init.ones_(second.bias)  # so that the unit fires
    norm = nn.LocalResponseNorm(3, alpha=1, k=2)
    network = nn.Sequential(first, nn.ReLU(), nn.MaxPool2d(2), norm, second, nn.ReLU())
    images = torch.randn(2, 3, 18, 18)

    kept, unit = torch.zeros(2, 5, 6, 6), network(images)[:, 1]
    kept[:, 1] = unit * (unit == unit.amax((1, 2), keepdim=True))
    _, switches = F.max_pool2d(first(images).relu(), 2, return_indices=True)
    unpooled = F.max_unpool2d(F.conv_transpose2d(kept, second.weight), switches, 2)
    expected = F.conv_transpose2d(unpooled.relu(), first.weight)
    assert expected.any()
    torch.testing.assert_close(deconvolve(network, "5", 1, images), expected)


def test_a_picture_shows_the_strongest_patch_beside_its_projection(tmp_path):
    for index, red in enumerate((0, 255, 180)):
        pixels = np.zeros((16, 16, 3), np.uint8)
        pixels[3 * index : 3 * index + 2, 5:7, 0] = red
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    network = nn.Sequential(
        convolution([[np.ones((2, 2)).tolist(), *np.zeros((2, 2, 2)).tolist()]]), nn.ReLU()
    )
    backbone = Backbone("red", network, Preprocessing((3, 16, 16), 1, mean=(0,) * 3, std=(1,) * 3))
    picture = picture_unit(backbone, "1", 0, sorted(tmp_path.iterdir()), top=1)
    assert picture.size == (192, 96)
    assert sorted(picture.getcolors()) == [(96 * 96, (255, 0, 0)), (96 * 96, (255, 127, 127))]
    with pytest.raises(ValueError, match="responds to none"):
        picture_unit(backbone, "1", 0, [tmp_path / "0.png"])


@pytest.mark.parametrize(
    ("layer", "channel", "message"),
    [("feature.1", 0, "no layer 'feature.1'; it has features.1"), ("features.1", 192, "channel")],
)
def test_a_unit_that_does_not_exist_is_named(layer, channel, message):
    with pytest.raises(ValueError, match=message):
        deconvolve(deep_expert("nin"), layer, channel, torch.zeros(1, 3, 8, 8))
