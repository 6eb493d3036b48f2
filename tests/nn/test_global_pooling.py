"""replace_pooling, on small networks of each family with random weights."""

import copy
import io

import pytest
import timm
import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torchvision import models

from univfast import nn
from univfast.features.backbones import storage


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


def digit_network():
    layers = []
    for inputs, outputs in (1, 16), (16, 64):
        layers += [
            torch.nn.Conv2d(inputs, outputs, 3),
            torch.nn.BatchNorm2d(outputs),
            torch.nn.ReLU(),
        ]
    head = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(64, 10)
    return torch.nn.Sequential(*layers, *head)


def final_loss(network, make_optimizer, images, labels):
    optimizer, losses = make_optimizer(network.parameters()), []
    for batch, truth in zip(images.split(32), labels.split(32), strict=True):
        losses.append(cross_entropy(network(batch), truth))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return sum(losses[-10:]).item() / 10


@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda parameters: torch.optim.SGD(parameters, 0.01, 0.9),
        lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9),
        lambda parameters: torch.optim.AdamW(parameters, 1e-3),
    ],
    ids=["slow SGD", "fast SGD", "AdamW"],
)
def test_a_fisher_head_trains_as_fast_as_the_average(make_optimizer, fitted):
    digits = load_digits()
    order = torch.randperm(len(digits.target))[:1280]
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    data = make_optimizer, images, torch.tensor(digits.target)[order]
    model = digit_network()
    pool = nn.FisherVector(64, 8)
    network = nn.replace_pooling(copy.deepcopy(model[:6]), pool, 10, images[:1])
    if fitted:
        pool.fit(network.trunk(images[:64]))
    assert final_loss(network, *data) < final_loss(model, *data)


def test_features_that_a_relu_silences_give_no_huge_gradients():
    maps = (torch.randn(16, 128, 3, 3) + 2 * torch.randn(16, 128, 1, 1) - 2).relu()
    pool = nn.FisherVector(128, 16).fit(maps)
    head = nn.replace_pooling(torch.nn.Sequential(torch.nn.Conv2d(128, 128, 1)), pool, 5, maps)[-1]
    plain, shrunk = (
        torch.autograd.grad(cross_entropy(layer(pool(maps)), torch.arange(16) % 5), pool.means)[
            0
        ].norm()
        for layer in (torch.nn.Linear(pool.out_features, 5), head)
    )
    assert plain < 1000
    assert shrunk < 10


@pytest.mark.parametrize("pool", POOLS)
def test_the_state_of_a_plain_linear_head_answers_as_it_did(pool):
    network = nn.replace_pooling(MODELS["timm-resnet"][0](), POOLS[pool]).eval()
    scaled = pool not in ("RegionPool", "SpatialPyramidPool")
    assert type(network.classifier) is (nn.CodeClassifier if scaled else torch.nn.Linear)
    plain, images = copy.deepcopy(network), torch.randn(2, 3, 64, 64)
    plain.classifier = torch.nn.Linear(network.classifier.in_features, 7)
    network.load_state_dict(plain.state_dict())
    assert_close(network(images), plain(images))


def test_a_code_classifier_is_stored_with_its_scale(tmp_path):
    head, codes = nn.CodeClassifier(6, 3, 8.0, 0.1), torch.randn(4, 6)
    storage.save(head, tmp_path / "head.safetensors")
    shrunk = torch.nn.functional.softshrink(codes, 0.1)
    expected = 8 * shrunk @ head.weight.T + head.bias
    assert_close(storage.load(tmp_path / "head.safetensors")(codes), expected)


def test_a_model_without_maps_is_refused():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 2))
    with pytest.raises(ValueError, match="must compute a map"):
        nn.replace_pooling(model, nn.RegionPool(1), example=torch.zeros(1, 3, 2, 2))


def test_a_model_that_keeps_only_its_class_token_is_refused():
    model = timm.create_model("pit_ti_224", depth=[1, 1, 1], base_dims=[4, 4, 4])
    with pytest.raises(ValueError, match="must end in a map or in patch tokens"):
        nn.replace_pooling(model, nn.RegionPool(1))


def pickled(network):
    file = io.BytesIO()
    torch.save(network, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def stochastic_network():
    """Its batch norms read their own modes, whereas a trace fixes that of its dropout function."""
    return models.DenseNet(4, (1, 1), 8, drop_rate=0.5, num_classes=7)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("training", [False, True])
def test_a_copy_of_a_traced_network_keeps_its_mode_and_can_change_it(duplicate, training):
    images = torch.randn(2, 3, 32, 32)
    network = nn.replace_pooling(stochastic_network(), nn.RegionPool(1), example=images)
    network.train(training).trunk.network.features.norm0.eval()  # frozen
    clone = duplicate(network)
    assert [m.training for m in clone.modules()] == [m.training for m in network.modules()]
    assert next(iter(clone.state_dict())) == "trunk.network.features.conv0.weight"
    for mode in training, not training:
        outputs = []
        for own in network, clone:
            torch.manual_seed(0)
            own = own if mode == training else own.train(mode)
            outputs.append((own(images), own(images)))
        assert_close(*outputs)
        assert torch.equal(*outputs[1]) != mode
    assert_close(clone.double().eval()(images.double()).float(), clone.float()(images))
