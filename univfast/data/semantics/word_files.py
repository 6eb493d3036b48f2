"""The text format of GloVe, word2vec and fastText, parsed in blocks on several threads.

Fields lie between white space. The last `dim` of a line are its numbers, and the rest is its word.
"""

import codecs
import itertools
import numbers
import os
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from univfast.data.semantics.decimals import parse_decimals

_BLOCK_BYTES = 1 << 20
_MOST_THREADS = 8  # One thread reads and gathers, and keeps no more than these busy.


class _Entries(NamedTuple):
    words: list[str]
    vectors: NDArray[np.float32]
    lines: int  # with the blank ones


def read_word_file(
    path: str | os.PathLike[str], limit: int | None
) -> tuple[list[str], NDArray[np.float32]]:
    if limit is not None and (not isinstance(limit, numbers.Integral) or limit < 1):
        raise ValueError(f"limit must be a positive integer or None, got {limit!r}")
    with Path(path).open("rb") as file:
        try:
            return _read(file, limit or sys.maxsize)
        except ValueError as error:
            raise ValueError(
                f"{path} is not a GloVe or word2vec text file in UTF-8: {error}"
            ) from None


def _read(file: BinaryIO, limit: int) -> tuple[list[str], NDArray[np.float32]]:
    first, line = file.readline().removeprefix(codecs.BOM_UTF8), 1
    while first.isspace():
        first, line = file.readline(), line + 1
    promised, dim = _layout(first)
    if promised is not None:
        first, line = b"", line + 1

    words: list[str] = []
    values = bytearray()  # It grows in place, where joining blocks would hold all twice.
    for block, parsing in _parsed_ahead(first, file, dim):
        wanted = limit - len(words)
        # Only now is it known which lines count, and what their numbers are.
        entries = _parse(block, dim, wanted, line) if parsing.exception() else parsing.result()
        words += entries.words[:wanted]
        values += entries.vectors[:wanted].data
        line += entries.lines
        if len(words) == limit:
            break
    if promised is not None and len(words) != min(promised, limit):
        raise ValueError(f"its first line promises {promised} words, but {len(words)} follow")
    return _without_repeats(words, np.frombuffer(values, np.float32).reshape(-1, dim))


def _layout(first: bytes) -> tuple[int | None, int]:
    """How many words the first line promises, if it is a header, and the vectors' length."""
    if not (fields := first.split()):
        raise ValueError("it is empty")
    if b"\r" in first.strip():
        raise ValueError("it is binary, or its lines end in CR alone")
    if len(fields) == 2 and all(map(bytes.isdigit, fields)):
        promised, dim = map(int, fields)
    else:
        promised, dim = None, len(list(itertools.takewhile(_is_number, fields[:0:-1])))
    if not dim:
        raise ValueError("its first line must be a word and numbers, or two counts")
    return promised, dim


def _parsed_ahead(
    start: bytes, file: BinaryIO, dim: int
) -> Iterator[tuple[bytes, Future[_Entries]]]:
    import pyarrow as pa

    pending: deque[tuple[bytes, Future[_Entries]]] = deque()
    with ThreadPoolExecutor(threads := min(pa.cpu_count(), _MOST_THREADS)) as pool:
        while block := b"".join([start, file.read(_BLOCK_BYTES), file.readline()]):
            start, block = b"", block if block.endswith(b"\n") else block + b"\n"
            pending.append((block, pool.submit(_parse, block, dim)))
            if len(pending) > 2 * threads:
                yield pending.popleft()
        yield from pending


def _parse(block: bytes, dim: int, limit: int | None = None, first_line: int = 1) -> _Entries:
    """The first `limit` entries of some whole lines."""
    text = np.frombuffer(block, np.uint8)
    blank = (text == ord(" ")) | (text - ord("\t") <= ord("\r") - ord("\t"))
    edges = np.flatnonzero(np.diff(blank, prepend=True))  # Where each field starts, and ends.
    ends = edges.searchsorted(np.flatnonzero(text == ord("\n")), "right") // 2
    counts = np.diff(ends, prepend=0)
    lines = np.flatnonzero(counts)[:limit]
    if not len(lines):
        return _Entries([], np.empty((0, dim), np.float32), len(ends))
    sizes, splits = counts[lines] - dim, ends[lines] - dim  # In fields: a word's length and end.

    def fault(entry: int, what: str) -> ValueError:
        return ValueError(f"line {first_line + lines[entry]} {what}")

    def fields(start: int, count: int) -> list[bytes]:
        return block[edges[2 * start] : edges[2 * (start + count) - 1]].split()

    if sizes[entry := int(np.argmax(sizes < 1))] < 1:
        raise fault(entry, f"has {sizes[entry] + dim - 1} numbers, expected {dim}")
    for entry in np.flatnonzero(sizes > 1).tolist():
        if b"." in (last := fields(splits[entry] - 1, 1)[0]) and _is_number(last):
            raise fault(entry, f"has more than {dim} numbers")

    words: list[str] = []
    slices = map(slice, edges[2 * (splits - sizes)].tolist(), edges[2 * splits - 1].tolist())
    try:
        words.extend(map(bytes.decode, map(block.__getitem__, slices)))
    except UnicodeDecodeError as error:
        raise fault(len(words), f"starts with {error.object[:20]!r}") from None
    spans = (sliding_window_view(side, dim)[splits].ravel() for side in edges.reshape(-1, 2).T)
    try:
        return _Entries(words, parse_decimals(block, *spans).reshape(-1, dim), len(ends))
    except ValueError:
        for entry, split in enumerate(splits):
            if not all(map(_is_number, fields(split, dim))):
                raise fault(entry, f"does not end in {dim} numbers") from None
        raise


def _without_repeats(
    words: list[str], vectors: NDArray[np.float32]
) -> tuple[list[str], NDArray[np.float32]]:
    """Keeps each word's first vector, and moves the rows up in place."""
    if len(set(words)) == len(words):
        return words, vectors
    rows: dict[str, int] = {}
    for row, word in enumerate(words):
        rows.setdefault(word, row)
    kept, step = list(rows.values()), max(1, _BLOCK_BYTES // vectors[0].nbytes)
    for start in range(0, len(kept), step):
        moved = vectors[kept[start : start + step]]
        vectors[start : start + len(moved)] = moved
    return list(rows), vectors[: len(kept)]


def _is_number(text: bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
