from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import univfast as uf
from univfast.cli import main
from univfast.features import Backbone, Preprocessing

COLOURS = {"red": (25, 0, 0), "green": (0, 25, 0), "blue": (0, 0, 25)}
# Classes tint one shared scene. Flat colours would each get mixture components of their own, and a
# Fisher vector, which holds the offsets from its components, would then be noise.
SCENE = np.random.default_rng(0).uniform(10, 220, (20, 24, 3))


@pytest.fixture(autouse=True)
def private_cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture
def evaluate():
    return partial(uf.evaluate, progress=False, device="cpu")


@pytest.fixture
def univfast(capsys):
    """Run a command, and return its status, output and errors."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def images_run(monkeypatch):
    """The name of the backbone, for each image file that goes through one."""
    names, stream = [], Backbone.stream

    def counting(backbone, images, *arguments):
        names.extend([backbone.name] * len(images))
        return stream(backbone, images, *arguments)

    monkeypatch.setattr(Backbone, "stream", counting)
    return names


@pytest.fixture
def hard_task(tmp_path):
    """Noise hides the tints, so that any change to the features or the probe shows."""
    generator = np.random.default_rng(0)
    for split in ("train", "test"):
        for label, colour in COLOURS.items():
            folder = tmp_path / "hard" / split / label
            folder.mkdir(parents=True)
            for index in range(8):
                pixels = generator.normal(SCENE + generator.normal(colour, 20), 10).clip(0, 255)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    return tmp_path / "hard"


@pytest.fixture
def ready_task(tmp_path):
    """Write arrays as a task of ready features."""

    def write(name="ready", **arrays):
        (tmp_path / name).mkdir(exist_ok=True)
        for key, array in arrays.items():
            np.save(tmp_path / name / f"{key}.npy", array)
        return tmp_path / name

    return write


@pytest.fixture
def checkpoint_model(tmp_path):
    """The name of a very small timm ResNet with random weights and seven classes."""
    torch.manual_seed(0)
    save_file(
        timm.create_model("test_resnet", num_classes=7).state_dict(), tmp_path / "a+b.safetensors"
    )
    return f"timm/test_resnet={tmp_path / 'a+b.safetensors'}"


@pytest.fixture
def make_task(tmp_path):
    """Write a task of tinted scenes, in which `mislabelled` of ten test images show another."""

    def make(name="colours", mislabelled=0, test_seed=1):
        def write(split, label, colours, generator):
            folder = tmp_path / name / split / label
            folder.mkdir(parents=True)
            for index, colour in enumerate(colours):
                pixels = generator.normal(SCENE + COLOURS[colour], 3).clip(0, 255)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")

        train, test = np.random.default_rng(0), np.random.default_rng(test_seed)
        for colour in COLOURS:
            write("train", colour, [colour] * 4, train)
        write("test", "green", ["green"] * 5, test)
        write("test", "red", ["blue"] * mislabelled + ["red"] * (5 - mislabelled), test)
        return tmp_path / name

    return make


@pytest.fixture
def tiny_backbone():
    """A random one-layer network without a classifier, whose map is 8 x 8 x 8."""
    torch.manual_seed(0)
    layers = OrderedDict(
        conv=nn.Conv2d(3, 8, 2, stride=2),
        relu=nn.ReLU(),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        dropout=nn.Dropout(),
    )
    return Backbone("tiny", nn.Sequential(layers), Preprocessing(input_size=(3, 16, 16)))
