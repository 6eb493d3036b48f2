"""How a network is trained, and where."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from univfast.common.checks import check_choice, check_integer, check_number, check_positive

_OPTIMIZERS: dict[str, Any] = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}
_SCHEDULES = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "steps": lambda done: 0.1 ** math.floor(3 * done),
    "constant": lambda done: 1.0,
}
# What may change between a checkpoint and the run that resumes from it.
_INCIDENTAL = ("device", "precision", "workers", "checkpoints", "progress")


@dataclass(frozen=True)
class Training:
    """The settings of `train`. Derive one from another with `dataclasses.replace`.

    Args:
        batch_size: The most items in a step, over all processes, unless that would leave batch
            norm a single item.
        optimizer: "sgd" (with momentum 0.9), "adam" or "adamw".
        schedule: "cosine", "steps" (a tenth of the rate after each third) or "constant".
        warmup: The share of the steps over which the rate rises from zero.
        device: By default CUDA where available, else the CPU.
        precision: "float32", "bfloat16" (autocast), or "auto" for the faster on the device.
        workers: Processes that load a `Dataset`.
        checkpoints: A folder that gets a file after every epoch, from which the same run resumes.
    """

    epochs: int = 30
    batch_size: int = 64
    learning_rate: float = 0.01
    weight_decay: float = 5e-4
    optimizer: str = "sgd"
    schedule: str = "cosine"
    warmup: float = 0.0
    seed: int = 0
    device: str | torch.device | None = None
    precision: str = "float32"
    workers: int = 0
    checkpoints: str | os.PathLike[str] | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        checked = {
            "epochs": check_integer("epochs", self.epochs, 0),
            "batch_size": check_integer("batch_size", self.batch_size, 1),
            "learning_rate": check_positive("learning_rate", self.learning_rate),
            "weight_decay": check_number("weight_decay", self.weight_decay, 0),
            "optimizer": check_choice("optimizer", self.optimizer, _OPTIMIZERS),
            "schedule": check_choice("schedule", self.schedule, _SCHEDULES),
            "warmup": check_number("warmup", self.warmup, 0, 1),
            "seed": check_integer("seed", self.seed, 0, 2**32 - 1),
            "workers": check_integer("workers", self.workers, 0),
        }
        vars(self).update(checked)  # As plain Python numbers, which a checkpoint can hold.

    def essentials(self) -> dict[str, Any]:
        """The settings that decide the outcome."""
        return {name: value for name, value in vars(self).items() if name not in _INCIDENTAL}

    def make_optimizer(self, rates: Mapping[nn.Parameter, float]) -> torch.optim.Optimizer:
        """One group for each multiple of the learning rate, which `set_rate` applies."""
        groups = [
            {"params": [p for p, own in rates.items() if own == rate], "multiple": rate}
            for rate in sorted(set(rates.values()))
        ]
        fused = all(p.device.type in ("cpu", "cuda") for p in rates)
        return _OPTIMIZERS[self.optimizer](groups, weight_decay=self.weight_decay, fused=fused)

    def set_rate(self, optimizer: torch.optim.Optimizer, step: int, steps: int) -> None:
        """Give the optimizer the schedule's rates for `step`, counted from 0, of `steps`."""
        ramp = min(1, (step + 1) / max(1, self.warmup * steps))
        rate = self.learning_rate * ramp * _SCHEDULES[self.schedule](step / steps)
        for group in optimizer.param_groups:
            group["lr"] = rate * group["multiple"]


@contextmanager
def seeded(*seeds: int) -> Iterator[None]:
    """Seed torch from `seeds`, and give the caller's random state back afterwards."""
    seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    cards = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(cards):
        torch.default_generator.manual_seed(seed)
        for card in cards:
            torch.cuda.default_generators[card].manual_seed(seed)
        yield
