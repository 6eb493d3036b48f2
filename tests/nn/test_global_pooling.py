"""replace_pooling, on small networks of each family with random weights."""

import copy

import pytest
import timm
import torch
from torch.testing import assert_close
from torchvision import models

from univfast import nn


def small_vit(**options):
    sizes = {"embed_dim": 12, "depth": 1, "num_heads": 2, "img_size": 64, "num_classes": 7}
    return timm.create_model("vit_tiny_patch16_224", **sizes | options)


def small_timm_swin():
    sizes = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1), "window_size": 4}
    return timm.create_model("swin_tiny_patch4_window7_224", img_size=64, num_classes=7, **sizes)


# name: (a maker, the module whose output holds the last map, that map's channels and side at 64 px)
MODELS = {
    "torchvision-resnet": (
        lambda: models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], 7),
        "layer4",
        (512, 2),
    ),
    "torchvision-densenet": (lambda: models.DenseNet(4, (1, 1), 8, num_classes=7), None, (10, 8)),
    "torchvision-squeezenet": (lambda: models.squeezenet1_1(num_classes=7), "features", (512, 3)),
    "torchvision-vit": (
        lambda: models.VisionTransformer(64, 16, 1, 2, 12, 24, num_classes=7),
        "encoder",
        (12, 4),
    ),
    "torchvision-swin": (
        lambda: models.SwinTransformer([4, 4], 8, [1, 1], [1, 1], [4, 4], num_classes=7),
        "permute",
        (16, 8),
    ),
    "timm-resnet": (lambda: timm.create_model("test_resnet", num_classes=7), "layer4", (96, 2)),
    "timm-convnext": (lambda: timm.create_model("test_convnext", num_classes=7), "stages", (64, 2)),
    "timm-vit": (small_vit, "norm", (12, 4)),
    "timm-vit-registers": (lambda: small_vit(reg_tokens=12, global_pool="map"), "norm", (12, 4)),
    "timm-swin": (small_timm_swin, None, (16, 8)),
}
POOLS = {
    "FisherVector": lambda channels: nn.FisherVector(channels, 2),
    "SuperCoding": lambda channels: nn.SuperCoding(channels, 2),
    "CovariancePool": lambda channels: nn.CovariancePool(channels, 4),
    "RegionPool": nn.RegionPool(2),
    "SpatialPyramidPool": nn.SpatialPyramidPool(),
    "ObjectCentricPool": nn.ObjectCentricPool(),
}


def assert_trains(network, images):
    logits = network(images)
    logits.square().sum().backward()
    assert logits.shape == (len(images), 7)
    assert [name for name, p in network.named_parameters() if p.grad is None] == []


@pytest.mark.parametrize("name", MODELS)
def test_the_trunk_gives_the_last_map_and_all_of_it_trains(device, name):
    make, source, (channels, side) = MODELS[name]
    model, images = make().to(device), torch.randn(2, 3, 64, 64, device=device)
    state = copy.deepcopy(model.state_dict())
    network = nn.replace_pooling(model, POOLS["FisherVector"])
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(module.training for module in (*model.modules(), *network.modules()))
    assert_trains(network, images)

    maps = network.eval().trunk(images)
    assert maps.shape == (2, channels, side, side)
    seen = []
    if source:
        model.get_submodule(source).register_forward_hook(lambda *call: seen.append(call[2]))
    assert model.eval()(images).shape == (2, 7)
    for output in seen:
        assert_close(maps.flatten(2), output[:, -16:].mT if output.ndim == 3 else output.flatten(2))


@pytest.mark.parametrize("name", ["timm-resnet", "torchvision-vit"])
@pytest.mark.parametrize("pool", POOLS)
def test_takes_every_pooling_layer_and_survives_a_copy(device, name, pool):
    network = nn.replace_pooling(MODELS[name][0]().to(device), POOLS[pool])
    images = torch.randn(2, 3, 64, 64, device=device)
    clone = copy.deepcopy(network)
    assert_trains(clone, images)
    network.load_state_dict(clone.state_dict())
    assert_close(network.eval()(images), clone.eval()(images))


@pytest.mark.parametrize("name", ["timm-vit", "torchvision-vit"])
def test_compiles_whole_and_exports(name):
    torch.compiler.reset()
    network = nn.replace_pooling(MODELS[name][0](), POOLS["FisherVector"]).eval()
    images, more = torch.randn(2, 3, 64, 64), torch.randn(5, 3, 64, 64)
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="eager")
    program = torch.export.export(
        network, (images,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    assert_close([compiled(more), program.module()(more)], 2 * [network(more)])


def test_patch_tokens_follow_the_images_shape():
    network = nn.replace_pooling(small_vit(dynamic_img_size=True), nn.RegionPool(1), 0)
    assert network.trunk(torch.zeros(1, 3, 48, 112)).shape == (1, 12, 3, 7)
    assert network(torch.zeros(1, 3, 48, 112)).shape == (1, 12)


def test_frozen_layers_stay_frozen_and_stages_may_be_cut():
    model = MODELS["timm-resnet"][0]()
    model.bn1.eval()
    model.layer4 = torch.nn.Identity()
    network = nn.replace_pooling(model, nn.RegionPool(1))
    assert (network.training, model.bn1.training) == (True, False)
    assert network.trunk(torch.zeros(2, 3, 64, 64)).shape[2:] == (4, 4)
    assert_trains(network, torch.randn(2, 3, 64, 64))


def test_a_model_without_maps_is_refused():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 2))
    with pytest.raises(ValueError, match="must compute a map"):
        nn.replace_pooling(model, nn.RegionPool(1), example=torch.zeros(1, 3, 2, 2))


def test_a_model_that_keeps_only_its_class_token_is_refused():
    model = timm.create_model("pit_ti_224", depth=[1, 1, 1], base_dims=[4, 4, 4])
    with pytest.raises(ValueError, match="must end in a map or in patch tokens"):
        nn.replace_pooling(model, nn.RegionPool(1))
