"""Decode an image file to what a viewer shows: upright 8-bit sRGB."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from univfast.data.images.spool import SpooledImage

MAX_PIXELS = 80_000_000
# Backbones enlarge the short side to some hundred pixels, which makes a thin strip enormous.
MAX_ASPECT_RATIO = 500

# Pillow picks a decoder by content, and some of its others start external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_DECODED_SUFFIXES = (
    ".jpg .jpeg .jpe .jfif .png .webp .tif .tiff .bmp .gif .pbm .pgm .ppm .pnm .jp2 .avif"
)
# Listed so that they are refused by name, not passed over as stray files.
_UNDECODED_SUFFIXES = ".heic .heif .jxl"
IMAGE_SUFFIXES = frozenset(f"{_DECODED_SUFFIXES} {_UNDECODED_SUFFIXES}".split())

ImageSource = Path | SpooledImage
ImageFiles = Iterable[str | os.PathLike[str] | SpooledImage]


def as_sources(images: ImageFiles) -> list[ImageSource]:
    """Check what a caller gives as a list of image files."""
    if isinstance(images, str | os.PathLike):
        raise TypeError(f"images must be a list of files, got a single one: {str(images)!r}")
    files = list(images)
    for file in files:
        if not isinstance(file, str | os.PathLike | SpooledImage):
            raise TypeError(f"images must be a list of files, got a {type(file).__name__} in it")
    return [file if isinstance(file, SpooledImage) else Path(file) for file in files]


def read_image(source: ImageSource) -> Image.Image:
    """Return the first frame in sRGB, turned as its EXIF tag says, over a white background.

    Raises:
        ValueError: The file is unreadable, damaged or too large. The message names it.
    """
    content = io.BytesIO(read_bytes(source))
    with _naming(source):
        image: Image.Image = Image.open(content, formats=_FORMATS)
        _check_size(*image.size)
        profile = image.info.get("icc_profile")
        ImageOps.exif_transpose(image, in_place=True)
        return to_rgb(image, profile)


def to_rgb(image: Image.Image, profile: bytes | None = None) -> Image.Image:
    """Deep grey is rescaled and transparency shows white. An RGB image may come back itself."""
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if not image.has_transparency_data:
        return _to_srgb(image, profile)
    grey = image.mode in ("1", "L", "LA")
    image = image.convert("RGBA")
    shown = Image.new("RGB", image.size, "white")
    shown.paste(_to_srgb(image.convert("L") if grey else image, profile), mask=image)
    return shown


def read_bytes(source: ImageSource) -> bytes:
    """Return the image as it is stored, or raise as `read_image` does."""
    with _naming(source):
        if isinstance(source, Path) and not source.is_file():  # Reading a pipe would hang.
            raise ValueError("it is not a file" if source.exists() else "there is no such file")
        return source.read_bytes()


@contextmanager
def _naming(source: ImageSource) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Decoders report damage with many unrelated exception types.
        raise ValueError(f"cannot read the image {source}: {_cause(error)}") from error


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"{width} x {height} is over the aspect ratio limit of {MAX_ASPECT_RATIO}")


def _cause(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"it is over the limit of {MAX_PIXELS:,} pixels"
    if isinstance(error, UnidentifiedImageError):
        return f"it is damaged, or not one of {', '.join(_FORMATS)}"
    return str(error)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Rescale 16-bit, 32-bit or floating-point grey, which Pillow's own conversion would clip."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    nominal_white = 1.0 if image.mode == "F" else 65535.0
    black, white = min(0.0, values.min()), max(nominal_white, values.max())
    return Image.fromarray(np.rint((values - black) * (255 / (white - black))).astype(np.uint8))


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := _srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the colours are sRGB already, or the profile is unusable, which viewers ignore."""
    try:
        stored = ImageCms.getOpenProfile(io.BytesIO(profile))
        if (stored.profile.profile_description or "").startswith("sRGB IEC61966"):
            return None
        return ImageCms.buildTransform(stored, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
