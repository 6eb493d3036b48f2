"""Training sees what the evaluation sees, apart from the augmentation."""

import numpy as np
import pytest
import skimage.data
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from univfast.features import Preprocessing
from univfast.training import Augmentation, images
from univfast.training.images import Images, prepare
from univfast.training.settings import seeded

SMALL = Preprocessing((3, 28, 28), mean=(0.1, 0.2, 0.3), std=(0.5, 0.6, 0.7))


@pytest.fixture
def photos(tmp_path):
    pixels = np.stack([skimage.data.chelsea()[top : top + 64, 100:196] for top in (0, 90, 180)])
    files = [tmp_path / f"{index}.png" for index in range(3)]
    for file, photo in zip(files, pixels, strict=True):
        Image.fromarray(photo).save(file)
    return files, pixels.transpose(0, 3, 1, 2)


def test_files_and_arrays_give_the_evaluations_input(photos, tmp_path):
    files, pixels = photos
    np.save(tmp_path / "pixels.npy", pixels)
    mapped = np.load(tmp_path / "pixels.npy", mmap_mode="r")
    expected = next(SMALL.batches([files[2], files[0]], 2, torch.device("cpu")))
    sources = files, np.array(files), mapped, torch.tensor(pixels / 255)
    for source in sources:
        assert torch.equal(prepare(Images(source).read([2, 0], SMALL), SMALL), expected)


@pytest.mark.parametrize(("limit", "decodes"), [(2**20, 3), (100, 5)])
def test_only_a_small_set_is_decoded_whole_and_kept(photos, monkeypatch, limit, decodes):
    seen, decode = [], Preprocessing.uncropped
    monkeypatch.setattr(images, "_MAX_KEPT_BYTES", limit)
    monkeypatch.setattr(Preprocessing, "uncropped", lambda *args: seen.append(1) or decode(*args))
    files = Images(photos[0])
    files.with_labels(torch.arange(3), SMALL)
    for _ in range(4):
        files.read([1], SMALL)
    assert len(seen) == decodes


@given(st.floats(0.05, 0.9), st.booleans())
def test_crops_lie_inside_the_image_and_cover_what_was_asked(min_area, flip):
    places = (torch.arange(64) + 0.5) / 64
    ramps = torch.stack(torch.meshgrid(places, places, indexing="xy")).expand(200, -1, -1, -1)
    with seeded(0), torch.autocast("cpu", torch.bfloat16):
        crops = Augmentation(min_area, flip)(ramps, (2, 2))
    widths, heights = 2 * (crops[:, :, 1, 1] - crops[:, :, 0, 0]).T
    assert (widths < 0).float().mean() == pytest.approx(0.5 * flip, abs=0.1 * flip)
    areas = widths.abs() * heights
    assert 0.9 * min_area < areas.min() < min_area + 0.05
    assert areas.max() > 0.9
    offsets = (crops.mean((2, 3)) - 0.5).abs()
    assert (offsets + torch.stack([widths.abs(), heights], 1) / 2).max() < 0.5 + 1e-4
    assert offsets.max() > 0.03


def test_normalised_tensors_are_refused():
    with pytest.raises(ValueError, match="not normalised yet"):
        Images(torch.full((2, 3, 4, 4), -1.0)).read([0], SMALL)
