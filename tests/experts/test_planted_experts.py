"""Each method, on a problem made for it, beats its baseline, but not with its key term off."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import softmax
from sklearn.preprocessing import normalize
from torch import nn

import univfast as uf
from univfast.experts import AuxiliaryHeads
from univfast.training import Training, train
from univfast.training.settings import seeded

SEED = 0


def test_averaged_svms_beat_one_that_sees_as_many_negatives():
    """With many classes, one draw of negatives leaves each class's scores at a level of its own."""
    random = np.random.default_rng(SEED)
    labels, known = np.arange(6000) % 120, 600
    rows = normalize(random.normal(size=(120, 100))[labels] + 1.7 * random.normal(size=(6000, 100)))

    def accuracy(rounds, fraction):
        svm = uf.AveragedLinearSVM(
            10, n_rounds=rounds, negative_fraction=fraction, random_state=SEED
        )
        return svm.fit(rows[:known], labels[:known]).score(rows[known:], labels[known:])

    same_cost = accuracy(1, 0.3)
    assert 1 - accuracy(3, 0.1) < 0.9 * (1 - same_cost)
    assert accuracy(1, 0.1) < same_cost


def test_super_coding_is_not_drowned_by_a_burst_of_one_word():
    """Every word hints at the class. The Fisher vector weighs each by how often it occurs."""
    random, words, labels = np.random.default_rng(SEED), 16, np.arange(400) % 2
    means = 20 * np.arange(words)[:, None].repeat(4, 1)
    mixture = [np.float32(own) for own in (np.full(words, 1 / words), means, np.ones((words, 4)))]
    shifts = random.normal(size=(400, words, 4)) + 0.5 * (labels[:, None, None] - 0.5)
    usual = np.tile(np.arange(words), (400, 4))
    occurring = np.hstack([usual, random.integers(words, size=(400, 1)).repeat(1500, 1)])
    x = np.float32(np.take_along_axis(means + shifts, occurring[..., None], 1))

    def accuracy(codes):
        return uf.LinearSVM().fit(codes[:100], labels[:100]).score(codes[100:], labels[100:])

    fisher = accuracy(uf.ops.fisher_vector(x, *mixture))
    assert accuracy(uf.ops.super_coding(x, *mixture)) > fisher + 0.2
    # So large a relevance hides each word's own count.
    assert accuracy(uf.ops.super_coding(x, *mixture, relevance=1e6)) < fisher + 0.02


def test_fusion_needs_its_temperatures_and_its_weights():
    """Two good experts on very different scales, and six copies of a poor one."""
    random, labels = np.random.default_rng(SEED), np.arange(3000) % 6
    noise = random.normal(size=(3000, 3, 6))
    scores = (noise + np.eye(6)[labels, None] * [[1.6], [1.6], [1]]) * [[0.01], [30], [1]]
    scores = scores[:, [0, 1, *[2] * 6]]
    fusion = uf.WeightedFusion("scores").fit(scores[:1000], labels[:1000])
    scores, labels = scores[1000:], labels[1000:]

    def accuracy(probabilities):
        return np.mean(probabilities.argmax(1) == labels)

    best = max(map(accuracy, scores.swapaxes(0, 1)))
    assert fusion.score(scores, labels) > best + 0.1
    assert accuracy(fusion.weights_ @ softmax(scores, 2)) < best + 0.02
    assert accuracy(fusion.transform(scores).mean(1)) < best + 0.02


def test_adaptive_rectification_votes_only_where_votes_help():
    """Among classes 0 to 5 the expert is unsure, but nothing could do better. Among 6 to 11 it is
    wrong, but repeats itself: each of 300 kinds of image has a prediction and a label of its own.
    """
    random = np.random.default_rng(SEED)
    kinds, kind_labels = 0.5 * random.normal(size=(300, 6)), random.integers(6, 12, 300)

    def draw(count):
        logits = np.full((2 * count, 12), -20.0)
        truth, kind = random.integers(6, size=count), random.integers(300, size=count)
        logits[:count, :6] = random.normal(size=(count, 6)) + np.eye(6)[truth]
        logits[count:, 6:] = kinds[kind]
        return softmax(logits, 1), np.concatenate([truth, kind_labels[kind]])

    bank, test = draw(1000), draw(1000)
    fixed = uf.Rectifier(False).fit(*bank).score(*test)
    assert uf.Rectifier().fit(*bank).score(*test) > fixed + 0.03
    assert uf.Rectifier(n_judges=2000).fit(*bank).score(*test) < fixed + 0.005


def test_auxiliary_heads_teach_layers_that_the_gradient_hardly_reaches():
    """The class is in one of 64 channels, and the weak upper layers pass little gradient down."""
    with seeded(SEED):
        images = torch.randn(1536, 64, 1, 1)
    labels = (images[:, 0, 0, 0] > 0).long()

    def accuracy(weight):
        with seeded(SEED):
            upper = [layer for _ in range(4) for layer in (nn.Conv2d(8, 8, 1), nn.Tanh())]
            network = nn.Sequential(nn.Conv2d(64, 8, 1), *upper, nn.Flatten(), nn.Linear(8, 2))
            model = AuxiliaryHeads(network, 2, {"0": 8}, weight or 0)
        loss = model.loss
        if weight is None:
            model, loss = network, lambda x, y: F.cross_entropy(network(x), y)
        train(model, (images[:1024], labels[:1024]), loss, Training(1, 16, 0.05, progress=False))
        return (network(images[1024:]).argmax(1) == labels[1024:]).float().mean().item()

    plain = accuracy(None)
    assert accuracy(0.3) > plain + 0.15
    assert accuracy(0) < plain + 0.02
