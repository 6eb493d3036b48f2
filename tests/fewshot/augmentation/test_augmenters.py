"""What holds for every augmenter."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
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
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from sklearn.preprocessing import normalize

from univfast.data import WordVectors
from univfast.features import Embedder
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
from univfast.fewshot.augmentation.inputs import InputDataset
from univfast.training.images import Augmentation

WORDS = WordVectors([f"base{i}" for i in range(8)], np.random.default_rng(0).normal(size=(8, 5)))
SMALL = {"widths": (4,), "ways": 2, "queries": 2}
MAKERS = {
    "trinet": lambda backbone, stages=("0", "2"): DualTriNet(backbone, stages, WORDS),
    "crops": FlipsAndCrops,
    "self_jig": SelfJig,
    "ideme": lambda backbone: IDeMeNet(backbone, warmup_epochs=1, alternations=1, **SMALL),
    "metairnet": lambda backbone: MetaIRNet(
        backbone, GeneratorTuner(small_generator(), 4, steps=1), samples=2, **SMALL
    ),
    "video": VideoSegments,
}
WITH_GALLERY = ["self_jig", "ideme", "video"]


def data(method, prefix, **options):
    frames = (4,) if method == "video" else ()
    return clusters(prefix, shape=(*frames, 3, SIDE, SIDE), seed=len(prefix), **options)


def fitted(method, training=None, **options):
    return MAKERS[method](small_backbone()).fit(
        *data(method, "base"), training or quick(), **options
    )


@pytest.fixture(params=MAKERS, scope="module")
def case(request):
    return request.param, fitted(request.param)


def test_real_features_come_first_and_new_ones_inherit_labels(case):
    method, model = case
    items, labels = data(method, "novel")[0][:3], ["b", "a", "b"]
    features, names = model.augment(items, labels)
    each = {"trinet": 16, "crops": 8, "self_jig": 8, "ideme": 5, "metairnet": 1, "video": 2}[method]
    assert names.tolist() == labels + np.repeat(labels, each).tolist()
    assert features.shape == (len(names), 8)
    assert features[:3].equal(model.embed(items))
    assert not torch.allclose(features[3], features[0])


def test_features_are_centred_on_the_base_classes_and_of_unit_length(case):
    method, model = case
    base, novel = (data(method, prefix)[0] for prefix in ("base", "novel"))
    with torch.no_grad():
        centred = model(PLAIN.as_inputs(novel)) - model(PLAIN.as_inputs(base)).mean(0)
    np.testing.assert_allclose(model.embed(novel), normalize(centred), atol=1e-4)
    lengths = model.augment(novel[:2], [0, 1])[0].norm(dim=1)
    torch.testing.assert_close(lengths, torch.ones_like(lengths))


def test_contrast_alone_does_not_mislead_the_baseline():
    items, labels = clusters("novel", each=10)
    items = 0.5 + (items - 0.5) * torch.tensor([0.05, 1]).repeat(20)[:, None, None, None]
    episodes = draw_episodes(labels, 20, 4, 1, 5)
    assert SelfJig(pixel_backbone()).score(items, episodes, augment=False).min() == 100


def test_an_episode_is_scored_on_the_support_set_that_augment_gives(case):
    method, model = case
    items, labels = data(method, "novel", each=30, noise=0.9)
    gains = []
    for seed in range(4):
        episode = draw_episodes(labels, 1, 4, 1, 25, seed=seed)
        episode = replace(episode, support=np.array([[0, 30, 60, 90]]) + seed)
        means = NearestCentroid().fit(*model.augment(items[seed::30], episode.support_labels))
        peer = KNeighborsClassifier(1, metric="cosine").fit(means.centroids_, means.classes_)
        expected = episode.accuracy(peer.predict(model.embed(items[episode.queries[0]]))[None])
        assert model.score(items, episode) == expected
        gains.append(expected - model.score(items, episode, augment=False))
    assert np.any(gains)


def test_inference_mode_changes_nothing(case):
    method, model = case
    support = data(method, "novel", each=1)
    with torch.inference_mode():
        found = model.augment(*support)[0]
    assert found.equal(model.augment(*support)[0])


def test_a_saved_augmenter_makes_the_same_features(case, tmp_path):
    method, model = case
    model.save(tmp_path / "model.safetensors")
    loaded = type(model).load(tmp_path / "model.safetensors")
    support = data(method, "novel", each=1)
    torch.testing.assert_close(loaded.augment(*support)[0], model.augment(*support)[0])
    assert loaded.base_classes == ["base0", "base1", "base2", "base3"]


def test_base_classes_are_refused_as_novel_or_for_validation(case):
    method, model = case
    items, labels = data(method, "novel")
    episodes = draw_episodes(np.where(labels == "novel1", "base2", labels), 3, 4, 1, 2)
    with pytest.raises(ValueError, match="'base2' is both base and novel"):
        model.score(items, episodes)
    with pytest.raises(ValueError, match="'base2' is both base and validation"):
        fitted(method, validation=(items, episodes))


def test_bad_input_is_named(case):
    method, model = case
    items, labels = data(method, "novel")
    with pytest.raises(ValueError, match="one class for each of 24 items"):
        model.augment(items, labels[1:])
    with pytest.raises(ValueError, match="the label of item 0 is missing"):
        model.augment(items, [np.nan, *labels[1:]])
    with pytest.raises(ValueError, match="two classes or more, got only 'novel0'"):
        model.augment(items[:2], labels[:2])
    with pytest.raises(ValueError, match="not normalised"):
        model.embed(items - 1)
    with pytest.raises(ValueError, match="name row 23, but there are 20"):
        model.score(items[:20], draw_episodes(labels, 9, 4, 1, 5))
    if method != "crops":
        with pytest.raises(ValueError, match="call fit"):
            MAKERS[method](small_backbone()).augment(items, labels)


@pytest.mark.parametrize("method", MAKERS)
def test_fit_repeats_itself_and_leaves_the_callers_things_alone(method, tmp_path):
    backbone, (items, labels) = small_backbone().train(), data(method, "base")
    held_out, names = data(method, "validation")
    options = {"validation": (held_out, draw_episodes(names, 3, 2, 1, 2)), "jitter": Augmentation()}
    weights, pixels, state = state_of(backbone), items.clone(), torch.get_rng_state()
    training = quick(2, checkpoints=tmp_path, precision="bfloat16")

    first = MAKERS[method](backbone).fit(items, labels, training, **options)
    assert not changed(backbone, weights)
    assert backbone.training
    assert items.equal(pixels)
    assert state.equal(torch.get_rng_state())
    assert all(len(stage.scores) == len(stage.losses) > 0 for stage in first.histories.values())

    resumed = MAKERS[method](backbone).fit(items, labels, training, **options)
    assert not changed(resumed, state_of(first))
    with pytest.raises(ValueError, match=r"items|generated"):
        MAKERS[method](backbone).fit(1 - items, labels, training, **options)


@pytest.mark.parametrize("method", ["self_jig", "ideme", "metairnet", "video"])
def test_the_baseline_takes_as_many_steps_and_fuses_nothing(method):
    def trained(augment):
        model, steps = MAKERS[method](small_backbone()), []
        weight = model.embedder.network[2].weight
        weight.register_post_accumulate_grad_hook(lambda _: steps.append(1))
        return model.fit(*data(method, "base"), quick(), augment=augment), len(steps)

    (model, steps), (baseline, baseline_steps) = trained(True), trained(False)
    assert steps == baseline_steps > 0
    assert "network.2.weight" in changed(model.embedder, state_of(baseline.embedder))


@pytest.mark.parametrize("method", WITH_GALLERY)
def test_a_query_in_the_gallery_is_refused_even_as_other_bytes(method):
    model, (items, labels) = fitted(method), data(method, "novel")
    items, episodes = (255 * items).byte(), draw_episodes(labels, 1, 4, 1, 2)
    model.set_gallery(items[episodes.support[0]] / 255).score(items, episodes)
    row = episodes.queries[0, 5]
    with pytest.raises(ValueError, match=f"item {row}, a query of the class '{labels[row]}'"):
        model.set_gallery(items[[row]] / 255).score(items, episodes)


def test_fingerprints_are_taken_on_the_cpu_whatever_the_device():
    """Or a gallery that was set on one device would hide a query that is read on another."""
    items = InputDataset(clusters("novel")[0], PLAIN, False, torch.device("meta"))
    assert items.fingerprints.is_meta  # Pixels on this device could not have been read.


@pytest.mark.parametrize("method", ["self_jig", "ideme"])
def test_episodes_do_not_each_copy_the_gallery(method, monkeypatch):
    model, (items, labels), shapes = fitted(method), data(method, "novel"), []
    cdist = torch.cdist
    monkeypatch.setattr(
        torch, "cdist", lambda a, b: shapes.append((a.ndim, b.shape)) or cdist(a, b)
    )
    model.score(items, draw_episodes(labels, 20, 4, 1, 2))
    assert shapes == [(2, model.gallery.features.shape)]


@pytest.mark.parametrize("method", WITH_GALLERY)
def test_the_gallery_is_embedded_by_the_trained_backbone(method):
    model = fitted(method)
    features = model.gallery.features
    features = features.mean(1) if method == "video" else features
    torch.testing.assert_close(features, model(PLAIN.as_inputs(model.gallery.stored)))


@pytest.mark.parametrize("method", ["ideme", "metairnet"])
def test_a_class_too_small_for_an_episode_is_named(method):
    items, labels = data(method, "base")
    with pytest.raises(ValueError, match="'base0' has 2 images"):
        MAKERS[method](small_backbone()).fit(items[4:], labels[4:], quick())


@pytest.mark.parametrize("method", ["trinet", "self_jig", "ideme", "metairnet"])
def test_a_vision_transformer_learns_from_files(method, tmp_path):
    items, labels = clusters("base", 3, 3)
    files = [tmp_path / f"{row}.png" for row in range(len(items))]
    for file, item in zip(files, items, strict=True):
        Image.fromarray((255 * item).byte().permute(1, 2, 0).numpy()).save(file)
    backbone = Embedder.of(timm.create_model("test_vit", img_size=32, depth=2), size=32)
    stages = [("blocks.0", "blocks.1")] if method == "trinet" else []
    model = MAKERS[method](backbone, *stages).fit(files, labels, quick())
    features, names = model.augment(files[::3], labels[::3])
    assert features.shape == (len(names), 64)
    assert features.isfinite().all()


def test_deep_images_keep_the_scale_of_the_base_classes(tmp_path):
    items, labels = data("self_jig", "base")
    grey = [np.uint8(255 * (x[0] - x.min()) / (x.max() - x.min())) for x in np.asarray(items)]
    deep = [np.rint(image * (4095 / 255)).astype(np.uint16) for image in grey]
    SelfJig(small_backbone()).fit(deep, labels, quick()).save(tmp_path / "model")
    loaded, dark = SelfJig.load(tmp_path / "model"), grey[0] // 8
    assert loaded.embed([np.rint(dark * (4095 / 255)).astype(np.uint16)]).equal(
        loaded.embed([dark])
    )
    assert loaded.gallery.stored.max() > 200


def test_a_gallery_saved_at_another_size_still_knows_its_items():
    items, labels = clusters("novel", shape=(3, 2 * SIDE, 2 * SIDE), seed=0)
    model = SelfJig(small_backbone()).set_gallery(items)
    older = {"gallery.stored": torch.as_tensor(items), "gallery.fingerprints": torch.arange(24)}
    model.load_state_dict(model.state_dict() | older)
    with pytest.raises(ValueError, match="is also in the gallery"):
        model.score(items, draw_episodes(labels, 1, 4, 1, 2))
