"""Models at another input size than their own."""

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torchvision.models import VisionTransformer

from univfast.evaluation.plan.models import as_backbone, name_models, weights_digest
from univfast.features import Backbone, Preprocessing, load_backbone
from univfast.features.backbones.names import ModelName


@pytest.fixture
def vit_file(tmp_path):
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "vit.safetensors")
    return tmp_path / "vit.safetensors"


def outputs(backbone):
    with backbone.frozen_on(torch.device("cpu")):
        return backbone(backbone.test_pattern())


@pytest.mark.parametrize("size", [64, 192])
def test_a_timm_vit_is_what_timm_loads_at_that_size(vit_file, size):
    backbone = load_backbone(f"timm/test_vit@{size}px={vit_file}")
    theirs = timm.create_model(
        "test_vit", pretrained=True, img_size=size, pretrained_cfg_overlay={"file": str(vit_file)}
    )
    found = outputs(backbone)
    torch.testing.assert_close(found.logits, theirs.eval()(backbone.test_pattern()))
    assert found.map.shape[2:] == (size // 16, size // 16)


def test_resampling_leaves_the_digest_of_the_weights(vit_file):
    own, resized = (load_backbone(f"timm/test_vit{s}={vit_file}") for s in ("", "@64px"))
    assert weights_digest(own) == weights_digest(resized)


def test_a_torchvision_vit_is_resampled_in_a_copy():
    network = VisionTransformer(32, 8, num_layers=1, num_heads=2, hidden_dim=8, mlp_dim=8)
    given = Backbone("vit", network, Preprocessing(input_size=(3, 32, 32)))
    assert outputs(as_backbone("vit", given, 48)).map.shape == (1, 8, 6, 6)
    assert (network.image_size, network.encoder.pos_embedding.shape[1]) == (32, 17)


def test_size_and_crop_go_with_a_layer_and_with_descriptors():
    backbone = load_backbone("timm/test_resnet@64px@layer2@80%", pretrained=False)
    assert (backbone.layer, backbone.preprocessing.uncropped_size) == ("layer2", (80, 80))
    assert load_backbone("hog@64px").preprocessing.input_size == (3, 64, 64)


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("timm/test_vit@8px", "8"),
        ("timm/test_vit@0px", "at least 1px"),
        ("timm/test_vit@120%", "at most 100%"),
        ("timm/test_vit@64px@96px", "more than one size"),
    ],
)
def test_an_impossible_size_names_the_model(name, problem):
    with pytest.raises(ValueError, match=f"{name}.*{problem}"):
        load_backbone(name, pretrained=False)


@settings(derandomize=True, max_examples=40)
@given(
    st.sampled_from(["timm/a.b{}", "timm/a@c.0{}=/d@1px/e.pth#f", "/g/h.safetensors{}", "hog{}"]),
    st.none() | st.integers(1, 2000),
    st.none() | st.sampled_from([50, 87.5, 100]),
)
def test_names_keep_their_options(pattern, size, crop):
    name = pattern.format((f"@{size}px" if size else "") + (f"@{crop}%" if crop else ""))
    parsed = ModelName.parse(name)
    assert (str(parsed), parsed.size, parsed.crop) == (name, size, crop)
    assert name_models(f"{name}+sift@64px")[0][1] == [name, "sift@64px"]
