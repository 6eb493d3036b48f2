"""Choose where to compute, and in what precision."""

import torch

from univfast.common import torchrun

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def choose_device(device: str | torch.device | None) -> torch.device:
    """Return the device asked for if it works; by default CUDA where available, else the CPU.

    Under torchrun, a plain `cuda` is the process's own card.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if (
        str(device) == "cuda"
        and (rank := torchrun.local_rank()) is not None
        and torch.cuda.is_available()
    ):
        device = f"cuda:{rank % torch.cuda.device_count()}"
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # It varies with the backend.
        cause = str(error).partition("\n")[0]
        raise ValueError(f"cannot use the device {str(device)!r}: {cause}") from error
    return torch.device(device)


def choose_precision(precision: str, device: torch.device) -> str:
    """Return a key of `PRECISIONS`. For "auto", that is bfloat16 where it is the faster."""
    if precision == "auto":
        return "bfloat16" if _has_bfloat16(device) else "float32"
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be auto, {' or '.join(PRECISIONS)}, got {precision!r}")
    return precision


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware. Elsewhere torch emulates it, which is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
