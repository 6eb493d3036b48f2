from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

from univfast import universal
from univfast.data import WordVectors
from univfast.metrics import recall_at_k
from univfast.training import Training
from univfast.universal import Amecon, TwoBranch, train_amecon, train_two_branch, two_branch

TRAINING = Training(20, 40, 0.01, 0, "adam", progress=False)
SMALL = {"hidden": 64, "dim": 8}


def pairs(causes, seed=0):
    """Two linear views of the same causes, with one to three shuffled texts for each image."""
    views, generator = np.random.default_rng(9), np.random.default_rng(seed)
    rows = np.arange(len(causes))
    owners = generator.permutation(rows.repeat(1 + rows % 3))
    images, texts = (causes @ views.normal(size=(causes.shape[1], width)) for width in (12, 10))
    return images, texts[owners] + 0.05 * generator.normal(size=(len(owners), 10)), owners


CAUSES = np.random.default_rng(0).normal(size=(160, 6))


def test_two_branches_retrieve_new_pairs_and_survive_a_file(tmp_path):
    model = train_two_branch(*pairs(CAUSES[:120]), TRAINING, margin=0.2, **SMALL)
    images, texts, owners = pairs(CAUSES[120:])
    embedded = model.embed_images(images), model.embed_texts(texts)
    assert (recall_at_k(*embedded, owners)["R@1"] > 70).all()  # Chance is 2.5.
    model.save(tmp_path / "model")
    loaded = TwoBranch.load(tmp_path / "model").train()
    np.testing.assert_array_equal(loaded.embed_images(images), embedded[0])
    np.testing.assert_array_equal(loaded.embed_texts(texts), embedded[1])
    assert loaded.text_branch.training


@given(st.integers(0, 99), st.integers(2, 13))
def test_ranking_loss_is_the_published_one(seed, count):
    generator = torch.Generator().manual_seed(seed)
    images, texts = (F.normalize(torch.randn(n * count, 6, generator=generator)) for n in (1, 2))
    owners, wanted = torch.arange(2 * count) % count, 0

    def cost(anchor, match, others):
        costs = (0.3 + (anchor - match).norm() - (anchor - others).norm(dim=1)).relu()
        return costs.sort(descending=True).values[:10].mean()

    for t, i in enumerate(owners):
        wanted += 1.5 * cost(texts[t], images[i], images[torch.arange(count) != i])
        wanted += cost(images[i], texts[t], texts[owners != i])
        wanted += 0.05 * cost(texts[t], texts[t - count], texts[owners != i])
    found = two_branch.ranking_loss(images, texts, 0.3)
    assert found.item() == pytest.approx(wanted.item() / len(texts), abs=1e-4)


def test_clusters_need_both_modalities():
    kinds = np.arange(40) % 4
    images, texts = 50 * torch.eye(2)[kinds // 2], torch.eye(2)[kinds % 2].repeat(2, 1)
    found = two_branch.cluster_pairs(images, texts, torch.arange(80) % 40, 100, seed=0)
    assert adjusted_rand_score(kinds, found) == 1


def test_a_checkpoint_is_resumed_only_with_the_same_texts(tmp_path):
    training = replace(TRAINING, epochs=2, checkpoints=tmp_path)
    images, texts, owners = pairs(CAUSES[:20])
    first, again = (train_two_branch(images, texts, owners, training, **SMALL) for _ in range(2))
    torch.testing.assert_close(first.state_dict(), again.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="texts"):
        train_two_branch(images, texts + 1, owners, training, **SMALL)


# Five concepts of three synonyms each. Training captions never use the third.
SYNONYMS = np.array(
    [
        ["dog", "sea", "ball", "grass", "bike"],
        ["puppy", "ocean", "toy", "lawn", "cycle"],
        ["hound", "waves", "frisbee", "field", "moped"],
    ]
).T
NEAR = np.eye(5).repeat(3, 0) + 0.05 * np.random.default_rng(0).normal(size=(15, 5))
WORDS = WordVectors([*SYNONYMS.flat, "the"], [*NEAR, np.ones(5)])
SCENES = np.array([(a, b) for a in range(5) for b in range(a)])


def scenes(count, synonyms):
    shown = SCENES.repeat(count, 0)
    images = np.eye(5)[shown].sum(1) + 0.1 * np.random.default_rng(count).normal(
        size=(len(shown), 5)
    )
    captions = [f"The {a.title()}, the {b}." for s in synonyms for a, b in SYNONYMS[shown, s]]
    return images, captions, np.tile(np.arange(len(shown)), len(synonyms))


@pytest.fixture(scope="module")
def amecon():
    return train_amecon(*scenes(8, [0, 1]), WORDS, TRAINING, hidden=32)


def test_amecon_retrieves_by_words_that_no_training_caption_had(amecon, tmp_path):
    amecon.save(tmp_path / "model")
    images, captions, owners = scenes(1, [2])
    for model in (amecon, Amecon.load(tmp_path / "model")):
        table = recall_at_k(model.embed_images(images), model.embed_texts(captions, WORDS), owners)
        assert (table["R@1"] == 100).all()


def test_amecon_codes_are_one_bit_for_each_cluster_of_synonyms(amecon):
    codes = amecon.embed_texts(["dog", "puppy hound", "dog sea", "the xyzzy", ""], WORDS)
    assert codes.shape == (5, 5)
    assert codes.sum(1).tolist() == [1, 1, 2, 0, 0]
    np.testing.assert_array_equal(codes[0], codes[1])
    assert not amecon.embed_texts(["the"], WORDS).any()


def test_a_model_behind_a_backbone_is_an_image_representation(amecon, tmp_path):
    backbone = torch.nn.Conv2d(3, 5, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    for head in (amecon, TwoBranch(5, 4, **SMALL)):
        whole, images = torch.nn.Sequential(*backbone, head).eval(), torch.rand(2, 3, 8, 8)
        universal.save(whole, tmp_path / "whole")
        wanted = head.embed_images(whole[:3](images))
        torch.testing.assert_close(universal.load(tmp_path / "whole")(images), wanted)


def test_bad_input(amecon):
    images, captions, owners = scenes(1, [0])
    with pytest.raises(ValueError, match="image 9 has no match"):
        train_two_branch(images, images, owners.clip(max=8))
    with pytest.raises(ValueError, match="have 0 words with a vector"):
        train_amecon(images, ["the"] * 10, owners, WORDS)
    with pytest.raises(TypeError, match="caption 9 must be a string, got nan"):
        train_amecon(images, [*captions[:9], np.nan], owners, WORDS)
    with pytest.raises(TypeError, match="the one string"):
        amecon.embed_texts("a dog", WORDS)
    with pytest.raises(ValueError, match=r"images must have shape \[n, 5\]"):
        amecon.embed_images(images[:, 1:])
    with pytest.raises(ValueError, match="words has 2 dimensions"):
        amecon.embed_texts(["dog"], WordVectors(["dog"], [[1, 2]]))
