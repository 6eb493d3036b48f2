"""Measures how much memory a call needs."""

import ctypes
import re
from pathlib import Path

import torch

from benchmarks.harness import Call, release_freed_memory


def return_freed_memory_at_once() -> None:
    """Otherwise malloc would hide a call's needs in memory that earlier ones left behind."""
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD


def peak_bytes(call: Call, device: torch.device) -> int:
    """How far a call raises memory use. On a CPU that is the resident set, which needs Linux."""
    call()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before

    def high_water_mark() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    release_freed_memory(device)
    Path("/proc/self/clear_refs").write_text("5")  # resets the mark
    before = high_water_mark()
    call()
    return high_water_mark() - before
