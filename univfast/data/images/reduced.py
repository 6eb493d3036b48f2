"""Large images at a fraction of their size, decoded once for all the models that it suits."""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass

from PIL import Image

from univfast.data.images.decoding import AnyImage, LazyImage, RangedImage, decode
from univfast.data.images.grey_range import GreyRange
from univfast.data.images.preprocessing import Preprocessing
from univfast.data.images.spool import Spool, SpooledImage

USUAL_SIDE = 320  # Serves inputs of up to 288 pixels. A 12-megapixel JPEG gets there at 1/8.
_MARGIN = 1.1
_MAX_KEPT_BYTES = 8 * 2**30
_MAX_SHARE_OF_DISK = 1 / 4


def least_side(preprocessing: Preprocessing) -> int:
    """How far the short side may be reduced for a model. Few values, so that models share them."""
    side = USUAL_SIDE
    while side < _MARGIN * max(preprocessing.uncropped_size):
        side *= 2
    return side


class PixelStore:
    """Decoded images by key, in a spool in `folder`. Once that is full, more are not kept."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        room = min(_MAX_KEPT_BYTES, shutil.disk_usage(folder).free * _MAX_SHARE_OF_DISK)
        self._spool: Spool | None = Spool(tempfile.TemporaryFile(dir=folder), room)  # noqa: SIM115
        self._kept: dict[object, tuple[tuple[int, int], SpooledImage]] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._kept

    def get(self, key: object) -> Image.Image | None:
        kept = self._kept.get(key)
        return None if kept is None else Image.frombytes("RGB", kept[0], kept[1].read_bytes())

    def put(self, key: object, image: Image.Image) -> None:
        if spool := self._spool:
            with suppress(OSError):
                self._kept[key] = image.size, spool.add("pixels", image.tobytes())

    def close(self) -> None:
        """Give the room back. Images are decoded afresh from then on."""
        self._spool, self._kept = None, {}


@dataclass(frozen=True, slots=True)
class ReducedImage(LazyImage):
    """An image, halved for as long as its short side stays at least `side`.

    With a `store`, that is done once for each `key`, which must stand for the pixels as shown.
    `file_digest` is as for `decode`.
    """

    image: AnyImage
    side: int
    store: PixelStore | None = None
    key: str = ""
    file_digest: str | None = None

    @property
    def is_kept(self) -> bool:
        return self.store is not None and (self.key, self.side) in self.store

    def read(self) -> Image.Image:
        if self.store and (kept := self.store.get((self.key, self.side))):
            return kept
        decoded = decode(self.image, self.side, self.file_digest)
        grey_range = self.image.grey_range if isinstance(self.image, RangedImage) else GreyRange()
        shown = decoded.shown(grey_range)
        if self.store and decoded.factor > 1:
            self.store.put((self.key, self.side), shown)
        return shown
