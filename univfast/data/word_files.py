"""The text format of GloVe, word2vec and fastText. Words are cut off here; Arrow parses numbers."""

import codecs
import io
import itertools
import numbers
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

_BUFFER_BYTES = 1 << 20
_BLOCK_VALUES = 1 << 17
_MOST_THREADS = 4  # One thread cuts off the words, and keeps no more than these busy.

Line = tuple[int, bytes]  # its number, and its text


def read_word_file(
    path: str | os.PathLike[str], limit: int | None
) -> tuple[list[str], NDArray[np.float32]]:
    if limit is not None and (not isinstance(limit, numbers.Integral) or limit < 1):
        raise ValueError(f"limit must be a positive integer or None, got {limit!r}")
    with io.BufferedReader(io.FileIO(path), _BUFFER_BYTES) as file:
        if file.peek().startswith(codecs.BOM_UTF8):
            file.read(len(codecs.BOM_UTF8))
        lines = ((n, text) for n, line in enumerate(file, 1) if (text := line.rstrip()))
        try:
            return _read_lines(lines, limit)
        except ValueError as error:
            raise ValueError(
                f"{path} is not a GloVe or word2vec text file in UTF-8: {error}"
            ) from None


def _read_lines(lines: Iterator[Line], limit: int | None) -> tuple[list[str], NDArray[np.float32]]:
    import pyarrow as pa

    if not (start := list(itertools.islice(lines, 2))):
        raise ValueError("it is empty")
    if b"\r" in start[0][1]:
        raise ValueError("it is binary, or its lines end in CR alone")
    fields, promised = start[0][1].split(), None
    if len(fields) == 2 and all(map(bytes.isdigit, fields)):
        promised, dim = map(int, fields)
        del start[0]
    else:
        dim = len(list(itertools.takewhile(_is_number, fields[:0:-1])))
    if not dim:
        raise ValueError("its first line must be a word and numbers, or two counts")

    entries = itertools.islice(itertools.chain(start, lines), limit)
    words: dict[str, None] = {}
    values, count = bytearray(), 0  # It grows in place, where joining blocks would hold all twice.
    parsing: deque[Future[NDArray[np.float32]]] = deque()
    with ThreadPoolExecutor(threads := min(pa.cpu_count(), _MOST_THREADS)) as pool:
        while block := list(itertools.islice(entries, max(1, _BLOCK_VALUES // dim))):
            texts, count = [], count + len(block)
            for number, line in block:
                word, text = _split(number, line, dim)
                if word not in words:
                    words[word] = None
                    texts.append((number, text))
            parsing.append(pool.submit(_parse, texts, dim))
            if len(parsing) > threads:
                values += parsing.popleft().result().data
    for parsed in parsing:
        values += parsed.result().data
    if promised is not None and count != min(promised, limit or promised):
        raise ValueError(f"its first line promises {promised} words, but {count} follow")
    return list(words), np.frombuffer(values, np.float32).reshape(-1, dim)


def _split(number: int, line: bytes, dim: int) -> tuple[str, bytes]:
    """The word, and the text of its numbers with one space between them."""
    word, _, text = line.partition(b" ")
    if text.count(b" ") != dim - 1 or b"\t" in line:
        word, *values = line.rsplit(None, dim)
        if len(values) < dim:
            raise ValueError(f"line {number} has {len(values)} numbers, expected {dim}")
        if len(parts := word.split()) > 1 and b"." in parts[-1] and _is_number(parts[-1]):
            raise ValueError(f"line {number} has more than {dim} numbers")
        word, text = word.strip(), b" ".join(values)
    try:
        return word.decode(), text
    except UnicodeDecodeError:
        raise ValueError(f"line {number} starts with {word[:20]!r}") from None


def _parse(lines: list[Line], dim: int) -> NDArray[np.float32]:
    import pyarrow as pa
    import pyarrow.compute as pc

    texts = pa.array([text for _, text in lines], pa.large_binary())
    try:
        return pc.split_pattern(texts, " ").flatten().cast(pa.float32()).to_numpy()
    except pa.ArrowInvalid as error:
        for number, text in lines:
            if not all(map(_is_number, text.split(b" "))):
                raise ValueError(f"line {number} does not end in {dim} numbers") from None
        raise ValueError(str(error)) from None


def _is_number(text: bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
