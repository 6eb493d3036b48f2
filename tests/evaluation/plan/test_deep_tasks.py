import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms
from torch import nn

from univfast.data.images import decode
from univfast.evaluation import load_predictor
from univfast.features import Backbone, Preprocessing

DEPTHS = {
    "8 bits": lambda grey: grey,
    "10 bits in 16": lambda grey: grey.astype(np.uint16) * 4,
    "12 bits in 16": lambda grey: grey.astype(np.uint16) * 16,
    "kelvin": lambda grey: 290 + grey.astype(np.float32) * (20 / 255),
}


class Histogram(nn.Module):
    """Blind to any difference that rounding to 8 bits, or scaling each image alone, removes."""

    def forward(self, images):
        return ((images.flatten(1)[..., None] * 8).floor() == torch.arange(8)).float().mean(1)


@pytest.fixture
def histogram():
    return Backbone("h", Histogram(), Preprocessing((3, 16, 16), 1, mean=(0,) * 3, std=(1,) * 3))


def write_task(folder, convert):
    """Only brightness tells the classes apart."""
    generator = np.random.default_rng(0)
    for split in ("train", "test"):
        for label, level in {"dim": 0, "middling": 50, "bright": 100}.items():
            (folder / split / label).mkdir(parents=True)
            for index in range(6):
                grey = generator.integers(level, level + 156, (16, 16), dtype=np.uint8)
                Image.fromarray(convert(grey)).save(folder / split / label / f"{index}.tif")
    return folder


@pytest.mark.parametrize("depth", DEPTHS)
def test_deep_images_score_and_predict_as_8_bits_do(evaluate, histogram, tmp_path, depth):
    task = write_task(tmp_path / "deep", DEPTHS[depth])
    assert evaluate(task, histogram, out=tmp_path / "out").scores.iat[0, 0] == 100
    predictor = load_predictor(tmp_path / "out", "deep", network=histogram)
    for image in task.glob("test/*/0.tif"):
        assert predictor.predict([image]) == [image.parent.name]


@pytest.mark.parametrize("depth", DEPTHS)
def test_an_image_without_data_gets_no_label(evaluate, histogram, tmp_path, depth):
    evaluate(write_task(tmp_path / "deep", DEPTHS[depth]), histogram, out=tmp_path / "out")
    predictor = load_predictor(tmp_path / "out", "deep", network=histogram)
    for nothing in np.nan, np.inf, -3.4e38:
        with pytest.raises(ValueError, match="holds no data"):
            predictor.predict([np.full((16, 16), nothing)])
    with pytest.raises(ValueError, match=r"pass \[image\]"):
        predictor.predict(np.zeros((16, 16), np.uint8))


def test_an_image_in_another_unit_gets_no_label(evaluate, histogram, tmp_path):
    evaluate(write_task(tmp_path / "deep", DEPTHS["kelvin"]), histogram, out=tmp_path / "out")
    predictor = load_predictor(tmp_path / "out", "deep", network=histogram)
    kelvins = tifffile.imread(tmp_path / "deep/test/bright/0.tif")
    kelvins[0] = np.nan
    filled = np.where(np.eye(16), 9999, kelvins - 273.15)
    for other in kelvins - 273.15, filled, (kelvins - 290) / 20, kelvins * 1.8:
        with pytest.raises(ValueError, match="is it in their unit"):
            predictor.predict([other])
    assert predictor.predict([kelvins, kelvins - 12]) == ["bright", "dim"]


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize(("shift", "label"), [(100, "bright"), (np.nan, "dim")])
def test_no_image_of_the_task_itself_is_refused(evaluate, histogram, tmp_path, split, shift, label):
    stray = write_task(tmp_path / "deep", DEPTHS["kelvin"]) / split / label / "0.tif"
    tifffile.imwrite(stray, tifffile.imread(stray) + shift)
    evaluate(tmp_path / "deep", histogram, out=tmp_path / "out")
    assert load_predictor(tmp_path / "out", "deep", network=histogram).predict([stray]) == [label]


def test_one_image_more_or_less_leaves_the_others_cached(evaluate, histogram, images_run, tmp_path):
    task = write_task(tmp_path / "deep", DEPTHS["kelvin"])
    evaluate(task, histogram, cache=tmp_path / "cache")
    for image in list(task.glob("train/*/0.tif")):
        image.rename(task / "test" / image.parent.name / "moved.tif")
        evaluate(task, histogram, cache=tmp_path / "cache")
    assert len(images_run) == 36


def test_a_deep_images_profile_is_part_of_its_digest(tmp_path):
    pixels = np.random.default_rng(0).integers(4096, size=(8, 8, 3), dtype=np.uint16)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    tifffile.imwrite(tmp_path / "bare.tif", pixels)
    tifffile.imwrite(tmp_path / "profiled.tif", pixels, iccprofile=profile)
    assert decode(tmp_path / "bare.tif").digest() != decode(tmp_path / "profiled.tif").digest()


def test_the_range_comes_from_training_images_and_keys_the_cache(evaluate, histogram, tmp_path):
    def run(cache=tmp_path / "cache"):
        result = evaluate(task, histogram, cache=cache)
        return result.details["tasks"]["deep"]["grey_range"], result.intervals.scores.low.iat[0, 0]

    task = write_task(tmp_path / "deep", DEPTHS["kelvin"])
    hotter = np.random.default_rng(1).uniform(300, 325, (2, 16, 16)).astype(np.float32)
    fitted, _ = run()
    assert fitted == {"float": pytest.approx([290, 310], abs=0.5)}
    Image.fromarray(hotter[0]).save(task / "test/bright/hot.tif")
    assert run()[0] == fitted
    Image.fromarray(hotter[1]).save(task / "train/bright/hot.tif")
    assert run() == run(cache=None)
    assert run()[0] != fitted
