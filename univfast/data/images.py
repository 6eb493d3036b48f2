"""Decode an image file to what a viewer shows: upright 8-bit RGB."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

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


def read_image(path: Path) -> Image.Image:
    """Return the file's first frame in RGB, turned as its EXIF tag says, over a white background.

    Raises:
        ValueError: The file is unreadable, damaged or too large. The message names it.
    """
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            return _to_eight_bits(image).convert("RGB")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def check_image(path: Path) -> None:
    """Raise as `read_image` would on a damaged or oversized file, at a fraction of the cost."""
    with _opened(path) as image:
        image.draft(None, (1, 1))  # A JPEG is still read to its end, but at an eighth of the size.
        image.load()


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        if not Path(path).is_file():
            raise ValueError("it is not a file")
        with Image.open(path, formats=_FORMATS) as image:
            _check_size(*image.size)
            yield image
    except Exception as error:  # Decoders report damage with many unrelated exception types.
        raise ValueError(f"cannot read the image {path}: {_cause(error)}") from error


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
