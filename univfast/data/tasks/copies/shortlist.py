"""Shortlist, by their thumbnails, the pairs of images that may be copies."""

from collections.abc import Iterator

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image
from PIL.Image import Resampling

from univfast.common.sampling import Rows
from univfast.data.tasks.copies.verification import CHROMA, GREYS, SHORTEST_SIDE, Floats, dct_matrix
from univfast.ops import knn

Mask = NDArray[np.bool_]

_SIDE = 16
SIGNATURE = np.dtype(
    [("hash", "<u8"), ("size", "<u4", 2), ("grey", "?"), ("thumbnail", "u1", (_SIDE, _SIDE, 3))]
)

_CROWD = 64  # Among so many images that are all about as near, no copy stands out.
_ROUNDING = 0.05  # What the thumbnails' eight bits add to a distance.
_EXACT_UP_TO, _LEAF, _TREES = 20_000, 4096, 4
_CHUNK = 2048
_UNIT = 32  # Keys are whole numbers of this fraction of a grey level, so that sums are exact.
# How far a copy's key may be: so many grey levels, plus a share of the thumbnail's contrast.
_SAME_SIZE_ERROR, _RESIZED_ERROR = (1.3, 0.015), (2.5, 0.06)
# A coarse copy may lie just beyond. Taken for another picture, it would make all of this one frame.
_CLEARLY_BEYOND = 2


def signature(image: Image.Image, size: tuple[int, int] | None = None) -> NDArray[np.uint8]:
    """The bytes, always equally many, that `find_copies` needs of an RGB image.

    `size` is its full size, if it has been reduced.
    """
    width, height = size or image.size
    thumbnail = image.resize((_SIDE, _SIDE), Resampling.BILINEAR, reducing_gap=4).tobytes()
    sample = image.resize((32, 32), Resampling.NEAREST).tobytes() + thumbnail
    pixels = np.frombuffer(thumbnail, np.uint8).reshape(_SIDE, _SIDE, 3)
    hashed = xxhash.xxh3_64_intdigest(sample, seed=width << 32 | height)
    red, green, blue = np.frombuffer(sample, np.uint8).reshape(-1, 3).T.astype(np.int16)
    grey = max(np.abs(red - green).max(), np.abs(blue - green).max()) <= 3  # WebP tints grey.
    return np.array([(hashed, (width, height), grey, pixels)], SIGNATURE).view(np.uint8)


def shortlist(images: NDArray[np.void]) -> tuple[Rows, Rows]:
    """Pairs [P, 2], nearest first, and each row's look-alikes [N, 2].

    These are the middle of the neighbours near enough to be copies, and the first far beyond.
    Ties go by the hashes, so the order of rows does not matter.
    """
    order = np.argsort(images["hash"], kind="stable")
    order = order[images["size"][order].min(1) >= SHORTEST_SIDE]
    sizes, grey = images["size"].astype(np.int64) @ [1 << 32, 1], images["grey"]
    everything = np.ones(len(images), bool)
    searches: list[tuple[Floats, Floats, Mask, Mask]] = [
        (GREYS[0], CHROMA / 2, everything, everything)
    ]
    if grey.any() and not grey.all():
        searches += [(weights, CHROMA[:0], grey, ~grey) for weights in GREYS]

    pairs, distances = [np.empty((0, 2), np.int64)], [np.empty(0, np.float32)]
    look_alikes = np.arange(len(images)).repeat(2).reshape(-1, 2)
    for luma, chromas, asking, sought in searches:
        keys = _keys(images["thumbnail"], luma, chromas)
        for rows, nearest, apart in _neighbours(keys, order, asking, sought):
            contrast = np.linalg.norm(keys[rows, 1:], axis=1, keepdims=True) / _UNIT
            same, resized = (a + b * contrast for a, b in (_SAME_SIZE_ERROR, _RESIZED_ERROR))
            if sought is everything:
                near = (apart <= resized).sum(1, keepdims=True)
                beyond = (apart <= _CLEARLY_BEYOND * resized).sum(1, keepdims=True)
                places = np.hstack([np.minimum((near + 1) // 2, near - 1), beyond])
                look_alikes[rows] = np.take_along_axis(
                    nearest, places.clip(0, apart.shape[1] - 1), 1
                )
            kept = apart <= np.where(sizes[nearest] == sizes[rows, None], same, resized)
            if nearest.shape[1] > _CROWD:
                kept &= apart + _ROUNDING < apart[:, -1:] / 2
            row, place = np.nonzero(kept & (nearest != rows[:, None]))
            pairs.append(np.stack([rows[row], nearest[row, place]], 1))
            distances.append(apart[row, place])

    listed = np.concatenate(pairs)
    hashes = np.sort(images["hash"][listed], axis=1)
    return listed[np.lexsort((*hashes.T, np.concatenate(distances)))], look_alikes


def _keys(thumbnails: NDArray[np.uint8], luma: Floats, chromas: Floats) -> Floats:
    """Low frequencies, the mean luma first. Distances are root mean squares over the picture."""
    cosines = dct_matrix(_SIDE).astype(np.float64)
    bands = [(luma, 7), *((axis, 2) for axis in chromas)]
    basis = np.concatenate([np.kron(np.kron(cosines[:n], cosines[:n]), w) for w, n in bands])
    basis = np.round(basis * 2**20) * (_UNIT / _SIDE / 2**20)  # Exact in any order of summation.
    keys = np.empty((len(thumbnails), len(basis)), np.float32)
    for start in range(0, len(keys), _CHUNK):
        pixels = thumbnails[start : start + _CHUNK].reshape(-1, basis.shape[1])
        keys[start : start + _CHUNK] = np.round(pixels @ basis.T)
    return keys


def _neighbours(
    keys: Floats, rows: Rows, asking: Mask, sought: Mask
) -> Iterator[tuple[Rows, Rows, Floats]]:
    """Rows [Q], their nearest [Q, K] and the distances. A row of a large set comes once a tree."""
    generator = np.random.default_rng(0)
    exact = len(rows) <= _EXACT_UP_TO
    for _ in range(1 if exact else _TREES):
        for leaf in [rows] if exact else _leaves(keys, rows, generator):
            queries, bank = leaf[asking[leaf]], leaf[sought[leaf]]
            for start in range(0, len(queries) if len(bank) else 0, _CHUNK):
                some = queries[start : start + _CHUNK]
                squares, places = knn(keys[some], keys[bank], min(_CROWD + 1, len(bank)))
                yield some, bank[places], np.sqrt(squares) / _UNIT


def _leaves(keys: Floats, rows: Rows, generator: np.random.Generator) -> Iterator[Rows]:
    """A random projection tree. Copies are so near that a split seldom parts them."""
    if len(rows) <= _LEAF:
        yield rows
        return
    start, end = keys[generator.choice(rows, 2, replace=False)]
    along = np.einsum("nd,d->n", keys[rows], end - start, dtype=np.float64)
    for half in np.array_split(rows[np.argsort(along, kind="stable")], 2):
        yield from _leaves(keys, half, generator)
