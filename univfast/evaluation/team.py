"""The processes that share an evaluation under torchrun. Alone, a process is a team of one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from univfast.common.records import Record

_Item = TypeVar("_Item")
# The others wait while one process fits a large probe. A dead one is noticed at once regardless.
_PATIENCE = timedelta(days=1)


class Team:
    """Every process makes the same calls in the same order. They need share no file system."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def map(self, work: Callable[[_Item], Record], items: Sequence[_Item]) -> Iterator[Record]:
        """Deal the items out from the leader on, and yield every result to every process."""
        for start in range(0, len(items), self.size):
            dealt = items[start : start + self.size]
            mine = work(dealt[self.rank]) if self.rank < len(dealt) else Record()
            yield from self._exchange(mine)[: len(dealt)]

    def from_leader(self, work: Callable[[], Record]) -> Record:
        return self._exchange(work() if self.leads else Record())[0]

    def check_agreement(self, **digests: str) -> None:
        """Raise in every process unless all were given the same digests."""
        for rank, other in enumerate(self._exchange(Record(notes=digests))):
            if differing := [name for name in digests if other.notes[name] != digests[name]]:
                raise ValueError(
                    f"processes {self.rank} and {rank} have different {' and '.join(differing)}"
                )

    def _exchange(self, record: Record) -> list[Record]:
        if self.size == 1:
            return [record]
        # As bytes, since torch's all_gather_object would unpickle what arrives.
        content = np.frombuffer(record.to_bytes(), np.uint8)
        sizes = [int(size) for size in self._all_gather(torch.tensor([len(content)]))]
        padded = self._all_gather(torch.from_numpy(np.pad(content, (0, max(sizes) - len(content)))))
        return [
            Record.from_bytes(part[:size].numpy().tobytes())
            for part, size in zip(padded, sizes, strict=True)
        ]

    def _all_gather(self, mine: torch.Tensor) -> list[torch.Tensor]:
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(everyone, mine, self._group)
        return everyone


@contextmanager
def join_team(distributed: bool) -> Iterator[Team]:
    """Use Gloo, whatever the device: only finished features travel, and they are on the host."""
    if not distributed:
        yield Team()
        return
    if dist.is_initialized():
        group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)
    else:
        dist.init_process_group("gloo", timeout=_PATIENCE)
        group = dist.group.WORLD
    try:
        yield Team(group)
    finally:
        dist.destroy_process_group(group)
