"""Read a file's bytes: with Pillow, or at full depth where Pillow would drop bits or bands."""

import io
import re
import struct
from typing import Any

import numpy as np
from PIL import Image

from univfast.data.images import metadata, tiff
from univfast.data.images.deep_pixels import Samples, split_alpha
from univfast.data.images.limits import check_size

# Pillow picks a decoder by content, and some of its others start external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
FULL_SIZE = "univfast full size"

_CODESTREAM, _JP2 = b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  "


def read_with_pillow(content: bytes, least_side: int | None = None) -> Image.Image:
    """The first frame. If the file's metadata stop Pillow, it gets the file without them.

    With a `least_side`, a JPEG is reduced as it is decoded, so `info[FULL_SIZE]` has its size.
    """
    try:
        return _loaded(content, least_side)
    except Exception:
        bare, info = metadata.set_aside(content)
        if bare == content:
            raise
    image = _loaded(bare, least_side).copy()  # The original remembers that it had no EXIF.
    image.info = info | image.info
    return image


def reduction(size: tuple[int, int], least_side: int | None) -> int:
    """The largest power of two that leaves the short side at least so long."""
    return 1 << max(0, (min(size) // least_side).bit_length() - 1) if least_side else 1


def read_deep(content: bytes) -> Samples | None:
    """None if the file has 8 bits a sample or fewer, and so is Pillow's to read."""
    if content.startswith(metadata.PNG) and content[24:25] == b"\x10":
        return _read_png(content)
    if content.startswith(tiff.SIGNATURES):
        return tiff.read(content, only_deep=True)
    if content.startswith((b"P2", b"P3", b"P5", b"P6")):
        return _read_pnm(content)
    if content.startswith(b"Pf"):
        return Samples(np.atleast_3d(np.asarray(_loaded(content))))
    if content.startswith((_CODESTREAM, _JP2)):
        return _read_jpeg2000(content)
    return None


def _opened(content: bytes) -> Any:
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    check_size(*image.size)
    return image


def _loaded(content: bytes, least_side: int | None = None) -> Image.Image:
    image = _opened(content)
    size, factor = image.size, reduction(image.size, least_side)
    if factor > 1:
        image.draft(None, (image.width // factor, image.height // factor))
    image.decodermaxblock = len(content)  # In one call, since each must win back the GIL.
    image.load()
    image.info[FULL_SIZE] = size
    if isinstance(image.info.get("transparency"), str):
        raise ValueError("a PNG's text has taken the place of its transparency")
    return image


def _read_png(content: bytes) -> Samples:
    from imagecodecs import png_decode

    check_size(*struct.unpack_from(">II", content, 16))
    bare, info = metadata.set_aside(content)
    carrier = Image.Image()
    carrier.info = info
    bands = metadata.upright_array(np.atleast_3d(png_decode(bare)), metadata.orientation(carrier))
    return Samples(*split_alpha(bands, 65535), profile=info.get("icc_profile"))


def _read_pnm(content: bytes) -> Samples | None:
    image = _opened(content)
    decoder, _, start, arguments = image.tile[0]
    maxval = {"L": 255, "RGB": 255, "I;16B": 65535}.get(arguments) or arguments[-1]
    if maxval <= 255:
        return None
    shape = image.height, image.width, len(image.getbands())
    count = int(np.prod(shape))
    if decoder == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", content[start:]).split()[:count], np.uint16)
    else:
        values = np.frombuffer(content, ">u2", min(count, (len(content) - start) // 2), start)
    if len(values) < count:
        raise ValueError("it is truncated")
    return Samples(values.reshape(shape), bits=maxval.bit_length())


def _read_jpeg2000(content: bytes) -> Samples | None:
    from imagecodecs import jpeg2k_decode

    image = _opened(content)
    bits = (content[content.index(_CODESTREAM) + 42] & 0x7F) + 1  # The first band's, in SIZ.
    if bits <= 8 or image.mode == "CMYK":
        return None
    bands = np.atleast_3d(jpeg2k_decode(content, planar=False))
    return Samples(*split_alpha(bands, 2**bits - 1), bits=bits)
