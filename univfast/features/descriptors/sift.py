"""Dense SIFT, in VLFeat's layout: element t + 8 x + 32 y is orientation t of the bin (x, y).

`grey` is [H, W] or [B, H, W], of floats in [0, 1] or of bytes. Results are float32 descriptors
[N, 128] or [B, N, 128], and their centres [N, 2] as x and y, row by row. Gradients under 1e-4,
a fortieth of a grey level, count as none.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from univfast.common.arrays import Array, keeps_array_kind
from univfast.common.checks import check_integer, check_number
from univfast.features.descriptors.frames import (
    as_given,
    as_pixels,
    frame_center,
    frames_along,
    grid_centers,
)
from univfast.ops import backends

_DIMENSION = 128
_LONGEST_SIDE = 2**31
_PHOW_BLUR, _PHOW_WINDOW = 1 / 6, 1.5  # deviations, in bins


@keeps_array_kind
def dense_sift(
    grey: Array,
    bin_size: int = 4,
    step: int = 4,
    *,
    window_size: float = 2.0,
    flat_window: bool = False,
    min_contrast: float = 0.0,
    root: bool = False,
) -> tuple[Array, Array]:
    """SIFT at one scale, every `step` pixels, as VLFeat's `vl_dsift`. The image is not smoothed.

    Args:
        bin_size: The side of each of the 4 x 4 bins, in pixels.
        window_size: The deviation of the Gaussian that weighs a frame's pixels, in bins.
        flat_window: Gives each bin its mean weight under that Gaussian, which is faster.
        min_contrast: A frame whose mean gradient is smaller comes out as zeros.
        root: Takes square roots before the last normalisation (RootSIFT).
    """
    sizes = [check_integer("bin_size", bin_size, 1, _LONGEST_SIDE)]
    window_size = check_number("window_size", window_size, 0.25)
    return _describe(grey, sizes, step, 0.0, window_size, flat_window, min_contrast, root)


@keeps_array_kind
def multiscale_sift(
    grey: Array,
    bin_sizes: Sequence[int] = (4, 6, 8, 10),
    step: int = 4,
    *,
    min_contrast: float = 0.005,
    root: bool = False,
) -> tuple[Array, Array]:
    """SIFT at several scales, one after another, as VLFeat's `vl_phow`.

    Each scale blurs the image by a sixth of its bin, uses a flat window, and starts where the
    largest has its first centre. The other arguments are those of `dense_sift`.
    """
    if not isinstance(bin_sizes, Sequence) or not bin_sizes:
        raise ValueError(f"bin_sizes must be a sequence of at least one size, got {bin_sizes!r}")
    sizes = [check_integer("each of bin_sizes", size, 1, _LONGEST_SIDE) for size in bin_sizes]
    return _describe(grey, sizes, step, _PHOW_BLUR, _PHOW_WINDOW, True, min_contrast, root)


def _describe(
    grey: Array,
    bin_sizes: list[int],
    step: int,
    blur: float,
    window: float,
    flat: bool,
    min_contrast: float,
    root: bool,
) -> tuple[Tensor, Tensor]:
    step = check_integer("step", step, 1, _LONGEST_SIDE)
    min_contrast = check_number("min_contrast", min_contrast, 0)
    pixels = as_pixels("grey", grey, "H", "W").contiguous()
    if grey.ndim == 3 and 1 <= grey.shape[2] <= 4:  # As a batch, it would give no frames.
        raise ValueError(
            f"grey looks like a colour image, of shape {list(grey.shape)}: convert it to [H, W]"
        )

    scales, grids = [], []
    for size in bin_sizes:
        origin = int(frame_center(max(bin_sizes) - size))
        rows, columns = (frames_along(side, size, step, origin) for side in pixels.shape[1:])
        grids.append(grid_centers(rows, columns, step, origin + frame_center(size)))
        if rows and columns:
            scales.append((size, origin, rows, columns))
    centers = torch.cat(grids)

    descriptors = pixels.new_empty((len(pixels), len(centers), _DIMENSION))
    if descriptors.numel():
        table = pixels.new_tensor(scales, dtype=torch.int64)
        settings = step, blur, window, bool(flat), min_contrast, bool(root)
        backends.run_on_cpu("dense_sift", pixels, table, *settings, descriptors)
    return as_given(grey, 2, descriptors, centers)
