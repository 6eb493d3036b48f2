"""What a file says about its pixels is used if it is sound, and never costs the image."""

import io
import logging
import re
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin

APPLIED_INFO = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp", "icc_profile")
PNG = b"\x89PNG\r\n\x1a\n"
_JPEG = b"\xff\xd8\xff"
_JPEG_SEGMENT = re.compile(rb"\xff+([^\x00\xff])(..)", re.DOTALL)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_IGNORE_PILLOW: Any = ("ignore", None, Warning, re.compile(r"PIL\."), 0)


def orientation(image: Image.Image) -> int:
    """EXIF's number for the turn that an image asks for, in EXIF or else in XMP."""
    with suppress(Exception):  # Damage comes as many unrelated exception types.
        return known_orientation(image.getexif().get(ExifTags.Base.Orientation))
    return 1


def known_orientation(value: Any) -> int:
    return next((number for number in _TURNS if number == value), 1)


def upright(image: Image.Image, number: int) -> Image.Image:
    return image.transpose(_TURNS[number]) if number in _TURNS else image


def upright_array(pixels: NDArray[Any], number: int) -> NDArray[Any]:
    if number > 4:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if number in (3, 4, 7, 8) else 1, :: -1 if number in (2, 3, 6, 7) else 1]


def set_aside(content: bytes) -> tuple[bytes, dict[Any, Any]]:
    """Part a PNG or JPEG file into one with only its pixels, and the `info` that is sound."""
    if content.startswith(PNG):
        return _part_png(content)
    if content.startswith(_JPEG):
        return _part_jpeg(content)
    return content, {}


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the decoders' remarks on metadata. `catch_warnings` is not safe among threads."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    filters: Any = warnings.filters
    loggers = [logging.getLogger(name) for name in ("tifffile", "imagecodecs")]
    filters.insert(0, _IGNORE_PILLOW)
    for logger in loggers:
        logger.addFilter(drop)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(drop)
        with suppress(ValueError):  # Someone has reset the filters.
            filters.remove(_IGNORE_PILLOW)


def _part_png(content: bytes) -> tuple[bytes, dict[Any, Any]]:
    kept, file = [PNG], io.BytesIO(content)
    stream, start = PngImagePlugin.PngStream(file), len(PNG)
    while start + 12 <= len(content):
        length, name = struct.unpack_from(">I4s", content, start)
        chunk = content[start : start + length + 12]
        sound = zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]
        if name in (b"IHDR", b"PLTE", b"IDAT"):
            if not sound:
                raise ValueError("it is truncated" if len(chunk) < length + 12 else "it is damaged")
            kept.append(chunk)
        elif sound and name == b"tRNS":
            kept.append(chunk)
        elif sound and name in (b"eXIf", b"iCCP", b"iTXt", b"tEXt", b"zTXt"):
            with suppress(Exception):
                stream.call(name, file.seek(start + 8), length)
        elif name == b"IEND":
            break
        start += len(chunk)
    info = {key: value for key, value in stream.im_info.items() if key in APPLIED_INFO}
    return b"".join([*kept, b"\0\0\0\0IEND\xaeB`\x82"]), info


def _part_jpeg(content: bytes) -> tuple[bytes, dict[Any, Any]]:
    kept, start, profile = [content[:2]], 2, []
    info: dict[Any, Any] = {}
    while (found := _JPEG_SEGMENT.search(content, start)) and found[1] != b"\xda":
        start = found.start(2) + max(2, int.from_bytes(found[2]))
        marker, body = found[1][0], content[found.end() : start]
        # Of the applications' segments, only JFIF's and Adobe's say how colours are coded.
        coding = body.startswith((b"JFIF\0", b"Adobe")) and len(body) >= 12
        if marker < 0xE0 or coding:
            kept.append(content[found.start() : start])
        elif body.startswith(b"Exif\0\0"):
            info.setdefault("exif", body)
        elif body.startswith(b"http://ns.adobe.com/xap/1.0/\0"):
            info["xmp"] = body
        elif body.startswith(b"ICC_PROFILE\0"):
            profile.append(body)
    if profile:
        info["icc_profile"] = b"".join(part[14:] for part in sorted(profile))
    return b"".join([*kept, content[start:]]), info
