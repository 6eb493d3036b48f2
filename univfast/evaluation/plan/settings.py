"""The choices that hold for a whole evaluation, and the means that all its steps share."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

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
from univfast.evaluation.encoders import FUSED

METRICS = ("balanced", "accuracy")

_LEAST_COUNTS = {"batch_size": 1, "size": 1, "episodes": 2, "ways": 2, "shots": 1, "queries": 1}


@dataclass(frozen=True)
class Settings:
    device: torch.device
    precision: str  # It is still "auto" only where bfloat16 would be the faster.
    batch_size: int
    size: int | None
    label: str | None
    group: str | None
    images: str | None
    metric: str
    probe: str
    fused_probe: str
    shots: int | None
    seed: int
    episodes: int | None
    ways: int | None
    queries: int | None

    @property
    def balanced(self) -> bool:
        return self.metric == "balanced"

    def probe_for(self, encoder: str) -> str:
        return self.fused_probe if encoder == FUSED else self.probe

    @classmethod
    def resolve(cls, **arguments: Any) -> Self:
        """Pick and check its arguments of `evaluate`, and fill in those that were left open."""
        own = SimpleNamespace(**{field.name: arguments.get(field.name) for field in fields(cls)})
        own.device = choose_device(own.device)
        if choose_precision(own.precision, own.device) == "float32":
            own.precision = "float32"
        if own.metric not in METRICS:
            raise ValueError(f"metric must be {' or '.join(METRICS)}, got {own.metric!r}")
        for name, least in _LEAST_COUNTS.items():
            if (count := getattr(own, name)) is not None:
                setattr(own, name, check_integer(name, count, least))
        own.batch_size = own.batch_size or default_batch_size(own.device)
        if own.episodes:
            own.shots = own.shots or 1
        elif own.ways or own.queries:
            raise ValueError("ways and queries shape episodes: give the number of episodes too")
        known = CLASSIFIERS if own.episodes else tuple(PROBES)
        own.fused_probe = own.fused_probe or own.probe or (known[0] if own.episodes else "ridge")
        own.probe = known[0] if own.probe is None else own.probe
        if own.probe not in known:
            use = "for episodes" if own.episodes else "without episodes"
            expected = ", ".join(known)
            raise ValueError(f"unknown probe {own.probe!r} {use}: expected one of {expected}")
        if not 0 <= own.seed < 2**32:
            raise ValueError(f"seed must be between 0 and 2**32 - 1, got {own.seed}")
        own.images = None if own.images is None else str(Path(own.images).absolute())
        return cls(**vars(own))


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
