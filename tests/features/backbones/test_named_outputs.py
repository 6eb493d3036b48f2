"""Modules that return a dict."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from univfast.features import Backbone, Preprocessing

SMALL = Preprocessing(input_size=(3, 16, 16))


class Named(nn.Module):
    def __init__(self, **entries):
        super().__init__()
        self.entries, self.conv, self.fc = entries, nn.Conv2d(3, 6, 4, 4), nn.Linear(6, 5)

    def tensors(self, images):
        grid = self.conv(images)
        return {"map": grid, "mean": grid.mean((2, 3)), "scores": self.fc(grid.mean((2, 3)))}

    def forward(self, images):
        tensors = self.tensors(images)
        return {key: tensors.get(tensor) for key, tensor in self.entries.items()}


@pytest.mark.parametrize(
    "entries",
    [
        {"anything": "mean", "loss": None},
        {"out": "map"},
        {"stage": "map", "features": "mean"},
        {"last_hidden_state": "map"},
        {"logits": "scores"},
        {"logits": "scores", "stage": "map"},
        {"logits": "scores", "embedding": "mean"},
    ],
    ids=",".join,
)
def test_features_map_and_logits_are_found(entries):
    network, images = Named(**entries), torch.randn(2, 3, 16, 16)
    outputs, expected = Backbone("named", network, SMALL)(images), network.tensors(images)
    assert_close(outputs.pooled, expected["mean"])
    assert_close(outputs.map, expected["map"])
    assert_close(outputs.logits, expected["scores"] if "logits" in entries else None)


def test_an_unclear_dict_asks_for_a_layer():
    network = Named(a="mean", b="scores")
    with pytest.raises(ValueError, match=r"the entries 'a', 'b': choose a layer, such as 'conv'"):
        Backbone("named", network, SMALL)
