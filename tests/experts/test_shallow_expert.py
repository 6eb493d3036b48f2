import numpy as np
import pytest
import skimage
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import univfast as uf
from univfast.experts import ImageEncoder, ShallowExpert
from univfast.experts.image_encoder import ENCODINGS

SMALL = {"n_components": 4, "dimension": 8, "min_side": 32}


def crops(half, count):
    """Of three photographed textures, from their upper or lower half, in many sizes."""
    generator, images, labels = np.random.default_rng(half), [], []
    for name in ("brick", "grass", "gravel"):
        photo = getattr(skimage.data, name)()[256 * half :]
        for y, x, height, width in generator.integers(
            (0, 0, 64, 64), (170, 420, 80, 80), (count, 4)
        ):
            images.append(photo[y : y + height, x : x + width])
            labels.append(name)
    return images, np.array(labels)


TRAIN, TEST = crops(0, 12), crops(1, 5)


@pytest.fixture(scope="module")
def expert():
    return ShallowExpert(ImageEncoder(**SMALL)).fit(*TRAIN)


def test_it_tells_textures_apart_with_confidence(expert):
    probabilities = expert.predict_proba(TEST[0])
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-6)
    assert expert.score(*TEST) > 0.9
    assert np.median(probabilities.max(1)) > 0.8


def test_held_out_probabilities_do_not_remember_random_labels():
    labels = np.random.default_rng(0).permutation(36) % 2
    fitted = ShallowExpert(ImageEncoder(**SMALL)).fit(TRAIN[0], labels)
    assert fitted.score(TRAIN[0], labels) == 1
    assert (fitted.held_out_probabilities_.argmax(1) == labels).mean() < 0.75


def test_its_held_out_probabilities_feed_the_rectifier(expert):
    rectifier = uf.Rectifier().fit(expert.held_out_probabilities_, TRAIN[1])
    assert rectifier.score(expert.predict_proba(TEST[0]), TEST[1]) > 0.9


def test_saving_keeps_the_probabilities(expert, tmp_path):
    expert.save(tmp_path / "expert.safetensors")
    loaded = ShallowExpert.load(tmp_path / "expert.safetensors")
    np.testing.assert_array_equal(loaded.predict_proba(TEST[0]), expert.predict_proba(TEST[0]))


def test_files_pictures_and_arrays_are_the_same_image(expert, tmp_path):
    grey = TEST[0][0]
    picture = Image.fromarray(grey)
    picture.save(tmp_path / "a.png")
    forms = [grey, picture, str(tmp_path / "a.png"), np.dstack([grey] * 3), grey / np.float32(255)]
    rows = expert.encoder_.transform(forms)
    np.testing.assert_allclose(rows, rows[[0] * 5], atol=1e-5)


def test_every_encoding_of_a_pyramid_separates_the_textures():
    encoder = ImageEncoder(("sift", "hog"), ENCODINGS, levels=(1, 2), **SMALL).fit(TRAIN[0])
    train, test = encoder.transform_each(TRAIN[0]), encoder.transform_each(TEST[0])
    widths = {name: rows.shape[1] // (2 * 5 * 4) for name, rows in test.items()}
    assert widths == dict(zip(ENCODINGS, (16, 16, 8, 9, 8, 1), strict=True))
    joined = np.hstack([rows[:1] for rows in test.values()]) / 6**0.5
    np.testing.assert_allclose(encoder.transform(TEST[0][:1]), joined, atol=1e-6)
    for name in ENCODINGS:
        svm = uf.LinearSVM(10).fit(train[name], TRAIN[1])
        assert svm.score(test[name], TEST[1]) > 0.6, name  # Chance is a third.


def test_an_image_too_thin_for_any_frame_gives_zeros(expert):
    assert not expert.encoder_.transform([np.ones((2, 900), np.uint8)]).any()


def test_a_clone_starts_unfitted(expert):
    with pytest.raises(NotFittedError):
        clone(expert).predict(TEST[0])


@pytest.mark.parametrize(
    ("settings", "images", "labels", "message"),
    [
        ({}, "photo.png", [0], "sequence of images"),
        ({}, np.zeros((4, 40, 3)), [0, 0, 1, 1], r"pass \[image\]"),
        ({}, [np.zeros((3, 40, 40))] * 4, [0, 0, 1, 1], r"\[H, W\] or \[H, W, 3\]"),
        ({}, [np.full((40, 40), 255.0)] * 4, [0, 0, 1, 1], r"floats in \[0, 1\], got 255"),
        ({}, ["missing.png"] * 4, [0, 0, 1, 1], "missing.png: there is no such file"),
        ({}, TRAIN[0][:3], [0, 1], "3 images and 2 labels"),
        ({}, TRAIN[0][:3], ["a", "a", "b"], "1 of 'b'"),
        ({"descriptors": "surf"}, *TRAIN, "descriptors must be 'sift' or"),
        ({"encodings": ()}, *TRAIN, "encodings must be one or more"),
        ({"min_side": 8, "max_side": 8}, *TRAIN, "raise min_side"),
    ],
)
def test_bad_input_is_named(settings, images, labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ShallowExpert(ImageEncoder(**settings)).fit(images, labels)


def test_a_sixteen_bit_pil_image_is_not_clipped(expert):
    grey = skimage.data.brick()[:64, :64]
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    np.testing.assert_allclose(*expert.encoder_.transform([deep, grey]), atol=1e-6)


def test_deep_images_keep_the_scale_that_was_fitted_and_saved(tmp_path):
    grey = [skimage.data.camera()[top::8, ::8] for top in range(3)]
    grey.append(grey[0] // 8)  # By itself it would pass for an image of fewer bits.
    deep = [np.rint(image * (4095 / 255)).astype(np.uint16) for image in grey]
    ImageEncoder(n_components=2).fit(deep).save(tmp_path / "encoder")
    np.testing.assert_array_equal(
        ImageEncoder.load(tmp_path / "encoder").transform(deep[3:]),
        ImageEncoder(n_components=2).fit(grey).transform(grey[3:]),
    )
