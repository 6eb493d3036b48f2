"""The choices that hold for a whole evaluation, and the means that all its steps share."""

from dataclasses import dataclass
from typing import Self

import torch

from univfast.common.checks import check_integer
from univfast.common.devices import choose_device, choose_precision
from univfast.common.progress import Progress
from univfast.evaluation.cache import Cache
from univfast.evaluation.episode_classifiers import CLASSIFIERS
from univfast.evaluation.probe import PROBES
from univfast.evaluation.team import Team


@dataclass(frozen=True)
class Settings:
    device: torch.device
    precision: str
    batch_size: int
    probe: str
    shots: int | None
    seed: int
    episodes: int | None
    ways: int | None
    queries: int | None

    @classmethod
    def resolve(
        cls,
        device: str | torch.device | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        probe: str | None = None,
        shots: int | None = None,
        seed: int = 0,
        episodes: int | None = None,
        ways: int | None = None,
        queries: int | None = None,
    ) -> Self:
        """Check the arguments of `evaluate`, and fill in those that depend on the hardware."""
        device = choose_device(device)
        precision = choose_precision(precision, device)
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
        return cls(device, precision, batch_size, probe, shots, seed, episodes, ways, queries)


@dataclass(frozen=True)
class Run:
    settings: Settings
    cache: Cache
    team: Team
    progress: Progress


def default_batch_size(device: torch.device) -> int:
    """A CPU is fastest while the activations stay small."""
    return 8 if device.type == "cpu" else 64


def _count(name: str, value: int | None, least: int) -> int | None:
    return None if value is None else check_integer(name, value, least)
