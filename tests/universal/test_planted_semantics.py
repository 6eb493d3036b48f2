"""Each method beats its baseline on a problem built for it, and does not without its key term."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.cross_decomposition import CCA

from univfast.data import Hierarchy, WordVectors
from univfast.metrics import average_precision, recall_at_k
from univfast.training import Training
from univfast.universal import ConceptBank, SemanticCode, train_amecon, train_two_branch, two_branch

CONCEPTS, DIM = 60, 96
NAMES = [f"c{concept}" for concept in range(CONCEPTS)]
SMALL = {"hidden": 64, "dim": 16}


@pytest.fixture
def random():
    return np.random.default_rng(0)


def seen(shown, noise, random):
    """Features with an axis for each concept that is shown, in noise."""
    signal = F.pad(torch.as_tensor(shown).float(), (0, DIM - shown.shape[-1]))
    return signal + noise * torch.from_numpy(random.normal(size=signal.shape)).float()


@pytest.fixture
def bank(random):
    classes = np.arange(10 * CONCEPTS) % CONCEPTS
    features = seen(np.eye(CONCEPTS)[classes], 0.05, random)
    return ConceptBank(random.normal(size=(300, DIM))).add(features, [NAMES[c] for c in classes])


def retrieval_map(codes, classes):
    """Each image is a query for the others of its class."""
    relevant = (classes[:, None] == classes) - 2 * np.eye(len(classes), dtype=int)
    return average_precision(F.normalize(codes) @ F.normalize(codes).T, relevant)


def several(count, *shape, random):
    """Marks `count` of the last axis."""
    return random.random(shape).argsort() < count


def test_semfeat_drops_the_weak_concepts_that_mislead_a_search(bank, random):
    classes = np.arange(120) % 20
    shown = np.hstack([np.eye(20)[classes], 0.8 * several(4, 120, 40, random=random)])
    images = seen(shown, 0.02, random)
    sparse, dense = (SemanticCode(bank, k, content_based=False)(images) for k in (1, CONCEPTS))
    pooled, sparse, dense = (retrieval_map(codes, classes) for codes in (images, sparse, dense))
    assert sparse > 95
    assert max(pooled, dense) < 80


@pytest.mark.parametrize("rule", ["entropy", "threshold"])
def test_cbs_names_as_many_objects_as_there_are(bank, random, rule):
    shown = several(np.tile([1, 5], 60)[:, None], 120, CONCEPTS, random=random)
    images = seen(shown, 0.15, random)
    by_content = SemanticCode(bank, 3, rule=rule).fit(images)(images).numpy() > 0
    fixed = SemanticCode(bank, 3, content_based=False)(images).numpy() > 0
    ranks = bank(images).argsort(descending=True).argsort().numpy()
    by_another_image = ranks < random.permutation(by_content.sum(1))[:, None]
    assert by_content.sum() == fixed.sum()
    assert shown[by_content].mean() > shown[fixed].mean() + 0.08
    assert shown[by_another_image].mean() < shown[fixed].mean() + 0.05


def test_cle_finds_an_object_that_one_region_shows_among_cluttered_ones(bank, random):
    classes = np.arange(120) % 20
    shown = np.dstack([np.zeros((120, 5, 20)), several(5, 120, 5, 40, random=random)])
    shown[np.arange(120), random.integers(5, size=120)] = np.eye(CONCEPTS)[classes]
    views = seen(np.hstack([shown.mean(1, keepdims=True), shown]), 0.15, random)
    code = SemanticCode(bank, 1, content_based=False)
    codes = code(views), code(views[:, 0]), bank(views).amax(1)
    cle, whole_image, unconstrained = (retrieval_map(own, classes) for own in codes)
    assert cle > max(whole_image, unconstrained) + 15


def test_dcl_finds_a_broad_concept_that_no_one_plane_separates(random):
    """Each broad concept's kinds lie in opposite directions."""
    kinds, axes = np.arange(320) % 16, np.vstack([np.eye(8), -np.eye(8)])
    train, test = (seen(axes[kinds], 0.1, random) for _ in range(2))
    narrow, broad = NAMES[:16], [f"broad{kind % 4}" for kind in range(16)]
    bank = ConceptBank(train).add(train, [(narrow[kind], broad[kind]) for kind in kinds])
    columns, truth = [bank.names.index(name) for name in broad[:4]], np.eye(4)[kinds % 4]
    levels = dict.fromkeys(narrow, "subordinate") | dict.fromkeys(broad, "superordinate")

    def broad_map(parents):
        hierarchy = parents and Hierarchy(dict.fromkeys(broad) | parents, levels)
        code = SemanticCode(bank, 4, content_based=False, hierarchy=hierarchy)
        return average_precision(code(test)[:, columns], truth)

    semfeat = broad_map(None)
    assert broad_map(dict(zip(narrow, broad, strict=True))) > semfeat + 50
    assert broad_map(dict.fromkeys(narrow)) < semfeat + 5  # Nothing is under the broad ones.


def training(epochs):
    return Training(epochs, 64, 0.01, 0, "adam", device="cpu", progress=False)


def mean_recall(images, texts):
    return recall_at_k(images, texts, np.arange(len(images))).to_numpy().mean()


def test_two_branches_match_what_no_linear_map_can(random, monkeypatch):
    """A text tells the size of each cause, and not its sign."""
    causes = random.normal(size=(400, 4))
    images, texts = np.c_[causes, np.full(400, 2)], np.c_[np.abs(causes) - 0.8, np.ones(400)]

    def recall():
        pairs = images[:320], texts[:320], np.arange(320)
        model = train_two_branch(*pairs, training(8), margin=0.2, **SMALL)
        return mean_recall(model.embed_images(images[320:]), model.embed_texts(texts[320:]))

    cca = CCA(4).fit(images[:320, :4], texts[:320, :4])
    linear = mean_recall(*cca.transform(images[320:, :4], texts[320:, :4]))
    assert recall() > linear + 18
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda _, rows: rows)
    assert recall() < linear + 12


def test_clusters_gather_the_kinds_that_a_ranking_loss_scatters(random, monkeypatch):
    kinds = np.arange(260) % 10
    images, texts = np.eye(10, 60)[kinds] + 0.16 * random.normal(size=(2, 260, 60))

    def same_kind_map(**options):
        pairs = images[:160], texts[:160], np.arange(160)
        model = train_two_branch(*pairs, training(10), **SMALL, **options)
        scores = model.embed_images(images[160:]) @ model.embed_texts(texts[160:]).T
        return average_precision(scores, kinds[160:, None] == kinds[160:])

    ranking_alone = same_kind_map()
    assert same_kind_map(clusters=10) > ranking_alone + 15
    monkeypatch.setattr(two_branch, "_CLUSTER_SCALE", 1)  # Logits too small to teach.
    assert same_kind_map(clusters=10) < ranking_alone + 5


def test_amecon_pools_synonyms_that_are_each_too_rare_to_learn(random):
    concepts, synonyms = 12, 40
    words = [f"w{index}" for index in range(concepts * synonyms)]
    near = np.eye(concepts).repeat(synonyms, 0) + 0.1 * random.normal(size=(len(words), concepts))
    shown = random.random((160, concepts)).argsort()[:, :3]
    images = seen(np.eye(concepts)[shown].sum(1), 0.1, random)[:, :concepts]
    said = shown * synonyms + random.integers(synonyms, size=shown.shape)
    captions = [" ".join(words[index] for index in row) for row in said]

    def recall(vectors, count):
        known, pairs = WordVectors(words, vectors), (images[:100], captions[:100], np.arange(100))
        model = train_amecon(*pairs, known, training(10), concepts=count, hidden=64)
        codes = model.embed_texts(captions[100:], known)
        return mean_recall(model.embed_images(images[100:]), codes)

    word_by_word = recall(near, len(words))
    assert recall(near, concepts) > word_by_word + 40
    assert recall(random.permutation(near), concepts) < word_by_word  # Clusters without meaning.
