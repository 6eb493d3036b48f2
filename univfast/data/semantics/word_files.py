"""The text format of GloVe, word2vec and fastText.

Fields lie between ASCII white space. The last `dim` of a line are its numbers, and the rest is its
word. A word may hold spaces, which rules out a CSV reader.
"""

import codecs
import itertools
import numbers
import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray


def read_word_file(
    path: str | os.PathLike[str], limit: int | None
) -> tuple[list[str], NDArray[np.float32]]:
    if limit is not None and (not isinstance(limit, numbers.Integral) or limit < 1):
        raise ValueError(f"limit must be a positive integer or None, got {limit!r}")
    with Path(path).open("rb") as file:
        try:
            return _read(file, limit)
        except ValueError as error:
            raise ValueError(
                f"{path} is not a GloVe or word2vec text file in UTF-8: {error}"
            ) from None


def _read(file: BinaryIO, limit: int | None) -> tuple[list[str], NDArray[np.float32]]:
    lines = itertools.chain([file.readline().removeprefix(codecs.BOM_UTF8)], file)
    entries = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    if (first := next(entries, None)) is None:
        raise ValueError("it is empty")
    promised, dim = _layout(first[1])
    unread = entries if promised is not None else itertools.chain([first], entries)

    words: dict[str, None] = {}
    values = bytearray()  # It grows in place, where stacking rows would hold all twice.
    count = 0
    for number, line in itertools.islice(unread, limit):
        word, vector = _parse(line, number, dim)
        count += 1
        if word not in words:
            words[word] = None
            values += vector.data
    if promised is not None and count != min(promised, limit or promised):
        raise ValueError(f"its first line promises {promised} words, but {count} follow")
    return list(words), np.frombuffer(values, np.float32).reshape(-1, dim)


def _layout(first: bytes) -> tuple[int | None, int]:
    """How many words the first line promises, if it is a header, and the vectors' length."""
    if b"\r" in first.strip():
        raise ValueError("it is binary, or its lines end in CR alone")
    fields = first.split()
    if len(fields) == 2 and all(map(bytes.isdigit, fields)):
        promised, dim = map(int, fields)
    else:
        promised, dim = None, len(list(itertools.takewhile(_is_number, fields[:0:-1])))
    if not dim:
        raise ValueError("its first line must be a word and numbers, or two counts")
    return promised, dim


def _parse(line: bytes, number: int, dim: int) -> tuple[str, NDArray[np.float32]]:
    word, *fields = line.strip().rsplit(None, dim)
    if len(fields) < dim:
        raise ValueError(f"line {number} has {len(fields)} numbers, expected {dim}")
    *before, last = word.rsplit(None, 1)
    if before and b"." in last and _is_number(last):  # "route 66" is a word, "b 0.5" is none.
        raise ValueError(f"line {number} has more than {dim} numbers")
    try:
        return word.decode(), np.array(fields, np.float32)
    except UnicodeDecodeError:
        raise ValueError(f"line {number} starts with {word[:20]!r}") from None
    except ValueError:
        raise ValueError(f"line {number} does not end in {dim} numbers") from None


def _is_number(text: bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
