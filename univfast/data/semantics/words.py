"""Words with a vector each, from arrays or from a GloVe or word2vec text file."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from univfast.data.semantics.word_files import read_word_file


class WordVectors:
    """`words`, and their float32 `vectors` [V, d]. A float32 array is shared, not copied."""

    def __init__(self, words: Iterable[str], vectors: ArrayLike) -> None:
        self.words = _as_words("words", words)
        if not isinstance(vectors, np.ndarray):
            from univfast.common.arrays import on_host  # It loads torch.

            vectors = on_host(vectors)
        self.vectors: NDArray[np.float32] = np.ascontiguousarray(vectors, np.float32)
        shape = self.vectors.shape
        if len(shape) != 2 or shape[0] != len(self.words) or not shape[1]:
            raise ValueError(
                f"vectors must have a row for each word, shape [{len(self.words)}, d], "
                f"got {list(shape)}"
            )
        if not np.isfinite([self.vectors.min(initial=0), self.vectors.max(initial=0)]).all():
            broken = ~np.isfinite(self.vectors).all(1)
            raise ValueError(f"the vector of {self.words[broken.argmax()]!r} is not finite")
        self._rows = dict(zip(self.words, range(len(self.words)), strict=True))
        if len(self._rows) < len(self.words):
            raise ValueError(f"words has {Counter(self.words).most_common(1)[0][0]!r} twice")

    @classmethod
    def read(cls, path: str | os.PathLike[str], limit: int | None = None) -> Self:
        """Read a text file in UTF-8, or only its first `limit` entries.

        A line is a word, which may contain spaces, and then its numbers. word2vec and fastText
        put the two counts on a line before those. A repeated word keeps its first vector.
        """
        return cls(*read_word_file(path, limit))

    @property
    def dim(self) -> int:
        """The number of values in a vector."""
        return self.vectors.shape[1]

    def __len__(self) -> int:
        return len(self.words)

    def __iter__(self) -> Iterator[str]:
        return iter(self.words)

    def __contains__(self, word: object) -> bool:
        return word in self._rows

    def __repr__(self) -> str:
        return f"WordVectors({len(self)} words, {self.dim} dimensions)"

    def find(self, name: str) -> int | None:
        """The row of `name`: as written, else joined by "_", " " or "-", else in lower case."""
        composed = unicodedata.normalize("NFC", name)  # macOS takes a file name's accents apart.
        for spelling in (name, composed, composed.lower()):
            for word in (spelling, *(joint.join(_parts(spelling)) for joint in "_ -")):
                if word in self._rows:
                    return self._rows[word]
        return None

    def lookup(self, names: Iterable[str]) -> NDArray[np.float32]:
        """The vectors [n, d] of class names. A phrase that `find` lacks is the mean of its words.

        Raises an error that names those without a vector.
        """
        names = _as_words("names", names)
        vectors, missing = np.empty((len(names), self.dim), np.float32), []
        for vector, name in zip(vectors, names, strict=True):
            whole = self.find(name)
            rows = [whole] if whole is not None else [self.find(part) for part in _parts(name)]
            if rows and None not in rows:
                vector[:] = self.vectors[np.array(rows)].mean(0)
            else:
                missing.append(name)
        if missing := list(dict.fromkeys(missing)):
            more = f" and {len(missing) - 10} more" if len(missing) > 10 else ""
            raise ValueError(f"no word vector for {', '.join(map(repr, missing[:10]))}{more}")
        return vectors


def _as_words(name: str, words: Iterable[str]) -> tuple[str, ...]:
    if isinstance(words, str):
        raise TypeError(f"{name} must be a list of strings, got the one string {words!r}")
    words = tuple(words)
    if set(map(type, words)) == {str}:
        return words
    for word in words:
        if not isinstance(word, str):
            raise TypeError(f"{name} must be strings, got {word!r}")
    return tuple(map(str, words))


def _parts(phrase: str) -> list[str]:
    return re.findall(r"[^\s_+-]+", phrase)
