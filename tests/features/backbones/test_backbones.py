from dataclasses import asdict

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor

from univfast.common.threads import torch_threads
from univfast.features import Backbone, Preprocessing, load_backbone
from univfast.features.backbones.architectures import torchvision_preprocessing
from univfast.features.backbones.cost import count_multiply_adds
from univfast.features.backbones.names import check_model_name

CPU = torch.device("cpu")
SMALL = Preprocessing(input_size=(3, 64, 64))


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.randn(2, 3, 64, 64)


@pytest.fixture
def photo(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(90, 140, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def run(network, images):
    backbone = Backbone("net", network, Preprocessing(input_size=tuple(images.shape[1:])))
    with backbone.frozen_on(CPU):
        return backbone(images.contiguous(memory_format=torch.channels_last))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "stage"),
    [
        ("test_resnet", {}, 3),
        ("test_convnext", {}, 2),
        ("test_efficientnet", {}, 3),
        ("swin_tiny_patch4_window7_224", {"img_size": 64, "embed_dim": 12}, 2),
        ("test_vit", {"img_size": 64}, -1),
        ("test_vit", {"img_size": (32, 64), "reg_tokens": 4}, -1),
    ],
)
def test_timm_outputs_match_timms_own(images, name, options, stage):
    network = timm.create_model(name, **options).eval()
    if "reg_tokens" in options:
        images = images[:, :, :32]
    outputs = run(network, images)
    final, (expected_map,) = network.forward_intermediates(images, [stage], norm=stage == -1)
    assert expected_map.shape[3] == 64 // 16
    assert_close(outputs.map, expected_map)
    assert_close(outputs.pooled, network.forward_head(final, pre_logits=True))
    assert_close(outputs.logits, network(images))


def test_torchvision_cnn_outputs_match_its_named_nodes(images):
    network = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1, 1, 1, 1]).eval()
    expected = create_feature_extractor(network, ["layer3", "flatten", "fc"])(images)
    outputs = run(network, images)
    assert_close([outputs.map, outputs.pooled, outputs.logits], list(expected.values()))


def test_torchvision_vit_gives_its_class_token_and_patch_tokens(images):
    network = torchvision.models.VisionTransformer(64, 8, 2, 2, 16, 32).eval()
    tokens = create_feature_extractor(network, ["encoder.ln"])(images)["encoder.ln"]
    outputs = run(network, images)
    assert_close(outputs.pooled, tokens[:, 0])
    assert_close(outputs.map.flatten(2).mT, tokens[:, 1:])


def test_a_network_without_its_head_has_no_logits(images):
    headless = torchvision.models.shufflenet_v2_x0_5()
    headless.fc = nn.Identity()
    for network in (headless, timm.create_model("test_resnet", num_classes=0)):
        outputs = run(network, images)
        assert outputs.logits is None
        assert_close(outputs.pooled, network.eval()(images))


def test_any_module_that_returns_a_map_is_pooled_in_its_own_precision(images):
    network = nn.Conv2d(3, 5, 16, stride=16).double()
    outputs = run(network, images)
    assert_close(outputs.map, network(images.double()).float())
    assert_close(outputs.pooled, outputs.map.mean(dim=(2, 3)))


def test_any_module_may_view_its_input_and_need_have_no_map(images):
    class Pixels(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1)

    outputs = run(Pixels(), images)
    assert outputs.map is None
    assert_close(outputs.pooled, images.flatten(1))


def test_the_callers_module_is_left_as_it_was(images):
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout().eval())
    run(network, images)
    assert [layer.training for layer in network] == [True, True, False]
    assert network[1].num_batches_tracked == 0
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in network.modules())


@pytest.mark.parametrize(
    ("network", "message"),
    [(nn.Conv2d(1, 1, 1), "net fails on images of"), (nn.Flatten(0), "net must return a tensor")],
)
def test_an_unusable_module_is_refused(network, message):
    with pytest.raises(ValueError, match=message):
        Backbone("net", network, SMALL)


@pytest.mark.parametrize("tag", ["test_resnet", "test_vit", "resnet10t.c3_in1k"])
@pytest.mark.parametrize("overlay", [{}, {"crop_mode": "squash"}, {"crop_mode": "border"}])
def test_timm_models_get_their_own_preprocessing(photo, tag, overlay):
    network = timm.create_model(tag, pretrained_cfg_overlay=overlay)
    config = timm.data.resolve_model_data_config(network)
    backbone = Backbone(tag, network)
    (batch,) = backbone.preprocessing.batches([photo], 1, CPU)
    assert_close(batch[0], timm.data.create_transform(**config)(Image.open(photo)))
    assert asdict(backbone.preprocessing) == config


def test_all_torchvision_weights_get_their_own_preprocessing(photo):
    by_preset = {
        repr(weights.transforms()): weights
        for name in torchvision.models.list_models(torchvision.models)
        for weights in torchvision.models.get_model_weights(name)
    }
    assert len(by_preset) > 10
    for weights in by_preset.values():
        (batch,) = torchvision_preprocessing(weights).batches([photo], 1, CPU)
        assert_close(batch[0], weights.transforms()(Image.open(photo)))


def test_a_torchvision_name_loads_the_cached_weights(local_torchvision_model, photo):
    backbone = load_backbone(local_torchvision_model)
    with backbone.frozen_on(CPU):
        (outputs,) = backbone.stream([photo], 1, CPU)
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    network = torchvision.models.squeezenet1_1(weights=weights).eval()
    image = weights.transforms()(Image.open(photo))[None]
    assert_close(outputs.logits, network(image))
    assert_close(outputs.pooled, network.features(image).mean(dim=(2, 3)))


def test_a_damaged_checkpoint_names_its_model(local_torchvision_model, tmp_path):
    next(tmp_path.rglob("*.pth")).write_bytes(b"")
    with pytest.raises(OSError, match="cannot load the weights of torchvision/squeezenet1_1"):
        load_backbone(local_torchvision_model)


@pytest.mark.parametrize(
    ("wrong", "guess"),
    [
        ("resnet18", "timm/resnet18"),
        ("timm/resnet18.a1_in1", "timm/resnet18.a1_in1k"),
        ("torchvision/resnet50.IMAGENET1K_V9", "torchvision/resnet50.IMAGENET1K_V2"),
    ],
)
def test_a_wrong_name_gets_a_suggestion_that_is_right(wrong, guess):
    with pytest.raises(ValueError, match=f"unknown model '{wrong}'.*did you mean.*{guess}"):
        check_model_name(wrong)
    check_model_name(guess)


def outputs_of(backbone, images, **options):
    with backbone.frozen_on(CPU):
        return backbone(images, **options)


@pytest.mark.parametrize("layer", ["layer2", "layer3.0.conv1", "avgpool"])
def test_a_chosen_layer_is_the_representation(images, layer):
    network = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1]).eval()
    expected = create_feature_extractor(network, [layer])(images)[layer]
    outputs = outputs_of(
        Backbone("net", network, SMALL, layer).for_inference(torch.float32), images
    )
    assert_close(outputs.pooled, expected.mean(dim=(2, 3)))
    assert_close(outputs.map, None if layer == "avgpool" else expected)


def test_a_chosen_block_of_a_transformer_gives_its_patch_tokens(images):
    network = timm.create_model("test_vit", img_size=64).eval()
    (expected,) = network.forward_intermediates(images, [2], intermediates_only=True)
    assert_close(outputs_of(Backbone("vit", network, SMALL, "blocks.2"), images).map, expected)
    with pytest.raises(ValueError, match=r"vit has no layer 'block\.2'; it has blocks\.2"):
        Backbone("vit", network, SMALL, "block.2")


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext"])
def test_the_tuned_copy_has_no_batch_norm_and_the_same_outputs(images, name):
    network = timm.create_model(name)
    for norm in filter(lambda module: isinstance(module, nn.BatchNorm2d), network.modules()):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(tensor, 0.5, 1)
    backbone = Backbone(name, network, SMALL)
    expected = outputs_of(backbone, images)
    exact, reduced = map(backbone.for_inference, (torch.float32, torch.bfloat16))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in exact.network.modules())
    assert_close(vars(outputs_of(exact, images)), vars(expected))
    error = (outputs_of(reduced, images).pooled - expected.pooled).norm() / expected.pooled.norm()
    assert 1e-4 < error < 0.03
    assert torch.equal(outputs_of(backbone, images).pooled, expected.pooled)


def test_nothing_is_folded_where_that_would_change_the_outputs(images):
    class Shortcut(nn.Sequential):
        def forward(self, x):
            convolved = self[0](x)
            return self[1](convolved) + convolved

    network = timm.create_model("test_resnet")
    network.maxpool = Shortcut(nn.LazyConv2d(network.bn1.num_features, 1), nn.LazyBatchNorm2d())
    network(images)
    backbone = Backbone("net", network, SMALL)
    tuned = backbone.for_inference(torch.float32)
    assert_close(outputs_of(tuned, images).pooled, outputs_of(backbone, images).pooled)


def test_regions_are_the_whole_image_then_its_corners_and_centre(images):
    network = timm.create_model("test_resnet").eval()
    logits = outputs_of(Backbone("net", network, SMALL), images, regions=True).region_logits
    corner = nn.functional.interpolate(images[:, :, :43, -43:], 64, mode="bilinear")
    assert logits.shape == (2, 6, 1000)
    assert_close([logits[:, 0], logits[:, 2]], [network(images), network(corner)])


@pytest.mark.parametrize("classes", [5, None])
@pytest.mark.parametrize("name", ["timm/test_resnet", "torchvision/shufflenet_v2_x0_5"])
def test_a_training_checkpoint_loads_with_any_classifier_or_none(tmp_path, images, name, classes):
    library, _, architecture = name.partition("/")
    build = timm.create_model if library == "timm" else torchvision.models.get_model
    network = build(architecture, num_classes=5).eval()
    if classes is None:
        network.fc = nn.Identity()
    state = {f"module.{key}": value for key, value in network.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "last.pth")
    outputs = outputs_of(load_backbone(f"{name}={tmp_path / 'last.pth'}"), images)
    assert_close(outputs.logits if classes else outputs.pooled, network(images))


@pytest.mark.parametrize(
    ("content", "message"),
    [({"encoder.w": torch.ones(1)}, r"lacks \d+ .*encoder\.w"), (nn.Flatten(), "[Ww]eights.only")],
    ids=["other names", "pickled module"],
)
def test_a_checkpoint_that_is_not_the_models_weights_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "other.pth")
    with pytest.raises(OSError, match=message):
        load_backbone(f"timm/test_resnet={tmp_path / 'other.pth'}")


@pytest.mark.parametrize(
    ("name", "billions"),
    [("resnet18", 1.81), ("deit_tiny_patch16_224", 1.3), ("cait_xxs24_224", 2.5)],
)
def test_multiply_adds_are_the_published_ones(name, billions):
    backbone = Backbone(name, timm.create_model(name))
    assert count_multiply_adds(backbone) / 1e9 == pytest.approx(billions, abs=0.05)
    assert all(parameter.requires_grad for parameter in backbone.network.parameters())


def test_batches_that_run_side_by_side_come_in_order_with_their_own_maps(tmp_path):
    files = [tmp_path / f"{index}.png" for index in range(48)]
    for seed, file in enumerate(files):
        pixels = np.random.default_rng(seed).integers(256, size=(20, 24, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file)
    backbone = Backbone("net", timm.create_model("test_resnet"), SMALL)
    tuned = backbone.for_inference(torch.float32)
    with torch_threads(3), backbone.frozen_on(CPU), tuned.frozen_on(CPU):
        together = list(tuned.stream(files, 5, CPU))
        with pytest.raises(ValueError, match=r"gone\.png"):
            list(tuned.stream([*files, tmp_path / "gone.png", *files], 5, CPU))
        assert torch.get_num_threads() == 3
        torch.set_num_threads(1)
        assert_close([*map(vars, together)], [*map(vars, backbone.stream(files, 5, CPU))])
