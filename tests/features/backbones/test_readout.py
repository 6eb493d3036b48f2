"""Other people's heads and wrappers: class scores are never taken for features."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models
from torchvision.models.resnet import BasicBlock

from univfast.features import Backbone, Embedder, Preprocessing
from univfast.universal.last_layers import without_classifier

SMALL = Preprocessing(input_size=(3, 32, 32))
IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def read(network, layer=None):
    backbone = Backbone("net", network, SMALL, layer).for_inference(torch.float32)
    with backbone.frozen_on(IMAGES.device):
        return backbone(IMAGES)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def resnet(kind=models.ResNet):
    return kind(BasicBlock, [1, 1, 1, 1], num_classes=5).eval()


def without(network, head):
    """The network's output with that submodule cut off."""
    network = copy.deepcopy(network).eval()
    network.set_submodule(head, nn.Identity())
    return network(IMAGES)


class Cosine(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(5, width))

    def forward(self, x):
        return F.normalize(x) @ F.normalize(self.centres).T


class Around(nn.Module):
    def __init__(self, model, after):
        super().__init__()
        self.model, self.after = model, after

    def forward(self, x):
        return self.after(self.model(x))


NETWORKS = {
    "resnet": (resnet, "fc"),
    "mobilenet": (models.mobilenet_v3_small, "classifier.3"),
    "vit": (lambda: models.VisionTransformer(32, 8, 1, 2, 16, 32), "heads.head"),
    "timm resnet": (lambda: timm.create_model("test_resnet"), "fc"),
    "timm convnext": (lambda: timm.create_model("test_convnext"), "head.fc"),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_what_follows_the_classifier_changes_neither_features_nor_logits(name):
    build, head = NETWORKS[name]
    network = build().eval()
    features = without(network, head)
    linear = nn.Linear(features.shape[1], 5)
    for after in (nn.LogSoftmax(1), nn.Softmax(1), nn.Sigmoid(), nn.Dropout()):
        network.set_submodule(head, nn.Sequential(nn.Dropout(), linear, after))
        outputs = read(network)
        assert_close([outputs.pooled, outputs.logits], [features, linear(features)])
    network.set_submodule(head, nn.Identity())
    outputs = read(network)
    assert_close([outputs.pooled, outputs.logits], [features, None])


@pytest.mark.parametrize(
    "head",
    [
        Cosine(512),
        nn.Sequential(nn.Linear(512, 5), nn.BatchNorm1d(5)),
        nn.Sequential(nn.Linear(512, 5), nn.ReLU(inplace=True)),
        nn.utils.parametrizations.weight_norm(nn.Linear(512, 5)),
    ],
)
def test_any_one_layer_in_the_classifiers_place_is_the_classifier(head):
    network = resnet()
    network.fc = head
    assert_close(read(network).pooled, without(network, "fc"))


@pytest.mark.parametrize("ending", [[], [nn.LogSoftmax(1)]])
def test_a_head_with_a_hidden_layer_is_read_before_its_last(ending):
    network = resnet()
    hidden = nn.Sequential(nn.Dropout(), nn.Linear(512, 16), nn.ReLU()).eval()
    network.fc = nn.Sequential(*hidden, nn.Linear(16, 5), *ending)
    assert_close(read(network).pooled, hidden(without(network, "fc")))


def test_a_deep_head_that_lost_its_classifier_gives_its_hidden_layer():
    network = models.mobilenet_v3_small().eval()
    network.classifier = network.classifier[:-1]
    outputs = read(network)
    assert_close([outputs.pooled, outputs.logits], [network(IMAGES), None])


@pytest.mark.parametrize("name", ["test_convnext", "test_mambaout"])
def test_a_timm_head_that_was_replaced_whole(name):
    network = timm.create_model(name).eval()
    final = network.forward_features(IMAGES)
    places = (1, 2) if name == "test_mambaout" else (2, 3)
    network.head = nn.Identity()
    assert_close(read(network).pooled, final.mean(places))
    pooling = [nn.AdaptiveAvgPool2d(1), nn.Flatten()] if name == "test_convnext" else []
    network.head = nn.Sequential(*pooling, nn.Linear(network.num_features, 5))
    outputs = read(network)
    assert_close(outputs.pooled, final.mean(places))
    assert_close(outputs.logits, network(IMAGES) if pooling else None)


def test_a_timm_class_built_by_hand_or_given_a_head_later():
    by_hand = timm.models.VisionTransformer(32, 8, embed_dim=16, depth=1, num_heads=2).eval()
    assert_close(read(by_hand).pooled, without(by_hand, "head"))
    headless = timm.create_model("test_resnet", num_classes=0).eval()
    headless.fc = nn.Linear(headless.num_features, 5)
    assert_close(read(headless).logits, headless(IMAGES))


def test_subclasses_are_read_through_their_own_forward():
    class Plain(models.ResNet):
        pass

    class WithAuxiliary(models.ResNet):
        def forward(self, x):
            return super().forward(x), x.mean()

    class Embedding(models.ResNet):
        def forward(self, x):
            return F.normalize(super().forward(x))

    class Trunk(models.ResNet):
        def forward(self, x):
            return self.layer1(self.conv1(x)).amax(dim=(2, 3))

    class Inverting(timm.models.ResNet):
        def forward(self, x):
            return super().forward(-x)

    plain, auxiliary = resnet(Plain), resnet(WithAuxiliary)
    inverting = Inverting(timm.models.resnet.BasicBlock, (1, 1, 1, 1)).eval()
    assert_close(read(plain).pooled, without(plain, "fc"))
    assert_close(read(auxiliary).pooled, without(auxiliary, "fc")[0])
    assert_close(read(inverting).pooled, without(inverting, "fc"))
    for network in (resnet(Embedding), resnet(Trunk)):
        assert_close(read(network).pooled, network(IMAGES))


@pytest.mark.parametrize("build", [resnet, lambda: timm.create_model("test_resnet").eval()])
def test_wrappers_change_nothing(build):
    network = build()
    expected = vars(read(network))
    compiled_in_place = copy.deepcopy(network)
    compiled_in_place.compile(backend="eager")
    compiled_in_place(IMAGES)
    for wrapped in (
        nn.DataParallel(network),
        torch.compile(nn.DataParallel(network), backend="eager"),
        compiled_in_place,
        Around(torch.compile(network, backend="eager"), nn.Identity()),
        Around(network, lambda x: x.softmax(1)),
        nn.Sequential(nn.Identity(), network),
    ):
        assert_close(vars(read(wrapped)), expected)
    for layer in ("layer2", "module.layer2"):
        assert_close(read(nn.DataParallel(network), layer).map, read(network, "layer2").map)
    assert Backbone("net", nn.DataParallel(network)).preprocessing == (
        Backbone("net", network).preprocessing
    )


@pytest.mark.filterwarnings("ignore")  # torch is retiring this way to quantize.
def test_a_traced_or_quantized_classifier_is_still_one():
    network = resnet()
    quantized = torch.ao.quantization.quantize_dynamic(network, {nn.Linear})
    for changed in (torch.fx.symbolic_trace(network), quantized):
        assert_close(read(changed).pooled, without(network, "fc"))


def test_an_own_module_is_its_output_unless_that_is_probabilities():
    trunk = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten())
    network = nn.Sequential(trunk, nn.Linear(64, 5))
    assert_close(read(network).pooled, network(IMAGES))
    assert_close(read(Around(network, lambda x: F.log_softmax(x / 2, 1))).pooled, trunk(IMAGES))
    projected = Around(resnet(), nn.Linear(5, 3))
    assert_close(read(projected).pooled, projected(IMAGES))


@pytest.mark.parametrize("after", [lambda x: (x, -x), lambda x: {"a": x, "b": -x}, lambda x: x[:1]])
def test_an_unclear_output_asks_for_a_layer_that_works(after):
    network = Around(nn.Sequential(nn.Conv2d(3, 4, 8, 8)), after)
    with pytest.raises(ValueError, match=r"^net must return [^\n]*choose a layer, such as '(.*)'$"):
        read(network)
    assert_close(read(network, "model").map, network.model(IMAGES))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_any_failure_is_one_line():
    with pytest.raises(ValueError, match=r"^net fails on images of \[3, 32, 32\]: [^\n]*160"):
        read(timm.create_model("test_vit", dynamic_img_size=False))
    with pytest.raises(ValueError, match="TorchScript hides"):
        read(torch.jit.trace(resnet(), IMAGES))


@pytest.mark.parametrize("after", [nn.Identity(), nn.LogSoftmax(1)])
def test_recipes_train_the_same_features(after):
    network = Around(resnet(), after)
    embedder = without_classifier(Embedder.of(Backbone("net", network, SMALL))).eval()
    features = embedder(IMAGES)
    assert_close(features, without(network.model, "fc"))
    assert features.requires_grad
