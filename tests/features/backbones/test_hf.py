"""Networks from transformers, against the library's own outputs. All are tiny and random."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import univfast as uf
from univfast.evaluation import load_predictor
from univfast.evaluation.plan.models import as_backbone, name_models, weights_digest
from univfast.features import Backbone, load_backbone
from univfast.features.backbones.hf.networks import TUNABLE_TYPES
from univfast.features.backbones.hf.processors import load_preprocessing
from univfast.features.backbones.names import check_model_name

hf = pytest.importorskip("transformers")

CPU = torch.device("cpu")
BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = {**BLOCKS, "intermediate_size": 16, "image_size": 32, "patch_size": 8}
DINO = {**BLOCKS, "image_size": 64, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 8, 16, 24], "depths": [1, 1, 1, 1]}
TEXT = {**BLOCKS, "intermediate_size": 16, "vocab_size": 9, "bos_token_id": 1, "eos_token_id": 2}
BOTH = {"vision_config": VIT, "text_config": TEXT}
SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2, "image_size": 32}

SQUARE = {"height": 32, "width": 32}
SQUASHED = "ViT", {"size": SQUARE}
CROPPED = "Bit", {"size": {"shortest_edge": 37}, "crop_size": SQUARE}
CLIP = "CLIP", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}
SIGLIP = "Siglip", {"size": SQUARE}
BY_SHARE = "ConvNext", {"size": {"shortest_edge": 64}, "crop_pct": 0.875}
DEIT = "DeiT", {"size": {"height": 36, "width": 36}, "crop_size": SQUARE}


def class_token(model, x, **options):
    return model.base_model(x, **options).last_hidden_state[:, 0]


def pooler(model, x, **options):
    return model.base_model(x, **options).pooler_output.flatten(1)


def image_features(model, x, **options):
    return model.get_image_features(x, **options).pooler_output


def image_embeds(model, x, **options):
    return model(x, **options).image_embeds


# The configuration, the processor, the library's own features, and the shape of the map.
MODELS = {
    "ViTModel": (VIT, SQUASHED, class_token, (16, 4, 4)),
    "ViTForImageClassification": (VIT, SQUASHED, class_token, (16, 4, 4)),
    "DeiTModel": (VIT, DEIT, class_token, (16, 4, 4)),
    "Dinov2Model": (DINO, CROPPED, pooler, (16, 4, 4)),
    "Dinov2WithRegistersModel": (DINO, CROPPED, pooler, (16, 4, 4)),
    "ResNetModel": (STAGES, BY_SHARE, pooler, (16, 4, 4)),
    "ResNetForImageClassification": (STAGES, BY_SHARE, pooler, (16, 4, 4)),
    "ConvNextForImageClassification": (STAGES, BY_SHARE, pooler, (16, 4, 4)),
    "SwinForImageClassification": (SWIN, SQUASHED, pooler, (16, 4, 4)),
    "CLIPModel": ({**BOTH, "projection_dim": 12}, CLIP, image_features, (16, 4, 4)),
    "CLIPVisionModel": (VIT, CLIP, pooler, (16, 4, 4)),
    "CLIPVisionModelWithProjection": (VIT, CLIP, image_embeds, (16, 4, 4)),
    "SiglipModel": (BOTH, SIGLIP, image_features, (16, 4, 4)),
    "SiglipVisionModel": (VIT, SIGLIP, pooler, (16, 4, 4)),
}


def make_processor(family, settings):
    return getattr(hf, f"{family}ImageProcessorPil")(**settings)


def save(kind, folder, **options):
    settings, processor, *_ = MODELS[kind]
    torch.manual_seed(0)
    model = getattr(hf, kind)(getattr(hf, kind).config_class(**settings)).eval()
    model.save_pretrained(folder, **options)
    make_processor(*processor).save_pretrained(folder)
    return model


def noise(width=91, height=50):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="B")
    )


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | settings))


def run(backbone, images):
    with backbone.frozen_on(CPU):
        return backbone(images)


@pytest.mark.parametrize("kind", MODELS)
def test_a_folder_gives_the_librarys_own_outputs(kind, tmp_path):
    model, (_, processor, features, grid) = save(kind, tmp_path), MODELS[kind]
    pixels = make_processor(*processor)(noise(), return_tensors="pt").pixel_values
    backbone = load_backbone(f"hf/{tmp_path}")
    tuned = backbone.for_inference(torch.float32)
    with tuned.frozen_on(CPU):
        (outputs,) = tuned.stream([noise()], 1, CPU)
    assert_close(outputs.pooled, features(model, pixels), atol=1e-4, rtol=1e-4)
    assert outputs.map.shape[1:] == grid
    assert backbone.has_classifier == kind.endswith("Classification")
    if backbone.has_classifier:
        assert_close(outputs.logits, model(pixels).logits, atol=1e-4, rtol=1e-4)
    assert tuned.owns_network
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in tuned.network.modules())
    rounded = run(backbone.for_inference(torch.bfloat16), pixels).pooled
    assert torch.cosine_similarity(rounded, outputs.pooled) > 0.99


def test_every_type_that_is_tuned_is_tested():
    assert {getattr(hf, kind).config_class.model_type for kind in MODELS} == set(TUNABLE_TYPES)


@pytest.mark.parametrize("kind", ["ViTForImageClassification", "CLIPModel", "SiglipVisionModel"])
def test_another_size_is_the_librarys_interpolation(kind, tmp_path):
    model, pixels = save(kind, tmp_path), torch.randn(2, 3, 48, 48)
    expected = MODELS[kind][2](model, pixels, interpolate_pos_encoding=True)
    for backbone in load_backbone(f"hf/{tmp_path}@48px"), as_backbone("own", model, 48):
        outputs = run(backbone, pixels)
        assert_close(outputs.pooled, expected)
        assert outputs.map.shape[2:] == (6, 6)
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("processor", [SQUASHED, CROPPED, CLIP, BY_SHARE, DEIT])
def test_images_of_any_shape_are_prepared_as_the_library_does(processor, tmp_path):
    processor = make_processor(*processor)
    processor.save_pretrained(tmp_path)
    preprocessing = load_preprocessing(str(tmp_path))

    @given(st.integers(20, 150), st.integers(20, 150))
    def check(width, height):
        image = noise(width, height)
        (ours,) = preprocessing.batches([image], 1, CPU)
        assert_close(ours, processor(image, return_tensors="pt").pixel_values)

    check()


def test_a_module_in_python_brings_the_preprocessing_of_its_folder(tmp_path):
    save("CLIPModel", tmp_path)
    own, named = Backbone("clip", hf.AutoModel.from_pretrained(tmp_path)), f"hf/{tmp_path}"
    assert own.preprocessing == load_backbone(named).preprocessing
    assert weights_digest(own) == weights_digest(load_backbone(named))


def test_a_pooler_without_weights_is_neither_read_nor_kept(tmp_path):
    model, pixels = save("ViTModel", tmp_path), torch.randn(1, 3, 32, 32)
    state = load_file(tmp_path / "model.safetensors")
    save_file({k: t for k, t in state.items() if "pooler" not in k}, tmp_path / "model.safetensors")
    first, second = (load_backbone(f"hf/{tmp_path}") for _ in range(2))
    assert weights_digest(first) == weights_digest(second)
    assert_close(run(first, pixels).pooled, class_token(model, pixels))


def test_shards_in_half_precision_and_a_layer_load(tmp_path):
    folder = tmp_path / "lr=0.1@home"
    save("ResNetModel", tmp_path).half().save_pretrained(folder, max_shard_size="10KB")
    make_processor(*BY_SHARE).save_pretrained(folder)
    edit_config(folder, return_dict=False)
    backbone = load_backbone(f"hf/{folder}@encoder.stages.1")
    assert run(backbone, backbone.test_pattern()).map.shape == (1, 8, 8, 8)
    assert len(list(folder.glob("*.safetensors"))) > 1


def without_a_tensor(folder):
    state = load_file(folder / "model.safetensors")
    del state["layernorm.weight"]
    save_file(state, folder / "model.safetensors")


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def with_pickled_shard(folder):
    pickled(folder)
    index = {"weight_map": {"layernorm.weight": "pytorch_model.bin"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (without_a_tensor, "lacks 1 of a ViTModel's tensors, such as 'layernorm.weight'"),
        (pickled, "pickled weights are not loaded"),
        (with_pickled_shard, "no safetensors file"),
        (lambda f: (f / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: edit_config(f, model_type="bert"), "BertModel does not take images"),
        (lambda f: edit_config(f, model_type="vit_mae"), "at random"),
        (lambda f: hf.MobileViTImageProcessor().save_pretrained(f), "does more than resize"),
    ],
)
def test_a_folder_that_would_give_wrong_features_is_refused(spoil, message, tmp_path):
    save("ViTModel", tmp_path)
    spoil(tmp_path)
    with pytest.raises(OSError, match=message):
        load_backbone(f"hf/{tmp_path}")


def test_a_module_that_masks_at_random_is_refused():
    with pytest.raises(ValueError, match="patches at random"):
        Backbone("mae", hf.ViTMAEModel(hf.ViTMAEConfig(**VIT)))


def test_a_models_own_code_never_runs(tmp_path):
    save("ViTModel", tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(tmp_path, auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    assert type(load_backbone(f"hf/{tmp_path}").network) is hf.ViTModel
    edit_config(tmp_path, model_type="own")
    with pytest.raises(OSError, match="code that comes with a model is never run"):
        load_backbone(f"hf/{tmp_path}")
    assert not (tmp_path / "ran").exists()


def test_names_that_lack_the_prefix_are_told_it(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for name in "facebook/dinov2-small", str(tmp_path):
        with pytest.raises(ValueError, match=f"did you mean hf/{name}"):
            check_model_name(name)
    for name in "hf/", "hf/./absent":
        with pytest.raises(ValueError, match="neither a folder nor a model"):
            check_model_name(name)
    assert name_models("hf/a/b+hf/c/d@64px+e.safetensors")[0][1] == [
        "hf/a/b",
        "hf/c/d@64px",
        "e.safetensors",
    ]


@pytest.mark.filterwarnings("ignore:left out of VDC")
def test_results_restore_and_a_cached_run_leaves_the_library_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("ViTForImageClassification", tmp_path / "vit")
    generator = np.random.default_rng(0)
    for channel, label in enumerate(["red", "green"]):
        (tmp_path / "task" / label).mkdir(parents=True)
        for index in range(8):
            pixels = generator.integers(100, size=(40, 40, 3)) + 150 * np.eye(3)[channel]
            Image.fromarray(pixels.astype("B")).save(f"task/{label}/{index}.png")
    options = {"size": 48, "cache": "cache", "out": "out", "device": "cpu", "progress": False}
    first = uf.evaluate("task", "hf/vit", **options)
    program = (
        f"import sys, univfast as uf; uf.evaluate('task', 'hf/vit', **{options}); "
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

    monkeypatch.chdir(tmp_path / "task")
    predictor = load_predictor(tmp_path / "out", "task")
    assert predictor.predict(["red/0.png", "green/0.png"]) == ["red", "green"]

    monkeypatch.chdir(tmp_path)
    edit_config(tmp_path / "vit", hidden_act="relu")  # The same weights give other features.
    changed = uf.evaluate("task", "hf/vit", **options)
    builds = {result.details["models"]["hf/vit"][0]["build"] for result in (first, changed)}
    assert len(builds) == 2
