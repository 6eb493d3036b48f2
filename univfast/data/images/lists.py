"""Lists of images as callers give them, and the one scale that their deep images share."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from PIL import Image

from univfast.common.arrays import is_array
from univfast.data.images.decoding import AnyImage, RangedImage, measure, with_grey_range
from univfast.data.images.grey_range import GreyRange, fit_grey_range, nominal_grey_range


def list_images(images: Any, allow_empty: bool = False) -> list[AnyImage]:
    """Check what a caller gives as one or more files, PIL images or arrays."""
    if isinstance(images, str | os.PathLike | Image.Image) or not isinstance(images, Iterable):
        raise TypeError(
            "images must be a sequence of images, such as a list of files, "
            f"got a single {type(images).__name__}"
        )
    given: Any = images
    if is_array(given) and given.ndim > 1 and tuple(given.shape[2:]) in [(), (1,), (3,), (4,)]:
        raise ValueError(f"images has the shape of one image, {list(given.shape)}: pass [image]")
    if not (listed := list(given)) and not allow_empty:
        raise ValueError("images must hold at least one image, got none")
    return listed


def grey_range_of(images: Iterable[AnyImage]) -> GreyRange:
    """Fit a range to the deep images that carry none. If there are none, it is empty."""
    bare = (image for image in list_images(images) if not isinstance(image, RangedImage))
    return fit_grey_range(map(measure, bare)) or GreyRange()


def in_grey_range(images: Iterable[AnyImage], grey_range: GreyRange | None) -> list[AnyImage]:
    """The images, carrying that range unless they have their own."""
    return [
        image if isinstance(image, RangedImage) else with_grey_range(image, grey_range)
        for image in list_images(images)
    ]


def in_stored_range(images: Iterable[AnyImage], stored: Mapping[str, Any] | None) -> list[AnyImage]:
    """`in_grey_range` for what `GreyRange.to_json` gave, if anything was stored."""
    return in_grey_range(images, None if stored is None else GreyRange.from_json(stored))


def in_nominal_range(images: Sequence[AnyImage]) -> list[AnyImage]:
    """For a caller that stores no range, and so cannot fit one: the next call would have another.

    Raises:
        ValueError: Their types' whole ranges would leave the deep images a few shades.
    """
    levels = (measure(image) for image in images if not isinstance(image, RangedImage))
    return in_grey_range(images, nominal_grey_range(levels))
