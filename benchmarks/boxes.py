"""Random boxes for the benchmarks."""

import torch
from torch import Tensor


def random_boxes(count: int, width: int, height: int, images: int = 1) -> Tensor:
    """Rows of `(image, x1, y1, x2, y2)`, with uniform corners. The images get equal shares."""
    corners = torch.rand(count, 2, 2).sort(1).values * torch.tensor([width, height])
    owners = torch.arange(count) * images // count
    return torch.cat([owners[:, None], corners.flatten(1)], 1)


def proposals(count: int, width: int, height: int) -> Tensor:
    """Rows of `(x1, y1, x2, y2)` like a detector's: 24 to 640 pixels across, up to 1:3 in shape."""
    sides = 24 * (640 / 24) ** torch.rand(count, 1)
    stretch = 3 ** ((torch.rand(count, 1) - 0.5) * torch.tensor([1, -1]))
    image = torch.tensor([width, height])
    sizes = torch.minimum(sides * stretch, image)
    corners = torch.rand(count, 2) * (image - sizes)
    return torch.cat([corners, corners + sizes], 1)
