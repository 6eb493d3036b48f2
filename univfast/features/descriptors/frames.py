"""What the local descriptors share: how images come in, and where frames lie."""

from typing import Any

import torch
from torch import Tensor

from univfast.common.arrays import Array, as_tensor
from univfast.common.checks import check_values

BINS = 4  # along each side of a frame
_LARGEST_PIXEL = 1e12  # keeps sums of squared gradients finite in float32


def as_pixels(name: str, image: Array, *axes: str) -> Tensor:
    """A float32 batch on the CPU, from one image with these axes or a batch of them."""
    pixels = as_tensor(name, image).detach()
    if pixels.ndim not in (len(axes), len(axes) + 1):
        layout = ", ".join(axes)
        raise ValueError(
            f"{name} must have shape [{layout}] or [B, {layout}], got {list(pixels.shape)}"
        )
    if pixels.dtype == torch.uint8:
        pixels = pixels.cpu() / 255
    elif pixels.is_floating_point():
        check_values(name, pixels, -_LARGEST_PIXEL, _LARGEST_PIXEL)
    else:
        raise TypeError(f"{name} must hold floats or uint8, got {pixels.dtype}")
    pixels = pixels.to("cpu", torch.float32)
    return pixels if pixels.ndim > len(axes) else pixels[None]


def as_rgb(image: Array) -> Tensor:
    """[B, H, W, 3] from one such image or a batch."""
    pixels = as_pixels("image", image, "H", "W", "3")
    if pixels.shape[3] != 3:
        raise ValueError(f"image must have 3 channels, last; got shape {list(image.shape)}")
    return pixels


def as_given(image: Array, axes: int, batch: Tensor, *shared: Tensor) -> Any:
    """The results on the image's device, and `batch` unbatched if the image has only `axes`."""
    device = as_tensor("image", image).device
    return tuple(part.to(device) for part in (batch if image.ndim > axes else batch[0], *shared))


def frames_along(side: int, bin_size: int, step: int, origin: int = 0) -> int:
    """How many frames have all their bins' centres on an axis of `side` pixels."""
    return max(0, (side - 1 - origin - (BINS - 1) * bin_size) // step + 1)


def grid_centers(rows: int, columns: int, step: int, first: float) -> Tensor:
    """[rows * columns, 2]: x and y, row by row."""
    x, y = (
        first + step * torch.arange(n, dtype=torch.float32, device="cpu") for n in (columns, rows)
    )
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).flatten(0, 1)


def frame_center(bin_size: int) -> float:
    """How far a frame's centre lies past that of its first bin."""
    return (BINS - 1) / 2 * bin_size
