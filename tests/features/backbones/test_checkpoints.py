import argparse
import enum
import re
from collections import OrderedDict, defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from torchvision import models

from univfast.features.backbones.architectures import torchvision_preprocessing
from univfast.features.backbones.names import ModelName, load_backbone

RESNET, SHUFFLENET = "timm/test_resnet", "torchvision/shufflenet_v2_x0_5"


class AttributeDict(dict):
    """As Lightning keeps its hyper-parameters."""


class Stage(enum.Enum):
    FIT = 1


def trained(name, seed=0, **options):
    """A network in which no tensor has the value that a new one would have."""
    library, _, model = name.partition("/")
    torch.manual_seed(seed)
    network = (timm.create_model if library == "timm" else models.get_model)(model, **options)
    for tensor in network.state_dict().values():
        tensor += 0.01 * torch.rand(tensor.shape) if tensor.is_floating_point() else 1
    return network.eval()


def under(prefix, network):
    return {prefix + name: tensor for name, tensor in network.state_dict().items()}


def outputs_of(backbone):
    torch.manual_seed(0)
    images = torch.randn(1, *backbone.preprocessing.input_size)
    with backbone.frozen_on(torch.device("cpu")):
        return images, backbone(images)


def assert_computes(backbone, network, has_logits=True):
    images, outputs = outputs_of(backbone)
    assert (outputs.logits is not None) == has_logits
    actual = outputs.logits if has_logits else outputs.pooled
    torch.testing.assert_close(actual, network.eval()(images).flatten(1), atol=1e-5, rtol=1e-4)


def assert_same_state(backbone, network):
    assert list(backbone.network.state_dict()) == list(network.state_dict())
    torch.testing.assert_close(backbone.network.state_dict(), network.state_dict(), atol=0, rtol=0)


@pytest.fixture
def load(tmp_path):
    def load(name, content, key="", **options):
        torch.save(content, tmp_path / "last.pth", **options)
        return load_backbone(f"{name}={tmp_path / 'last.pth'}{key}")

    return load


@pytest.fixture(scope="module")
def right():
    return trained(RESNET, num_classes=5)


@pytest.fixture(scope="module")
def wrong():
    return trained(RESNET, seed=1, num_classes=5)


LAYOUTS = {
    "bare": lambda a, b: a.state_dict(),
    "compiled and parallel": lambda a, b: {"model": under("_orig_mod.module.", a)},
    "a stage in parallel": lambda a, b: {
        name.replace("layer1.", "layer1.module."): t for name, t in a.state_dict().items()
    },
    "tutorial": lambda a, b: {
        "model_state_dict": a.state_dict(),
        "optimizer_state_dict": torch.optim.Adam(a.parameters()).state_dict(),
        "loss": torch.tensor(0.1),
    },
    "lightning": lambda a, b: {
        "state_dict": under("ema.", b) | under("model.", a) | {"loss.weight": torch.ones(5)},
        "hyper_parameters": AttributeDict(
            root=Path("data"), stage=Stage.FIT, loss=nn.MSELoss(), make=partial(max, 1)
        ),
        "callbacks": defaultdict(list, best=[range(3)]),
    },
    "timm": lambda a, b: {
        "state_dict_ema": b.state_dict(),
        "state_dict": a.state_dict(),
        "arch": "test_resnet",
        "args": argparse.Namespace(lr=0.1),
        "metric": np.float64(0.9),
        "confusion": np.eye(3),
    },
    "torchvision": lambda a, b: {
        "model_ema": under("module.", b) | {"n_averaged": torch.tensor(3)},
        "model": a.state_dict(),
    },
    "moco": lambda a, b: {
        "state_dict": under("module.encoder_k.", b)
        | under("module.encoder_q.", a)
        | {"module.queue": torch.ones(8, 9)}
    },
    "dino": lambda a, b: {
        "student": under("module.backbone.", b),
        "teacher": under("backbone.", a) | {"head.mlp.0.weight": torch.ones(4, 4)},
    },
    "any key": lambda a, b: {"teacher": a.state_dict()},
    "one network twice": lambda a, b: under("net.", a) | under("alias.", a),
    "a tuple": lambda a, b: (a.state_dict(), 3),
    "a subclass of dict": lambda a, b: AttributeDict(net=a.state_dict()),
    "profiled": lambda a, b: a.state_dict() | {"conv1.total_ops": torch.zeros(1)},
}


@pytest.mark.filterwarnings("error:ignoring")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_loads_as_its_trainer_saved_it(load, right, wrong, layout):
    assert_same_state(load(RESNET, LAYOUTS[layout](right, wrong)), right)


def test_torchs_old_format_loads(load, right, wrong):
    content = LAYOUTS["timm"](right, wrong)
    assert_same_state(load(RESNET, content, _use_new_zipfile_serialization=False), right)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    keys=st.lists(st.sampled_from(["net", "module", "model", "layer1", "0", "fc"]), max_size=3),
    prefix=st.lists(st.sampled_from(["backbone", "module", "_orig_mod", "conv1", "1"]), max_size=3),
)
def test_one_set_of_weights_is_found_wherever_it_is(load, right, keys, prefix):
    content = under("".join(f"{part}." for part in prefix), right)
    for key in keys:
        content = {"epoch": 1, key: content}
    assert_same_state(load(RESNET, content), right)


def test_half_precision_without_counters_loads_from_safetensors(tmp_path, right):
    halves = {n: t.half() for n, t in under("model.", right).items() if t.is_floating_point()}
    save_file(halves, tmp_path / "run#2.safetensors")
    loaded = under("model.", load_backbone(f"{RESNET}={tmp_path / 'run#2.safetensors'}").network)
    assert all(torch.equal(loaded[name], half.float()) for name, half in halves.items())


def test_sets_of_equal_standing_are_listed_and_one_can_be_named(load, right, wrong):
    content = {"student": right.state_dict(), "teacher": wrong.state_dict()}
    with pytest.raises(OSError, match=r"several sets .* #student or #teacher"):
        load(RESNET, content)
    assert_same_state(load(RESNET, content, "#student"), right)
    assert_same_state(load(RESNET, LAYOUTS["timm"](wrong, right), "#state_dict_ema"), right)
    assert_same_state(load(RESNET, LAYOUTS["moco"](wrong, right), "#encoder_k"), right)
    with pytest.raises(OSError, match=r"under 'pupil'.* #student or #teacher"):
        load(RESNET, content, "#pupil")


def test_the_key_is_part_of_the_models_name(tmp_path):
    name = f"{RESNET}@layer1={tmp_path / 'last.pth'}#teacher"
    assert ModelName.parse(name).checkpoint == tmp_path / "last.pth"
    assert str(ModelName.parse(name)) == name


def test_only_the_set_that_fits_is_a_candidate(load, right):
    deeper = trained(RESNET, layers=[1, 1, 2, 1])
    content = {"teacher": deeper.state_dict(), "student": right.state_dict()}
    assert_same_state(load(RESNET, content), right)


def test_a_set_that_fits_does_not_replace_one_with_as_good_a_claim(load, right):
    deeper = trained(RESNET, layers=[1, 1, 2, 1])
    for other in ("loss.net", "teacher", "second"):
        content = {"state_dict": under("encoder.", deeper) | under(f"{other}.", right)}
        with pytest.raises(OSError, match=rf"'state_dict.encoder', .*no use.*#state_dict.{other}"):
            load(RESNET, content)
        assert_same_state(load(RESNET, content, f"#{other}"), right)
    assert_same_state(load(RESNET, under("encoder.", right) | under("loss.net.", deeper)), right)


@pytest.mark.parametrize("other", ["state_dict_ema", "pretrained"])
def test_no_other_set_stands_in_for_a_partial_one(load, right, wrong, other):
    part = {name: t for name, t in wrong.state_dict().items() if "layer4" in name}
    content = {"state_dict": part, other: right.state_dict()}
    with pytest.raises(OSError, match=rf"under 'state_dict', the file lacks .*#{other}"):
        load(RESNET, content)
    assert_same_state(load(RESNET, content, f"#{other}"), right)


def test_a_loss_network_does_not_stand_in_for_another_architecture(load, right):
    content = under("encoder.", trained("timm/test_vit")) | under("perceptual.", right)
    with pytest.raises(OSError, match=r"such as 'encoder\..*#perceptual"):
        load(RESNET, content)
    assert_same_state(load(RESNET, content, "#perceptual"), right)
    assert_same_state(load(RESNET, {"model_ema": right.state_dict()}), right)


@pytest.mark.filterwarnings("error")
def test_layers_beside_the_trunk_are_refused_noted_or_plainly_spare(load, right):
    def beside(*parts):
        return right.state_dict() | {f"{part}.weight": torch.ones(1, 2, 7, 7) for part in parts}

    with pytest.raises(OSError, match=r"no use for 2 .*'ca\.fc1\.weight'"):
        load(RESNET, beside("ca.fc1", "sa.conv1"))
    with pytest.warns(UserWarning, match=r"ignoring 'refine', 'gate' in .*last\.pth"):
        assert_same_state(load(RESNET, beside("refine.0", "refine.1", "gate", "head")), right)
    assert_same_state(load(RESNET, beside("projector.0", "decoder", "seg_head", "loss")), right)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [4, 5])
def test_a_newer_pickle_protocol_is_named(load, right, protocol, zipped):
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    with pytest.raises(OSError, match=f"pickle_protocol={protocol}.*default protocol"):
        load(RESNET, right.state_dict(), **options)


def test_no_other_set_stands_in_for_a_documented_one_that_is_broken(load, right, wrong):
    content = LAYOUTS["timm"](right, wrong)
    del content["state_dict"]["bn1.running_var"]
    with pytest.raises(OSError, match=r"lacks 1 .*bn1\.running_var.*#state_dict_ema"):
        load(RESNET, content)


@pytest.mark.parametrize(
    ("name", "source", "options", "message"),
    [
        ("torchvision/resnet18", "torchvision/resnet34", {}, r"no use .*'layer1\.2\.conv1\.weight"),
        (RESNET, RESNET, {"block_args": {"attn_layer": "se"}}, r"no use .*'layer1\.0\.se\."),
        (RESNET, RESNET, {"channels": (32, 48, 48, 128)}, r"differ in shape, such as 'layer4"),
        (RESNET, RESNET, {"in_chans": 1}, r"'conv1\.0\.weight': \[\d+, 1, 3, 3\]"),
        ("timm/test_vit", "timm/test_vit", {"depth": 7}, r"no use .*'blocks\.6\."),
        ("timm/test_vit", "timm/test_vit", {"pre_norm": True}, r"no use .*'norm_pre\."),
        ("timm/test_vit", "timm/test_vit", {"reg_tokens": 4}, r"no use .*'reg_token'"),
        ("timm/test_vit", "timm/test_vit", {"patch_size": 32}, r"differ in shape"),
        ("timm/test_vit", "timm/test_vit", {"depth": 5}, r"lacks .*'blocks\.5\."),
    ],
)
def test_another_architecture_is_refused(load, name, source, options, message):
    with pytest.raises(OSError, match=message):
        load(name, {"state_dict": under("model.", trained(source, **options))})


def test_one_more_stage_is_of_the_trunk(load, right):
    with pytest.raises(OSError, match=r"no use .*'layer5\.0\.weight'"):
        load(RESNET, right.state_dict() | {"layer5.0.weight": torch.ones(1)})


def test_the_recorded_architecture_tells_apart_those_with_the_same_tensors(load):
    state = trained("timm/tf_mobilenetv3_small_075").state_dict()
    with pytest.raises(OSError, match="name timm/tf_mobilenetv3_small_075"):
        load("timm/mobilenetv3_small_075", {"arch": "tf_mobilenetv3_small_075", "model": state})
    network = trained("timm/deit_tiny_patch16_224")  # The same network under two names.
    content = {"arch": "deit_tiny_patch16_224", "model": network.state_dict()}
    assert_same_state(load("timm/vit_tiny_patch16_224", content), network)


def test_weights_that_diverged_are_refused(load, right):
    state = right.state_dict() | {"bn1.bias": right.bn1.bias * torch.nan}
    with pytest.raises(OSError, match=r"'bn1\.bias' holds NaN"):
        load(RESNET, state)


HEADS = {
    "linear": (lambda n: nn.Linear(n, 7), True),
    "no bias": (lambda n: nn.Linear(n, 7, bias=False), True),
    "sequential": (lambda n: nn.Sequential(nn.Linear(n, 7)), True),
    "dropout": (lambda n: nn.Sequential(nn.Dropout(), nn.Linear(n, 7)), True),
    "absent": (lambda n: nn.Identity(), False),
    "projector": (lambda n: nn.Sequential(nn.Linear(n, n), nn.ReLU(), nn.Linear(n, 7)), False),
    "normalised": (lambda n: nn.Sequential(nn.BatchNorm1d(n), nn.Linear(n, 7)), False),
    "other inputs": (lambda n: nn.Linear(2 * n, 7), False),
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("name", "place", "inputs"),
    [
        (RESNET, "fc", 96),
        ("timm/test_convnext", "head.fc", 64),
        (SHUFFLENET, "fc", 1024),
        ("torchvision/mobilenet_v3_small", "classifier", 576),
        ("torchvision/mobilenet_v3_small", "classifier.3", 1024),
    ],
)
def test_one_layer_is_the_classifier_and_any_other_head_is_spare(load, name, place, inputs, head):
    make, has_logits = HEADS[head]
    network = trained(name)
    network.set_submodule(place, make(inputs))
    backbone = load(name, {"epoch": 3, "state_dict": under("module.", network)})
    if not has_logits:
        network.set_submodule(place, nn.Identity())
    assert_computes(backbone, network, has_logits)


@pytest.mark.parametrize(
    "name",
    [
        "torchvision/mnasnet0_5",  # It refuses a state dict without its version.
        "torchvision/squeezenet1_1",
        "timm/levit_128s",
        "timm/deit_tiny_distilled_patch16_224",
    ],
)
def test_an_unusual_classifier_of_any_size_is_kept(load, name):
    network = trained(name, num_classes=3)
    assert_same_state(load(name, under("", network)), network)


@pytest.mark.parametrize(
    ("name", "place", "inputs"),
    [("torchvision/mnasnet0_5", "classifier", 1280), ("timm/test_byobnet", "head", 256)],
)
def test_a_layer_that_replaced_all_of_a_head_stays_spare(load, name, place, inputs):
    """Stored results of such files have a digest of the trunk alone."""
    network = trained(name)
    network.set_submodule(place, nn.Linear(inputs, 7))
    backbone = load(name, network.state_dict())
    network.set_submodule(place, nn.Identity())
    assert_same_state(backbone, network)


def test_a_trunk_that_was_cut_out_of_its_network_loads(load, right):
    children = nn.Sequential(*list(right.children())[:-1])
    assert_computes(load(RESNET, under("encoder.", children)), children, has_logits=False)
    features = trained("torchvision/mobilenet_v3_small").features
    backbone = load("torchvision/mobilenet_v3_small", under("backbone.", features))
    assert_computes(backbone, nn.Sequential(features, nn.AdaptiveAvgPool2d(1)), has_logits=False)


def test_maes_decoder_is_spare_and_its_fine_tuned_pooling_is_kept(load):
    encoder = trained("timm/test_vit", num_classes=0)
    spare = ("mask_token", "decoder_pos_embed", "decoder_blocks.0.norm1.weight")
    state = encoder.state_dict() | dict.fromkeys(spare, torch.ones(1))
    assert_computes(load("timm/test_vit", {"model": state}), encoder, has_logits=False)
    tuned = trained("timm/test_vit", global_pool="avg")
    assert_computes(load("timm/test_vit", {"model": tuned.state_dict()}), tuned)


def test_a_transformer_runs_at_the_size_it_was_tuned_at(load):
    network = trained("timm/test_vit", img_size=96)
    backbone = load("timm/test_vit", network.state_dict())
    assert backbone.preprocessing.input_size == (3, 96, 96)
    assert_computes(backbone, network)


def published(monkeypatch, name, state, tag="DEFAULT"):
    """torchvision's own pretrained model, had it published `state`."""
    weights = models.get_model_weights(name)[tag]
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *_, **__: OrderedDict(state))
    return models.get_model(name, weights=weights), torchvision_preprocessing(weights)


@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
def test_inception_transforms_its_input_with_or_without_auxiliary_heads(load, monkeypatch, name):
    state = trained(f"torchvision/{name}", init_weights=False).state_dict()
    network, _ = published(monkeypatch, name, state)
    assert_computes(load(f"torchvision/{name}", state), network)
    trunk = {key: tensor for key, tensor in state.items() if not key.lower().startswith("aux")}
    backbone = load(f"torchvision/{name}", trunk)
    assert backbone.network.transform_input
    assert_computes(backbone, network)


@pytest.mark.parametrize("tag", ["", ".IMAGENET1K_SWAG_E2E_V1"])
def test_swags_weights_get_their_size_and_preprocessing(load, monkeypatch, tag):
    builder = models.vision_transformer._vision_transformer
    small = {"num_layers": 1, "num_heads": 2, "hidden_dim": 16, "mlp_dim": 16}
    monkeypatch.setattr(
        models.vision_transformer, "_vision_transformer", lambda **kw: builder(**kw | small)
    )
    state = trained("torchvision/vit_b_16", image_size=384).state_dict()
    state = {
        k.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): v
        for k, v in state.items()
    }
    network, preprocessing = published(monkeypatch, "vit_b_16", state, "IMAGENET1K_SWAG_E2E_V1")
    backbone = load(f"torchvision/vit_b_16{tag}", state)
    assert backbone.preprocessing == preprocessing
    assert_computes(backbone, network)


def test_densenets_published_names_load(load):
    network = trained("torchvision/densenet121")
    old = partial(re.sub, r"(denselayer\d+\.(?:norm|conv))", r"\1.")
    state = {old(name): tensor for name, tensor in network.state_dict().items()}
    assert_same_state(load("torchvision/densenet121", state), network)


@pytest.mark.parametrize("model", ["fbnetc_100", "test_vit.r160_in1k"])
def test_a_timm_network_is_built_as_for_its_published_weights(load, model):
    state = trained(f"timm/{model}").state_dict()
    network = timm.create_model(
        model, pretrained=True, pretrained_cfg_overlay={"state_dict": state}
    )
    assert_computes(load(f"timm/{model}", state), network)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"encoder.w": torch.ones(1)}, r"lacks \d+ .*encoder\.w"),
        (nn.Linear(1, 1), "whole pickled module.*weights only"),
        (
            {"model": nn.Linear(1, 1), "rng": torch.ones(1), "loss": torch.ones(1)},
            "whole pickled module",
        ),
        ({"epoch": 3}, "no dict of tensors"),
    ],
)
def test_a_file_without_the_models_weights_is_refused(load, content, message):
    with pytest.raises(OSError, match=message):
        load(RESNET, content)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_and_damaged_files_are_refused(tmp_path, right):
    path = tmp_path / "last.pt"
    torch.jit.save(torch.jit.trace(nn.ReLU(), torch.ones(1)), path)
    with pytest.raises(OSError, match="TorchScript program"):
        load_backbone(f"{RESNET}={path}")
    torch.save(right.state_dict(), path)
    for content in (path.read_bytes()[:5000], b"", b"version https://git-lfs.github.com/spec/v1"):
        path.write_bytes(content)
        with pytest.raises(OSError, match="cut short, or was written by neither"):
            load_backbone(f"{RESNET}={path}")


def test_nothing_that_a_file_names_is_called(load, tmp_path, right):
    class Call(tuple):
        def __reduce__(self):
            return tuple(self)

    marker, allowed = tmp_path / "called", set(torch.serialization.get_safe_globals())
    content = {"model": right.state_dict(), "log": Call((open, (str(marker), "w")))}
    assert_same_state(load(RESNET, content), right)
    with pytest.raises(OSError, match=r"more than data.*never runs code"):
        load(RESNET, content | {"log": Call((marker.touch, ()))})
    assert not marker.exists()
    assert set(torch.serialization.get_safe_globals()) == allowed
