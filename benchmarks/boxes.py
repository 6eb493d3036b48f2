"""Random boxes for the benchmarks."""

import torch
from torch import Tensor


def random_boxes(count: int, width: int, height: int, images: int = 1) -> Tensor:
    """Rows of `(image, x1, y1, x2, y2)`, with uniform corners. The images get equal shares."""
    corners = torch.rand(count, 2, 2).sort(1).values * torch.tensor([width, height])
    owners = torch.arange(count) * images // count
    return torch.cat([owners[:, None], corners.flatten(1)], 1)
