"""Local colour moments, on the frames and bins of dense SIFT."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.common.arrays import Array, keeps_array_kind
from univfast.common.checks import check_integer
from univfast.features.descriptors.frames import (
    BINS,
    as_given,
    as_rgb,
    frame_center,
    frames_along,
    grid_centers,
)


@keeps_array_kind
def color_moments(
    image: Array, bin_size: int = 6, step: int = 4, skew: bool = False
) -> tuple[Array, Array]:
    """Rows [N, 96] or [B, N, 96], and the centres [N, 2] that `dense_sift` gives.

    Each of a frame's 4 x 4 bins, in reading order, holds the means of red, green and blue, and
    then their standard deviations. The image's border repeats.

    Args:
        image: [H, W, 3] or [B, H, W, 3], of floats in [0, 1] or of bytes.
        skew: Adds the cube roots of the third central moments to each bin, for rows of 144.
    """
    bin_size, step = check_integer("bin_size", bin_size, 1), check_integer("step", step, 1)
    pixels = as_rgb(image)
    rows, columns = (frames_along(side, bin_size, step) for side in pixels.shape[1:3])
    centers = grid_centers(rows, columns, step, frame_center(bin_size))
    descriptors = pixels.new_empty((len(pixels), len(centers), BINS**2 * (9 if skew else 6)))
    if descriptors.numel():
        stride = math.gcd(bin_size, step)  # Frames share their bins, which lie this far apart.
        y, x = (_bin_places(count, bin_size, step) // stride for count in (rows, columns))
        for target, one in zip(descriptors, pixels, strict=True):
            bins = _moments(one, bin_size, stride, skew)
            wanted = (y[:, None, :, None] * bins.shape[1] + x[:, None]).flatten()
            torch.index_select(bins.flatten(0, 1), 0, wanted, out=target.view(len(wanted), -1))
    return as_given(image, 3, descriptors, centers)


def _bin_places(frames: int, bin_size: int, step: int) -> Tensor:
    """[frames, BINS]: the bins' centres along one axis."""
    starts, offsets = (torch.arange(count, device="cpu") for count in (frames, BINS))
    return step * starts[:, None] + bin_size * offsets


def _moments(pixels: Tensor, bin_size: int, stride: int, skew: bool) -> Tensor:
    """[rows, columns, moments] of the squares around every `stride`-th pixel."""
    margins = (bin_size // 2, (bin_size - 1) // 2) * 2
    # In float32, the differences of these powers would be as noisy as a byte is coarse.
    x = F.pad(pixels.movedim(2, 0).contiguous(), margins, mode="replicate").double()
    powers = [x, x * x, x * x * x] if skew else [x, x * x]
    mean, square, *cube = (_box_means(power, bin_size, stride) for power in powers)
    moments = [mean, (square - mean**2).clamp(min=0).sqrt()]
    if skew:
        third = cube[0] - 3 * mean * square + 2 * mean**3
        moments.append(third.sign() * third.abs() ** (1 / 3))
    return torch.cat(moments).float().movedim(0, -1).contiguous()


def _box_means(planes: Tensor, size: int, stride: int) -> Tensor:
    """As `avg_pool2d`, but down and then across, which is several times faster."""
    for axis in (1, 2):
        planes = functools.reduce(torch.add, planes.unfold(axis, size, stride).unbind(-1))
    return planes / size**2
