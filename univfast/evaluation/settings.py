"""The choices that hold for a whole evaluation, and the means that all its steps share."""

import os
from dataclasses import dataclass
from typing import Self

import torch

from univfast.evaluation.cache import Cache
from univfast.evaluation.probe import PROBES
from univfast.evaluation.progress import Progress
from univfast.evaluation.team import Team

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}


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
        if precision == "auto":
            precision = "bfloat16" if _has_bfloat16(device) else "float32"
        batch_size = default_batch_size(device) if batch_size is None else batch_size
        if precision not in PRECISIONS:
            raise ValueError(
                f"precision must be auto, {' or '.join(PRECISIONS)}, got {precision!r}"
            )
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


def choose_device(device: str | torch.device | None) -> torch.device:
    """Return the device asked for if it works; by default CUDA where available, else the CPU.

    Under torchrun, a plain `cuda` is the process's own card.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device) == "cuda" and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # It varies with the backend.
        cause = str(error).partition("\n")[0]
        raise ValueError(f"cannot use the device {str(device)!r}: {cause}") from error
    return torch.device(device)


def default_batch_size(device: torch.device) -> int:
    """A CPU is fastest while the activations stay small."""
    return 8 if device.type == "cpu" else 64


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware. Elsewhere torch emulates it, which is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
