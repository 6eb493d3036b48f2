"""The fusion layer, and the steps that define Self-Jig, IDeMe-Net and MetaIRNet."""

from itertools import pairwise, product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from augmenter_cases import (
    PLAIN,
    SIDE,
    changed,
    clusters,
    pixel_backbone,
    quick,
    small_backbone,
    small_generator,
    state_of,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from univfast.features import Embedder, Preprocessing
from univfast.fewshot import (
    Fused,
    GeneratorTuner,
    GridFusion,
    IDeMeNet,
    MetaIRNet,
    SelfJig,
    draw_episodes,
)
from univfast.fewshot.augmentation.episodic import PrototypeLoss
from univfast.training.settings import seeded

sides = st.integers(3, 20)


def blocks(image, cells=3):
    rows, columns = ([j * side // cells for j in range(cells + 1)] for side in image.shape[-2:])
    return [image[..., a:b, c:d] for (a, b), (c, d) in product(pairwise(rows), pairwise(columns))]


def rows_in(gallery, images):
    distances, rows = (images[:, None] - gallery).abs().flatten(2).amax(2).min(1)
    assert distances.max() < 1e-6
    return rows


@given(sides, sides, st.integers(1, 3))
def test_fusion_blends_cell_by_cell(height, width, cells):
    with seeded(height, width):
        (probes, partners), weights = (
            torch.rand(2, 1, 3, height, width),
            torch.randn(1, cells, cells),
        )
    fuse = GridFusion(cells)
    parts = (blocks(x, cells) for x in (fuse(probes, partners, weights), probes, partners))
    for weight, fused, probe, partner in zip(weights.flatten(), *parts, strict=True):
        torch.testing.assert_close(fused, weight * probe + (1 - weight) * partner)
    assert fuse(probes, partners, torch.ones_like(weights)).equal(probes)
    assert fuse(probes, partners, torch.zeros_like(weights)).equal(partners)
    assert fuse(probes, probes, 100 * weights).equal(probes)


def test_the_picture_has_a_row_for_each_part():
    red, blue = torch.eye(3)[[0, 2], None, :, None, None].expand(2, 2, 3, 6, 6)
    weights = torch.full((2, 3, 3), 0.2)
    picture = Fused(red, blue, weights, GridFusion()(red, blue, weights))[:1].draw()
    assert picture.size == (104, 444)
    colours = [picture.getpixel((5, 16 + 110 * row)) for row in range(4)]
    assert colours == [(255, 0, 0), (0, 0, 255), (51, 51, 51), (51, 0, 204)]


@given(sides, sides, st.integers(0, 4))
@settings(max_examples=15)
def test_self_jig_swaps_whole_blocks(height, width, count):
    backbone = Embedder(nn.Flatten(), Preprocessing((3, height, width), 1, "center", "bilinear"))
    model = SelfJig(backbone, blocks=(count, count)).set_gallery(torch.ones(1, 3, height, width))
    for image in model.fuse(torch.zeros(2, 3, height, width), [0, 1]).images:
        means = sorted(float(block.mean()) for block in blocks(image))
        assert means == pytest.approx([0] * (9 - count) + [1] * count, abs=1e-6)


def test_self_jig_swaps_one_to_four_blocks_and_embeds_what_it_draws():
    items, labels = clusters("novel", each=1)
    model = SelfJig(pixel_backbone(), copies=30).set_gallery(1 - items)
    fused = model.fuse(items, labels, seed=3)
    assert set((fused.weights == 0).sum((1, 2)).tolist()) == {1, 2, 3, 4}
    assert (fused.weights == 0).any(0).all()
    features = model.augment(items, labels, seed=3)[0][4:]
    torch.testing.assert_close(features, F.normalize(fused.images.flatten(1) - 0.5))


def test_self_jig_pairs_with_its_own_class_even_when_there_are_few():
    items, labels = clusters("novel", each=4)
    gallery = torch.arange(16) % 4 > 0  # Three a class, for ten candidates.
    model = SelfJig(pixel_backbone()).set_gallery(items[gallery])
    partners = rows_in(items, model.fuse(items[::4], labels[::4]).partners)
    assert labels[partners].tolist() == labels[::4].repeat(8).tolist()


def test_self_jig_prefers_the_confident_and_falls_back_on_the_nearest():
    def hues(*angles):
        """Features at these angles, in the plane of red and green."""
        angles = torch.tensor(angles)[:, None, None, None].expand(-1, 1, SIDE, SIDE)
        return 0.5 + 0.4 * torch.cat([angles.cos(), angles.sin(), 0 * angles], 1)

    gallery = hues(0.0, 0.05, 0.3, 0.4, 0.55)  # The last is predicted to be of the second class.
    model = SelfJig(pixel_backbone(), candidates=2, copies=20).set_gallery(gallery)
    partners = rows_in(gallery, model.fuse(hues(0.3, 0.6, 0.9), [0, 1, 2]).partners)
    assert [set(own.tolist()) for own in partners.view(3, 20)] == [{0, 1}, {4}, {3, 4}]


def test_ideme_draws_partners_near_the_prototype_and_mirrors_half_of_the_probes():
    model = IDeMeNet(small_backbone(), candidates=3, copies=20, ways=2, queries=2, warmup_epochs=0)
    gallery, base = clusters("base")
    model.fit(gallery, base, quick(0))
    items, labels = clusters("novel", 2, 2, noise=0.9, seed=1)
    fused = model.fuse(items, labels)
    prototypes = F.normalize(model.embed(items).view(2, 2, -1).mean(1))
    nearest = torch.cdist(prototypes, model.embed(gallery)).argsort()[:, :3]
    partners = rows_in(gallery, fused.partners).view(2, 40)
    assert [set(own.tolist()) for own in partners] == [set(own.tolist()) for own in nearest]
    assert 25 < (rows_in(torch.cat([items, items.flip(3)]), fused.probes) >= 4).sum() < 55
    torch.testing.assert_close(fused.weights, torch.full((80, 3, 3), 0.75), atol=0.02, rtol=0)


def test_ideme_never_trains_with_a_partner_from_the_episodes_classes():
    items, labels = clusters("base", classes=3)
    options = {"flip": False, "warmup_epochs": 0, "alternations": 0, "ways": 2, "queries": 2}
    model, pairs = IDeMeNet(pixel_backbone(), widths=(4,), **options), []
    model.fusion.register_forward_pre_hook(lambda _, inputs: pairs.append(inputs[:2]))
    model.fit(items, labels, quick(2, batch_size=6))
    assert len(pairs) == 6 + 3  # The steps, and a pass for the batch norms' statistics.
    for probes, partners in pairs:
        own, others = (set(labels[rows_in(items, x / 4 + 0.5)]) for x in (probes, partners))
        assert not own & others
    with pytest.raises(ValueError, match="gallery has only 2 base classes"):
        IDeMeNet(pixel_backbone(), **options).fit(items[:12], labels[:12])


@pytest.mark.parametrize("alternations", [0, 1])
def test_ideme_changes_the_backbone_only_in_its_own_stage_and_never_its_statistics(alternations):
    options = {"warmup_epochs": 0, "widths": (4,), "ways": 2, "queries": 2, "sigmoid": True}
    model = IDeMeNet(small_backbone(), alternations=alternations, **options)
    backbone, deformation = state_of(model.embedder), state_of(model.deformation)
    model.fit(*clusters("base", noise=0.8), quick())
    assert "linear.weight" in changed(model.deformation, deformation)
    weights = {name for name, _ in model.embedder.named_parameters()}
    assert changed(model.embedder, backbone) == (weights if alternations else set())


def test_ideme_warms_up_on_blends_within_a_class_and_then_tunes_on_deformed_images():
    items, labels = clusters("base")
    options = {"widths": (4,), "ways": 2, "queries": 2, "flip": False, "copies": 3}
    model = IDeMeNet(small_backbone(), warmup_epochs=1, alternations=1, **options)
    pairs, real = [], []

    def count_real(layer, inputs):
        if torch.is_grad_enabled() and layer.network[2].weight.requires_grad:
            gaps = (inputs[0][:, None] / 4 + 0.5 - items).abs().flatten(2).amax(2).amin(1)
            real.append((gaps < 1e-6).tolist())

    model.fusion.register_forward_pre_hook(lambda _, inputs: pairs.append(torch.stack(inputs[:2])))
    model.embedder.register_forward_pre_hook(count_real)
    model.fit(items, labels, quick(batch_size=24))
    probes, partners = (rows_in(items, x / 4 + 0.5) for x in pairs[0])
    assert labels[probes].tolist() == labels[partners].tolist()
    warmup, _for_statistics, tuning = real
    assert warmup == [*(probes == partners).tolist(), *[True] * 8]
    assert tuning == [True] * 8 + [False] * 24


def reconstruction_error(tuned, images):
    return ((tuned(tuned.latents[:, None])[:, 0] + 1) / 2 - images).abs().mean((1, 2, 3))


@pytest.mark.parametrize(("affine", "count"), [(True, 3), (True, 1), (False, 3)])
def test_tuning_moves_only_scales_and_shifts_and_lowers_the_error(affine, count):
    generator = small_generator(affine)
    images = clusters("", count, 1, (3, 1, 1))[0].expand(-1, -1, SIDE, SIDE)
    before, tuner = state_of(generator), GeneratorTuner(generator, 4, steps=40, rate=0.05)
    shared = state_of(tuner)
    with seeded(0):
        untuned, tuned = GeneratorTuner(generator, 4, steps=0).tune(images), tuner.tune(images)
    assert not changed(generator, before)
    assert not changed(tuner, shared)
    assert generator.training
    assert all(p.requires_grad and p.grad is None for p in generator.parameters())
    assert tuned.names == ["1.weight", "1.bias", "4.weight", "4.bias"]
    assert all((a != b).any(1).all() for a, b in zip(tuned.own, untuned.own, strict=True))
    assert (reconstruction_error(tuned, images) < reconstruction_error(untuned, images) / 3).all()


def test_an_image_is_tuned_regardless_of_the_others_in_its_batch():
    tuner, images = GeneratorTuner(small_generator(), 4, steps=5, rate=0.05), clusters("", 3, 1)[0]
    with seeded(0):
        first = tuner.variations(images[[0, 1]], 2)
    with seeded(0):
        second = tuner.variations(images[[0, 2]], 2)
    torch.testing.assert_close(first[0], second[0])
    assert not torch.allclose(first[1], second[1])
    assert not torch.allclose(first[0, 0], first[0, 1])


def test_the_prior_keeps_tuned_latent_vectors_near_the_origin():
    tuner = GeneratorTuner(small_generator(), 4, steps=100, rate=1e-9, latent_rate=0.05)
    with seeded(0):
        assert tuner.tune(torch.eye(3)[..., None, None]).latents.abs().max() < 0.5


def test_a_perceptual_network_is_matched_too():
    class Red(nn.Module):
        def forward(self, images):
            return {"red": 30 * images[:, 0]}

    def red_error(perceptual):
        tuner = GeneratorTuner(small_generator(), 4, perceptual=perceptual, steps=40, rate=0.05)
        with seeded(0):
            tuned = tuner.tune(images)
        return ((tuned(tuned.latents[:, None])[:, 0] + 1) / 2 - images)[:, 0].square().mean()

    images = clusters("", 4, 1)[0]
    assert red_error(Red()) < 0.8 * red_error(None)


def test_other_generators_name_what_to_tune():
    layer = nn.utils.spectral_norm(nn.Linear(4, 9))
    generator = nn.Sequential(layer, nn.Linear(9, 9), nn.Unflatten(1, (1, 3, 3)))
    generator(torch.zeros(1, 4))  # After this, deepcopy fails.
    with pytest.raises(ValueError, match="no batch norm"):
        GeneratorTuner(generator, 4)
    with pytest.raises(ValueError, match=r"also names '1\.b'"):
        GeneratorTuner(generator, 4, also={"1.b": 0.1})
    with pytest.raises(ValueError, match=r"fails on latents \[1, 5\]"):
        GeneratorTuner(generator, 5, also={"1": 0.1})
    tuned = GeneratorTuner(generator, 4, steps=2, also={"1": 0.1}).tune(clusters("", 2, 1)[0])
    assert tuned.names == ["1.weight", "1.bias"]
    assert tuned.sample(5).shape == (2, 5, 1, 3, 3)


def test_the_query_loss_of_ideme_and_metairnet_cannot_be_lowered_by_scaling_the_features():
    support, queries = clusters("", 2, 6, (3, 5))[0].view(2, 6, 3, 5).unbind()
    loss, labels = PrototypeLoss("cpu"), torch.arange(3)
    center = queries.mean((0, 1))
    expected = loss(support, labels, queries, center)
    torch.testing.assert_close(loss(100 * support, labels, 100 * queries, 100 * center), expected)


def test_metairnet_fuses_a_probe_with_its_own_generated_images():
    colours, labels = clusters("novel", 4, 1, (3, 1, 1))
    images = colours.expand(-1, -1, SIDE, SIDE)
    tuner = GeneratorTuner(small_generator(), 4, steps=30, rate=0.05)
    model = MetaIRNet(small_backbone(), tuner, copies=2, ways=2, queries=2)
    fused = model.fit(*clusters("base", 2, 3), quick(0)).fuse(images, labels)
    nearest = torch.cdist(fused.partners.flatten(1), images.flatten(1)).argmin(1)
    assert nearest.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_metairnet_learns_to_ignore_a_generator_of_noise():
    class Noise(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)

        def forward(self, latents):
            return 2 * torch.rand(len(latents), 3, SIDE, SIDE) - 1 + 0 * self.norm(latents).sum()

    def faint(prefix, classes, seed):
        images, labels = clusters(prefix, classes, 8, noise=0.4, seed=seed)
        return 0.45 + 0.1 * images, labels

    with seeded(0):
        backbone = Embedder(nn.Sequential(nn.Flatten(), nn.Linear(108, 32)), PLAIN)
    model = MetaIRNet(backbone, GeneratorTuner(Noise(), 4, steps=0), widths=(4,), queries=5)
    before = state_of(model)
    model.fit(*faint("base", 30, 0), quick(15, 60, rate=5e-3))
    assert {"weigher.linear.weight", "embedder.network.1.weight"} <= changed(model, before)
    images, labels = faint("novel", 8, 1)
    fused = model.fuse(images[::8], labels[::8])
    assert fused.weights.mean() > 0.9  # They start at 0.75.
    assert np.mean(model.score(images, draw_episodes(labels, 10, queries=5))) > 70
