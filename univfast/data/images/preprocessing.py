"""Turn files, PIL images and arrays into the batches that a backbone was trained on."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from univfast.common.threads import map_ahead
from univfast.data.images.decoding import AnyImage, read_image, read_pixels

_BATCHES_AHEAD = 2
_MAX_DECODERS = 16


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop and normalise, in the terms of timm's data config. The default is ImageNet's.

    The image is resized to `input_size / crop_pct`, then cropped to `input_size` at its centre.
    `crop_mode` says what is resized to that: the short side ("center"), both ("squash") or the
    long side ("border"). "center_floor" is "center" as in transformers, which rounds the crop's
    corner down. `mean` and `std` apply to pixels in [0, 1].
    """

    input_size: tuple[int, int, int] = (3, 224, 224)
    crop_pct: float = 0.875
    crop_mode: str = "center"
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def batches(
        self, images: Sequence[AnyImage], batch_size: int, device: torch.device
    ) -> Iterator[Tensor]:
        """Yield channels-last `[B, 3, H, W]` batches in order, while threads decode the next."""
        with ThreadPoolExecutor(decoding_threads(device)) as pool:
            decoded = map_ahead(pool, self.decode, images, _BATCHES_AHEAD * batch_size)
            while pixels := list(islice(decoded, batch_size)):
                yield self.normalize(pixels, device)

    def decode(self, image: AnyImage) -> NDArray[np.uint8]:
        """Return the resized and cropped pixels, `[H, W, 3]`."""
        return self._framed(np.asarray(self._resize(read_image(image))), self.input_size[1:])

    def normalize(self, pixels: Sequence[NDArray[np.uint8]], device: torch.device) -> Tensor:
        """Make a batch of what `decode` returned. It crosses to the device as bytes."""
        return self.as_inputs(torch.from_numpy(np.stack(pixels)).to(device).permute(0, 3, 1, 2))

    def with_edges(self) -> Self:
        """The same with nothing cropped off: the image is squashed, unless it is padded anyway."""
        mode = "border" if self.crop_mode == "border" else "squash"
        return replace(self, crop_pct=1.0, crop_mode=mode)

    @property
    def uncropped_size(self) -> tuple[int, int]:
        """Never the input's own size if images must shrink, lest one pass as resized already."""
        height, width = (
            int(side / self.crop_pct) if self.crop_pct <= 1 else side + 2
            for side in self.input_size[1:]
        )
        return height, width

    def uncropped(self, image: AnyImage) -> NDArray[Any]:
        """What `decode` gives, with the margin that random crops need, for `crop` to take off.

        They are bytes, unless the image is an array of floats that are finer than bytes.
        """
        pixels = read_pixels(image)
        if pixels.dtype == np.uint8:
            resized = np.asarray(self._resize(Image.fromarray(pixels)))
        else:
            bands = [self._resize(Image.fromarray(pixels[..., band])) for band in range(3)]
            resized = np.dstack([np.asarray(band) for band in bands]).clip(0, 1)
        return self._framed(resized, self.uncropped_size)

    def crop(self, pixels: Tensor) -> Tensor:
        """The centre of `[..., H, W]`."""
        height, width = self.input_size[1:]
        top, left = _margin(pixels.shape[-2], height), _margin(pixels.shape[-1], width)
        return pixels[..., top : top + height, left : left + width]

    def as_inputs(self, pixels: Tensor) -> Tensor:
        """Normalise `[..., 3, H, W]` of bytes or of floats in [0, 1]."""
        mean, std = self._statistics(pixels)
        if pixels.is_floating_point():
            return (pixels - mean) / std
        if pixels.stride(-3) == 1:  # Whole rows of statistics let channels-last be vectorised.
            mean, std = (s.view(3).repeat(pixels.shape[-1], 1).T[:, None] for s in (mean, std))
        return pixels.float().div_(255).sub_(mean).div_(std)

    def as_pixels(self, inputs: Tensor) -> Tensor:
        """Undo `as_inputs`, to floats."""
        mean, std = self._statistics(inputs)
        return inputs * std + mean

    def _statistics(self, like: Tensor) -> Tensor:
        return torch.tensor([self.mean, self.std], device=like.device)[..., None, None]

    @cached_property
    def _resize(self) -> Callable[[Image.Image], Image.Image]:
        from timm.data import create_transform

        resize, *_ = create_transform(**asdict(self), normalize=False).transforms
        return resize

    def _framed(self, resized: NDArray[Any], size: Sequence[int]) -> NDArray[Any]:
        """The window whose centre is timm's crop. Cropping twice at the centre may be one off."""
        window, padding = [], []
        for length, outer, inner in zip(resized.shape, size, self.input_size[1:], strict=False):
            corner = _margin(length, inner)
            if self.crop_mode == "center_floor":
                corner = (length - inner) // 2
            start = corner - _margin(outer, inner)
            window.append(slice(max(0, start), start + outer))
            padding.append(max(0, -start))
        kept = resized[tuple(window)]
        if kept.shape[:2] == tuple(size):
            return kept.copy()
        border = np.rint(255 * np.array(self.mean)) if self.crop_mode == "border" else np.zeros(3)
        framed = np.full((*size, 3), border if kept.dtype == np.uint8 else border / 255, kept.dtype)
        top, left = padding
        framed[top : top + kept.shape[0], left : left + kept.shape[1]] = kept
        return framed


def decoding_threads(device: torch.device) -> int:
    """Beside a GPU all cores are free to decode, although torchrun leaves torch only one."""
    if device.type == "cpu":
        return torch.get_num_threads()
    return min(os.cpu_count() or 1, _MAX_DECODERS)


def _margin(length: int, kept: int) -> int:
    """Where a central crop starts, as torchvision rounds it. It is negative if that must pad."""
    return round((length - kept) / 2) if length >= kept else -((kept - length) // 2)
