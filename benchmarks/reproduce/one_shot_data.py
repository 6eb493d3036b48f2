"""The classes, episodes and small networks of one_shot.py."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from univfast.common.sampling import first_of_each
from univfast.data import load_task
from univfast.features import Embedder, Preprocessing
from univfast.training import Training, train
from univfast.training.images import Images
from univfast.training.settings import seeded

SIDE, FRAMES, LATENT = 16, 16, 32
WIDTHS = (32, 48, 64)
PREPROCESSING = Preprocessing((3, SIDE, SIDE), 1.0, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))


@dataclass(frozen=True)
class Labelled:
    items: Tensor
    labels: np.ndarray

    def take(self, rows: np.ndarray) -> "Labelled":
        return Labelled(self.items[rows], self.labels[rows])

    def split_classes(self, *counts: int) -> list["Labelled"]:
        """Deal the classes out at random."""
        classes = np.random.default_rng(0).permutation(np.unique(self.labels))
        groups = np.split(classes, np.cumsum(counts))[:-1]
        return [self.take(np.isin(self.labels, group)) for group in groups]

    def halves(self) -> tuple["Labelled", "Labelled"]:
        """Half of each class, and the rest."""
        _, codes, sizes = np.unique(self.labels, return_inverse=True, return_counts=True)
        first = np.isin(np.arange(len(codes)), first_of_each(codes, sizes.min() // 2, seed=0))
        return self.take(first), self.take(~first)


def read_images(path: Path) -> Labelled:
    """Both of the file's splits: here it is the classes that are held out."""
    task = load_task(path)
    images = Images(task.train.images + task.test.images)
    labels = np.array(task.classes)[np.concatenate([task.train.labels, task.test.labels])]
    return Labelled(images.read(range(len(images)), PREPROCESSING), labels)


def stick_figure_clips(classes: int, each: int) -> Labelled:
    """Synthetic actions: a figure swings four limbs, each in a way that its class decides.

    A clip starts anywhere in the cycle, and has its own speed, place, colour, style and noise.
    """
    count = classes * each
    with seeded(0):
        rest, reach, phase = torch.rand(3, classes, 1, 4).repeat_interleave(each, 1)
        start, speed = torch.rand(2, count, 1, 1)
        time = start + (0.5 + 0.5 * speed) * torch.linspace(0, 1, FRAMES)[:, None]
        angles = torch.pi * (2 * rest + 0.1 * torch.randn(count, 1, 4))
        angles = angles + reach * torch.sin(2 * torch.pi * (time + phase))
        # Points are complex numbers. The arms start at the neck; the legs and the torso at the hip.
        lines = torch.polar(torch.tensor(0.5), F.pad(angles, (0, 1), value=-torch.pi / 2))
        joints = torch.tensor([-0.25j, -0.25j, 0.25j, 0.25j, 0.25j])
        joints = joints + 0.15 * torch.randn(count, 1, 1, dtype=torch.cfloat)
        axis = torch.linspace(-1, 1, SIDE)
        offsets = (axis + 1j * axis[:, None]) - joints[..., None, None]
        clips = []
        for own, offset in zip(lines[..., None, None], offsets, strict=True):
            along = ((offset * own.conj()).real / 0.5**2).clamp(0, 1)
            ink = (1.3 - 8 * (offset - along * own).abs().amin(1, keepdim=True)).clamp(0, 1)
            paper, colour = 0.4 * torch.rand(3, 1, 1), 0.6 + 0.4 * torch.rand(3, 1, 1)
            frames = paper + ink * (colour - paper)
            clips.append((255 * (frames + 0.1 * torch.randn_like(frames)).clamp(0, 1)).byte())
    return Labelled(torch.stack(clips), np.repeat([f"action {i}" for i in range(classes)], each))


def new_backbone(seed: int) -> Embedder:
    """Blocks of convolution, pooling, batch norm and ReLU, down to a flattened 2 x 2 map."""
    with seeded(seed):
        blocks = [
            (nn.Conv2d(i, o, 3, 1, 1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(o), nn.ReLU())
            for i, o in pairwise((3, *WIDTHS))
        ]
    network = nn.Sequential(*(nn.Sequential(*block) for block in blocks), nn.Flatten())
    return Embedder(network.to(memory_format=torch.channels_last), PREPROCESSING)


def trained_generator(images: Tensor, training: Training) -> nn.Module:
    """The decoder of a variational autoencoder, from `LATENT` numbers to images in [-1, 1]."""
    with seeded(training.seed):
        backbone = new_backbone(training.seed)
        encoder = nn.Sequential(backbone, nn.Linear(backbone.dim, 2 * LATENT))
        decoder = nn.Sequential(
            *(nn.Linear(LATENT, 512), nn.BatchNorm1d(512), nn.ReLU()),
            nn.Unflatten(1, (32, 4, 4)),
            *(nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
            # A last norm lets tuning set the colours.
            *(nn.ConvTranspose2d(16, 3, 4, 2, 1), nn.BatchNorm2d(3)),
        ).to(memory_format=torch.channels_last)

    def loss(pixels: Tensor) -> Tensor:
        wanted = pixels / 127.5 - 1
        means, log_variances = encoder(wanted).float().chunk(2, 1)
        made = decoder(means + torch.randn_like(means) * (log_variances / 2).exp())
        divergence = (means.square() + log_variances.exp() - log_variances - 1).sum() / 2
        return (F.mse_loss(made, wanted, reduction="sum") + divergence) / wanted.numel()

    train(nn.ModuleList([encoder, decoder]), (images,), loss, training, name="generator")
    return decoder
