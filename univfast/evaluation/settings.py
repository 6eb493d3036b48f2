"""The choices that hold for a whole evaluation, and the means that all its steps share."""

from dataclasses import dataclass
from typing import Self

import torch

from univfast.common.devices import choose_device, choose_precision
from univfast.common.progress import Progress
from univfast.evaluation.cache import Cache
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

    @classmethod
    def resolve(
        cls,
        device: str | torch.device | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        probe: str = "svm",
        shots: int | None = None,
        seed: int = 0,
    ) -> Self:
        """Check the arguments of `evaluate`, and fill in those that depend on the hardware."""
        device = choose_device(device)
        precision = choose_precision(precision, device)
        batch_size = default_batch_size(device) if batch_size is None else batch_size
        if probe not in PROBES:
            raise ValueError(f"unknown probe {probe!r}: expected one of {', '.join(PROBES)}")
        for name, count in (("batch_size", batch_size), ("shots", shots)):
            if count is not None and count < 1:
                raise ValueError(f"{name} must be at least 1, got {count}")
        if not 0 <= seed < 2**32:
            raise ValueError(f"seed must be between 0 and 2**32 - 1, got {seed}")
        return cls(device, precision, batch_size, probe, shots, seed)


@dataclass(frozen=True)
class Run:
    settings: Settings
    cache: Cache
    team: Team
    progress: Progress


def default_batch_size(device: torch.device) -> int:
    """A CPU is fastest while the activations stay small."""
    return 8 if device.type == "cpu" else 64
