import numpy as np
import pytest
import skimage
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import vlfeat
from univfast.features import color_moments, dense_hog, dense_sift, hog_cells


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@pytest.mark.skipif(not vlfeat.available(), reason="VLFeat is not installed")
@pytest.mark.parametrize("cell_size", [1, 2, 4, 5, 8])
def test_hog_agrees_with_vlfeat(cell_size):
    # In 256ths the differences are exact, so that both break ties between channels alike.
    photo = skimage.data.astronaut()[50:149, 170:300] / np.float32(256)
    expected = vlfeat.hog_cells(photo, cell_size)
    np.testing.assert_allclose(hog_cells(photo, cell_size), expected, atol=1e-5)


def test_negating_the_image_swaps_the_signed_orientations():
    image = noise(30, 41, 3)
    cells, negated = hog_cells(image), hog_cells(-image)
    np.testing.assert_allclose(negated[..., :18], np.roll(cells[..., :18], 9, -1), atol=1e-6)
    np.testing.assert_allclose(negated[..., 18:], cells[..., 18:], atol=1e-6)


def test_a_hog_patch_joins_four_cells():
    image = noise(32, 48, 3)
    descriptors, centers = dense_hog(image)
    patch = hog_cells(image)[1:3, 2:4].flatten()
    assert centers[1 * 5 + 2].tolist() == [23.5, 15.5]
    np.testing.assert_allclose(descriptors[1 * 5 + 2], patch / np.linalg.norm(patch), atol=1e-6)


def test_a_constant_image_has_no_gradients_and_no_deviation():
    image = np.full((40, 40, 3), 77, np.uint8)
    assert not dense_hog(image)[0].any()
    expected = np.tile([77 / 255] * 3 + [0] * 3, (36, 16))
    np.testing.assert_allclose(color_moments(image)[0], expected, atol=1e-7)


@given(st.integers(2, 6), st.integers(1, 7), st.integers(1, 12), st.integers(1, 12))
def test_color_moments_are_those_of_each_bins_pixels(size, step, rows, columns):
    image = noise(3 * size + rows, 3 * size + columns, 3)
    descriptors, centers = color_moments(image, size, step, skew=True)
    np.testing.assert_array_equal(centers, dense_sift(image[..., 0], size, step)[1])

    left, top = (centers[-1] - 1.5 * size).astype(int)
    padded = np.pad(image.astype(float), [(size // 2, size)] * 2 + [(0, 0)], mode="edge")
    frame = padded[top : top + 4 * size, left : left + 4 * size].reshape(4, size, 4, size, 3)
    bins = frame.swapaxes(1, 2).reshape(16, -1, 3)
    moments = (
        bins.mean(1),
        bins.std(1),
        np.cbrt(((bins - bins.mean(1, keepdims=True)) ** 3).mean(1)),
    )
    np.testing.assert_allclose(descriptors[-1], np.hstack(moments).flatten(), atol=2e-5)


@pytest.mark.parametrize("describe", [dense_hog, color_moments])
@given(st.integers(0, 2), st.integers(0, 30), st.integers(0, 30))
def test_a_batch_of_any_shape_gives_each_images_own_result(describe, count, height, width):
    images = noise(count + 1, height, width, 3)
    descriptors, centers = describe(images[:count])
    assert descriptors.shape == (count, *describe(images[-1])[0].shape)
    assert descriptors.shape[1] == len(centers)
    for image, rows in zip(images, descriptors, strict=False):
        np.testing.assert_allclose(rows, describe(image)[0], atol=1e-6)


@pytest.mark.parametrize("describe", [dense_hog, color_moments])
def test_channels_must_come_last(describe):
    with pytest.raises(ValueError, match="3 channels, last"):
        describe(noise(3, 32, 32))
