"""Large images at a fraction of their size, decoded once for all the models that it suits."""

import os
import shutil
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass

from PIL import Image

from univfast.data.images.decoding import AnyImage, LazyImage, RangedImage, decode
from univfast.data.images.grey_range import GreyRange
from univfast.data.images.preprocessing import Preprocessing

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
    """Decoded images in an unnamed file. Once that reaches its bound, more are not kept."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._room = min(_MAX_KEPT_BYTES, int(shutil.disk_usage(folder).free * _MAX_SHARE_OF_DISK))
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._places: dict[object, tuple[int, tuple[int, int]]] = {}
        self._end, self._lock = 0, threading.Lock()

    def get(self, key: object) -> Image.Image | None:
        if key not in self._places:
            return None
        offset, (width, height) = self._places[key]
        content = os.pread(self._file.fileno(), 3 * width * height, offset)
        return Image.frombytes("RGB", (width, height), content)

    def put(self, key: object, image: Image.Image) -> None:
        content = image.tobytes()
        with self._lock:
            if (offset := self._end) + len(content) > self._room:
                return
            self._end += len(content)
        with suppress(OSError):  # Something else has filled the disk.
            if os.pwrite(self._file.fileno(), content, offset) == len(content):
                self._places[key] = offset, image.size

    def close(self) -> None:
        """Give the room back. Images are decoded afresh from then on."""
        self._room, self._places = 0, {}
        self._file.close()


@dataclass(frozen=True, slots=True)
class ReducedImage(LazyImage):
    """An image, halved for as long as its short side stays at least `side`.

    With a `store`, that is done once for each `key`, which must stand for the pixels as shown.
    """

    image: AnyImage
    side: int
    store: PixelStore | None = None
    key: str = ""

    def read(self) -> Image.Image:
        if self.store and (kept := self.store.get((self.key, self.side))):
            return kept
        decoded = decode(self.image, self.side)
        grey_range = self.image.grey_range if isinstance(self.image, RangedImage) else GreyRange()
        shown = decoded.shown(grey_range)
        if self.store and decoded.factor > 1:
            self.store.put((self.key, self.side), shown)
        return shown
