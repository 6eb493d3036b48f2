"""Maps have their cells in place, however a network lays them out."""

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from univfast.features import Backbone, Preprocessing


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def read(network, images, layer=None):
    backbone = Backbone("net", network, Preprocessing(input_size=tuple(images.shape[1:])), layer)
    with backbone.frozen_on(images.device):
        return backbone(images)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


class Arranged(nn.Module):
    """Its cells are 4 x 4 patches under a matrix. They leave `block` as `arrange` lays them out."""

    def __init__(self, channels, arrange):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(channels, 3, 4, 4))
        self.block, self.arrange = nn.Identity(), arrange

    def cells(self, images):
        return F.conv2d(images, self.weight, stride=4)

    def forward(self, images):
        return self.block(self.arrange(self.cells(images)))


def tokens(cells, before=0, after=0):
    return F.pad(cells.flatten(2).mT, (0, 0, before, after), value=1.0)


sides = st.integers(2, 9)


@given(sides, sides, st.integers(2, 9) | st.none(), st.booleans())
def test_channels_first_or_last_whatever_their_number(height, width, channels, last):
    network = Arranged(channels or width, lambda x: x.permute(0, 2, 3, 1) if last else x)
    images = torch.randn(2, 3, 4 * height, 4 * width)
    for layer in (None, "block"):
        outputs, cells = read(network, images, layer), network.cells(images)
        assert_close([outputs.map, outputs.pooled], [cells, cells.mean(dim=(2, 3))])


@given(sides, sides, st.integers(0, 12), st.integers(0, 5))
def test_any_number_of_tokens_before_and_after_the_patches(height, width, before, after):
    network = Arranged(6, lambda x: tokens(x, before, after))
    images = torch.randn(2, 3, 4 * height, 4 * width)
    for layer in (None, "block"):
        assert_close(read(network, images, layer).map, network.cells(images))


def test_a_flattened_map_keeps_its_channels_first():
    network, images = (
        nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.Flatten(2)),
        torch.randn(2, 3, 24, 24),
    )
    cells = network[0](images)
    for layer in (None, "1"):
        outputs = read(network, images, layer)
        assert_close([outputs.map, outputs.pooled], [cells, cells.mean(dim=(2, 3))])


def test_tokens_in_an_unknown_order_or_of_no_place_make_no_map():
    images = torch.randn(2, 3, 32, 32)
    by_column = Arranged(6, lambda x: tokens(x.mT))
    outputs = read(by_column, images, "block")
    assert_close([outputs.map, outputs.pooled], [None, by_column.cells(images).mean(dim=(2, 3))])
    assert read(by_column, images).map is None
    assert read(Arranged(6, lambda x: torch.ones_like(tokens(x))), images).map is None


def test_a_stem_of_stride_16_is_not_the_map():
    def stage(*strides):
        return nn.Sequential(*(nn.Conv2d(4, 4, 3, stride, 1) for stride in strides))

    stem, images = nn.Conv2d(3, 4, 16, 16), torch.randn(2, 3, 128, 128)
    stages = nn.Sequential(stage(1, 1, 1), stage(2, 1))
    assert_close(read(nn.Sequential(stem, stages), images).map, stages[0](stem(images)))
    stages = nn.Sequential(stage(1), stage(2, 1, 1), stage(2, 1))
    assert_close(read(nn.Sequential(stem, stages), images).map, stages[:2](stem(images)))


SWIN = ("swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": (2, 2, 2, 2)})
HIERA = ("hiera_tiny_224", {"embed_dim": 8})


@pytest.mark.parametrize(
    ("name", "options", "size", "layer", "stage"),
    [
        (*SWIN, (96, 96), "layers.1", 1),
        (*SWIN, (48, 48), "layers.0", 0),  # As many channels as the side.
        (*SWIN, (64, 128), "layers.2", 2),
        (*HIERA, (96, 96), "blocks.0", 0),
        (*HIERA, (96, 96), "blocks.9", 2),
        (*HIERA, (96, 96), None, 3),
        ("test_vit", {"reg_tokens": 4}, (32, 32), "blocks.3", 3),  # 2 x 2 + 5 is 3 x 3.
        ("test_vit", {"patch_size": 14}, (224, 308), "blocks.3", 3),
        ("efficientvim_m1", {}, (96, 96), "stages.1", 1),
        ("pit_ti_224", {}, (96, 96), "transformers.1", 1),
        ("mvitv2_small_cls", {}, (64, 64), "stages.2", 2),
        ("tnt_s_patch16_224", {"depth": 2}, (64, 64), "blocks.1", 1),
        ("volo_d1_224", {}, (64, 64), "norm", None),
    ],
)
def test_a_chosen_layer_is_laid_out_as_timm_does_it(name, options, size, layer, stage):
    sized = {"img_size": size} if timm.get_pretrained_cfg(name).fixed_input_size else {}
    network = timm.create_model(name, **sized, **options).eval()
    images = torch.randn(2, 3, *size)
    if stage is None:
        expected = network.forward_features(images)[:, 1:].mT.unflatten(2, (4, 4))
        assert_close(read(network, images).map, expected)
    else:
        (expected,) = network.forward_intermediates(
            images, indices=[stage], intermediates_only=True
        )
    outputs = read(network, images, layer)
    assert_close(outputs.map, expected)
    if layer:
        assert_close(outputs.pooled, expected.mean(dim=(2, 3)))


@pytest.mark.parametrize(
    ("name", "options", "layer"),
    [
        (*SWIN, "layers.0.blocks.0.attn"),
        ("nest_tiny", {}, "levels.0.transformer_encoder"),
    ],
)
def test_a_layer_that_works_on_windows_asks_for_another(name, options, layer):
    network = timm.create_model(name, **options)
    with pytest.raises(ValueError, match=rf"^net at '{layer}' must [^\n]*choose another layer"):
        read(network, torch.randn(1, 3, 224, 224), layer)


def test_pooled_layers_keep_their_channels():
    images = torch.randn(2, 3, 32, 32)
    swin = timm.create_model(SWIN[0], img_size=32, **SWIN[1]).eval()
    assert_close(read(swin, images, "norm").pooled, swin.forward_features(images).flatten(1))
    stripes = nn.Sequential(nn.Conv2d(3, 5, 4, 4), nn.AdaptiveAvgPool2d((4, 1)))
    assert_close(read(stripes, images).pooled, stripes(images).mean(dim=(2, 3)))
