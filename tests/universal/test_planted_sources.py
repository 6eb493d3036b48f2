"""Each method beats its baseline on a problem built for it, and only with its key term."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import RidgeClassifier
from torch import nn

from univfast.data import Hierarchy
from univfast.features import Backbone, Preprocessing
from univfast.training import Training
from univfast.training.images import prepare
from univfast.training.settings import seeded
from univfast.universal import (
    SourceProblem,
    SourceTrainer,
    group_at_random,
    group_by_clustering,
    split_by_bucbam,
)

TINY = Preprocessing((3, 4, 4), 1.0, mean=(0.5,) * 3, std=(0.05,) * 3)


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def as_images(rows):
    """Images that reach the network as these rows of 48 values."""
    return torch.tensor(0.5 + 0.05 * rows).float().clamp(0, 1).view(-1, 3, 4, 4)


def two_layers(hidden=32, width=8):
    last = nn.Linear(hidden, width), nn.BatchNorm1d(width), nn.ReLU()
    return Backbone("tiny", nn.Sequential(nn.Flatten(), nn.Linear(48, hidden), *last), TINY)


def trainer_of(backbone, generator, epochs=30, rate=0.3):
    seed = int(generator.integers(1000))
    training = Training(epochs, 512, rate, seed=seed, device="cpu", progress=False)
    return SourceTrainer(backbone, training, pretrained=False, augmentation=None)


@torch.no_grad()
def transfer(network, rows, labels, train):
    """The accuracy of a linear classifier on frozen features, fitted to the first rows."""
    X = F.normalize(network(prepare(as_images(rows), TINY))).numpy()
    classifier = RidgeClassifier(0.1).fit(X[:train], labels[:train])
    return 100 * classifier.score(X[train:], labels[train:])


def test_mucale_and_muldip_keep_the_family_likeness_that_an_ensemble_drops(generator):
    """Each class has loud marks of its own and one of its family. The target has new classes."""
    labels = np.arange(128).repeat(3)
    families = np.arange(128) % 4

    def new_classes():
        marks = np.hstack([1.5 * np.eye(4)[families], generator.normal(size=(128, 16))])
        return np.pad(marks, [(0, 0), (0, 28)])[labels] + 0.3 * generator.normal(size=(384, 48))

    rows, target = new_classes(), new_classes()
    source, trainer = SourceProblem.of(as_images(rows), labels), trainer_of(two_layers, generator)

    def score(network):
        return transfer(network, target, families[labels], 192)

    def mucale(families):
        parents = {str(label): f"family {family}" for label, family in enumerate(families)}
        return trainer.mucale(source, Hierarchy(parents | dict.fromkeys(parents.values(), "all")))

    clearly_better = score(trainer.ensemble(source)) + 20
    assert score(mucale(families)) > clearly_better > score(mucale(generator.permutation(families)))
    clustered, dealt = group_by_clustering(source, rows[:, :4], 4), group_at_random(source, 4)
    assert score(trainer.muldip([source, clustered])) > clearly_better
    assert score(trainer.muldip([source, dealt])) < clearly_better


def test_bucbam_keeps_apart_the_looks_that_one_label_runs_together(generator):
    """Each of four classes has four looks, and the target is to tell all sixteen apart."""
    looks, centres = np.tile(np.arange(16), 25), 0.6 * generator.normal(size=(16, 48))
    rows, target = centres[looks] + 0.55 * generator.normal(size=(2, len(looks), 48))
    source, trainer = (
        SourceProblem.of(as_images(rows), looks % 4),
        trainer_of(two_layers, generator),
    )

    def spefinet(finer):
        return transfer(trainer.muldip([source, finer]), target, looks, 48)

    finer = split_by_bucbam(source, rows, clusters=8, min_size=5)
    blind = source.relabelled(looks % 4 + 4 * generator.integers(4, size=len(looks)), "blind")
    ensemble = transfer(trainer.ensemble(source), target, looks, 48)
    assert spefinet(finer) > ensemble + 15 > spefinet(blind)


def test_fsft_mends_a_spent_last_layer_and_spares_a_good_first_one(generator):
    """The first layer passes the signal and stops the noise. Most units after it are dead."""
    with seeded(0):
        spent = two_layers(hidden=8, width=16)
    _, first, _, norm, _ = spent.network
    first.weight.data, norm.bias.data[2:] = torch.eye(8, 48), -9
    labels, noise = np.tile(np.arange(8), 40), [0.2] * 8 + [3] * 40
    rows = np.eye(8, 48)[labels] + noise * generator.normal(size=(len(labels), 48))
    source = SourceProblem.of(as_images(rows[:48]), labels[:48])

    def score(network):
        return transfer(network, rows[48:], labels[48:], 80)

    def continuing(rate):
        return replace(trainer_of(spent, generator, 20, rate), pretrained=True)

    clearly_better = score(continuing(0.1).network(source)) + 30
    assert score(continuing(0.1).fsft(spent, source)) > clearly_better
    assert score(continuing(0.1).fsft(spent, source, alpha=1)) < clearly_better  # Not focused.
    assert score(continuing(0.01).network(source)) < clearly_better  # Slow, but not renewed.
