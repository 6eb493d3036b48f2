"""Find the images that are one picture, resized, recompressed or converted.

docs/guides/copies.md has the method.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from univfast.common.sampling import Rows, runs
from univfast.data.tasks.copies.shortlist import SIGNATURE, shortlist, signature
from univfast.data.tasks.copies.verdicts import Judge, Verdicts
from univfast.data.tasks.copies.verification import (
    differ_by_noise,
    differ_faintly,
    is_copy,
    is_enlargement,
)

__all__ = ["SIGNATURE_LENGTH", "find_copies", "signature"]

SIGNATURE_LENGTH = SIGNATURE.itemsize
_REFUSALS = 3  # Two images that were each refused so often are not compared.
# Pairs come nearest first, so a cluster that keeps refusing them has few copies left. It may
# refuse so many, plus so many for each of its images and for each copy found.
_PATIENCE, _PATIENCE_PER_IMAGE, _PATIENCE_PER_COPY = 10, 0.1, 4


def find_copies(
    signatures: NDArray[np.uint8],
    read: Callable[[int], Image.Image],
    digests: Sequence[str] | None = None,
    verdicts: Verdicts | None = None,
) -> NDArray[np.int64]:
    """For each row of signatures [N, SIGNATURE_LENGTH], the lowest row of the same picture.

    `read` decodes a row's RGB image, for the few pairs that are compared closely. Pass only one
    of each set of images with identical pixels. With their `digests`, the `verdicts` of earlier
    searches spare comparisons, and new ones are added to them.
    """
    if not len(signatures):
        return np.empty(0, np.int64)
    if signatures.dtype != np.uint8 or signatures.shape[1:] != (SIGNATURE_LENGTH,):
        raise ValueError(
            f"signatures must be uint8 of shape [N, {SIGNATURE_LENGTH}], "
            f"got {signatures.dtype} of shape {list(signatures.shape)}"
        )
    images = np.ascontiguousarray(signatures).view(SIGNATURE)[:, 0]
    best = np.arange(len(images))
    listed, look_alikes = shortlist(images)
    if digests is None or verdicts is None:
        digests, verdicts = [*map(str, best)], {}
    judge = Judge(read, digests, verdicts)
    for pairs in _clusters(listed, len(images)):
        for row, members in _Cluster(images, pairs, look_alikes, judge).groups().items():
            best[members] = row
    _, lowest, groups = np.unique(best, return_index=True, return_inverse=True)
    return lowest[groups]


def _clusters(pairs: Rows, count: int) -> list[Rows]:
    """The pairs of each connected set of images, in the order that they had."""
    if not len(pairs):
        return []
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), (count, count))
    labels = csgraph.connected_components(graph, directed=False)[1][pairs[:, 0]]
    return [pairs[own] for own in runs(labels)]


class _Cluster:
    """Images that the shortlist connects, to be parted into pictures."""

    def __init__(
        self, images: NDArray[np.void], pairs: Rows, look_alikes: Rows, judge: Judge
    ) -> None:
        self.images, self.look_alikes, self.judge = images, look_alikes, judge
        self.pairs = dict.fromkeys((a, b) for a, b in np.sort(pairs).tolist())
        self.best = {row: row for row in np.unique(pairs).tolist()}  # Of each row's group.
        self.members = {row: [row] for row in self.best}  # Of each group, under its best row.
        self.verdicts: dict[tuple[int, int], bool] = {}
        self.refusals: Counter[int] = Counter()
        self.patience = _PATIENCE + _PATIENCE_PER_IMAGE * len(self.best)

    def groups(self) -> dict[int, list[int]]:
        for a, b in self.pairs:
            if self.patience <= 0:
                break
            hopeless = min(self.refusals[a], self.refusals[b]) >= _REFUSALS
            if self.best[a] == self.best[b] or hopeless or not self._copies(a, b):
                continue
            worse, better = sorted(
                (self.best[a], self.best[b]),
                key=lambda row: (self._quality(row), self.images[row]["hash"]),
            )
            if self._chains(a, b, worse, better):
                self.patience -= 1
                continue
            self.best.update(dict.fromkeys(self.members[worse], better))
            self.members[better] += self.members.pop(worse)
            self.patience += _PATIENCE_PER_COPY
        return self.members

    def _size(self, row: int) -> list[int]:
        return self.images[row]["size"].tolist()

    def _quality(self, row: int) -> tuple[bool, int]:
        return not self.images[row]["grey"], math.prod(self._size(row))

    def _copies(self, a: int, b: int) -> bool:
        pair = min(a, b), max(a, b)
        if pair not in self.verdicts:
            self.verdicts[pair] = self.judge.is_copy(a, b, self._others(a, b))
            if not self.verdicts[pair]:
                self.refusals.update(pair)
                self.patience -= 1
        return self.verdicts[pair]

    def _others(self, a: int, b: int) -> Iterator[int]:
        """Other pictures that look like the pair, and so have its frame if it has one."""
        for other in set(self.look_alikes[[a, b]].ravel().tolist()):
            if self.best.get(other) in (self.best[a], self.best[b]):
                continue
            near = [row for row in (a, b) if tuple(sorted((row, other))) in self.pairs]
            # It may be a third copy, unless only its strong edges say so.
            if any(self.judge(differ_faintly, row, other) for row in near) or not any(
                self.judge(is_copy, row, other) for row in near
            ):
                yield other

    def _chains(self, a: int, b: int, worse: int, better: int) -> bool:
        """Whether copies `a` and `b` would link groups whose best rows are different pictures."""
        a, b = sorted((a, b), key=self._quality)
        low, high = self._quality(a), self._quality(b)
        # A small or grey image can match two pictures, and steps between equals can drift far.
        direct = low >= self._quality(worse) and (
            high > self._quality(worse) or (min(worse, better), max(worse, better)) in self.pairs
        )
        if not (direct or self._copies(worse, better)):
            only_larger = low[0] == high[0] and low < high and self.best[b] == b
            if not (only_larger and self.judge(is_enlargement, b, a)):
                return True
        # An enlarged or compressed image can match two that only their noise tells apart.
        alike = (row for row in self.members[better] if self._size(row) == self._size(worse))
        return any(
            not self._copies(worse, row) and self.judge(differ_by_noise, worse, row)
            for row in islice(alike, 2)
        )
