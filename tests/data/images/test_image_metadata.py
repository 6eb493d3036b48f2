"""Damaged or odd metadata never cost an image whose pixels are sound."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import skimage.data
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from univfast.data import GreyRange, read_image
from univfast.data.images import decode
from univfast.data.images.spool import Spool

pytestmark = pytest.mark.filterwarnings("error")

PHOTO = Image.fromarray(skimage.data.astronaut()[:192:8, :320:8])
FULL_RANGE = GreyRange.from_json({"uint16": [0, 65535]})


def encoded(format, **options):
    PHOTO.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


PNG, JPEG = encoded("PNG"), encoded("JPEG")
DEEP_PNG = imagecodecs.png_encode(np.asarray(PHOTO) * np.uint16(257))


def seen(content):
    """The same by both ways of reading."""
    source = Spool().add("photo", content)
    pixels = np.asarray(read_image(source))
    np.testing.assert_array_equal(np.asarray(decode(source).shown(FULL_RANGE)), pixels)
    return pixels


def exif(*entries):
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + table + bytes(4)


def turn(number):
    return 274, 3, 1, bytes([number])


def chunk(name, body, crc=None):
    crc = zlib.crc32(name + body) if crc is None else crc
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", crc)


def in_png(chunks, content=PNG, at=33):
    return content[:at] + chunks + content[at:]


def in_jpeg(marker, body, content=JPEG):
    return (
        content[:2] + bytes([255, marker]) + struct.pack(">H", len(body) + 2) + body + content[2:]
    )


def with_exif(block):
    """Each kind of file with that block, and without."""
    yield in_jpeg(0xE1, b"Exif\0\0" + block), JPEG
    yield in_png(chunk(b"eXIf", block)), PNG
    yield in_png(chunk(b"eXIf", block), DEEP_PNG), PNG
    yield encoded("WEBP", lossless=True, exif=block), PNG


@pytest.mark.parametrize(
    "block",
    [
        b"not a TIFF header",
        b"II",
        b"II*\0\xff\xff\xff\x7f",
        exif(turn(6))[:14],
        exif(turn(0)),
        exif(turn(9)),
        exif((274, 2, 4, b"top")),
        exif((274, 99, 1, b"\6")),
        exif((274, 3, 2**30, b"\x08")),
        exif((274, 5, 1, b"\xff\xff")),
    ],
)
def test_exif_that_says_nothing_usable_is_ignored(block):
    for odd, clean in with_exif(block):
        np.testing.assert_array_equal(seen(odd), seen(clean))


@pytest.mark.parametrize(
    "block",
    [
        exif((274, 4, 1, b"\6")),
        exif((274, 3, 2, b"\6\0\6")),
        exif(turn(6), (282, 2, 3, b"72")),
        exif(turn(6), (34665, 4, 1, b"\xff\xff\xff")),
        exif(turn(6), (305, 2, 400, b"\x20")),
    ],
)
def test_a_sound_orientation_beside_damage_is_applied(block):
    for odd, clean in with_exif(block):
        np.testing.assert_array_equal(seen(odd), np.rot90(seen(clean), -1))


@pytest.mark.parametrize("number", range(1, 9))
def test_every_orientation_is_pillows_at_any_depth(number):
    content = in_png(chunk(b"eXIf", exif(turn(number))))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    files = [content, in_png(chunk(b"eXIf", exif(turn(number))), DEEP_PNG)]
    for pixels in (np.asarray(PHOTO), np.asarray(PHOTO) * np.uint16(257)):
        tifffile.imwrite(file := io.BytesIO(), pixels, extratags=[(274, "H", 1, number)])
        files.append(file.getvalue())
    for file in files:
        np.testing.assert_array_equal(seen(file), expected)


ODD_CHUNKS = {
    "a bad checksum": chunk(b"tEXt", b"Comment\0hello", crc=0),
    "vast text": chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(3_000_000))),
    "vast XMP": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(bytes(3_000_000))),
    "unknown compression": chunk(b"zTXt", b"Comment\0\7text"),
    "a broken profile": chunk(b"iCCP", b"name\0\7broken"),
    "an empty profile": chunk(b"iCCP", b""),
    "short resolution": chunk(b"pHYs", b"\1"),
    "short gamma": chunk(b"gAMA", b"\1"),
    "short animation": chunk(b"acTL", b"\1"),
    "ImageMagick's EXIF": chunk(b"tEXt", b"Raw profile type exif\0\nexif\n4\nnot hex"),
    "text named as a profile": chunk(b"tEXt", b"icc_profile\0text"),
    "text named as transparency": chunk(b"tEXt", b"transparency\0none"),
}


@pytest.mark.parametrize("name", ODD_CHUNKS)
@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after"])
def test_an_odd_png_chunk_costs_neither_the_image_nor_its_turn(name, at, capfd):
    for content in (PNG, DEEP_PNG):
        odd = in_png(chunk(b"eXIf", exif(turn(8))), in_png(ODD_CHUNKS[name], content, at))
        np.testing.assert_array_equal(seen(odd), np.rot90(PHOTO))
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("marker", "body"),
    [
        (0xE0, b"JFIF\0"),
        (0xE1, b"http://ns.adobe.com/xap/1.0/\0\xff<broken"),
        (0xE2, b"ICC_PROFILE\0"),
        (0xE2, b"ICC_PROFILE\0\1\2half of it"),
        (0xE2, b"MPF\0broken"),
        (0xE2, b"MPF\0" + exif((0xB001, 4, 1, b"\2"))),
        (0xED, b"Photoshop 3.0\08BIM\x03\xed\xff"),
        (0xEE, b"Adobe"),
    ],
)
def test_an_odd_jpeg_segment_costs_neither_the_image_nor_its_turn(marker, body):
    odd = in_jpeg(marker, body, in_jpeg(0xE1, b"Exif\0\0" + exif(turn(8))))
    np.testing.assert_array_equal(seen(odd), np.rot90(seen(JPEG)))


def test_a_stereo_photo_is_its_first_frame():
    pair = encoded("MPO", save_all=True, append_images=[PHOTO.rotate(180)])
    np.testing.assert_array_equal(seen(pair), seen(JPEG))


@pytest.mark.parametrize(
    "tag",
    [
        (274, "s", 0, "top"),
        (274, "H", 1, 0),
        (700, "s", 0, "<broken"),
        (700, "H", 2, (1, 2)),
        (34675, "H", 2, (1, 2)),
        (42113, "s", 0, "none"),
    ],
)
def test_an_odd_tiff_tag_is_ignored(tag, caplog):
    for pixels in (np.asarray(PHOTO), np.asarray(PHOTO) * np.uint16(257)):
        tifffile.imwrite(file := io.BytesIO(), pixels, extratags=[tag])
        np.testing.assert_array_equal(seen(file.getvalue()), PHOTO)
    assert not caplog.records


@given(st.binary(max_size=40), st.sampled_from([b"", b"II*\0\x08\0\0\0", b"MM\0*\0\0\0\x08\0\2"]))
def test_no_exif_block_refuses_an_image(tail, head):
    for odd, clean in with_exif(head + tail):
        assert seen(odd).sum() == seen(clean).sum()


@pytest.mark.parametrize("content", [PNG, DEEP_PNG], ids=["8 bits", "16 bits"])
def test_damaged_pixels_are_refused_whatever_the_metadata(content):
    odd = in_png(ODD_CHUNKS["a bad checksum"], content)
    cut = in_jpeg(0xEE, b"Adobe")[:-200]
    for damaged in (odd[:-200], odd[:500] + bytes(20) + odd[520:], cut):
        with pytest.raises(ValueError, match=r"photo: .*(truncated|damaged)"):
            seen(damaged)
