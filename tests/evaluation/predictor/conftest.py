from collections import OrderedDict

import pytest
import torch
from torch import nn

from univfast.features import Backbone, Preprocessing


@pytest.fixture
def tiny_classifier():
    """Two stages, the last of 5 x 5 cells, and 12 classes."""
    torch.manual_seed(0)
    layers = OrderedDict(
        first=nn.Sequential(nn.Conv2d(3, 6, 2, stride=2), nn.BatchNorm2d(6), nn.ReLU()),
        second=nn.Sequential(nn.Conv2d(6, 8, 2, stride=2), nn.Tanh()),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        dropout=nn.Dropout(),
        classifier=nn.Linear(8, 12),
    )
    layers["classifier"].weight.data *= 100
    return Backbone("tiny", nn.Sequential(layers), Preprocessing(input_size=(3, 20, 20)))


@pytest.fixture
def moods(hard_task):
    """A multi-label manifest of the hard task's images."""
    labels = {"red": "warm;pure", "green": "pure", "blue": "cold"}
    rows = [f"{i},{labels[i.parent.name]},{i.parts[-3]}" for i in sorted(hard_task.rglob("*.png"))]
    (hard_task / "moods.csv").write_text("\n".join(["image,labels,split", *rows]))
    return hard_task / "moods.csv"
