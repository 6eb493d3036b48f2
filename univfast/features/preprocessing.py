"""Turn image files into the batches that a backbone was trained on."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, create_transform
from torch import Tensor

from univfast.data import read_image

_BATCHES_AHEAD = 2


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
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD

    def batches(
        self, images: Sequence[Path], batch_size: int, device: torch.device
    ) -> Iterator[Tensor]:
        """Yield channels-last `[B, 3, H, W]` batches in order, while threads decode the next."""
        resize_and_crop = create_transform(**asdict(self), normalize=False)
        mean, std = 255 * torch.tensor([self.mean, self.std], device=device)

        def decode(path: Path) -> NDArray[np.uint8]:
            return np.asarray(resize_and_crop(read_image(path)).permute(1, 2, 0))

        def normalize(decoded: Iterator[NDArray[np.uint8]]) -> Tensor:
            # Bytes cross to the device, a quarter of the traffic of floats.
            pixels = torch.from_numpy(np.stack(list(decoded))).to(device)
            return pixels.float().sub_(mean).div_(std).permute(0, 3, 1, 2)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            pending: deque[Iterator[NDArray[np.uint8]]] = deque()
            for start in range(0, len(images), batch_size):
                pending.append(pool.map(decode, images[start : start + batch_size]))
                if len(pending) > _BATCHES_AHEAD:
                    yield normalize(pending.popleft())
            yield from map(normalize, pending)
