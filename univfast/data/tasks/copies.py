"""Find the images that are one picture, resized, recompressed or converted.

Thumbnails shortlist the pairs, and `likeness.is_copy` judges each. See docs/copies.md.
"""

from collections.abc import Callable

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image

from univfast.data.tasks.likeness import is_copy
from univfast.ops import knn

_SIDE = 16
_FIELDS = np.dtype(
    [("hash", "<u8"), ("size", "<u4", 2), ("grey", "?"), ("thumbnail", "u1", (_SIDE, _SIDE, 3))]
)
SIGNATURE_LENGTH = _FIELDS.itemsize


def signature(image: Image.Image) -> NDArray[np.uint8]:
    """The `SIGNATURE_LENGTH` bytes that `find_copies` needs of an RGB image."""
    thumbnail = np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=4))
    sample = image.resize((32, 32), Image.Resampling.NEAREST).tobytes()
    grey = sample[0::3] == sample[1::3] == sample[2::3]
    fields = xxhash.xxh3_64_intdigest(sample + thumbnail.tobytes()), image.size, grey, thumbnail
    return np.array([fields], _FIELDS).view(np.uint8)


def find_copies(
    signatures: NDArray[np.uint8], read: Callable[[int], Image.Image]
) -> NDArray[np.int64]:
    """For each row of signatures [N, length], the lowest row of the same picture."""
    lowest = np.arange(len(signatures))
    if len(signatures) < 2:
        return lowest
    images = np.ascontiguousarray(signatures).view(_FIELDS)[:, 0]
    keys = images["thumbnail"][:, ::2, ::2].mean(3, dtype=np.float32).reshape(len(images), -1)
    distances, nearest = knn(keys, keys, 2)
    for row in np.flatnonzero(distances[:, 1] < 64 * 4):
        other = int(nearest[row].sum() - row)
        if 0 <= other < row and is_copy(read(int(row)), read(other)):
            lowest[row] = lowest[other]
    return lowest
