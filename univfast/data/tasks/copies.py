"""Find the images that are one picture, resized, recompressed or converted: see docs/copies.md."""

from collections import Counter
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from univfast.data.tasks.likeness import is_copy
from univfast.data.tasks.shortlist import SIGNATURE, shortlist, signature

__all__ = ["SIGNATURE_LENGTH", "find_copies", "signature"]

SIGNATURE_LENGTH = SIGNATURE.itemsize
_REFUSALS = 3  # Two images that were each refused so often are not compared.
_MARGIN = 0.8  # A copy is nearer than this share of the distance to an image's look-alikes.


def find_copies(
    signatures: NDArray[np.uint8], read: Callable[[int], Image.Image]
) -> NDArray[np.int64]:
    """For each row of signatures [N, SIGNATURE_LENGTH], the lowest row of the same picture.

    `read` decodes a row's RGB image, for the few pairs that are compared closely. Pass only one
    of each set of images with identical pixels.
    """
    if not len(signatures):
        return np.empty(0, np.int64)
    if signatures.dtype != np.uint8 or signatures.shape[1:] != (SIGNATURE_LENGTH,):
        raise ValueError(
            f"signatures must be uint8 of shape [N, {SIGNATURE_LENGTH}], "
            f"got {signatures.dtype} of shape {list(signatures.shape)}"
        )
    images = np.ascontiguousarray(signatures).view(SIGNATURE)[:, 0]
    pairs, distances, rivals, rival_distances = shortlist(images)
    listed = np.sort(np.sort(pairs) @ [len(images), 1])
    colour, pixels, hashes = ~images["grey"], images["size"].prod(1), images["hash"]
    read = lru_cache(4)(read)
    refusals: Counter[int] = Counter()
    parents = list(range(len(images)))  # The root of each group is its best image.

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = row = parents[parents[row]]
        return row

    def quality(row: int) -> tuple[bool, int]:
        return colour[row], pixels[row]

    @cache
    def compare(low: int, high: int) -> bool:
        if not (same := is_copy(read(low), read(high))):
            refusals.update((low, high))
        return same

    def copies(a: int, b: int) -> bool:
        return compare(min(a, b), max(a, b))

    def is_listed(a: int, b: int) -> bool:
        pair = min(a, b) * len(images) + max(a, b)
        return bool(listed.searchsorted(pair) < listed.searchsorted(pair, "right"))

    def crowded(row: int, distance: float) -> bool:
        """Whether other pictures are about as near, so that a likeness says little."""
        return distance >= _MARGIN * rival_distances[row] and not any(
            root(rival) == root(row) or (is_listed(row, rival) and copies(row, rival))
            for rival in rivals[row].tolist()
        )

    def bridges(a: int, b: int) -> bool:
        """Whether the pair would chain two pictures, as a small or grey image can."""
        a, b = sorted((a, b), key=quality)
        if root(a) == a and quality(a) < quality(b):
            return False
        return not copies(root(a), root(b))

    for pair, distance in zip(pairs, distances, strict=True):
        a, b = sorted(pair.tolist(), key=hashes.__getitem__)
        if root(a) == root(b) or min(refusals[a], refusals[b]) >= _REFUSALS:
            continue
        if crowded(a, distance) or crowded(b, distance) or not copies(a, b) or bridges(a, b):
            continue
        worse, better = sorted((root(a), root(b)), key=lambda row: (quality(row), hashes[row]))
        parents[worse] = better

    roots = [root(row) for row in range(len(images))]
    _, lowest, groups = np.unique(roots, return_index=True, return_inverse=True)
    return lowest[groups]
