"""Tiny networks and planted data for the tests of the augmenters."""

import numpy as np
import torch
from torch import nn

from univfast.features import Embedder, Preprocessing
from univfast.training import Training
from univfast.training.settings import seeded

SIDE = 6
PLAIN = Preprocessing((3, SIDE, SIDE), 1.0, mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25))


def quick(epochs=1, batch_size=16, rate=1e-2, **others):
    return Training(epochs, batch_size, rate, 0, "adam", device="cpu", progress=False, **others)


def pixel_backbone():
    """Its features are the normalised pixels."""
    return Embedder(nn.Flatten(), PLAIN)


def small_backbone():
    with seeded(0):
        first = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4))
        return Embedder(nn.Sequential(first, nn.ReLU(True), nn.Conv2d(4, 8, 3, 2)), PLAIN)


def small_generator(affine=True):
    with seeded(0):
        generator = nn.Sequential(
            *(nn.Linear(4, 36), nn.BatchNorm1d(36, affine=affine), nn.Unflatten(1, (4, 3, 3))),
            *(
                nn.ConvTranspose2d(4, 24, 2, 2),
                nn.BatchNorm2d(24, affine=affine),
                nn.LeakyReLU(0.3),
            ),
            *(nn.Conv2d(24, 3, 1), nn.Tanh()),
        )
        generator(torch.randn(8, 4))  # Moves the running statistics.
    return generator


def clusters(prefix, classes=4, each=6, shape=(3, SIDE, SIDE), noise=0.1, seed=0):
    """Items in [0, 1] around a random centre for each class, and their classes' names."""
    with seeded(seed):
        centres = torch.rand(classes, *shape).repeat_interleave(each, 0)
        items = (1 - noise) * centres + noise * torch.rand_like(centres)
    return items, np.repeat([f"{prefix}{number}" for number in range(classes)], each)


def state_of(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def changed(module, before):
    """The names of the tensors that are not bit-identical to those in `before`."""
    return {name for name, now in module.state_dict().items() if not now.equal(before[name])}
