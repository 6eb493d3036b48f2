"""The text format of GloVe, word2vec and fastText.

Fields lie between ASCII white space. The last `dim` of a line are its numbers, and the rest is its
word. A word may hold spaces, which rules out a CSV reader.
"""

import codecs
import itertools
import numbers
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from univfast.common.threads import map_ahead

_BUFFER_BYTES, _BLOCK_VALUES = 1 << 18, 1 << 16
_MOST_THREADS = 4  # One thread reads and gathers, and keeps no more than these busy.


def read_word_file(
    path: str | os.PathLike[str], limit: int | None
) -> tuple[list[str], NDArray[np.float32]]:
    if limit is not None and (not isinstance(limit, numbers.Integral) or limit < 1):
        raise ValueError(f"limit must be a positive integer or None, got {limit!r}")
    with Path(path).open("rb", buffering=_BUFFER_BYTES) as file:
        try:
            return _read(file, limit)
        except ValueError as error:
            raise ValueError(
                f"{path} is not a GloVe or word2vec text file in UTF-8: {error}"
            ) from None


def _read(file: BinaryIO, limit: int | None) -> tuple[list[str], NDArray[np.float32]]:
    import pyarrow as pa

    lines = itertools.chain([file.readline().removeprefix(codecs.BOM_UTF8)], file)
    entries = ((number, line) for number, line in enumerate(map(bytes.strip, lines), 1) if line)
    if (first := next(entries, None)) is None:
        raise ValueError("it is empty")
    promised, dim = _layout(first[1])
    unread = entries if promised is not None else itertools.chain([first], entries)
    wanted = itertools.islice(unread, limit)
    blocks = iter(lambda: list(itertools.islice(wanted, _BLOCK_VALUES // dim + 1)), [])

    words: dict[str, int] = {}  # each one's first entry
    values = bytearray()  # It grows in place, where stacking rows would hold all twice.
    count = 0
    with ThreadPoolExecutor(threads := min(pa.cpu_count(), _MOST_THREADS)) as pool:
        for own, vectors in map_ahead(pool, partial(_parse, dim=dim), blocks, threads):
            new = [words.setdefault(word, entry) == entry for entry, word in enumerate(own, count)]
            values += vectors[new].tobytes()
            count += len(own)
    if promised is not None and count != min(promised, limit or promised):
        raise ValueError(f"its first line promises {promised} words, but {count} follow")
    return list(words), np.frombuffer(values, np.float32).reshape(-1, dim)


def _layout(first: bytes) -> tuple[int | None, int]:
    """How many words the first line promises, if it is a header, and the vectors' length."""
    if b"\r" in first:
        raise ValueError("it is binary, or its lines end in CR alone")
    fields = first.split()
    if len(fields) == 2 and all(map(bytes.isdigit, fields)):
        promised, dim = map(int, fields)
    else:
        promised, dim = None, len(list(itertools.takewhile(_is_number, fields[:0:-1])))
    if not dim:
        raise ValueError("its first line must be a word and numbers, or two counts")
    return promised, dim


def _parse(entries: list[tuple[int, bytes]], dim: int) -> tuple[list[str], NDArray[np.float32]]:
    """The words and vectors of some numbered lines."""
    try:
        return _split([line for _, line in entries], dim)
    except ValueError as error:
        if len(entries) == 1:
            raise ValueError(f"line {entries[0][0]} {error}") from None
        for entry in entries:  # Alone, the first bad line can be named.
            _parse([entry], dim)
        raise


def _split(lines: list[bytes], dim: int) -> tuple[list[str], NDArray[np.float32]]:
    import pyarrow as pa
    import pyarrow.compute as pc

    text = pa.array(lines, pa.binary()).view(pa.string())
    rows = pc.ascii_split_whitespace(text, max_splits=dim, reverse=True)
    if len(fields := rows.values) < len(lines) * (1 + dim):
        raise ValueError(f"has {len(fields) - 1} numbers, expected {dim}")
    words = pc.list_element(rows, 0).view(pa.binary()).to_pylist()
    for last in (parts[-1] for parts in map(bytes.split, words) if len(parts) > 1):
        if b"." in last and _is_number(last):  # "route 66" is a word, "b 0.5" is none.
            raise ValueError(f"has more than {dim} numbers")
    numerals = fields.filter(np.tile(np.arange(1 + dim) > 0, len(lines)))
    try:
        vectors = numerals.cast(pa.float64()).cast(pa.float32()).to_numpy()
        return list(map(bytes.decode, words)), vectors.reshape(-1, dim)
    except UnicodeDecodeError as error:
        raise ValueError(f"starts with {error.object[:20]!r}") from None
    except ValueError:
        raise ValueError(f"does not end in {dim} numbers") from None


def _is_number(text: bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
