"""The choices that hold for a whole evaluation, and the means that all its steps share."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from univfast.common.checks import check_integer
from univfast.common.devices import choose_device, choose_precision
from univfast.common.processes import ProcessGroup
from univfast.common.progress import Progress
from univfast.common.records import Record
from univfast.data.images.reduced import PixelStore
from univfast.evaluation.cache import Cache
from univfast.evaluation.classifiers.few_shot import CLASSIFIERS
from univfast.evaluation.classifiers.probes import PROBES

METRICS = ("balanced", "accuracy")


@dataclass(frozen=True)
class Settings:
    device: torch.device
    precision: str  # It is still "auto" only where bfloat16 would be the faster.
    batch_size: int
    label: str | None
    group: str | None
    images: str | None
    metric: str
    probe: str
    shots: int | None
    seed: int
    episodes: int | None
    ways: int | None
    queries: int | None

    @property
    def balanced(self) -> bool:
        return self.metric == "balanced"

    @classmethod
    def resolve(
        cls,
        *,
        device: str | torch.device | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        label: str | None = None,
        group: str | None = None,
        images: str | os.PathLike[str] | None = None,
        metric: str = "balanced",
        probe: str | None = None,
        shots: int | None = None,
        seed: int = 0,
        episodes: int | None = None,
        ways: int | None = None,
        queries: int | None = None,
    ) -> Self:
        """Check the arguments of `evaluate`, and fill in those that depend on the hardware."""
        device = choose_device(device)
        if choose_precision(precision, device) == "float32":
            precision = "float32"
        if metric not in METRICS:
            raise ValueError(f"metric must be {' or '.join(METRICS)}, got {metric!r}")
        batch_size = default_batch_size(device) if batch_size is None else batch_size
        batch_size = check_integer("batch_size", batch_size, 1)
        episodes, ways = _count("episodes", episodes, 2), _count("ways", ways, 2)
        shots, queries = _count("shots", shots, 1), _count("queries", queries, 1)
        if episodes:
            shots = shots or 1
        elif ways or queries:
            raise ValueError("ways and queries shape episodes: give the number of episodes too")
        known = CLASSIFIERS if episodes else tuple(PROBES)
        probe = known[0] if probe is None else probe
        if probe not in known:
            use = "for episodes" if episodes else "without episodes"
            raise ValueError(f"unknown probe {probe!r} {use}: expected one of {', '.join(known)}")
        if not 0 <= seed < 2**32:
            raise ValueError(f"seed must be between 0 and 2**32 - 1, got {seed}")
        images = None if images is None else str(Path(images).absolute())
        return cls(
            device=device,
            precision=precision,
            batch_size=batch_size,
            label=label,
            group=group,
            images=images,
            metric=metric,
            probe=probe,
            shots=shots,
            seed=seed,
            episodes=episodes,
            ways=ways,
            queries=queries,
        )


@dataclass(frozen=True)
class Run:
    settings: Settings
    cache: Cache
    pixels: PixelStore
    processes: ProcessGroup
    progress: Progress

    def cached(self, key: object, compute: Callable[[], Record]) -> Record:
        """For all processes: the main one's entry, which it computes and stores if need be."""
        cache = self.cache
        return self.processes.broadcast(lambda: cache.get(key) or cache.put(key, compute()))


def default_batch_size(device: torch.device) -> int:
    """A CPU is fastest while the activations stay small."""
    return 8 if device.type == "cpu" else 64


def _count(name: str, value: int | None, least: int) -> int | None:
    return None if value is None else check_integer(name, value, least)
