"""Deal items into batches, in an order that depends on the seed and the epoch alone."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from univfast.common.processes import ProcessGroup
from univfast.common.records import digest
from univfast.training.settings import Training, seeded

Data = Sequence[Tensor] | Dataset[Any]
_ITEMS_IN_DIGEST = 16


class Batches:
    """Sizes differ by one at most. With `pairs`, they rather grow than leave an item alone."""

    def __init__(
        self, data: Data, training: Training, processes: ProcessGroup, pairs: bool
    ) -> None:
        self._data: Any = data
        self._training, self._processes = training, processes
        self.items = _count_items(data)
        if (size := min(self.items, training.batch_size)) < processes.size:
            raise ValueError(
                f"training needs at least {processes.size} in a batch, one for each process: "
                f"got {self.items} items and batch_size {training.batch_size}"
            )
        least = processes.size * (2 if pairs and size >= 2 * processes.size else 1)
        self._count = min(math.ceil(self.items / size), self.items // least)

    def __len__(self) -> int:
        return self._count

    def of_epoch(self, epoch: int) -> Iterator[tuple[list[Tensor], int, int]]:
        """Yield this process's part of each batch, with the sizes of the part and of the whole."""
        order = np.random.default_rng([self._training.seed, epoch]).permutation(self.items)
        wholes = np.array_split(order, len(self))
        parts = [rows[self._processes.rank :: self._processes.size] for rows in wholes]
        for batch, part, whole in zip(self._load(parts), parts, wholes, strict=True):
            tensors = [tensor.to(self._processes.device, non_blocking=True) for tensor in batch]
            yield tensors, len(part), len(whole)

    def digest(self) -> str:
        """Of all the tensors, or of a data set's size and a spread of its items."""
        if not isinstance(self._data, Dataset):
            return digest(*self._data)
        rows = np.linspace(0, self.items - 1, _ITEMS_IN_DIGEST, dtype=int)
        with seeded(0):
            return digest(self.items, *self._load([rows]))

    def _load(self, batches: Sequence[np.ndarray]) -> Iterator[Sequence[Tensor]]:
        if not isinstance(self._data, Dataset):
            return ([tensor[rows] for tensor in self._data] for rows in batches)
        loader = DataLoader(
            self._data,
            batch_sampler=[rows.tolist() for rows in batches],
            num_workers=self._training.workers,
            pin_memory=self._processes.device.type == "cuda",
        )
        return ([batch] if isinstance(batch, Tensor) else batch for batch in loader)


def _count_items(data: Any) -> int:
    if isinstance(data, Dataset) and hasattr(data, "__len__"):
        return len(data)
    expected = "data must be a tuple of tensors or a Dataset with a length"
    if not (isinstance(data, tuple | list) and data):
        raise TypeError(f"{expected}, got {type(data).__name__}")
    if others := [type(part).__name__ for part in data if not isinstance(part, Tensor)]:
        raise TypeError(f"{expected}, got a {type(data).__name__} that holds {others[0]}")
    if len(set(lengths := [len(tensor) for tensor in data])) > 1:
        raise ValueError(f"the tensors in data must have a row for each item, got {lengths} rows")
    return lengths[0]
