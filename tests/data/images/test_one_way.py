"""A file, a PIL image and an array of one photo become the same input, which is timm's."""

import io
from dataclasses import asdict

import numpy as np
import pytest
import skimage.data
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms
from timm.data import create_transform
from torch import nn

from univfast.data import grey_range_of, in_grey_range, read_image
from univfast.data.images.spool import Spool
from univfast.features import Embedder, Preprocessing, embed_images
from univfast.training.images import Images, prepare

CPU, PHOTO, SPOOL = torch.device("cpu"), skimage.data.astronaut()[::4, ::4], Spool()
SIDES = st.integers(8, 40)


def as_file(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return SPOOL.add("photo", file.getvalue())


@given(
    st.builds(
        Preprocessing,
        st.tuples(st.just(3), SIDES, SIDES) | SIDES.map(lambda side: (3, side, side)),
        st.sampled_from([0.875, 0.9, 0.95, 1.0, 1.15]),
        st.sampled_from(["center", "squash", "border"]),
        st.sampled_from(["nearest", "bilinear", "bicubic", "lanczos"]),
    ),
    st.integers(16, 90),
    st.integers(16, 90),
)
def test_every_form_and_every_caller_gives_timms_input(preprocessing, height, width):
    assume((height, width) != preprocessing.uncropped_size or preprocessing.crop_pct <= 1)
    pixels = PHOTO[:height, :width]
    picture = Image.fromarray(pixels)
    expected = create_transform(**asdict(preprocessing))(picture)[None]
    forms = [as_file(picture), picture, pixels, pixels / 255, torch.tensor(pixels)]
    inputs = list(preprocessing.batches(forms, 1, CPU))
    batch = pixels.transpose(2, 0, 1)[None]
    for images in (forms[:1], [picture], batch, torch.tensor(batch) / 255):
        stored = Images(images).read([0], preprocessing)
        inputs += [prepare(stored, preprocessing)]
        assert torch.equal(Images(stored).read([0], preprocessing), stored)
    for found in inputs:
        torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


def test_floats_finer_than_bytes_are_not_rounded_for_training():
    small = Preprocessing((3, 28, 28))
    batch = torch.tensor(PHOTO).permute(2, 0, 1)[None] / 255
    bright, dim = (Images(pixels).read([0], small) for pixels in (batch, batch / 100))
    torch.testing.assert_close(100 * dim, bright / 255, atol=1 / 255, rtol=0)


def test_a_pil_image_is_turned_and_coloured_as_its_file_once_and_left_alone():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    stored = Image.fromarray(np.rot90(PHOTO[:90, :, ::-1]))
    file = as_file(stored, exif=exif, icc_profile=swapped)
    opened = Image.open(io.BytesIO(file.read_bytes()))
    for image in (file, opened, opened, read_image(opened), read_image(file)):
        np.testing.assert_allclose(read_image(image), PHOTO[:90], atol=2)
    assert opened.tobytes() == stored.tobytes()
    assert opened.info["icc_profile"] == swapped


def test_embedding_uses_a_types_whole_range_or_asks_for_one():
    model = Embedder(nn.Conv2d(3, 4, 3), Preprocessing((3, 8, 8)))
    grey = [PHOTO[..., 0], PHOTO[..., 0] // 2]
    expected = embed_images(model, grey)
    sixteen, twelve = (
        [as_file(Image.fromarray(np.rint(x * (white / 255)).astype(np.uint16))) for x in grey]
        for white in (65535, 4095)
    )
    assert torch.equal(embed_images(model, sixteen), expected)
    with pytest.raises(
        ValueError, match=r"uint16 images use only the values from 0 to 4.*grey_range"
    ):
        embed_images(model, twelve)
    assert torch.equal(embed_images(model, in_grey_range(twelve, grey_range_of(twelve))), expected)
