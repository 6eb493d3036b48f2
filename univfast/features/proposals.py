"""Boxes that may hold an object, found without training, by selective search.

An image is cut into small segments, and the two most alike neighbours are merged until one is left.
Every region on the way gives a box. Several colour spaces and notions of "alike" fail on different
objects, so their boxes are pooled.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import scipy  # It loads ndimage on first use.
from numpy.typing import NDArray
from PIL import Image

from univfast.common.checks import check_integer
from univfast.data.images import decode

_WORKING_SIDE = 192  # larger images are shrunk to this, which bounds the time
_SEGMENT_SCALES = (50, 150)
_SMALLEST_SEGMENT = 30  # pixels
_COLOR_BINS, _ORIENTATIONS, _STRENGTHS = 16, 8, (2, 5, 12, 30)
_APPEARANCE_WEIGHTS = (1.0, 0.0)  # beside size and fill


def propose_boxes(image: Image.Image, max_boxes: int = 1500) -> NDArray[np.float32]:
    """Distinct boxes [n, 4] of (x1, y1, x2, y2) in pixels, with x2 and y2 past the last one.

    The whole image comes first, and then each hierarchy's boxes from its top down, in turns.
    """
    from skimage.segmentation import felzenszwalb

    check_integer("max_boxes", max_boxes, 1)
    if not isinstance(image, Image.Image):
        raise TypeError(f"image must be a PIL image, got {type(image).__name__}")
    small = decode(image).shown()
    size = small.size  # upright
    small.thumbnail((_WORKING_SIDE, _WORKING_SIDE))
    hierarchies = []
    for space in ("RGB", "HSV", "YCbCr"):
        pixels = np.asarray(small.convert(space))
        bins = _appearance_bins(pixels)
        for scale in _SEGMENT_SCALES:
            segments = felzenszwalb(pixels, scale, sigma=0.8, min_size=_SMALLEST_SEGMENT)
            hierarchies += [_Regions(segments, bins, w).boxes() for w in _APPEARANCE_WEIGHTS]
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*hierarchies))
    distinct = list(dict.fromkeys(filter(None, in_turns)))[:max_boxes]
    return (np.array(distinct) * (size * 2) / (small.size * 2)).astype(np.float32)


def _appearance_bins(pixels: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Each pixel's bin [H, W, 6] in histograms of each channel's value, then of its gradient."""
    smooth = scipy.ndimage.gaussian_filter(pixels.astype(np.float32), 1, axes=(0, 1))
    down, across = (scipy.ndimage.correlate1d(smooth, [-1, 0, 1], axis) for axis in (0, 1))
    angles = np.rint(np.arctan2(down, across) * _ORIENTATIONS / (2 * np.pi)) % _ORIENTATIONS
    textures = angles + _ORIENTATIONS * np.digitize(np.hypot(down, across), _STRENGTHS)
    bins = np.dstack([pixels // (256 // _COLOR_BINS), textures]).astype(np.int64)
    sizes = np.repeat([_COLOR_BINS, _ORIENTATIONS * (len(_STRENGTHS) + 1)], 3)
    return bins + sizes.cumsum() - sizes


class _Regions:
    """The regions of one hierarchy. A merged region takes the row of its first part."""

    def __init__(
        self, segments: NDArray[np.int64], bins: NDArray[np.int64], appearance: float
    ) -> None:
        count, width = segments.max() + 1, bins.max() + 1
        self.appearance, self.area = appearance, segments.size
        self.sizes = np.bincount(segments.ravel())
        votes = np.bincount((segments[..., None] * width + bins).ravel(), minlength=count * width)
        self.histograms = votes.reshape(count, width) / (3 * self.sizes[:, None])
        spans = scipy.ndimage.find_objects(segments + 1)
        # With the far corner negated, the box around two boxes is their minimum.
        self.corners = np.array([(x.start, y.start, -x.stop, -y.stop) for y, x in spans])
        self.touching = np.zeros((count, count), bool)
        self.touching[segments[1:], segments[:-1]] = True
        self.touching[segments[:, 1:], segments[:, :-1]] = True
        self.touching = (self.touching | self.touching.T) & ~np.eye(count, dtype=bool)

    def boxes(self) -> list[tuple[int, ...]]:
        """Merges them all, and gives every region's box, the last one first."""
        corners = np.array([*self.corners.copy(), *self._merges()])
        return list(map(tuple, np.abs(corners[::-1]).tolist()))

    def _merges(self) -> Iterator[NDArray[np.int64]]:
        likeness = np.full(self.touching.shape, -np.inf, np.float32)
        pairs = self.touching.nonzero()
        likeness[pairs] = self._likeness(*pairs)
        for _ in range(len(likeness) - 1):
            kept, gone = divmod(int(likeness.argmax()), len(likeness))
            self._merge(kept, gone)
            likeness[gone] = likeness[:, gone] = -np.inf
            (others,) = self.touching[kept].nonzero()
            likeness[kept, others] = likeness[others, kept] = self._likeness(kept, others)
            yield self.corners[kept].copy()

    def _merge(self, kept: int, gone: int) -> None:
        self.sizes[kept] += self.sizes[gone]
        share = self.sizes[gone] / self.sizes[kept]
        self.histograms[kept] += share * (self.histograms[gone] - self.histograms[kept])
        self.corners[kept] = np.minimum(self.corners[kept], self.corners[gone])
        self.touching[:, kept] = self.touching[kept] = self.touching[kept] | self.touching[gone]
        self.touching[:, gone] = self.touching[kept, kept] = False

    def _likeness(
        self, first: int | NDArray[np.int64], second: NDArray[np.int64]
    ) -> NDArray[np.float64]:
        """Favouring small pairs, and pairs that fill their box, sums to favouring a small box."""
        left, top, right, bottom = np.minimum(self.corners[first], self.corners[second]).T
        shared = np.minimum(self.histograms[first], self.histograms[second]).sum(1)
        return self.appearance * shared - (left + right) * (top + bottom) / self.area
