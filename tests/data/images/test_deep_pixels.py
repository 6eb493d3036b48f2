"""Deep images look as the same images do in 8 bits, on one scale for a task."""

import json

import imagecodecs
import numpy as np
import pytest
import skimage.data
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from univfast.data import GreyRange, grey_range_of, in_grey_range, read_image
from univfast.data.images import decode, fit_grey_range, with_grey_range
from univfast.data.images.decoding import read_bytes
from univfast.data.images.grey_range import measure_levels

PHOTO = skimage.data.astronaut()[:384:6, :480:6]
GREY = np.asarray(Image.fromarray(PHOTO).convert("L"))
SHADES = [GREY, GREY // 2, GREY // 4 + 180]  # Brightness alone tells them apart.


def bits(pixels, count):
    return np.rint(pixels * ((2**count - 1) / 255)).astype(np.uint16)


def with_alpha(pixels, opaque=65535):
    return np.dstack([pixels, np.full(pixels.shape[:2], opaque, pixels.dtype)])


def png(path, values):
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))


def pnm(path, values, maxval=4095):
    header = f"P{5 + (values.ndim == 3)} {values.shape[1]} {values.shape[0]} {maxval}\n"
    path.write_bytes(header.encode() + values.astype(">u2").tobytes())


def plain_pgm(path, values):
    numbers = " ".join(map(str, values.ravel()))
    path.write_text(f"P2\n# a scanner\n{values.shape[1]} {values.shape[0]}\n4095\n{numbers}\n")


def jp2(path, values):
    path.write_bytes(imagecodecs.jpeg2k_encode(values, level=0, bitspersample=12))


def tif(dtype=None, planar=False, **options):
    def write(path, values):
        values = np.moveaxis(values, 2, 0) if planar else values
        layout = {"planarconfig": "separate"} if planar else {}
        tifffile.imwrite(path, values.astype(dtype or values.dtype), **layout, **options)

    return write


def written(folder, write, images, name="image"):
    files = [folder / f"{name}{index}" for index in range(len(images))]
    for file, values in zip(files, images, strict=True):
        write(file, values)
    return files


def shown(files, training=None):
    scaled = in_grey_range(files, grey_range_of(training or files))
    return np.stack([read_image(file) for file in scaled]).astype(int)


def as_rgb(images):
    return np.stack([Image.fromarray(image).convert("RGB") for image in images])


GREY_FORMS = {
    "png": png,
    "png with alpha": lambda path, values: png(path, with_alpha(values)),
    "png with 12-bit alpha": lambda path, values: png(path, with_alpha(values, 4095)),
    "png in three equal bands": lambda path, values: png(path, np.dstack([values] * 3)),
    "pgm": pnm,
    "pgm to 65535": lambda path, values: pnm(path, values, 65535),
    "plain pgm": plain_pgm,
    "jpeg 2000": jp2,
    "big-endian": tif(byteorder=">"),
    "signed": tif(np.int16, compression="lzw", predictor=True),
    "int32": tif(np.int32, tile=(16, 16)),
    "uint32": tif(np.uint32, bigtiff=True, byteorder=">"),
    "float32": tif(np.float32, compression="zlib", predictor=True, byteorder=">"),
    "float64": tif(np.float64, compression="zstd"),
    "turned": lambda path, v: tifffile.imwrite(path, np.rot90(v), extratags=[(274, "H", 1, 6)]),
}
COLOUR_FORMS = {
    "png": png,
    "png with alpha": lambda path, values: png(path, with_alpha(values)),
    "ppm": pnm,
    "jpeg 2000": jp2,
    "tiff": tif(photometric="rgb", compression="lzw"),
    "planar": tif(planar=True, photometric="rgb"),
    "as GDAL writes it": tif(photometric="minisblack", planarconfig="contig"),
    "float": tif(np.float32, photometric="rgb"),
    "with infrared": lambda path, values: tifffile.imwrite(
        path, with_alpha(values, 7), photometric="rgb", extrasamples=["unspecified"]
    ),
}


@pytest.mark.parametrize(
    ("write", "images"),
    [pytest.param(write, SHADES, id=name) for name, write in GREY_FORMS.items()]
    + [pytest.param(w, [PHOTO, PHOTO // 2], id=f"colour {n}") for n, w in COLOUR_FORMS.items()],
)
def test_twelve_bits_in_any_form_are_the_eight_bit_images(tmp_path, write, images):
    files = written(tmp_path, write, [bits(image, 12) for image in images])
    np.testing.assert_array_equal(shown(files), as_rgb(images))
    assert decode(files[0]).digest() == decode(bits(images[0], 12)).digest()
    assert decode(files[0]).digest() != decode(bits(images[0], 12) + 1).digest()


UNITS = {
    "8 bits": lambda x: bits(x, 8),
    "10 bits": lambda x: bits(x, 10),
    "14 bits": lambda x: bits(x, 14),
    "16 bits": lambda x: bits(x, 16),
    "a camera's offset": lambda x: bits(x, 10) + 30000,
    "Hounsfield": lambda x: (x * 12.0 - 1024).astype(np.int16),
    "int32": lambda x: (x * 1e6 - 1e8).astype(np.int32),
    "kelvin": lambda x: (290 + x * (20 / 255)).astype(np.float32),
    "decibels": lambda x: x / 10 - 30,
    "half floats": lambda x: (x / 255).astype(np.float16),
    "tiny": lambda x: (x * 1e-12).astype(np.float32),
    "finer than float32": lambda x: 1e9 + x / 255,
}
CLIPPED = 12  # Shades. A stretch gives up the darkest and the brightest thousandth.


@pytest.mark.parametrize("unit", UNITS)
def test_any_unit_keeps_contrast_and_brightness(tmp_path, unit):
    files = written(tmp_path, tif(), [UNITS[unit](image) for image in SHADES])
    np.testing.assert_allclose(shown(files), as_rgb(SHADES), atol=CLIPPED)


@pytest.mark.parametrize(
    ("unit", "fill", "declared"),
    [
        *[("kelvin", fill, False) for fill in (np.nan, -np.inf, -9999, -3.4e38, 9.97e36, 0, -1)],
        ("kelvin", 65535, False),
        ("kelvin", 1234.5, True),
        ("10 bits", 65535, False),
        ("10 bits", 40000, True),
        ("Hounsfield", -32768, False),
        ("Hounsfield", -3024, False),
        ("int32", 2**31 - 1, False),
    ],
)
def test_no_data_over_much_of_each_image_leaves_the_scale_alone(tmp_path, unit, fill, declared):
    images = [np.hstack([UNITS[unit](x)] * 3) for x in SHADES]
    for image in images:
        image[:, GREY.shape[1] :] = fill
    images += [np.full_like(images[0], fill)] * 2  # Tiles beyond the map's edge.
    tags = [(42113, "s", 0, str(fill))] if declared else []
    seen = shown(written(tmp_path, tif(extratags=tags), images))
    np.testing.assert_allclose(seen[:3, :, : GREY.shape[1]], as_rgb(SHADES), atol=CLIPPED)
    assert np.unique(seen[3:]).tolist() in ([0], [255])


def test_hot_pixels_and_a_stray_image_leave_the_scale_alone(tmp_path):
    random, images = np.random.default_rng(0), [bits(x, 12) for x in SHADES * 3]
    hot = random.random(GREY.shape) < 0.01
    for image in images:
        image[hot] = random.integers(5000, 65536, hot.sum())
    seen = shown(written(tmp_path, png, [*images, bits(GREY, 16)]))
    np.testing.assert_array_equal(seen[:3, ~hot], as_rgb(SHADES)[:, ~hot])


def test_small_bright_spots_are_not_taken_for_hot_pixels():
    images = np.random.default_rng(0).integers(90, 110, (2, 64, 64), np.uint16)
    images[0, 8:12, 8:12], images[1, 8:12, 8:12] = 2000, 4000
    assert shown(list(images))[:, 9, 9, 0].tolist() == [125, 249]


def span_of(images):
    (span,) = grey_range_of(images).to_json().values()
    return span


SCENES = [np.uint16(skimage.data.camera()[y : y + 128, 200:328]) for y in range(0, 384, 32)]


@pytest.mark.parametrize(
    ("base", "bright", "every"), [(100, 45000, 6), (7000, 16383, 4), (100, 4095, 4), (7000, 9, 3)]
)
def test_specks_and_glints_leave_the_scale_alone(base, bright, every):
    images = [scene + base for scene in SCENES]
    clean = span_of(images)
    for image in images[::every]:
        image[60:66, 60:66] = bright
    np.testing.assert_allclose(span_of(images), clean, atol=3)


def test_telemetry_in_every_frame_leaves_the_scene_its_contrast():
    random = np.random.default_rng(0)
    narrow, full = [scene + 7000 for scene in SCENES], [bits(scene, 12) for scene in SCENES]
    for image in narrow + full:
        image[0] = random.integers(65535, size=128)
    low, high = span_of(narrow)
    assert low <= 7010 < 7240 <= high <= low + 2 * 255
    assert span_of(full) == [0, 4095]


@pytest.mark.parametrize("every", [1, 2, 20])
@pytest.mark.parametrize("noise", [0, 0.3, 5])
@pytest.mark.parametrize("mark", [np.s_[9:12, 9:12], np.s_[10]], ids=["star", "stroke"])
def test_sparse_signal_on_a_flat_background_keeps_its_brightness(mark, noise, every):
    random = np.random.default_rng(0)
    offsets = random.normal(500, 2 * noise, (20, 1, 1))
    images = np.rint(random.normal(offsets, noise, (20, 128, 128))).astype(np.uint16)
    images[::every][(slice(None), *np.index_exp[mark])] = 1500
    images[0][mark] = 1000
    seen = shown(list(images))[..., 0]
    assert np.ptp(seen[:, 20:]) < 60
    assert seen[0, 10, 10] == pytest.approx(255 if every == 20 else 128, abs=10)


def test_spots_stand_out_from_an_uneven_background():
    image = np.uint16(np.linspace(500, 600, 128 * 128).reshape(128, 128))
    image[9:15, 9:15] = 3000
    (seen,) = shown([image])
    assert (seen[10, 10, 0], seen[20:].max()) == (255, pytest.approx(128, abs=8))


@pytest.mark.parametrize("count", [10, 12])
def test_dark_scenes_with_highlights_are_the_eight_bit_images(count):
    images = [np.uint8(scene // 3) for scene in SCENES]
    for image in images:
        image[60:66, 60:66] = 255
    np.testing.assert_array_equal(shown([bits(image, count) for image in images]), as_rgb(images))


def test_the_longest_levels_fit_where_a_scan_keeps_them():
    values = np.r_[-np.random.default_rng(0).random(999) * 1e-300, 2**32]
    levels = measure_levels("inverted uint64", values, np.repeat(values, 2).reshape(-1, 2))
    assert len(levels["fills"]) == 3
    longest = [-1.2345678901234567e-300] * 2
    levels.update(span=longest, bulk=longest, fills=[2.0**32, *longest], flat=False)
    assert len(json.dumps(levels)) < 256


@pytest.mark.parametrize("unit", [np.uint8, UNITS["8 bits"], lambda x: bits(x, 12), np.float32])
@pytest.mark.parametrize("border", [0, 50])
def test_a_fourth_band_of_measurements_is_no_transparency(tmp_path, unit, border):
    bands = unit(np.dstack([PHOTO, PHOTO[..., 1] // 2 + 1]))
    bands[:, :border] = 0
    four, three = written(tmp_path, tif(photometric="rgb"), [bands, bands[..., :3]])
    assert decode(four).digest() == decode(three).digest()
    np.testing.assert_array_equal(shown([four]), shown([three]))


@pytest.mark.parametrize("unit", [np.uint8, UNITS["16 bits"]])
@pytest.mark.parametrize("colours", [PHOTO, GREY], ids=["rgb", "grey"])
def test_a_tiffs_real_transparency_shows_white(tmp_path, unit, colours):
    alpha = np.linspace(-255, 510, GREY.size).clip(0, 255).astype(np.uint8).reshape(GREY.shape)
    pixels = np.dstack([colours, alpha])
    meaning = "rgb" if colours is PHOTO else "minisblack"
    files = written(tmp_path, tif(photometric=meaning, extrasamples=["unassalpha"]), [unit(pixels)])
    np.testing.assert_array_equal(shown(files)[0], read_image(pixels))


@pytest.mark.parametrize("values", [(0, 65535), (0, 1), (-9999, 0, 1), (500, 900), (0, 1, 2, 3)])
def test_a_few_values_stay_apart(values):
    image = np.repeat(np.array(values, np.int32), 16 * 16).reshape(-1, 16)
    seen = shown([image])[0, ::16, 0, 0][np.array(values) != -9999]
    assert (np.diff(seen) >= 85).all()


@pytest.mark.parametrize("white", [4095, 65535])
def test_white_is_zero(tmp_path, white):
    files = written(tmp_path, tif(photometric="miniswhite"), [white - bits(x, 12) for x in SHADES])
    files += written(tmp_path, png, [bits(x, 12) for x in SHADES], "plain")
    np.testing.assert_allclose(shown(files), as_rgb(SHADES * 2), atol=CLIPPED)


def test_transparency_shows_white_and_is_not_measured(tmp_path):
    pixels = with_alpha(bits(GREY, 12))
    pixels[:20] = 50000, 0
    (seen,) = shown(written(tmp_path, png, [pixels]))
    assert (seen[:20] == 255).all()
    np.testing.assert_array_equal(seen[20:, :, 0], GREY[20:])


def test_a_task_may_mix_eight_bits_integers_and_floats(tmp_path):
    dim = GREY // 4 + 100
    files = written(tmp_path, tif(), [dim, bits(dim, 12), np.float32(dim / 255)])
    np.testing.assert_array_equal(shown(files), as_rgb([dim] * 3))


def test_counts_share_a_scale_whichever_type_holds_them(tmp_path):
    counts = [bits(GREY // 2, 12), np.float32(bits(GREY, 12))]
    files = written(tmp_path, tif(), counts)
    np.testing.assert_array_equal(shown(files), as_rgb([GREY // 2, GREY]))


@pytest.mark.parametrize("trained_on", [GREY, bits(GREY, 12)], ids=["8 bits", "12 bits"])
def test_a_type_that_training_lacked_is_matched_or_named(tmp_path, trained_on):
    training = written(tmp_path, tif(), [trained_on], "training")
    usual = [bits(GREY, 12), np.float32(bits(GREY, 12)), np.float32(GREY / 255), GREY]
    np.testing.assert_array_equal(
        shown(written(tmp_path, tif(), usual), training), as_rgb([GREY] * 4)
    )
    (kelvin,) = written(tmp_path, tif(), [UNITS["kelvin"](GREY)], "kelvin")
    with pytest.raises(
        ValueError, match=r"kelvin0: its pixels are float from 290.*training images"
    ):
        shown([kelvin], training)
    fitted = fit_grey_range([decode(trained_on).levels], [decode(kelvin).levels])
    np.testing.assert_allclose(decode(kelvin).shown(fitted), as_rgb([GREY])[0], atol=CLIPPED)


def test_test_images_never_move_a_fitted_range():
    training, test = ([decode(UNITS["kelvin"](GREY) + shift).levels] for shift in (0, 50))
    assert fit_grey_range(training, test) == fit_grey_range(training)
    assert fit_grey_range([None], [None]) is None


@given(st.data(), st.sampled_from(["uint16", "int16", "int32", "float32", "float64"]))
def test_any_images_give_a_range_that_ignores_order_and_survives_json(data, dtype):
    shapes = array_shapes(min_dims=2, max_dims=2, max_side=5)
    images = [decode(x) for x in data.draw(st.lists(arrays(dtype, shapes), min_size=1, max_size=6))]
    levels = json.loads(json.dumps([image.levels for image in images], allow_nan=False))
    fitted = fit_grey_range(levels)
    assert fit_grey_range(data.draw(st.permutations(levels))) == fitted
    assert GreyRange.from_json(json.loads(json.dumps(fitted.to_json()))) == fitted
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        assert images[0].shown(fitted).size == images[0].shown().size


def test_a_source_with_a_range_stands_for_its_file(tmp_path):
    (file,) = written(tmp_path, png, [bits(GREY, 12)])
    source = with_grey_range(file, grey_range_of([file]))
    assert (str(source), read_bytes(source)) == (str(file), file.read_bytes())
    assert {source} == {with_grey_range(str(file), grey_range_of([file]))}
    with Image.open(file) as opened:
        for image in (opened, bits(GREY, 12)):
            assert read_image(with_grey_range(image, source.grey_range)) == read_image(source)


def test_without_a_range_the_types_own_is_used(tmp_path):
    grey, colour = written(tmp_path, png, [bits(GREY, 12), bits(PHOTO, 12)])
    np.testing.assert_array_equal(np.array(read_image(grey))[..., 0], np.rint(bits(GREY, 12) / 257))
    np.testing.assert_array_equal(read_image(colour), bits(PHOTO, 12) >> 8)


BANDS = np.zeros((32, 32, 5), np.uint16)


@pytest.mark.parametrize(
    ("write", "values", "cause"),
    [
        (tif(photometric="minisblack", planarconfig="contig"), BANDS, "5 bands"),
        (tif(np.uint8, planar=True, photometric="minisblack"), BANDS, "5 bands"),
        (tif(), BANDS, "5 bands"),
        (tif(imagej=True, metadata={"axes": "CYX"}), BANDS.T, "5 bands"),
        (tif(ome=True, metadata={"axes": "CYX"}), BANDS.T[:2], "2 bands"),
        (tif(photometric="minisblack", extrasamples=[2]), BANDS[..., :2] + 99, "2 bands"),
        (tif(np.uint8, photometric="minisblack", extrasamples=[2]), BANDS[..., :2] + 9, "2 bands"),
        (tif(np.complex64), GREY, "complex"),
    ],
)
def test_pixels_that_make_no_picture_are_refused_by_name(tmp_path, write, values, cause):
    with pytest.raises(ValueError, match=f"image0: .*{cause}"):
        decode(*written(tmp_path, write, [values]))


@pytest.mark.parametrize("name", GREY_FORMS)
def test_a_truncated_deep_file_is_refused(tmp_path, name):
    (file,) = written(tmp_path, GREY_FORMS[name], [bits(GREY, 12)])
    file.write_bytes(file.read_bytes()[:-500])
    with pytest.raises(ValueError, match=r"cannot read the image .*image0"):
        decode(file)
