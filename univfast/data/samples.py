"""Three small tasks cut from the images that ship inside scikit-learn and scikit-image."""

from pathlib import Path

import numpy as np
import skimage.data
from numpy.typing import NDArray
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

_Pixels = NDArray[np.uint8]
_IMAGES_PER_CLASS_AND_SPLIT = 12


def write_sample_tasks(folder: Path) -> list[Path]:
    """Write the tasks `digits`, `photos` and `textures` under `folder`, and return their paths."""
    tasks = {"digits": _digits(), "photos": _photos(), "textures": _textures()}
    generator = np.random.default_rng(0)
    for task, classes in tasks.items():
        for label, images in classes.items():
            chosen = generator.choice(images, (2, _IMAGES_PER_CLASS_AND_SPLIT), replace=False)
            _write_images(folder / task / "train" / label, chosen[0])
            _write_images(folder / task / "test" / label, chosen[1])
    return [folder / task for task in tasks]


def _digits() -> dict[str, _Pixels]:
    """Which handwritten digit is this?"""
    digits = load_digits()
    pixels = (255 * (1 - digits.images / digits.images.max())).astype(np.uint8)
    return {str(digit): pixels[digits.target == digit] for digit in digits.target_names}


def _photos() -> dict[str, _Pixels]:
    """Which photograph was this patch cut from?"""
    photos = {
        "cat": skimage.data.chelsea(),
        "coffee": skimage.data.coffee(),
        "flower": load_sample_image("flower.jpg"),
        "palace": load_sample_image("china.jpg"),
        "rocket": skimage.data.rocket(),
        "tissue": skimage.data.immunohistochemistry(),
    }
    return {name: _tiles(photo, side=48) for name, photo in photos.items()}


def _textures() -> dict[str, _Pixels]:
    """Which surface is this? Larger patches would leave no errors to compare."""
    textures = {
        "brick": skimage.data.brick(),
        "grass": skimage.data.grass(),
        "gravel": skimage.data.gravel(),
        "moon": skimage.data.moon(),
    }
    return {name: _tiles(texture, side=16) for name, texture in textures.items()}


def _tiles(image: _Pixels, side: int) -> _Pixels:
    """Cut squares that do not overlap, so that no pixel is in both splits."""
    tops, lefts = (range(0, extent - side + 1, side) for extent in image.shape[:2])
    return np.stack([image[y : y + side, x : x + side] for y in tops for x in lefts])


def _write_images(folder: Path, images: _Pixels) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(folder / f"{index:02}.png")
