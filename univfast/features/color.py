"""Local colour moments, on the frames and bins of dense SIFT."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast.features._pixels import (
    BINS,
    as_given,
    as_rgb,
    frame_center,
    frames_along,
    grid_centers,
)
from univfast.ops._arrays import Array, keeps_array_kind
from univfast.ops._checks import check_integer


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
    descriptors = pixels.new_empty((len(pixels), rows, columns, BINS, BINS, 9 if skew else 6))
    if descriptors.numel():
        stride = math.gcd(bin_size, step)  # Frames share their bins, which lie this far apart.
        span, gap = ((BINS - 1) * bin_size) // stride + 1, bin_size // stride
        for target, one in zip(descriptors, pixels, strict=True):
            bins = _moments(one, bin_size, stride, skew)
            frames = bins.unfold(0, span, step // stride).unfold(1, span, step // stride)
            target.copy_(frames[..., ::gap, ::gap].movedim(2, -1))
    return as_given(image, 3, descriptors.flatten(3).flatten(1, 2), centers)


def _moments(pixels: Tensor, bin_size: int, stride: int, skew: bool) -> Tensor:
    """[rows, columns, moments] of the squares around every `stride`-th pixel."""
    margins = (bin_size // 2, (bin_size - 1) // 2) * 2
    # In float32, the differences of these powers would be as noisy as a byte is coarse.
    x = F.pad(pixels[None].movedim(3, 1), margins, mode="replicate").double()
    powers = torch.cat([x**power for power in range(1, 4 if skew else 3)], 1)
    powers = powers.contiguous(memory_format=torch.channels_last)
    mean, square, *cube = F.avg_pool2d(powers, bin_size, stride)[0].movedim(0, -1).split(3, -1)
    moments = [mean, (square - mean**2).clamp(min=0).sqrt()]
    if skew:
        third = cube[0] - 3 * mean * square + 2 * mean**3
        moments.append(third.sign() * third.abs() ** (1 / 3))
    return torch.cat(moments, -1).float()
