from collections import OrderedDict

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn

from univfast.features import Backbone, Preprocessing

COLOURS = {"red": (25, 0, 0), "green": (0, 25, 0), "blue": (0, 0, 25)}
# Classes tint one shared scene. Flat colours would each get mixture components of their own, and a
# Fisher vector, which holds the offsets from its components, would then be noise.
SCENE = np.random.default_rng(0).uniform(10, 220, (20, 24, 3))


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


@pytest.fixture
def local_torchvision_model(tmp_path, monkeypatch):
    """Put random weights where torchvision keeps its downloads, and return the model's name."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    url = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url
    checkpoint = tmp_path / "torch/hub/checkpoints" / url.rpartition("/")[2]
    checkpoint.parent.mkdir(parents=True)
    torch.manual_seed(0)
    torch.save(torchvision.models.squeezenet1_1().state_dict(), checkpoint)
    return "torchvision/squeezenet1_1"
