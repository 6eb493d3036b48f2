"""An image as a feature map with candidate boxes, and the cells that those boxes cover."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from univfast.common.arrays import Array, as_floats, on_host
from univfast.common.checks import check_shape


class Scene(NamedTuple):
    """One image, as `LatentSVM` takes it.

    Attributes:
        map: [C, H, W], whose cells tile the whole image.
        boxes: [n, 4]: x1, y1, x2, y2 in pixels.
        size: The image's width and height.
    """

    map: Array
    boxes: Array
    size: tuple[float, float]


class Candidates(NamedTuple):
    """A scene's boxes that differ in their cells. The first is the whole image."""

    map: Tensor  # [1, C, H, W]
    cells: Tensor  # [R, 5], as the region ops take boxes
    areas: Tensor  # [R], as shares of the image
    boxes: Array  # [R, 4], in pixels


def as_candidates(scenes: Iterable[Scene], channels: int | None = None) -> Iterator[Candidates]:
    """`channels` is by default that of the first scene."""
    for index, scene in enumerate(scenes):
        found = _candidates(f"scenes[{index}]", Scene(*scene), channels)
        channels = found.map.shape[1]
        yield found


def _candidates(name: str, scene: Scene, channels: int | None) -> Candidates:
    features = as_floats(f"{name}.map", scene.map).detach().float()
    check_shape(f"{name}.map", features, channels or "C", "H", "W")
    if not (features.numel() and torch.stack(features.aminmax()).isfinite().all()):
        raise ValueError(f"{name}.map must be finite and not empty")
    size, boxes = np.asarray(scene.size, float), np.asarray(on_host(scene.boxes), float)
    if size.shape != (2,) or not (size.min() > 0 and size.max() < np.inf):
        raise ValueError(f"{name}.size must be a positive width and height, got {scene.size!r}")
    if boxes.size and boxes.shape[1:] != (4,):
        raise ValueError(f"{name}.boxes must have shape [n, 4], got {list(boxes.shape)}")
    corners = boxes.reshape(-1, 2, 2)
    if not (np.isfinite(corners).all() and (corners[:, 0] <= corners[:, 1]).all()):
        raise ValueError(f"{name}.boxes must be finite, with x1 <= x2 and y1 <= y2")

    shares = np.concatenate([[[(0, 0), (1, 1)]], (corners / size).clip(0, 1)])
    grid = np.array(features.shape[:0:-1])
    first = np.rint(shares[:, 0] * grid).clip(max=grid - 1)
    last = (np.rint(shares[:, 1] * grid) - 1).clip(min=first)
    cells = np.column_stack([np.zeros(len(first)), first, last])
    kept = np.sort(np.unique(cells, axis=0, return_index=True)[1])
    return Candidates(
        features[None],
        features.new_tensor(cells[kept]),
        features.new_tensor((shares[kept, 1] - shares[kept, 0]).prod(1)),
        (shares[kept] * size).reshape(-1, 4),
    )
