"""Arrays with a row for each image, of which only those that the cache lacks are computed."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from univfast.common.processes import ProcessGroup
from univfast.common.progress import Progress
from univfast.common.records import Record
from univfast.common.sampling import Rows, runs
from univfast.evaluation.cache import DIGEST, Cache

Compute = Callable[[Rows, list[str]], Generator[Record, None, None]]
_ROWS = "computed rows"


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
            np.array(digests, DIGEST), return_index=True, return_inverse=True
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
        self,
        compute: Compute,
        chunk_size: int,
        progress: Progress,
        at_hand: Callable[[int], bool] | None = None,
    ) -> list[tuple[int, str]]:
        """Compute what is missing, and share and store it in chunks. Return the rows' problems.

        `compute(rows, names)` yields records of consecutive rows, or for one row only a note of
        its `problem`. It gets a process's whole share, and so can work ahead of a chunk's end.
        A row goes to a process for which it is `at_hand`, if there is one.
        """
        for name in self._keys:
            self._load(name)
        lacking = ~np.stack(list(self._known.values()), axis=1)
        missing = np.flatnonzero(lacking.any(axis=1))
        progress.skip(len(self._inverse) - len(missing), left=len(missing))

        problems = []
        kinds = np.unique(lacking[missing], axis=0, return_inverse=True)[1]
        for places in (missing[own] for own in runs(kinds.ravel())):
            names = list(compress(self._keys, lacking[places[0]]))
            rows = self._first[places]
            rows = rows[self._processes.deal([bool(at_hand and at_hand(row)) for row in rows])]
            with closing(compute(rows, names)) as records:
                for chunk in self._processes.interleave(_chunks(rows, records, chunk_size)):
                    self.add(chunk.arrays.pop(_ROWS), chunk)
                    problems += chunk.notes["problems"]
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


def _chunks(rows: Rows, records: Iterator[Record], size: int) -> Iterator[Record]:
    """Join the records until they cover at least `size` rows, which the arrays then name."""
    done = 0
    while done < len(rows):
        end, problems = min(done + size, len(rows)), []
        arrays: dict[str, list[NDArray]] = defaultdict(list, {_ROWS: [rows[:0]]})
        while done < end:
            record = next(records)
            if "problem" in record.notes:
                problems.append((int(rows[done]), record.notes["problem"]))
                done += 1
                continue
            count = len(next(iter(record.arrays.values())))
            for name, values in {_ROWS: rows[done : done + count], **record.arrays}.items():
                arrays[name].append(values)
            done += count
        yield Record({n: np.concatenate(own) for n, own in arrays.items()}, {"problems": problems})
