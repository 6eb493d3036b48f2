"""Images of any kind, as pixels of a workable size."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from univfast.common.arrays import as_tensor, is_array
from univfast.data import ImageSource, read_image
from univfast.features.descriptors.frames import as_pixels

_OVERSHOOT = 0.5  # Resampling and noise may take floats a little outside [0, 1].


def list_images(images: Any) -> list[Any]:
    if isinstance(images, str | os.PathLike | Image.Image) or not hasattr(images, "__len__"):
        raise TypeError(f"images must be a sequence of images, got {type(images).__name__}")
    if is_array(images) and images.ndim == 3 and images.shape[2] == 3:
        raise ValueError(f"images has the shape of one image, {list(images.shape)}: pass [image]")
    if len(images) == 0:
        raise ValueError("images must hold at least one image, got none")
    return list(images)


def read_pixels(image: Any, min_side: int, max_side: int) -> Tensor:
    """Floats [H, W, 3] from a file, a PIL image or an array, with the long side in that range."""
    if isinstance(image, str | os.PathLike):
        image = Path(image)
    if isinstance(image, ImageSource):
        image = read_image(image)
    if isinstance(image, Image.Image):
        image = np.array(read_image(image))
    image = as_tensor("each image", image)
    if image.ndim < 2 or image.shape[2:] not in ((), (3,)) or image.numel() == 0:
        raise ValueError(f"each image must have shape [H, W] or [H, W, 3], got {list(image.shape)}")
    pixels = as_pixels("each image", torch.atleast_3d(image), "H", "W", "C")
    low, high = map(float, pixels.aminmax())
    if low < -_OVERSHOOT or high > 1 + _OVERSHOOT:
        raise ValueError(f"each image must hold bytes or floats in [0, 1], got {low:g} to {high:g}")

    side = max(pixels.shape[1:3])
    if (wanted := min(max(side, min_side), max_side)) != side:
        size = [max(1, round(length * wanted / side)) for length in pixels.shape[1:3]]
        pixels = F.interpolate(pixels.movedim(3, 1), size, mode="bilinear", antialias=True)
        pixels = pixels.movedim(1, 3)
    return pixels[0].expand(-1, -1, 3)
