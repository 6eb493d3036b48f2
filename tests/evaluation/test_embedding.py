import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_weights

from univfast.data import load_task


@pytest.fixture
def out(tmp_path):
    return tmp_path / "features.safetensors"


def names(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["images"])


def test_the_features_are_the_librarys_own(univfast, hard_task, checkpoint_model, out):
    files = sorted(hard_task.glob("test/*/[01].png"), reverse=True)
    assert (
        univfast("embed", *files, "--model", checkpoint_model, "--size", 48, "--out", out)[0] == 0
    )
    network = timm.create_model("test_resnet", num_classes=7).eval()
    network.load_state_dict(load_weights(checkpoint_model.partition("=")[2]))
    network.reset_classifier(0)
    config = timm.data.resolve_model_data_config(network) | {"input_size": (3, 48, 48)}
    transform = timm.data.create_transform(**config)
    expected = network(torch.stack([transform(Image.open(file)) for file in files]))
    np.testing.assert_allclose(load_file(out)["features"], expected.detach(), atol=1e-4)
    assert names(out) == list(map(str, files))


def test_class_folders_give_a_task_without_what_is_unreadable(univfast, hard_task, out):
    (hard_task / "train/blue/3.png").write_text("not an image")
    model = "--model", "color+hog", "--size", 32
    status, _, errors = univfast("embed", hard_task / "train", *model, "--out", out)
    assert status == 1
    assert "blue/3.png" in errors
    good = [file for file in sorted(hard_task.glob("train/*/*")) if "blue/3" not in str(file)]
    assert names(out) == list(map(str, good))
    features, task = load_file(out)["features"], load_task(out)
    assert task.classes == ("blue", "green", "red")
    for row, label in zip(task.test.features["features"], task.test.labels, strict=True):
        assert good[np.abs(features - row).sum(1).argmin()].parent.name == task.classes[label]

    assert univfast("embed", good[5], *model, "--out", out)[0] == 0
    assert list(load_file(out)) == ["features"]
    np.testing.assert_allclose(load_file(out)["features"], features[5:6], atol=1e-6)


def test_deep_images_need_a_range_if_they_use_little_of_their_own(univfast, tmp_path, out):
    grey = np.random.default_rng(0).integers(0, 256, (32, 32))
    Image.fromarray(grey.astype(np.uint8)).save(tmp_path / "8.png")
    Image.fromarray(np.rint(grey / 255 * 4095).astype(np.uint16)).save(tmp_path / "12.png")
    command = "embed", *tmp_path.glob("*.png"), "--model", "color", "--size", 32, "--out", out
    assert "--grey-range 0 4095" in univfast(*command)[2]
    assert univfast(*command, "--grey-range", 0, 4095)[0] == 0
    np.testing.assert_allclose(*load_file(out)["features"], atol=1e-6)


def test_no_other_file_is_overwritten(univfast, hard_task, checkpoint_model, tmp_path):
    checkpoint = tmp_path / "a+b.safetensors"
    before = checkpoint.read_bytes()
    for out, cause in (checkpoint, "would be overwritten"), (tmp_path / "a.npy", ".safetensors"):
        status, _, errors = univfast("embed", hard_task, "--model", checkpoint_model, "--out", out)
        assert status == 1
        assert cause in errors
    assert checkpoint.read_bytes() == before


def test_classes_are_the_folders_that_a_task_would_take(univfast, hard_task, out):
    for image in sorted(hard_task.glob("train/*/*.png")):
        (year := image.parent / str(2020 + int(image.stem) % 2)).mkdir(exist_ok=True)
        image.rename(year / image.name)
    assert univfast("embed", hard_task / "train", "--model=color", "--out", out)[0] == 0
    assert load_task(out).classes == ("blue", "green", "red")

    status, _, errors = univfast("embed", hard_task, "--model=color", "--out", out)
    assert (status, list(load_file(out))) == (0, ["features"])
    assert "embed each split alone" in errors
