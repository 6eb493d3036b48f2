import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from univfast import metrics
from univfast.estimators import LatentSVM
from univfast.experts import ObjectCentricClassifier, draw_detections
from univfast.experts.feature_maps import backbone_maps, llc_map
from univfast.features import Backbone, llc_pyramid, multiscale_sift


def striped(count, seed):
    """A square of stripes, which run across or down, among noise and small patches of both."""
    generator = np.random.default_rng(seed)
    images, truths, labels = [], [], np.resize(["across", "down"], count)
    stripes = 255 * np.tile(np.arange(64) // 4 % 2, (64, 1))
    for label in labels:
        pixels = generator.integers(60, 200, (96, 128), np.uint8)
        for patch in (stripes[:20, :20], stripes.T[:20, :20]) * 2:
            x, y = generator.integers(0, (109, 77))
            pixels[y : y + 20, x : x + 20] = patch
        x, y = generator.integers(0, (65, 33))
        pixels[y : y + 64, x : x + 64] = stripes if label == "down" else stripes.T
        images.append(Image.fromarray(pixels))
        truths.append(metrics.Objects([(x, y, x + 64, y + 64)], [label]))
    return images, labels, truths


def windows(count):
    return [[(x, y, x + 64, y + 64) for x in range(0, 65, 16) for y in (0, 16, 32)]] * count


@pytest.fixture(scope="module")
def classifier():
    images, labels, _ = striped(40, 0)
    recipe = ObjectCentricClassifier("llc", LatentSVM(min_areas=(0.3,)), side=128, n_words=32)
    return recipe.fit(images, labels, windows(40))


def test_planted_stripes_are_named_and_found(classifier):
    images, labels, truths = striped(12, 1)
    np.testing.assert_array_equal(classifier.predict(images, windows(12)), labels)
    detections = classifier.detect(images, windows(12))
    assert [found.labels[0] for found in detections] == labels.tolist()
    assert metrics.corloc(detections, truths) >= 75  # the whole image overlaps by a third


def test_files_arrays_and_a_saved_model_agree(classifier, tmp_path):
    (image,), _, _ = striped(1, 2)
    image.save(tmp_path / "image.png")
    classifier.save(tmp_path / "model")
    loaded = ObjectCentricClassifier.load(tmp_path / "model")
    scores = loaded.decision_function([str(tmp_path / "image.png"), np.array(image)])
    np.testing.assert_array_equal(scores, classifier.decision_function([image, image]))


def test_proposals_must_match_the_images(classifier):
    with pytest.raises(ValueError, match="each of 2 images, got 1"):
        classifier.predict(striped(2, 0)[0], windows(1))


def test_the_llc_map_pools_to_the_llc_pyramid(classifier):
    image = striped(1, 3)[0][0].crop((0, 0, 96, 96))
    descriptors, centers = multiscale_sift(np.array(image), step=6)
    expected = llc_pyramid(descriptors, classifier.codebook_, centers, image.size, levels=(2,))
    cells = torch.nn.functional.max_pool2d(llc_map(image, classifier.codebook_), 3)
    cells = cells.permute(1, 2, 0).flatten()
    np.testing.assert_allclose(cells / cells.norm(), expected, atol=1e-6)


def test_a_backbone_map_covers_the_uncropped_image():
    image = Image.new("RGB", (96, 48))
    ImageDraw.Draw(image).rectangle((80, 0, 95, 15), "white")
    maps = backbone_maps([image], Backbone("mean", torch.nn.Sequential(torch.nn.AvgPool2d(16))))
    found = next(maps)
    assert torch.is_grad_enabled()
    assert found.shape == (3, 3, 6)
    assert (found[0] > 0).nonzero().tolist() == [[0, 5]]


def test_only_the_best_boxes_are_drawn():
    found = metrics.Detections([(5, 5, 30, 30), (40, 10, 90, 60)], ["a", "b"], [0.0, 1.0])
    image = Image.new("RGB", (100, 70))
    assert draw_detections(image, found).getbbox() == (40, 10, 91, 61)
    assert draw_detections(image, found, top=2).getbbox() == (5, 5, 91, 61)
    assert image.getbbox() is None


def test_deep_images_keep_the_scale_that_was_fitted():
    images, labels, _ = striped(6, 0)
    deep = [np.rint(np.array(image) * (4095 / 255)).astype(np.uint16) for image in images]
    scores = [
        ObjectCentricClassifier("llc", side=64, n_words=8)
        .fit(pixels, labels, windows(6))
        .decision_function(pixels[:1], windows(1))
        for pixels in (deep, images)
    ]
    np.testing.assert_array_equal(*scores)
