"""The baseline that trains a whole network, its rate and epochs chosen on validation images."""

import copy
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
import torch.nn.functional as F
from timm.data import resolve_model_data_config
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from univfast.common.devices import choose_device, choose_precision
from univfast.common.sampling import stratified_folds
from univfast.data import ImageSource, Task
from univfast.data.images.preprocessing import Preprocessing
from univfast.training import Augmentation, Training, train
from univfast.training.images import Images, prepare

BATCH, WEIGHT_DECAY, WARMUP, SMOOTHING, MIN_AREA = 16, 0.05, 0.1, 0.1, 0.5
HEAD_MULTIPLE = 10
FOLDS = 4  # The first is for validation.


class Choice(NamedTuple):
    rate: float
    epochs: int


@dataclass(frozen=True)
class FineTuned:
    """`predictions` are the test images' classes, and the seconds are CPU time.

    The final run's seconds are what a user who knew the choice would pay, so they include loading
    the model, decoding the images and predicting.
    """

    predictions: np.ndarray
    choice: Choice
    validation_losses: dict[Choice, float]
    search_seconds: float
    final_seconds: float


def fine_tune(
    model: str,
    task: Task,
    rates: Sequence[float] = (3e-4, 1e-3, 3e-3),
    epochs: Sequence[int] = (5, 20),
    flip: bool = True,
    seed: int = 0,
) -> FineTuned:
    """Try each rate at the first of `epochs`, then the best at the others, and train on all.

    The default rates suit timm's ResNets. A transformer needs far lower ones. Turn
    `flip` off where left and right matter, as in letters.
    """
    if task.multilabel:
        raise ValueError(f"{task.name} is multi-label: fine-tuning needs one class for each image")
    start = time.process_time()
    tuner = _Tuner(model, len(task.classes), flip, seed)
    pixels, labels = tuner.read(task.train.images), torch.from_numpy(task.train.labels)
    held = torch.from_numpy(
        stratified_folds(task.train.labels, FOLDS, seed, task.train.groups) == 0
    )

    def validation_loss(choice: Choice) -> float:
        """With each class weighing the same. Accuracy on so few images is too coarse."""
        logits = tuner.logits(tuner.fit(pixels[~held], labels[~held], choice), pixels[held])
        counts = labels[held].bincount(minlength=len(task.classes))
        return F.cross_entropy(logits, labels[held], 1 / counts.clamp(min=1)).item()

    search_start = time.process_time()
    losses = {c: validation_loss(c) for c in (Choice(rate, epochs[0]) for rate in rates)}
    rate = min(losses, key=losses.__getitem__).rate
    losses |= {c: validation_loss(c) for c in (Choice(rate, count) for count in epochs[1:])}
    choice = min(losses, key=losses.__getitem__)
    search = time.process_time() - search_start

    logits = tuner.logits(tuner.fit(pixels, labels, choice), tuner.read(task.test.images))
    final = time.process_time() - start - search
    return FineTuned(logits.argmax(1).numpy(), choice, losses, search, final)


class _Tuner:
    """Trains copies of one pretrained network."""

    def __init__(self, model: str, classes: int, flip: bool, seed: int) -> None:
        network: Any = timm.create_model(
            model.removeprefix("timm/"), pretrained=True, num_classes=classes
        )
        # A random head would send noise into the pretrained layers.
        for parameter in network.get_classifier().parameters():
            nn.init.zeros_(parameter)
        self.pretrained = network
        self.preprocessing = Preprocessing(**resolve_model_data_config(network))
        self.augmentation, self.seed = Augmentation(MIN_AREA, flip), seed
        self.device = choose_device(None)

    def read(self, images: Sequence[ImageSource]) -> Tensor:
        return Images(images).read(range(len(images)), self.preprocessing)

    def fit(self, pixels: Tensor, labels: Tensor, choice: Choice) -> nn.Module:
        network = copy.deepcopy(self.pretrained).to(self.device, memory_format=torch.channels_last)

        def loss(pixels: Tensor, labels: Tensor) -> Tensor:
            logits = network(prepare(pixels, self.preprocessing, self.augmentation))
            return F.cross_entropy(logits, labels, label_smoothing=SMOOTHING)

        training = Training(
            choice.epochs,
            BATCH,
            choice.rate,
            WEIGHT_DECAY,
            "adamw",
            warmup=WARMUP,
            seed=self.seed,
            precision="auto",
            progress=False,
        )
        head = {network.get_classifier(): HEAD_MULTIPLE}
        train(network, (pixels, labels), loss, training, rates=head)
        # Batch norm's running statistics lag after so few steps, and are those of random crops.
        order = np.random.default_rng(self.seed).permutation(len(pixels))
        with self._autocast():
            update_bn(self._batches(pixels[order]), network)
        return network

    @torch.no_grad()
    def logits(self, network: nn.Module, pixels: Tensor) -> Tensor:
        with self._autocast():
            return torch.cat([network(batch) for batch in self._batches(pixels)]).float().cpu()

    def _batches(self, pixels: Tensor) -> Iterator[Tensor]:
        for batch in pixels.tensor_split(max(1, len(pixels) // BATCH)):
            yield prepare(batch.to(self.device), self.preprocessing)

    def _autocast(self) -> torch.autocast:
        reduced = choose_precision("auto", self.device) == "bfloat16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=reduced)
