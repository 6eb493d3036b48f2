"""Decode a file, a PIL image or an array to what a viewer shows: upright 8-bit sRGB."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from univfast.common.arrays import as_tensor, is_array
from univfast.common.records import digest
from univfast.data.images import formats, metadata, tiff
from univfast.data.images.colour import from_bands, to_rgb
from univfast.data.images.deep_pixels import Samples, split_alpha
from univfast.data.images.grey_range import GreyRange, Levels, own_span
from univfast.data.images.limits import MAX_PIXELS, check_size
from univfast.data.images.spool import SpooledImage

_DECODED_SUFFIXES = (
    ".jpg .jpeg .jpe .jfif .mpo .png .webp .tif .tiff .bmp .gif .pbm .pgm .ppm .pnm .jp2 .avif"
)
# Listed so that they are refused by name, not passed over as stray files.
_UNDECODED_SUFFIXES = ".heic .heif .jxl"
IMAGE_SUFFIXES = frozenset(f"{_DECODED_SUFFIXES} {_UNDECODED_SUFFIXES}".split())
_SHALLOW_SUFFIXES = (".jpg", ".jpeg")  # A recipe need not open a million of these to know.
_OVERSHOOT = 0.5  # Resampling and noise may take floats a little outside [0, 1].


@dataclass(frozen=True, slots=True)
class RangedImage:
    """An image, and the range that it is shown in if it is deep."""

    source: Any
    grey_range: GreyRange

    def read_bytes(self) -> bytes:
        return read_bytes(self.source)

    def __str__(self) -> str:
        return _name(self.source)


class UnreadableImageError(ValueError):
    """Its message names the image. `cause` does not, and so holds for any equal file."""

    cause: str


def unreadable(image: Any, cause: str) -> UnreadableImageError:
    error = UnreadableImageError(f"cannot read the image {_name(image)}: {cause}")
    error.cause = cause
    return error


class LazyImage(ABC):
    """An image that knows how to read itself."""

    __slots__ = ()

    @abstractmethod
    def read(self) -> Image.Image:
        """In 8-bit sRGB."""


ImageSource = Path | SpooledImage | RangedImage
"""An image of a task, which `read_image` opens: a file, or bytes that came from a table."""
AnyImage = Any  # A file, a PIL image, or an array [H, W] or [H, W, 1 to 4].


def with_grey_range(image: AnyImage, grey_range: GreyRange | None) -> Any:
    """The image as a source that carries the range, in place of any that it had."""
    source = image.source if isinstance(image, RangedImage) else image
    source = Path(source) if isinstance(source, str | os.PathLike) else source
    return source if grey_range is None else RangedImage(source, grey_range)


@dataclass(frozen=True, eq=False)
class Decoded:
    """An upright image at its full depth.

    Attributes:
        size: The full width and height.
        factor: What `shown` divides them by.
        coded: The file, if its decoder has done some of that, and `pixels` are not all of them.
    """

    source: AnyImage
    pixels: Image.Image | Samples
    size: tuple[int, int]
    factor: int
    coded: bytes | None

    @property
    def levels(self) -> Levels | None:
        """For `fit_grey_range`. None for an 8-bit image."""
        return self.pixels.levels if isinstance(self.pixels, Samples) else None

    def digest(self) -> str:
        """The same for the same picture in any lossless format."""
        if isinstance(self.pixels, Samples):
            return self.pixels.digest()
        rest = [metadata.set_aside(self.coded)[0]] if self.coded else []
        return digest(self.pixels.size, self.pixels.tobytes(), *rest)

    def shown(self, grey_range: GreyRange | None = None) -> Image.Image:
        """In sRGB. Without a range, a deep image is scaled by its own levels."""
        shown = self._in_eight_bits(grey_range)
        left = round(self.factor * min(shown.size) / min(self.size))
        return shown.reduce(left) if left > 1 else shown

    def _in_eight_bits(self, grey_range: GreyRange | None) -> Image.Image:
        if not isinstance(samples := self.pixels, Samples):
            return samples
        if grey_range is None:
            return samples.shown(own_span(samples.levels))
        with _naming(self.source):
            span = grey_range.fitted_span(samples.kind) or grey_range.guessed_span(samples.levels)
            if grey_range.strict and (fault := grey_range.fault_of(samples.levels)):
                raise ValueError(fault)
        return samples.shown(span)


def decode(
    image: AnyImage, least_side: int | None = None, file_digest: str | None = None
) -> Decoded:
    """Decode the first frame, once for all that is asked of it. Raises as `read_image` does.

    With a `least_side`, it is shown halved for as long as its short side stays at least that.
    With a `file_digest`, a file that no longer has it is refused, lest it pass for what it was.
    """
    source, full = with_grey_range(image, None), None
    content = read_bytes(source) if isinstance(source, ImageSource) else None
    if file_digest and digest(content) != file_digest:
        raise ValueError(f"the image {source} changed during the run: run it again")
    if content is None and not isinstance(source, Image.Image):
        pixels = _from_array(source)
    else:
        with _naming(source), metadata.quietly():
            if content is None:
                pixels = _from_pillow(source)
            else:
                pixels, full = _from_file(content, least_side)
    width, height = pixels.values.shape[1::-1] if isinstance(pixels, Samples) else pixels.size
    if not full or min(full) == min(width, height):
        size, content = (width, height), None
    else:  # It may have been turned.
        size = (max(full), min(full)) if width > height else (min(full), max(full))
    return Decoded(source, pixels, size, formats.reduction(size, least_side), content)


def measure(image: AnyImage) -> Levels | None:
    """`decode(image).levels`, without decoding an 8-bit image. Floats in an array count as one."""
    source = with_grey_range(image, None)
    if isinstance(source, Image.Image):
        return decode(source).levels if _is_deep(source) else None
    if not isinstance(source, ImageSource):
        return decode(source).levels if _is_deep(_as_bands(source)) else None
    if isinstance(source, Path) and source.suffix.lower() in _SHALLOW_SUFFIXES:
        return None
    content = read_bytes(source)
    with _naming(source), metadata.quietly():
        samples = formats.read_deep(content)
    return samples.levels if samples and samples.values.dtype != np.uint8 else None


def read_image(image: AnyImage) -> Image.Image:
    """Return the first frame in sRGB, turned as its EXIF tag says, over a white background.

    A deep image is scaled by the range that it carries, or else by its type's whole range.

    Raises:
        ValueError: The file is unreadable, damaged or too large. The message names it.
    """
    if isinstance(image, LazyImage):
        return image.read()
    source = with_grey_range(image, None)
    if (shades := _as_shades(image)) is not None:
        return _from_bytes(np.rint(shades.clip(0, 1) * 255).astype(np.uint8))
    if isinstance(image, RangedImage):
        return decode(source).shown(image.grey_range)
    if isinstance(source, ImageSource):
        # Results without a range were fitted to Pillow's reading, even where that drops bits.
        with suppress(Exception), metadata.quietly():
            return _by_type(_from_pillow(formats.read_with_pillow(read_bytes(source)), own=True))
    pixels = decode(source).pixels
    if isinstance(pixels, Samples) and not isinstance(source, Image.Image):
        return pixels.shown(pixels.nominal_span())
    return _by_type(pixels)


def read_pixels(image: AnyImage) -> NDArray[Any]:
    """`read_image` as bytes `[H, W, 3]`, except that floats finer than bytes are kept."""
    shades = _as_shades(image)
    if shades is None or shades.shape[2] not in (1, 3):
        return np.array(read_image(image))
    shades = np.repeat(shades, 3 // shades.shape[2], 2)
    rounded = np.rint(shades.clip(0, 1) * 255)
    return rounded.astype(np.uint8) if abs(shades * 255 - rounded).max() < 1e-3 else shades


def read_bytes(source: ImageSource) -> bytes:
    """Return the image as it is stored, or raise as `read_image` does."""
    if isinstance(source, RangedImage):
        return source.read_bytes()
    with _naming(source):
        if isinstance(source, Path) and not source.is_file():  # Reading a pipe would hang.
            raise ValueError("it is not a file" if source.exists() else "there is no such file")
        return source.read_bytes()


def _from_file(
    content: bytes, least_side: int | None
) -> tuple[Image.Image | Samples, tuple[int, int] | None]:
    """With the size that the file declares, if Pillow has read it."""
    if not (samples := formats.read_deep(content)):
        try:
            image = formats.read_with_pillow(content, least_side)
            full = image.info.pop(formats.FULL_SIZE)
            return _from_pillow(image, own=True), full
        except Exception:
            if not (samples := tiff.read(content)):  # It minds odd tags less.
                raise
    shallow = samples.values.dtype == np.uint8
    return samples.shown(samples.nominal_span()) if shallow else samples, None


def _from_pillow(image: Image.Image, own: bool = False) -> Image.Image | Samples:
    """Unless it is our `own`, the image is left as it was."""
    image.load()  # Pillow turns a TIFF here, and finds the metadata that follow a PNG's pixels.
    check_size(*image.size)
    profile = image.info.get("icc_profile")
    turned = metadata.upright(image, 1 if image.format == "TIFF" else metadata.orientation(image))
    if _is_deep(image):
        return Samples(np.asarray(turned)[..., None], profile=profile)
    return to_rgb(turned.copy() if turned is image and not own else turned, profile)


def _from_array(array: Any) -> Image.Image | Samples:
    bands = _as_bands(array)
    if bands.dtype == np.uint8:
        return _from_bytes(bands)
    return Samples(*split_alpha(bands, 1 if bands.dtype.kind == "f" else 65535))


def _from_bytes(bands: NDArray[np.uint8]) -> Image.Image:
    return to_rgb(from_bands(bands))


def _as_bands(array: Any) -> NDArray[Any]:
    """`[H, W, 1 to 4]` in NumPy."""
    if not is_array(array):
        kind = type(array).__name__
        raise TypeError(f"an image must be a file, a PIL image or an array, got {kind}")
    if not isinstance(array, np.ndarray):
        tensor = as_tensor("an image", array)
        array = (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
    if array.ndim not in (2, 3) or not array.size or np.atleast_3d(array).shape[2] > 4:
        raise ValueError(f"an image must have shape [H, W] or [H, W, 3], got {list(array.shape)}")
    if array.dtype.kind not in "buif":
        raise TypeError(f"an image must hold real numbers, got {array.dtype}")
    with _naming(array):
        check_size(array.shape[1], array.shape[0])
    return np.atleast_3d(array * np.uint8(255) if array.dtype == bool else array)


def _as_shades(image: AnyImage) -> NDArray[np.float32] | None:
    """An array of floats runs from black at 0 to white at 1, unless its range says otherwise."""
    ranged = isinstance(image, RangedImage)
    array = image.source if ranged else image
    if not is_array(array) or (bands := _as_bands(array)).dtype.kind != "f":
        return None
    low, high = bands.min(), bands.max()
    in_bounds = low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT
    spans = image.grey_range.to_json() if ranged else {}
    if spans and not (in_bounds and spans.get("float", [0, 1]) == [0, 1]):
        return None
    if not in_bounds:
        found = "some NaN" if np.isnan(low) else f"{low:g} to {high:g}"
        raise ValueError(f"an image must hold integers or floats in [0, 1], got {found}")
    return bands.astype(np.float32)


def _is_deep(image: Image.Image | NDArray[Any]) -> bool:
    if isinstance(image, Image.Image):
        return image.mode.startswith(("I", "F"))
    return image.dtype.kind != "f" and image.dtype != np.uint8


def _by_type(pixels: Image.Image | Samples) -> Image.Image:
    """Scale Pillow's deep grey by 0 to 65,535, or 0 to 1 for floats, widened to hold it all."""
    if not isinstance(pixels, Samples):
        return pixels
    values = np.nan_to_num(pixels.values[..., 0].astype(np.float32), posinf=0, neginf=0)
    nominal_white = 1.0 if pixels.kind == "float" else 65535.0
    black, white = min(0.0, values.min()), max(nominal_white, values.max())
    with np.errstate(all="ignore"):
        grey = np.rint((values - black) * (255 / (white - black))).astype(np.uint8)
    return to_rgb(Image.fromarray(grey), pixels.profile)


def _name(image: AnyImage) -> str:
    return str(image) if isinstance(image, ImageSource) else f"given as {type(image).__name__}"


@contextmanager
def _naming(image: AnyImage) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Decoders report damage with many unrelated exception types.
        raise unreadable(image, _cause(error)) from error


def _cause(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"it is over the limit of {MAX_PIXELS:,} pixels"
    if isinstance(error, UnidentifiedImageError):
        return f"it is damaged, or not one of {', '.join(formats.FORMATS)}"
    return str(error)
