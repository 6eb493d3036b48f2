import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from univfast.data import read_image

RAMP = np.tile(np.arange(256, dtype=np.uint8), (16, 1))
GREY = Image.fromarray(RAMP)


def reversed_palette():
    image = Image.fromarray(255 - RAMP)
    image.putpalette(np.repeat(np.arange(255, -1, -1, dtype=np.uint8), 3).tobytes())
    return image


def black_fading_out():
    return Image.merge("LA", [Image.new("L", GREY.size), Image.fromarray(255 - RAMP)])


RAMPS = {
    "grey.png": GREY,
    "16-bit.png": Image.fromarray(RAMP.astype(np.uint16) * 257),
    "16-bit.pgm": Image.fromarray(RAMP.astype(np.uint16) * 257),
    "16-bit-big-endian.tif": Image.fromarray((RAMP.astype(np.uint16) * 256).astype(">u2")),
    "float.tif": Image.fromarray(RAMP / np.float32(255)),
    "float-to-255.tif": Image.fromarray(RAMP.astype(np.float32)),
    "cmyk.jpg": GREY.convert("CMYK"),
    "palette.png": reversed_palette(),
    "opaque.png": GREY.convert("RGBA"),
    "grey-alpha.png": black_fading_out(),
    "alpha.png": black_fading_out().convert("RGBA"),
}


@pytest.mark.parametrize("name", RAMPS)
def test_every_mode_shows_the_same_ramp(tmp_path, name):
    RAMPS[name].save(tmp_path / name)
    np.testing.assert_allclose(read_image(tmp_path / name), np.dstack([RAMP] * 3), atol=2)


@pytest.mark.parametrize("suffix", [".avif", ".bmp", ".gif", ".jp2", ".mpo", ".webp"])
def test_every_format_is_read(tmp_path, suffix):
    GREY.convert("RGB").save(path := tmp_path / f"ramp{suffix}", quality=100)
    np.testing.assert_allclose(read_image(path), np.dstack([RAMP] * 3), atol=3)


def test_a_transparent_palette_entry_shows_white(tmp_path):
    reversed_palette().save(tmp_path / "a.gif", transparency=255)
    assert np.asarray(read_image(tmp_path / "a.gif"))[0, :2, 0].tolist() == [255, 1]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_orientation_is_applied(tmp_path, suffix, orientation, quarter_turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"photo{suffix}"
    Image.fromarray(np.rot90(RAMP, quarter_turns)).convert("RGB").save(path, exif=exif)
    np.testing.assert_allclose(np.asarray(read_image(path))[..., 0], RAMP, atol=2)


def red_and_blue_swapped():
    """sRGB, but with the primaries of its first and last channel exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")


@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.tif", "RGB")]
)
def test_a_colour_profile_is_applied(tmp_path, name, mode):
    stored = Image.new("RGB", (8, 8), (204, 102, 51)).convert(mode)
    stored.save(tmp_path / name, icc_profile=red_and_blue_swapped())
    np.testing.assert_allclose(read_image(tmp_path / name).getpixel((0, 0)), (51, 102, 204), atol=2)


@pytest.mark.parametrize("profile", [b"damaged", red_and_blue_swapped()], ids=["damaged", "of RGB"])
def test_a_profile_that_does_not_fit_is_ignored_as_viewers_do(tmp_path, profile):
    GREY.save(tmp_path / "a.png", icc_profile=profile)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), np.dstack([RAMP] * 3))


def truncated(path):
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:-500])


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("empty.png", lambda path: path.touch(), "damaged"),
        ("text.jpg", lambda path: path.write_text("<html>"), "damaged"),
        ("cut.jpg", truncated, "truncated"),
        ("cut.png", truncated, "truncated"),
        ("link.png", lambda path: path.symlink_to(path.with_name("gone.png")), "no such file"),
        ("folder.png", lambda path: path.mkdir(), "not a file"),
        ("huge.pbm", lambda path: path.write_bytes(b"P4 9000 9000 "), "80,000,000 pixels"),
        ("vast.pbm", lambda path: path.write_bytes(b"P4 90000 90000 "), "80,000,000 pixels"),
        ("strip.png", lambda path: Image.new("L", (9000, 1)).save(path), "aspect ratio"),
    ],
)
def test_an_unreadable_file_is_named_with_its_cause(tmp_path, name, write, cause):
    write(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        read_image(tmp_path / name)
