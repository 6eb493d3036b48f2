"""Shortlist, by their thumbnails, the pairs of images that may be copies."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image
from PIL.Image import Resampling

from univfast.data.tasks.likeness import CHROMA, GREYS, SHORTEST_SIDE, Floats, dct_matrix, is_grey
from univfast.ops import knn

Rows = NDArray[np.int64]

_SIDE = 16
SIGNATURE = np.dtype(
    [("hash", "<u8"), ("size", "<u4", 2), ("grey", "?"), ("thumbnail", "u1", (_SIDE, _SIDE, 3))]
)
RIVALS = 2

_CROWD = 64  # Among so many images that are all about as near, no copy stands out.
_EXACT_UP_TO, _LEAF, _TREES = 20_000, 4096, 4
_CHUNK = 2048
_UNIT = 32  # Keys are whole numbers of this fraction of a grey level, so that sums are exact.
# How far a copy's key may be: so many grey levels, plus a share of the thumbnail's contrast.
_SAME_SIZE_ERROR, _RESIZED_ERROR = (1.3, 0.015), (2.5, 0.06)


class Shortlist(NamedTuple):
    pairs: Rows  # [P, 2], nearest first.
    distances: Floats  # [P]
    rivals: Rows  # [N, RIVALS]: each image's nearest of its own size.
    rival_distances: Floats  # [N]: to the last of those, or infinite if there are too few.


def signature(image: Image.Image) -> NDArray[np.uint8]:
    """The bytes, always equally many, that `find_copies` needs of an RGB image."""
    thumbnail = image.resize((_SIDE, _SIDE), Resampling.BILINEAR, reducing_gap=4).tobytes()
    sample = image.resize((32, 32), Resampling.NEAREST).tobytes()
    pixels = np.frombuffer(thumbnail, np.uint8).reshape(_SIDE, _SIDE, 3)
    hashed = xxhash.xxh3_64_intdigest(sample + thumbnail, seed=image.width << 32 | image.height)
    return np.array([(hashed, image.size, is_grey(image), pixels)], SIGNATURE).view(np.uint8)


def shortlist(images: NDArray[np.void]) -> Shortlist:
    """Ties go by the signatures' hashes, so that the order of the rows does not matter."""
    order = np.argsort(images["hash"], kind="stable")
    order = order[images["size"][order].min(1) >= SHORTEST_SIDE]
    sizes, grey = images["size"].astype(np.int64) @ [1 << 32, 1], images["grey"]
    rivals = np.zeros((len(images), RIVALS), np.int64)
    rival_distances = np.full(len(images), np.inf, np.float32)
    pairs, distances = [np.empty((0, 2), np.int64)], [np.empty(0, np.float32)]

    def keep_plausible(keys: Floats, rows: Rows, nearest: Rows, apart: Floats) -> None:
        contrast = np.linalg.norm(keys[rows, 1:], axis=1, keepdims=True) / _UNIT
        same, resized = (a + b * contrast for a, b in (_SAME_SIZE_ERROR, _RESIZED_ERROR))
        kept = apart <= np.where(sizes[nearest] == sizes[rows, None], same, resized)
        if nearest.shape[1] > _CROWD:
            kept &= apart + 0.05 < apart[:, -1:] / 2
        row, place = np.nonzero(kept & (nearest != rows[:, None]))
        pairs.append(np.stack([rows[row], nearest[row, place]], 1))
        distances.append(apart[row, place])

    keys = _keys(images["thumbnail"], GREYS[0], CHROMA / 2)
    for rows, nearest, apart in _neighbours(keys, order, np.ones(len(images), bool), None):
        keep_plausible(keys, rows, nearest, apart)
        if nearest.shape[1] > RIVALS:
            alike = (sizes[nearest] == sizes[rows, None]) & (nearest != rows[:, None])
            apart = np.where(alike, apart, np.inf)
            places = np.argsort(apart, axis=1, kind="stable")[:, :RIVALS]
            reach = np.take_along_axis(apart, places, 1)[:, -1]
            nearer = reach < rival_distances[rows]
            rivals[rows[nearer]] = np.take_along_axis(nearest, places, 1)[nearer]
            rival_distances[rows[nearer]] = reach[nearer]
    if grey.any() and not grey.all():
        for weights in GREYS:
            keys = _keys(images["thumbnail"], weights, CHROMA[:0])
            for found in _neighbours(keys, order, grey, ~grey):
                keep_plausible(keys, *found)

    listed, apart = np.concatenate(pairs), np.concatenate(distances)
    hashes = np.sort(images["hash"][listed], axis=1)
    ranking = np.lexsort((*hashes.T, apart))
    return Shortlist(listed[ranking], apart[ranking], rivals, rival_distances)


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
    keys: Floats, rows: Rows, asking: NDArray[np.bool_], sought: NDArray[np.bool_] | None
) -> Iterator[tuple[Rows, Rows, Floats]]:
    """Rows [Q], their nearest [Q, K] and the distances. A row of a large set comes once a tree."""
    generator = np.random.default_rng(0)
    exact = len(rows) <= _EXACT_UP_TO
    for _ in range(1 if exact else _TREES):
        for leaf in [rows] if exact else _leaves(keys, rows, generator):
            queries, bank = leaf[asking[leaf]], leaf if sought is None else leaf[sought[leaf]]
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
