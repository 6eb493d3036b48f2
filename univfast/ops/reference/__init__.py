"""Plain-torch twins of the kernels: the readable definitions, and the tests' oracle.

They take checked tensors, and serve the devices and types that have no kernel.
"""

import torch

CHUNK_ELEMENTS = 1 << 24
"""Twins work in pieces, so that no intermediate table grows much beyond this."""


def real_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums over `dtype` are taken."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def rows_per_chunk(elements_per_row: int) -> int:
    return max(1, CHUNK_ELEMENTS // max(1, elements_per_row))
