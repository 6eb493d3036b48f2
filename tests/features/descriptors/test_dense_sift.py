import numpy as np
import pytest
import skimage
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import vlfeat
from univfast.features import dense_sift, multiscale_sift
from univfast.ops import backends

needs_vlfeat = pytest.mark.skipif(not vlfeat.available(), reason="VLFeat is not installed")
PHOTO = skimage.data.camera()[60:191, 150:307].astype(np.float32) / 255
# VLFeat's arctangent is off by up to 0.006 radians, which is 0.8% of an orientation bin.
VLFEAT_ERROR = 1e-2


def noise(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def by_definition(grey, size, step, window):
    """Gaussian-window SIFT, in float64."""
    dy, dx = np.gradient(grey.astype(float))
    distances = abs((np.arctan2(dy, dx)[..., None] * 4 / np.pi - np.arange(8) + 4) % 8 - 4)
    votes = np.hypot(dx, dy)[..., None] * (1 - distances).clip(0)
    votes = np.pad(votes, [(size - 1,) * 2] * 2 + [(0, 0)], mode="edge")

    def weights(side):
        starts = np.arange(0, side - 3 * size, step)[:, None, None]
        offsets = (np.arange(1 - size, side + size - 1) - starts) / size
        triangles = (1 - abs(offsets - np.arange(4)[:, None])).clip(0)
        return triangles * np.exp(-0.5 * ((offsets - 1.5) / window) ** 2)

    rows = np.einsum(
        "iay,yxt,jbx->ijabt", weights(len(grey)), votes, weights(grey.shape[1]), optimize=True
    ).reshape(-1, 128)
    rows = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).clip(max=0.2)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.fixture(params=list(backends.CPU_BACKENDS)[1:])
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(backends, "cpu", backends.CPU_BACKENDS[request.param])


@needs_vlfeat
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(("size", "step"), [(4, 4), (5, 3), (8, 2), (3, 17)])
def test_one_scale_agrees_with_vlfeat(instruction_set, size, step, flat):
    expected, frames = vlfeat.dense_sift(PHOTO, size, step, flat_window=flat)
    descriptors, centers = dense_sift(PHOTO, size, step, flat_window=flat)
    np.testing.assert_array_equal(centers, frames[:, :2])
    np.testing.assert_allclose(descriptors, expected, atol=VLFEAT_ERROR)


@needs_vlfeat
def test_several_scales_agree_with_vlfeat(instruction_set):
    expected, frames = vlfeat.phow(PHOTO)
    descriptors, centers = multiscale_sift(PHOTO)
    np.testing.assert_array_equal(centers, frames[:, :2])
    decided = abs(frames[:, 3] / 0.005 - 1) > 1e-3  # VLFeat's square root is approximate too.
    assert 0 < (~expected.any(1)).sum() < len(expected)
    np.testing.assert_allclose(descriptors[decided], expected[decided], atol=VLFEAT_ERROR)


@given(st.integers(1, 5), st.integers(1, 9), st.integers(1, 70), st.integers(1, 70))
def test_any_shape_follows_the_definition(instruction_set, size, step, rows, columns):
    grey = noise(3 * size + rows, 3 * size + columns)
    descriptors, _ = dense_sift(grey, size, step, window_size=1.5)
    np.testing.assert_allclose(descriptors, by_definition(grey, size, step, 1.5), atol=5e-5)


def test_a_ramp_fills_only_the_first_orientation():
    descriptors, centers = dense_sift(np.tile(np.linspace(0, 1, 32), (32, 1)), 4, 4)
    assert descriptors.shape == (25, 128)
    assert centers[:2].tolist() == [[6, 6], [10, 6]]
    assert (descriptors[:, ::8] > 0.1).all()
    assert not descriptors.reshape(25, 16, 8)[..., 1:].any()


@given(st.floats(0.1, 100), st.floats(-1, 1))
def test_brightness_and_contrast_change_nothing(gain, offset):
    grey = noise(40, 45)
    np.testing.assert_allclose(dense_sift(gain * grey + offset)[0], dense_sift(grey)[0], atol=1e-4)


@needs_vlfeat
def test_rounding_noise_is_ignored_as_in_vlfeat():
    grey = np.hstack([PHOTO[:40, :40], 0.5 + 1e-6 * noise(40, 40)])
    descriptors, _ = dense_sift(grey)
    assert not descriptors[-1].any()
    np.testing.assert_allclose(descriptors, vlfeat.dense_sift(grey, 4, 4)[0], atol=VLFEAT_ERROR)


def test_a_constant_image_gives_zeros(instruction_set):
    assert not multiscale_sift(np.full((50, 83), 0.3), min_contrast=0, root=True)[0].any()


def test_root_sift_is_the_root_of_the_shares():
    plain, root = (dense_sift(PHOTO, root=root)[0] for root in (False, True))
    np.testing.assert_allclose(root, np.sqrt(plain / plain.sum(1, keepdims=True)), atol=1e-6)


@pytest.mark.parametrize("describe", [dense_sift, multiscale_sift])
def test_batches_and_threads_change_nothing(describe):
    images, threads = torch.from_numpy(noise(2, 300, 47)), torch.get_num_threads()
    alone = torch.stack([describe(image)[0] for image in images])
    torch.set_num_threads(3)
    try:
        assert torch.equal(describe(images)[0], alone)
    finally:
        torch.set_num_threads(threads)


def test_bytes_and_strides_are_accepted():
    pixels = skimage.data.camera()[90:10:-1, :120:2]
    np.testing.assert_allclose(dense_sift(pixels)[0], dense_sift(pixels / 255)[0], atol=1e-5)


@pytest.mark.parametrize("shape", [(12, 50), (50, 1), (0, 0), (3, 5, 5)])
def test_a_small_image_has_no_frames(shape):
    descriptors, centers = multiscale_sift(np.zeros(shape))
    assert (descriptors.shape, centers.shape) == ((*shape[:-2], 0, 128), (0, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dense_sift(np.zeros(9)), r"grey must have shape \[H, W\]"),
        (lambda: dense_sift(np.zeros((20, 20, 3))), "looks like a colour image"),
        (lambda: dense_sift(np.zeros((20, 20, 1))), r"convert it to \[H, W\]"),
        (lambda: dense_sift(np.zeros((9, 9), int)), "floats or uint8"),
        (lambda: dense_sift(np.full((9, 9), np.nan)), r"grey\[0, 0\] is nan"),
        (lambda: dense_sift(PHOTO, 0), "bin_size must be"),
        (lambda: dense_sift(PHOTO, 4, 1.5), "step must be an integer"),
        (lambda: multiscale_sift(PHOTO, ()), "bin_sizes must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
