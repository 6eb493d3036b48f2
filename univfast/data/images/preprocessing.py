"""Turn image files into the batches that a backbone was trained on."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from univfast.common.threads import map_ahead
from univfast.data.images.decoding import ImageSource, read_image

_BATCHES_AHEAD = 2
_MAX_DECODERS = 16


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop and normalise, in the terms of timm's data config. The default is ImageNet's.

    The image is resized to `input_size / crop_pct`, then cropped to `input_size` at its centre.
    `crop_mode` says what is resized to that: the short side ("center"), both ("squash") or the
    long side ("border"). `mean` and `std` apply to pixels in [0, 1].
    """

    input_size: tuple[int, int, int] = (3, 224, 224)
    crop_pct: float = 0.875
    crop_mode: str = "center"
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def batches(
        self, images: Sequence[ImageSource], batch_size: int, device: torch.device
    ) -> Iterator[Tensor]:
        """Yield channels-last `[B, 3, H, W]` batches in order, while threads decode the next."""
        with ThreadPoolExecutor(decoding_threads(device)) as pool:
            decoded = map_ahead(pool, self.decode, images, _BATCHES_AHEAD * batch_size)
            while pixels := list(islice(decoded, batch_size)):
                yield self.normalize(pixels, device)

    def decode(self, image: ImageSource) -> NDArray[np.uint8]:
        """Return the resized and cropped pixels, `[H, W, 3]`."""
        return np.asarray(self._resize_and_crop(read_image(image)).permute(1, 2, 0))

    def normalize(self, pixels: Sequence[NDArray[np.uint8]], device: torch.device) -> Tensor:
        """Make a batch of what `decode` returned. It crosses to the device as bytes."""
        mean, std = 255 * torch.tensor([self.mean, self.std], device=device)
        batch = torch.from_numpy(np.stack(pixels)).to(device)
        return batch.float().sub_(mean).div_(std).permute(0, 3, 1, 2)

    @cached_property
    def _resize_and_crop(self) -> Callable[[Image.Image], Tensor]:
        from timm.data import create_transform

        return create_transform(**asdict(self), normalize=False)


def decoding_threads(device: torch.device) -> int:
    """Beside a GPU all cores are free to decode, although torchrun leaves torch only one."""
    if device.type == "cpu":
        return torch.get_num_threads()
    return min(os.cpu_count() or 1, _MAX_DECODERS)
