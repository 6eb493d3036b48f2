"""Images to train on: read a batch at a time, then cropped and flipped on the device."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from univfast.common.checks import check_number
from univfast.data.images import GreyRange, grey_range_of, in_grey_range, list_images
from univfast.data.images.decoding import AnyImage
from univfast.data.images.lists import in_nominal_range
from univfast.data.images.preprocessing import Preprocessing, decoding_threads

_MAX_KEPT_BYTES = 2**28
_MAX_STRETCH = 4 / 3


@dataclass(frozen=True)
class Augmentation:
    """A random crop of each image, stretched by up to 4:3, and mirrored half of the time.

    Args:
        min_area: The smallest share of the image that a crop covers.
        flip: Turn it off where left and right matter, as in text.
    """

    min_area: float = 0.35
    flip: bool = True

    def __post_init__(self) -> None:
        check_number("min_area", self.min_area, 0.01, 1)

    def __call__(self, images: Tensor, size: Sequence[int]) -> Tensor:
        """Crop float images `[B, C, H, W]` to `size`, drawing from torch's generator."""
        area, stretch, mirror, *place = torch.rand(5, len(images), device=images.device)
        side = (self.min_area + (1 - self.min_area) * area).sqrt()
        stretch = _MAX_STRETCH ** (stretch - 0.5)
        extents = torch.stack([side * stretch, side / stretch], 1).clamp(max=1)
        centres = (2 * torch.stack(place, 1) - 1) * (1 - extents)
        if self.flip:
            extents[:, 0] *= torch.where(mirror < 0.5, -1, 1)
        transforms = torch.cat([extents.diag_embed(), centres[..., None]], 2)
        with torch.autocast(images.device.type, enabled=False):  # It would round the positions.
            grid = F.affine_grid(transforms, [*images.shape[:2], *size], align_corners=False)
            return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


class Images:
    """Files or PIL images, or a tensor or array `[N, 3, H, W]` of bytes or of floats in [0, 1].

    Those that take under 256 MiB once resized are kept so. More are resized again for each batch.

    Args:
        grey_range: For deep files that carry none. By default it is their type's whole range.
    """

    def __init__(self, images: Any, grey_range: GreyRange | None = None) -> None:
        self._listed: list[AnyImage] = []
        self._array: Any = None
        self._kept: dict[Preprocessing, dict[int, NDArray[Any]]] = {}
        if _is_batch(images):
            if images.ndim != 4 or images.shape[1] != 3:
                raise ValueError(f"images must have shape [N, 3, H, W], got {list(images.shape)}")
            self._array = images
        elif grey_range is None:
            self._listed = in_nominal_range(list_images(images))
        else:
            self._listed = in_grey_range(images, grey_range)
        self.grey_range = grey_range

    @classmethod
    def fitted(cls, images: Any) -> Self:
        """In a grey range of their own."""
        if _is_batch(images):
            return cls(images)
        return cls(listed := list_images(images), grey_range_of(listed))

    def __len__(self) -> int:
        return len(self._listed if self._array is None else self._array)

    def as_list(self) -> list[AnyImage]:
        """Each at its own size and in the grey range. An array gives views `[H, W, 3]`."""
        if self._array is None:
            return self._listed
        for row in range(len(self)):
            _checked_pixels(self._array[[row]])
        return list(self._array.swapaxes(1, 2).swapaxes(2, 3))

    def decodes_each_batch(self, preprocessing: Preprocessing) -> bool:
        """Whether they need resizing and are too many to keep. Only then can workers help."""
        if self._is_ready(preprocessing) or getattr(self._array, "is_cuda", False):
            return False
        return not self._can_keep(preprocessing)

    def with_labels(self, labels: Tensor, preprocessing: Preprocessing) -> Dataset[Any]:
        """Pairs for `train`. Give each batch of their pixels to `prepare`."""
        keeps = self._can_keep(preprocessing) and not self._is_ready(preprocessing)
        # Bad pixels are then reported before training starts.
        self._resized(range(len(self) if keeps else 1), preprocessing)
        return _Labelled(self, labels, preprocessing)

    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        """Pixels `[rows, 3, H, W]` for `prepare`: resized, but neither cropped nor normalised."""
        if self._is_ready(preprocessing):
            return _checked_pixels(self._array[list(rows)])
        resized = self._resized(rows, preprocessing)
        if any(image.dtype != np.uint8 for image in resized):
            resized = [x / np.float32(255) if x.dtype == np.uint8 else x for x in resized]
        return torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2)

    def _is_ready(self, preprocessing: Preprocessing) -> bool:
        return self._array is not None and self._array.shape[2:] == preprocessing.uncropped_size

    def _can_keep(self, preprocessing: Preprocessing) -> bool:
        itemsize = 1 if self._array is None else min(self._array.itemsize, 4)
        return len(self) * 3 * itemsize * math.prod(preprocessing.uncropped_size) <= _MAX_KEPT_BYTES

    def _resized(self, rows: Sequence[int], preprocessing: Preprocessing) -> list[NDArray[Any]]:
        def resize(row: int) -> NDArray[Any]:
            if self._array is None:
                return preprocessing.uncropped(self._listed[row])
            return preprocessing.uncropped(_checked_pixels(self._array[[row]])[0].permute(1, 2, 0))

        kept = self._kept.get(preprocessing, {})
        if self._can_keep(preprocessing):
            self._kept = {preprocessing: kept}
        if missing := [row for row in dict.fromkeys(rows) if row not in kept]:
            device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
            with ThreadPoolExecutor(decoding_threads(device)) as pool:
                kept.update(zip(missing, pool.map(resize, missing), strict=True))
        return [kept[row] for row in rows]


def prepare(
    pixels: Tensor, preprocessing: Preprocessing, augmentation: Augmentation | None = None
) -> Tensor:
    """A network's input from `Images.read`: a random crop, or else the evaluation's central one."""
    if pixels.shape[2:] != preprocessing.uncropped_size:
        pixels = Images(pixels).read(range(len(pixels)), preprocessing).to(pixels.device)
    pixels = pixels.float() if pixels.is_floating_point() else pixels / 255
    size = preprocessing.input_size[1:]
    pixels = augmentation(pixels, size) if augmentation else preprocessing.crop(pixels)
    return preprocessing.as_inputs(pixels).contiguous(memory_format=torch.channels_last)


class _Labelled(Dataset[Any]):
    def __init__(self, images: Images, labels: Tensor, preprocessing: Preprocessing) -> None:
        self._images, self._labels, self._preprocessing = images, labels, preprocessing

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: list[int]) -> list[tuple[Tensor, Tensor]]:
        pixels = self._images.read(rows, self._preprocessing)
        return list(zip(pixels.cpu(), self._labels[rows], strict=True))


def _is_batch(images: Any) -> bool:
    """An array of names, such as `files[mask]`, is a list."""
    return isinstance(images, Tensor) or (
        isinstance(images, np.ndarray) and images.dtype.kind not in "OU"
    )


def _checked_pixels(rows: Any) -> Tensor:
    pixels = torch.as_tensor(rows).detach()
    if pixels.dtype == torch.uint8:
        return pixels
    low, high = (extreme.item() for extreme in pixels.aminmax())
    if not (pixels.is_floating_point() and 0 <= low <= high <= 1):
        raise ValueError(
            "images must be uint8, or floats in [0, 1] that are not normalised yet: "
            f"got {pixels.dtype} from {low:.3g} to {high:.3g}"
        )
    return pixels
