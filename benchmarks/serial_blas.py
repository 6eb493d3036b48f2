"""NumPy at its best: each thread does all steps on its own rows, matrix products included."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from benchmarks.harness import on_all_threads

_FEWEST_SHARED = 1 << 14  # elements


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def map_with_serial_blas(function: Callable[[Any], Any], array: np.ndarray, axis: int = 0) -> Any:
    """The list of results for each thread's part of the array. A small one is not split."""
    threads = min(torch.get_num_threads(), array.shape[axis])
    if threads == 1 or array.size < _FEWEST_SHARED:
        return [function(array)]
    with _blas().limit(limits=1):
        return on_all_threads(function, np.array_split(array, threads, axis))()
