"""Each augmenter on a problem that is made for it: it gains, and not without its key term."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from augmenter_cases import SIDE, pixel_backbone, quick, small_generator
from torch import nn

from univfast.data import WordVectors
from univfast.fewshot import (
    DualTriNet,
    FlipsAndCrops,
    GeneratorTuner,
    IDeMeNet,
    MetaIRNet,
    SelfJig,
    VideoSegments,
    draw_episodes,
)
from univfast.training.settings import seeded

EACH = 8


@pytest.fixture(autouse=True)
def _seeded():
    with seeded(0):
        yield


def gain(model, items):
    """Points of one-shot accuracy that the new items add. Items come class by class."""
    episodes = draw_episodes(np.arange(len(items)) // EACH, 60, queries=EACH - 1)
    return (model.score(items, episodes) - model.score(items, episodes, augment=False)).mean()


def names(items):
    return np.array([f"base{row // EACH}" for row in range(len(items))])


def members(centres, noise):
    return centres.repeat_interleave(EACH, 0) + noise * torch.randn(
        EACH * len(centres), *centres.shape[1:]
    )


def pixels(values):
    return (0.5 + 0.1 * values).clamp(0, 1)


def test_flips_help_where_objects_face_either_way():
    images = pixels(members(torch.randn(10, 3, SIDE, SIDE), 0.5))
    images[::2] = images[::2].flip(3)
    assert gain(FlipsAndCrops(pixel_backbone(), min_area=1), images) > 20
    assert gain(FlipsAndCrops(pixel_backbone(), min_area=1, flip=False), images) < 5


@pytest.mark.parametrize("scale", [0.02, 50])
def test_trinet_drops_what_the_word_vectors_do_not_explain(scale):
    """Four features follow the class's vector. The rest are stronger, and noise."""
    meanings = F.normalize(torch.randn(60, 4), dim=1)
    items = scale * torch.cat([members(2 * meanings, 0.1), 1.3 * torch.randn(60 * EACH, 16)], 1)
    base, novel = items.split([40 * EACH, 20 * EACH])

    def trained(vectors):
        words = WordVectors([f"base{i}" for i in range(60)], vectors)
        model = DualTriNet(None, [20], words, dropout=0)
        return model.fit(base, names(base), quick(80, len(base), 0.02))

    assert gain(trained(meanings), novel) > 20
    assert gain(trained(torch.randn(60, 4)), novel) < 3


def test_self_jig_averages_out_noise_with_unlabelled_images_of_the_class():
    centres = torch.randn(5, 3, SIDE, SIDE)
    images, unlabelled = (
        pixels(members(centres, 2.5)),
        pixels(members(centres.repeat(4, 1, 1, 1), 2.5)),
    )
    model = SelfJig(pixel_backbone()).set_gallery(unlabelled)
    assert gain(model, images) > 4
    model._gallery_logits = lambda support: torch.rand(len(support.rows), 5, len(unlabelled))
    assert gain(model, images) < 2  # With no pseudo-labels.


def one_telling_cell(classes):
    """The class shows in the middle of the top row alone, and the rest is noise."""
    values = torch.randn(classes * EACH, 3, SIDE, SIDE)
    values[..., :2, 2:4] = members(1.5 * torch.randn(classes, 3, 2, 2), 0.2)
    return pixels(values)


def test_ideme_learns_to_keep_the_cell_that_carries_the_class():
    base, novel, gallery = one_telling_cell(30), one_telling_cell(10), one_telling_cell(30)

    def trained(epochs):
        model = IDeMeNet(
            pixel_backbone(), flip=False, widths=(4,), warmup_epochs=0, queries=5, candidates=240
        )
        return model.set_gallery(gallery).fit(base, names(base), quick(epochs, 120, 0.03))

    model = trained(20)
    weights = model.fuse(novel[::EACH], range(10)).weights.mean(0).flatten()
    assert weights[1] > weights[torch.arange(9) != 1].max() + 0.3
    assert gain(model, novel) > 8
    assert gain(trained(0), novel) < 2  # The weights stay even.


def test_tuning_the_batch_norms_reaches_images_that_no_latent_vector_does():
    colours = torch.rand(6, 3, 1, 1)

    def error(rate):
        tuner = GeneratorTuner(small_generator(), 4, steps=40, rate=rate, latent_rate=0.05)
        return (tuner.variations(colours, 4) - colours[:, None]).abs().mean()

    untuned = GeneratorTuner(small_generator(), 4, steps=0).variations(colours, 4)
    baseline = (untuned - colours[:, None]).abs().mean()
    assert error(0.05) / baseline < 0.4
    assert error(1e-9) / baseline > 0.9  # The latent vector alone.


def test_metairnet_takes_from_a_generator_that_is_tuned_to_the_probe():
    """A class is a colour. The generator makes only plain colours, and so leaves out the noise."""

    def images(classes):
        colours = 0.5 * F.normalize(torch.randn(classes, 3, 1, 1), dim=1)
        return pixels(members(colours.expand(-1, -1, SIDE, SIDE), 1))

    base, novel = images(20), images(20)
    generator = nn.Sequential(nn.BatchNorm1d(3), nn.Unflatten(1, (3, 1, 1)))
    nn.init.zeros_(generator[0].weight)

    def trained(steps, epochs):
        tuner = GeneratorTuner(generator, 3, steps=steps, rate=0.01, batch_size=256)
        model = MetaIRNet(pixel_backbone(), tuner, samples=1, widths=(4,), queries=5)
        return model.fit(base, names(base), quick(epochs, 150, 0.03))

    assert gain(trained(25, 25), novel) > 15
    assert gain(trained(25, 0), novel) < 5  # The weights are not learned.
    assert gain(trained(0, 25), novel) < 3  # The generator is not tuned.


def test_video_segments_draws_a_noisy_clip_towards_clean_ones():
    """As with a virtual agent, the gallery shows the actions with no noise."""
    actions = torch.randn(20, 1, 24).expand(-1, 2, -1)
    clips = members(actions, 1.5)
    model = VideoSegments(segment=1).set_gallery(actions)
    assert gain(model, clips) > 4
    model._partners = lambda segments: torch.randint(40, segments.shape[:2])
    assert gain(model, clips) < 1  # With no matching.
