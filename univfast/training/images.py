"""Images to train on: read a batch at a time, then cropped and flipped on the device."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from univfast.common.checks import check_number
from univfast.data import ImageSource
from univfast.data.images.decoding import as_sources
from univfast.data.images.preprocessing import decoding_threads
from univfast.features import Preprocessing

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
    """Image files, or a tensor or array `[N, 3, H, W]` of bytes or of floats in [0, 1].

    Files that take under 256 MiB are decoded once. More are decoded again for each batch, and a
    memory-mapped array is read likewise.
    """

    def __init__(self, images: Any) -> None:
        self._files: list[ImageSource] = []
        self._array: Any = None
        self._kept: dict[Preprocessing, Tensor] = {}
        if isinstance(images, np.ndarray) and images.dtype.kind in "OU":  # such as `files[mask]`
            images = images.tolist()
        if isinstance(images, Tensor | np.ndarray):
            if images.ndim != 4 or images.shape[1] != 3:
                raise ValueError(f"images must have shape [N, 3, H, W], got {list(images.shape)}")
            self._array = images
        else:
            self._files = as_sources(images)

    def __len__(self) -> int:
        return len(self._files if self._array is None else self._array)

    def decodes_each_batch(self, preprocessing: Preprocessing) -> bool:
        """Whether they are files too many to keep. Only then do workers have anything to do."""
        return len(self._files) * 3 * math.prod(_uncropped(preprocessing)) > _MAX_KEPT_BYTES

    def with_labels(self, labels: Tensor, preprocessing: Preprocessing) -> Dataset[Any]:
        """Pairs for `train`. Give each batch of their pixels to `prepare`."""
        self.read([0], preprocessing)  # Bad pixels are then reported before training starts.
        return _Labelled(self, labels, preprocessing)

    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        """Pixels `[rows, 3, H, W]` for `prepare`, neither cropped nor normalised."""
        if self._array is not None:
            return _checked_pixels(torch.as_tensor(self._array[list(rows)]).detach())
        whole = replace(preprocessing, input_size=(3, *_uncropped(preprocessing)), crop_pct=1.0)
        if self.decodes_each_batch(preprocessing):
            return _decode([self._files[row] for row in rows], whole)
        if whole not in self._kept:
            self._kept = {whole: _decode(self._files, whole)}
        return self._kept[whole][list(rows)]


def prepare(
    pixels: Tensor, preprocessing: Preprocessing, augmentation: Augmentation | None = None
) -> Tensor:
    """A network's input from `Images.read`: a random crop, or else the evaluation's central one."""
    from torchvision.transforms.v2.functional import center_crop, resize

    images = pixels.float() if pixels.is_floating_point() else pixels / 255
    size, whole = preprocessing.input_size[1:], _uncropped(preprocessing)
    if images.shape[2:] != whole:
        zoom = max(wanted / side for wanted, side in zip(whole, images.shape[2:], strict=True))
        images = center_crop(resize(images, [round(zoom * s) for s in images.shape[2:]]), whole)
    images = augmentation(images, size) if augmentation else center_crop(images, size)
    mean, std = images.new_tensor([preprocessing.mean, preprocessing.std])[..., None, None]
    return ((images - mean) / std).contiguous(memory_format=torch.channels_last)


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


def _uncropped(preprocessing: Preprocessing) -> tuple[int, int]:
    height, width = (int(side / preprocessing.crop_pct) for side in preprocessing.input_size[1:])
    return height, width


def _decode(files: Sequence[ImageSource], preprocessing: Preprocessing) -> Tensor:
    _, height, width = preprocessing.input_size
    pixels = np.empty((len(files), height, width, 3), np.uint8)
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    with ThreadPoolExecutor(decoding_threads(device)) as pool:
        for row, image in enumerate(pool.map(preprocessing.decode, files)):
            pixels[row] = image
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def _checked_pixels(pixels: Tensor) -> Tensor:
    if pixels.dtype == torch.uint8:
        return pixels
    low, high = (extreme.item() for extreme in pixels.aminmax())
    if not (pixels.is_floating_point() and 0 <= low <= high <= 1):
        raise ValueError(
            "images must be uint8, or floats in [0, 1] that are not normalised yet: "
            f"got {pixels.dtype} from {low:.3g} to {high:.3g}"
        )
    return pixels
