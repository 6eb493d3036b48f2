"""The processes that share an evaluation or a training. Alone, a process is a group of one."""

import atexit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from itertools import compress
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from univfast.common import torchrun
from univfast.common.records import Record

_Item = TypeVar("_Item")
# The others wait while one process fits a large probe. A dead one is noticed at once regardless.
_GLOO_TIMEOUT = timedelta(days=1)


class ProcessGroup:
    """Every process makes the same calls in the same order. They need share no file system.

    Args:
        group: One of `torch.distributed`.
        device: Where its backend takes tensors.
    """

    def __init__(self, group: Any = None, device: str | torch.device = "cpu") -> None:
        self._group, self.device = group, torch.device(device)
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, record: Record) -> list[Record]:
        """Every process's record, by rank."""
        if self.size == 1:
            return [record]
        # As bytes, since torch's all_gather_object would unpickle what arrives.
        content = np.frombuffer(record.to_bytes(), np.uint8)
        sizes = [int(size[0]) for size in self._all_gather(np.array([len(content)]))]
        padded = self._all_gather(np.pad(content, (0, max(sizes) - len(content))))
        return [Record.from_bytes(p[:n].tobytes()) for p, n in zip(padded, sizes, strict=True)]

    def all_values(self, value: float) -> list[float]:
        """Every process's number, by rank."""
        return [other.notes["value"] for other in self.all_gather(Record(notes={"value": value}))]

    def barrier(self) -> None:
        self.all_gather(Record())

    def broadcast(self, work: Callable[[], Record]) -> Record:
        """Do the work in the main process, and give its result to all."""
        return self.all_gather(work() if self.is_main else Record())[0]

    def map(self, work: Callable[[_Item], Record], items: Sequence[_Item]) -> Iterator[Record]:
        """Deal the items out by rank, and yield every result to every process."""
        for start in range(0, len(items), self.size):
            dealt = items[start : start + self.size]
            mine = work(dealt[self.rank]) if self.rank < len(dealt) else Record()
            yield from self.all_gather(mine)[: len(dealt)]

    def deal(self, at_hand: Sequence[bool]) -> NDArray[np.bool_]:
        """Mark this process's share of some items: those that it has at hand, and enough others."""
        if self.size == 1:
            return np.ones(len(at_hand), bool)
        marks = self.all_gather(Record({"marks": np.array(at_hand, bool)}))
        held = np.stack([own.arrays["marks"] for own in marks])
        sole = held.sum(axis=0) == 1
        owners = np.where(sole, held.argmax(axis=0), -1)
        loads = [(np.count_nonzero(owners == rank), rank) for rank in range(self.size)]
        for item in np.flatnonzero(~sole):
            load, rank = min(compress(loads, held[:, item]), default=min(loads))
            owners[item], loads[rank] = rank, (load + 1, rank)
        return owners == self.rank

    def interleave(self, records: Iterator[Record]) -> Iterator[Record]:
        """Yield every process's records to all, in rounds. None may be without arrays."""
        while found := [own for own in self.all_gather(next(records, Record())) if own.arrays]:
            yield from found

    def check_agreement(self, **digests: str) -> None:
        """Raise in every process unless all were given the same digests."""
        for rank, other in enumerate(self.all_gather(Record(notes=digests))):
            if differing := [name for name in digests if other.notes[name] != digests[name]]:
                raise ValueError(
                    f"processes {self.rank} and {rank} have different {' and '.join(differing)}"
                )

    def _all_gather(self, array: np.ndarray) -> list[np.ndarray]:
        mine = torch.from_numpy(array).to(self.device)
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(everyone, mine, self._group)
        return [tensor.numpy(force=True) for tensor in everyone]


def default_group(device: torch.device) -> ProcessGroup:
    """The caller's process group, or else torchrun's, which then lasts until exit."""
    if torchrun.world_size() > 1:
        _initialize(dist.get_default_backend_for_device(device))
    return ProcessGroup(dist.group.WORLD if dist.is_initialized() else None, device)


@contextmanager
def gloo_group() -> Iterator[ProcessGroup]:
    """All the processes, for a while, to exchange what is on the host whatever their devices."""
    _initialize("gloo")
    group: Any = dist.new_group(backend="gloo", timeout=_GLOO_TIMEOUT)
    try:
        yield ProcessGroup(group)
    finally:
        dist.destroy_process_group(group)


def _initialize(backend: str) -> None:
    """Once for the life of the process: a second default group meets the first one's leftovers."""
    if not dist.is_initialized():
        # Imported later, its default arguments would keep the group's threads alive into Python's
        # exit, where one of them can abort the process.
        import_module("torch.distributed.nn")
        dist.init_process_group(backend)
        atexit.register(_destroy_default_group)


def _destroy_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
