"""Large files are decoded once, at a scale that depends on the image and the model alone."""

import json
from collections import Counter

import numpy as np
import pytest
import skimage.data
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from univfast.data.images import decode, formats, reduced
from univfast.data.images.reduced import ReducedImage
from univfast.evaluation import load_predictor
from univfast.features import Backbone, Preprocessing


def pixels(name, side):
    return Backbone(name, nn.AdaptiveAvgPool2d(4), Preprocessing((3, side, side)))


@pytest.fixture
def photos(tmp_path):
    scenes = {"cat": skimage.data.chelsea(), "cup": skimage.data.coffee()}
    for label, scene in scenes.items():
        for index in range(6):
            folder = tmp_path / "photos" / ("train", "test")[index % 2] / label
            folder.mkdir(parents=True, exist_ok=True)
            box = 30 * index, 10 * index, 30 * index + 280, 10 * index + 210
            large = Image.fromarray(scene).resize((1728, 1296), box=box)
            large.save(folder / f"{index}.{'jpg' if index else 'bmp'}")
    return tmp_path / "photos"


@pytest.fixture
def decodes(monkeypatch):
    """How often an image came out of Pillow with each short side."""
    sides, loaded = Counter(), formats._loaded

    def counting(*arguments):
        image = loaded(*arguments)
        sides[min(image.size)] += min(image.info[formats.FULL_SIZE]) > 1000
        return image

    monkeypatch.setattr(formats, "_loaded", counting)
    return sides


def test_models_of_one_scale_share_a_decode(evaluate, photos, decodes, tmp_path):
    models = [pixels(str(side), side) for side in (96, 224, 384, 448)]
    evaluate(photos, models, cache=tmp_path / "cache")
    assert +decodes == {324: 10, 648: 10, 1296: 2 * 2}
    decodes.clear()
    evaluate(photos, models, cache=tmp_path / "cache")
    assert not +decodes


def test_what_a_model_sees_depends_on_nothing_else(evaluate, photos, monkeypatch):
    def fitted(*models):
        return evaluate(photos, models)._summary()["fitted"]["own:avg"]

    alone = fitted(pixels("own", 224))
    assert fitted(pixels("other", 448), pixels("own", 224)) == alone
    monkeypatch.setattr(reduced, "_MAX_KEPT_BYTES", 10**6)
    assert fitted(pixels("own", 224)) == alone


def test_a_predictor_decodes_at_the_recorded_scale(evaluate, photos, tmp_path):
    def batch():
        predictor = load_predictor(summary, "photos", network=model)
        return next(predictor.batches([image]))[0]

    def prepared(source):
        return next(model.preprocessing.batches([source], 1, torch.device("cpu")))

    model, summary = pixels("own", 224), tmp_path / "out/results.json"
    evaluate(photos, model, out=summary.parent)
    image = photos / "test/cat/1.jpg"
    assert batch().equal(prepared(ReducedImage(image, 320)))
    record = json.loads(summary.read_bytes())
    del record["models"]["own"][0]["preprocessing"]["least_side"]
    summary.write_text(json.dumps(record))
    assert batch().equal(prepared(image))
    assert 0 < (prepared(ReducedImage(image, 320)) - prepared(image)).abs().mean() < 0.03


def test_a_small_copy_of_a_large_photo_is_found(evaluate, photos):
    Image.open(photos / "train/cat/2.jpg").resize((400, 300)).save(photos / "test/cat/small.jpg")
    Image.open(photos / "train/cup/2.jpg").save(photos / "test/cup/same.bmp")
    with pytest.warns(UserWarning, match="leaving out 2 test image"):
        evaluate(photos, pixels("own", 96))


def test_a_truncated_large_file_stops_the_run(evaluate, photos, images_run):
    path = photos / "test/cup/3.jpg"
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(ValueError, match=r"3\.jpg: .*truncated"):
        evaluate(photos, pixels("own", 96))
    assert not images_run


@given(
    st.integers(8, 1200),
    st.integers(8, 1200),
    st.sampled_from(["RGB", "L", "CMYK"]),
    st.sampled_from(["jpg", "tif"]),
    st.sampled_from([1, 6]),
)
def test_any_image_is_halved_until_just_above_the_least_side(
    tmp_path, width, height, mode, suffix, orientation
):
    image, exif = Image.radial_gradient("L").resize((width, height)).convert(mode), Image.Exif()
    exif[0x0112] = orientation
    image.save(path := tmp_path / f"image.{suffix}", **({"exif": exif} if suffix == "jpg" else {}))
    full, small = decode(path).shown(), decode(path, 64)
    assert small.size == full.size
    assert min(64, width, height) <= min(small.shown().size) <= 128
    expected = full.reduce(small.factor)
    assert small.shown().size == expected.size
    assert np.abs(np.float32(small.shown()) - np.float32(expected)).mean() < 3
