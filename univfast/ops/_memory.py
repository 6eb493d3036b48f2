"""Memory for large outputs on the CPU.

malloc hands a large block back to the system as soon as it is freed. The next output then faults
on fresh pages, which the system must clear, and that takes longer than the kernels do. So the last
blocks to be freed are kept, large ones marked so that the system can take them if it runs short.
"""

import collections
import contextlib
import math
import mmap
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

_FEWEST_BYTES, _MOST_BYTES = 4 << 20, 512 << 20
_MOST_UNMARKED_BYTES = 32 << 20  # malloc may hold on to as much
_HUGE_PAGE = 2 << 20
_idle: collections.deque[mmap.mmap] = collections.deque(maxlen=2)


def new_output(like: Tensor, shape: Sequence[int], channels_last: bool = False) -> Tensor:
    """An uninitialised tensor with the type and device of `like`, which may be a fake one."""
    if type(like) in (Tensor, torch.nn.Parameter) and like.is_cpu:
        size = math.prod(shape) * like.itemsize
        if _FEWEST_BYTES <= size <= _MOST_BYTES:
            strides = _empty(like.new_empty(0, device="meta"), shape, channels_last).stride()
            return like.new_empty(0).set_(_borrow(size), 0, shape, strides)
    return _empty(like, shape, channels_last)


def _empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    if not channels_last:
        return like.new_empty(*shape)  # Torch parses a sequence more slowly.
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )


def _borrow(size: int) -> torch.UntypedStorage:
    block = _take_idle(size)
    if block is None:
        block = mmap.mmap(-1, math.ceil(size / _HUGE_PAGE) * _HUGE_PAGE, mmap.MAP_PRIVATE)
    loan = memoryview(block)[:size]  # It lives exactly as long as the storage does.
    weakref.finalize(loan, _give_back, block).atexit = False  # At exit it may still be in use.
    return torch.frombuffer(loan, dtype=torch.uint8).untyped_storage()


def _take_idle(size: int) -> mmap.mmap | None:
    # No lock, since a block may come back at any moment, even on this thread.
    for block in _idle.copy():
        if size <= len(block) <= 2 * size:
            with contextlib.suppress(ValueError, IndexError):  # Another thread was first.
                _idle.remove(block)
                return block
    return None


def _give_back(block: mmap.mmap) -> None:
    with contextlib.suppress(OSError):  # Where the system cannot take pages back, keep none.
        if len(block) > _MOST_UNMARKED_BYTES:
            block.madvise(mmap.MADV_FREE)
        _idle.append(block)
