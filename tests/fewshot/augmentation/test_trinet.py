"""The steps that define Dual TriNet."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from augmenter_cases import PLAIN, changed, clusters, quick, small_backbone, state_of
from torch import nn

from univfast.common.records import Record
from univfast.data import WordVectors
from univfast.features import Embedder
from univfast.fewshot import DualTriNet
from univfast.fewshot.augmentation.intermediate_features import forward_from, read_stages
from univfast.training.settings import seeded

NAMES = [f"base{number}" for number in range(4)] + [f"word{number}" for number in range(20)]
WORDS = WordVectors(NAMES, 0.01 * np.random.default_rng(0).normal(size=(24, 6)))


@pytest.fixture(scope="module")
def pooled():
    items, labels = clusters("base", each=16, shape=(28,))
    model = DualTriNet(None, (12, 16), WORDS, dropout=0).fit(items, labels, quick(40, 32))
    return model, items


def test_codes_land_on_the_class_vectors_and_decode_to_the_features(pooled):
    model, items = pooled
    codes = model.encode(model.levels(items))
    assert torch.cdist(codes, model.vocabulary).argmin(1).equal(torch.arange(64) // 16)
    features = items[:, 12:]
    assert (model.decode(codes)[:, 0] - features).square().mean() < 0.05 * features.var(0).mean()
    assert model(items).equal(features)


def test_every_level_changes_the_code(pooled):
    model, items = pooled
    levels = model.levels(items)
    for other in ([levels[0].flip(0), levels[1]], [levels[0], levels[1].flip(0)]):
        assert (model.encode(other) - model.encode(levels)).norm() > 0.01


def test_neighbours_are_the_nearest_rows_and_noise_follows_the_nearest_other_class():
    model = DualTriNet(None, (3,), WORDS, gaussian=2000, neighbors=3)
    codes = torch.zeros(1, 3, 6)
    codes[0, :, 0] = torch.tensor([0.0, 0.01, 0.04])
    with seeded(0):
        noisy, words = model.nearby(codes, torch.tensor([0, 0, 1]))[0].split(2000, 1)
    lengths = (noisy - codes[0, :, None]).square().sum(2).mean(1).sqrt()
    torch.testing.assert_close(lengths, 0.15 * torch.tensor([0.04, 0.03, 0.03]), rtol=0.03, atol=0)
    assert words.equal(model.vocabulary[torch.cdist(codes[0], model.vocabulary).argsort()[:, :3]])


def test_without_noise_each_decoded_level_runs_through_the_rest_of_the_backbone():
    backbone, (items, labels) = small_backbone(), clusters("base")
    model = DualTriNet(backbone, ("0", "2"), WORDS, gaussian=3, neighbors=0, spread=0)
    model.fit(items, labels, quick())
    assert not changed(model.embedder, state_of(backbone))
    made = model.augment(items[::6], labels[::6])[0][4:].view(4, 3, 2, 8)
    with torch.no_grad():
        shallow, deep = model.network.decode(model.network.encode(model.levels(4 * items[::6] - 2)))
        expected = torch.stack([backbone.network[1:](shallow), deep], 1).mean((3, 4))
    expected = F.normalize(expected - model.center, dim=2)
    torch.testing.assert_close(made, expected[:, None].expand_as(made))


def test_a_checkpoint_without_units_goes_on_without(tmp_path):
    items, labels = clusters("base", shape=(7,))
    training, path = quick(checkpoints=tmp_path), tmp_path / "trinet.safetensors"
    assert DualTriNet(None, [7], WORDS).fit(items, labels, training).network.units < 0.9
    record = Record.from_bytes(path.read_bytes())
    del record.arrays["model.0.units"]
    path.write_bytes(record.to_bytes())
    assert DualTriNet(None, [7], WORDS).fit(items, labels, training).network.units == 1


def test_a_stage_is_read_before_what_follows_overwrites_it():
    backbone, images = small_backbone().eval(), torch.randn(3, 3, 6, 6)
    (level,) = read_stages(backbone, ["0"], images)
    assert level.equal(backbone.network[0](images))
    torch.testing.assert_close(forward_from(backbone, "0", level), backbone(images))
    assert level.min() < 0


def test_bad_stages_and_classes_with_no_vector_are_named():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch = nn.Conv2d(3, 3, 1)

        def forward(self, images):
            return images + self.branch(images)

    with pytest.raises(ValueError, match="cannot run on from 'branch'"):
        DualTriNet(Embedder(Residual(), PLAIN), ["branch"], WORDS)
    with pytest.raises(ValueError, match="no layer 'layer1'"):
        DualTriNet(small_backbone(), ["layer1"], WORDS)
    with pytest.raises(ValueError, match="no word vector for 'base4'"):
        DualTriNet(None, [7], WORDS).fit(*clusters("base", 5, shape=(7,)), quick())
    with pytest.raises(ValueError, match=r"shape \[24, 8\], got \[24, 7\]"):
        DualTriNet(None, [4, 4], WORDS).embed(clusters("base", shape=(7,))[0])


def test_a_path_in_place_of_vectors_is_explained():
    with pytest.raises(TypeError, match=r"WordVectors.read\(path\), got str"):
        DualTriNet(None, [4], "glove.txt")
