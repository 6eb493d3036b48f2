"""Compute a task's features under every encoder, passing each image through the backbone once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from univfast.data import Task
from univfast.evaluation.encoders import Encoders
from univfast.features import Backbone, Outputs

# Maps wait in memory until the encoders are fitted; all later ones are encoded and dropped.
MAX_HELD_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Features:
    """One row per image, in the order of the task's splits."""

    train: NDArray[np.float32]
    test: NDArray[np.float32]


def extract_features(
    task: Task,
    backbone: Backbone,
    encoders: Encoders,
    *,
    device: torch.device,
    batch_size: int,
    seed: int,
    advance: Callable[[int], None],
) -> dict[str, Features]:
    """Fit `encoders` to a sample of the training images, and return features by encoder name.

    `advance` is told the number of images in each finished batch.
    """
    images = task.train.images + task.test.images
    n_train = len(task.train)
    sample_size = _images_that_fit(backbone) if encoders.needs_fitting else 0
    sample_rows = np.random.default_rng(seed).permutation(n_train)[:sample_size]
    other_rows = np.setdiff1d(np.arange(len(images)), sample_rows)
    features: dict[str, NDArray[np.float32]] = {}

    def run(rows: NDArray[np.int64]) -> Iterator[Outputs]:
        for outputs in backbone.stream([images[row] for row in rows], batch_size, device):
            if not outputs.pooled.isfinite().all():
                raise ValueError(f"{backbone.name} gives NaN or infinite features on {task.name}")
            advance(len(outputs.pooled))
            yield outputs

    def encode(rows: NDArray[np.int64], batches: Iterable[Outputs]) -> None:
        for start, outputs in zip(range(0, len(rows), batch_size), batches, strict=True):
            for name, codes in encoders(outputs).items():
                if name not in features:
                    features[name] = np.empty((len(images), codes.shape[1]), np.float32)
                features[name][rows[start : start + batch_size]] = codes.cpu().numpy()

    with backbone.frozen_on(device):
        sample = list(run(sample_rows))
        encoders.fit(sample, seed)
        encode(sample_rows, sample)
        del sample
        encode(other_rows, run(other_rows))
    return {name: Features(rows[:n_train], rows[n_train:]) for name, rows in features.items()}


def _images_that_fit(backbone: Backbone) -> int:
    layer = backbone.map_layer
    assert layer is not None, "only encoders of maps are fitted"
    map_bytes = layer.channels * layer.height * layer.width * torch.float32.itemsize
    return max(1, MAX_HELD_BYTES // map_bytes)
