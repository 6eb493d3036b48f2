"""Arrays with a row for each image, of which only those that the cache lacks are computed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from univfast.common.processes import ProcessGroup
from univfast.common.progress import Progress
from univfast.common.records import Record
from univfast.common.sampling import Rows
from univfast.evaluation.cache import Cache


class RowTables:
    """Tables by name, whose rows follow `digests`. All processes get them; the main one caches.

    Args:
        keys: By name, all that decides a row beside its image.
        digests: Of the images. Equal ones are computed once.
    """

    def __init__(
        self,
        keys: Mapping[str, object],
        digests: Sequence[str],
        cache: Cache,
        processes: ProcessGroup,
    ) -> None:
        self._keys, self._cache, self._processes = keys, cache, processes
        self._digests, self._first, self._inverse = np.unique(
            np.array(digests, "S32"), return_index=True, return_inverse=True
        )
        self._tables: dict[str, NDArray] = {}
        self._known = {name: np.zeros(len(self._digests), bool) for name in keys}

    def add(self, rows: Rows, record: Record) -> None:
        """Take rows that were computed on the way to something else, in all processes."""
        places = self._inverse[rows]
        for name, values in record.arrays.items():
            self._set(name, places, values)
            if self._processes.is_main:
                self._cache.put_rows(self._keys[name], self._digests[places], values)

    def fill(
        self, compute: Callable[[Rows, list[str]], Record], chunk_size: int, progress: Progress
    ) -> list[Any]:
        """Call `compute(rows, names)` on what is missing, in chunks that follow the digests.

        It may give `problems` in its notes, in place of arrays. Those of all chunks are returned.
        """
        for name in self._keys:
            self._load(name)
        missing = np.flatnonzero(~np.all(list(self._known.values()), axis=0))
        progress.advance(len(self._inverse) - len(missing))
        size = min(chunk_size, -(-len(missing) // self._processes.size)) or 1
        chunks = [missing[start : start + size] for start in range(0, len(missing), size)]

        def work(places: Rows) -> Record:
            names = [name for name, known in self._known.items() if not known[places].all()]
            return compute(self._first[places], names)

        problems = []
        for places, record in zip(chunks, self._processes.map(work, chunks), strict=True):
            self.add(self._first[places], record)
            problems += record.notes.get("problems", [])
        return problems

    def __getitem__(self, name: str) -> NDArray:
        table, originals = self._tables[name], self._first[self._inverse]
        repeats = np.flatnonzero(originals != np.arange(len(originals)))
        table[repeats] = table[originals[repeats]]
        return table

    def _load(self, name: str) -> None:
        found = self._cache.get_rows(self._keys[name], self._digests, ~self._known[name])
        while (record := self._processes.broadcast(lambda: next(found, Record()))).arrays:
            self._set(name, record.arrays["places"], record.arrays["values"])

    def _set(self, name: str, places: Rows, values: NDArray) -> None:
        if name not in self._tables:
            self._tables[name] = np.empty((len(self._inverse), values.shape[1]), values.dtype)
        self._tables[name][self._first[places]] = values
        self._known[name][places] = True
