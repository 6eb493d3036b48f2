"""Read a file's bytes: with Pillow, or at full depth where Pillow would drop bits or bands."""

import io
import re
import struct
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from univfast.data.images import metadata
from univfast.data.images.samples import Samples, split_alpha

MAX_PIXELS = 80_000_000
# Backbones enlarge the short side to some hundred pixels, which makes a thin strip enormous.
MAX_ASPECT_RATIO = 500

# Pillow picks a decoder by content, and some of its others start external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")

_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_CODESTREAM, _JP2 = b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  "
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2  # TIFF's photometric interpretations
_PREMULTIPLIED, _STRAIGHT = 1, 2  # and its kinds of alpha


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"{width} x {height} is over the aspect ratio limit of {MAX_ASPECT_RATIO}")


def read_with_pillow(content: bytes) -> Image.Image:
    """The first frame. If the file's metadata stop Pillow, it gets the file without them."""
    try:
        return _loaded(content)
    except Exception:
        bare, info = metadata.set_aside(content)
        if bare == content:
            raise
    image = _loaded(bare)
    image.info = info | image.info
    return image


def read_deep(content: bytes) -> Samples | None:
    """None if the file has 8 bits a sample or fewer, and so is Pillow's to read."""
    if content.startswith(metadata.PNG) and content[24:25] == b"\x10":
        return _read_png(content)
    if content.startswith(_TIFF):
        return read_tiff(content, only_deep=True)
    if content.startswith((b"P2", b"P3", b"P5", b"P6")):
        return _read_pnm(content)
    if content.startswith((_CODESTREAM, _JP2)):
        return _read_jpeg2000(content)
    return None


def read_tiff(content: bytes, only_deep: bool = False) -> Samples | None:
    """The first page. None if it is no TIFF, or neither grey nor RGB."""
    import tifffile

    try:
        page = tifffile.TiffFile(io.BytesIO(content)).pages.first
    except Exception:
        return None
    if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) or page.dtype is None:
        return None
    colours = 3 if page.photometric == _RGB else 1
    alphas = [i for i, use in enumerate(page.extrasamples) if use in (_PREMULTIPLIED, _STRAIGHT)]
    # GDAL calls a deep image grey unless it is told otherwise, so three bands are RGB.
    if colours == 1 and page.samplesperpixel - len(alphas) == 3:
        colours = 3
    elif colours == 1 and page.samplesperpixel - len(alphas) > 1:
        raise ValueError(
            f"it has {page.samplesperpixel} bands, and does not say which are red, green and "
            "blue: save one band or three"
        )
    if page.dtype.kind == "c":
        raise ValueError("its pixels are complex numbers: save their magnitude")
    shallow = page.dtype.kind in "ub" and page.dtype.itemsize == 1
    if not isinstance(page.bitspersample, int) or (
        shallow and only_deep and (colours == 1 or page.photometric == _RGB)
    ):
        return None
    check_size(page.imagewidth, page.imagelength)
    if page.imagewidth * page.imagelength * page.imagedepth * page.samplesperpixel > 4 * MAX_PIXELS:
        raise Image.DecompressionBombError
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    if max(ends) > len(content):
        raise ValueError("it is truncated")

    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, H, W, bands of each]
    bands = np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1)
    bands = metadata.upright_array(
        bands.view(np.uint8) if bands.dtype == bool else bands,
        metadata.known_orientation(_tag(page, "Orientation")),
    )
    values, alpha = bands[..., :colours], None
    if alphas:
        last = page.samplesperpixel - len(page.extrasamples) + alphas[0]
        opaque = 1 if page.dtype.kind == "f" else 2**page.bitspersample - 1
        _, alpha = split_alpha(bands[..., [last, last]], opaque)
        if alpha is not None and page.extrasamples[alphas[0]] == _PREMULTIPLIED:
            straight = values * (np.float32(255) / np.maximum(alpha, 1))[..., None]
            values = (straight if opaque == 1 else straight.clip(max=opaque)).astype(values.dtype)
    nodata = None
    with suppress(TypeError, ValueError):
        nodata = float(str(_tag(page, "GDAL_NODATA")).replace(",", "."))
    return Samples(
        values,
        alpha,
        page.bitspersample,
        nodata,
        # Without the tag, tifffile says WhiteIsZero where viewers do not.
        white_is_zero=_tag(page, "PhotometricInterpretation") == _WHITE_IS_ZERO,
        profile=_tag(page, "InterColorProfile"),
    )


def _tag(page: Any, name: str) -> Any:
    return page.tags.valueof(name)


def _opened(content: bytes) -> Any:
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    check_size(*image.size)
    return image


def _loaded(content: bytes) -> Image.Image:
    image: Image.Image = _opened(content)
    image.load()
    return image


def _read_png(content: bytes) -> Samples:
    from imagecodecs import png_decode

    check_size(*struct.unpack_from(">II", content, 16))
    bare, info = metadata.set_aside(content)
    bands = metadata.upright_array(np.atleast_3d(png_decode(bare)), metadata.orientation(info))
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
