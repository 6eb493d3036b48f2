"""Chooses the backend for a tensor, and calls its kernels. It serves the package, not users."""

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from univfast import _C
from univfast.common.modules import run_when_traced

CPU_BACKENDS: dict[str, ModuleType | None] = {"reference": None, **_C.instruction_sets}
instruction_set = os.environ.get("UNIVFAST_ISA") or list(CPU_BACKENDS)[-1]
if instruction_set not in CPU_BACKENDS:
    raise ValueError(
        f"UNIVFAST_ISA is {instruction_set!r}; this machine runs {', '.join(CPU_BACKENDS)}"
    )
cpu = CPU_BACKENDS[instruction_set]

MAX_CUDA_SELECTION = _C.max_cuda_selection
standalone = False


class Call:
    """What a kernel needs from torch while it runs: the C++ side is `Context`."""

    __slots__ = ("anchor", "place")

    def __init__(self, anchor: Tensor) -> None:
        self.anchor = anchor
        device = anchor.get_device()
        stream = torch.cuda.current_stream(device).cuda_stream if device >= 0 else 0
        self.place = (torch.get_num_threads(), device, stream)

    def allocate(self, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
        return self.anchor.new_empty((rows, columns), dtype=dtype)

    def multiply(self, left: Tensor, right: Tensor, product: Tensor) -> None:
        if torch.backends.cuda.matmul.allow_fp16_accumulation:  # torch then refuses out_dtype
            torch.mm(left.float(), right.float().T, out=product)
        else:
            torch.mm(left, right.T, out_dtype=product.dtype, out=product)


def run(kernel: str, anchor: Tensor, *arguments: object) -> Any:
    """Calls an entry point of csrc/kernels.h on the device of its first argument."""
    return getattr(_C.cuda if anchor.is_cuda else cpu, kernel)(Call(anchor), anchor, *arguments)


def run_on_cpu(kernel: str, anchor: Tensor, *arguments: object) -> Any:
    """Calls a CPU-only entry point. These have no twin, so the baseline build stands in for it."""
    return getattr(cpu or _C.instruction_sets["baseline"], kernel)(Call(anchor), anchor, *arguments)


def serves(tensor: Tensor, k: int = 0) -> bool:
    """Whether there are kernels for this tensor, and for selecting k; if not, the twin serves."""
    if tensor.is_cpu:
        return cpu is not None and not standalone
    if not (tensor.is_cuda and card_has_kernels(tensor.get_device())):
        return False
    return tensor.dtype != torch.float64 and k <= MAX_CUDA_SELECTION


@contextmanager
def twins_only() -> Iterator[None]:
    """Let the twins serve the CPU, so that what is traced there runs without univfast."""
    global standalone
    before, standalone = standalone, True
    try:
        yield
    finally:
        standalone = before


@run_when_traced
def card_has_kernels(device: int) -> bool:
    """Asks the driver once for each card, and warns if it has none."""
    return _probe_card(device)


@functools.cache
def _probe_card(device: int) -> bool:
    if _C.cuda is None:
        cause = "univfast was built without nvcc"
    elif error := _C.cuda.obstacle(device):
        major, minor = torch.cuda.get_device_capability(device)
        cause = f"univfast has no kernels that run on this sm_{major}{minor} card ({error})"
    else:
        return True
    warnings.warn(
        f"{cause}, so CUDA tensors take the slower plain-torch path. The kernels need sm_75 or "
        "later. To build them for this card, put nvcc on PATH and reinstall from source.",
        stacklevel=6,
    )
    return False


def runtime_info() -> dict[str, Any]:
    """The instruction set and thread count in use, and the state of CUDA."""
    return {
        "instruction_set": instruction_set,
        "instruction_sets": list(_C.instruction_sets),
        "threads": torch.get_num_threads(),
        "cuda_kernels": _C.cuda is not None,
        "cuda_devices": torch.cuda.device_count(),
    }
