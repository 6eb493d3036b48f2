"""region_pool and region_scores, on the 38 x 50 map of a 600 x 800 image."""

from collections.abc import Callable, Iterator

import torch
import torchvision
from torch import Tensor

from benchmarks.boxes import random_boxes
from benchmarks.harness import Call, Case, on_all_threads
from univfast import ops

SCALE = 1 / 16
BOXES_PER_IMAGE = 1500
CLASSES = 20
# (images, channels, bins along a side)
SHAPES = {
    "cpu": [(1, 256, 7), (1, 512, 7), (1, 512, 3), (1, 1024, 1)],
    "cuda": [(16, 256, 7), (16, 512, 7), (16, 512, 3), (16, 1024, 1)],
}
SINGLE_IMAGES = {"cpu": [], "cuda": [(1, 256, 7), (1, 256, 1)]}


def _inputs(device: torch.device) -> Iterator[tuple[str, Tensor, Tensor, int, bool]]:
    for shape in SHAPES[device.type] + SINGLE_IMAGES[device.type]:
        images, channels, side = shape
        features = torch.randn(images, channels, 38, 50, device=device).relu()
        boxes = random_boxes(images * BOXES_PER_IMAGE, 800, 600, images).to(device)
        name = f"{images} x {BOXES_PER_IMAGE:,} boxes, {channels} channels, {side}x{side}"
        yield name, features, boxes, side, shape in SHAPES[device.type]


def over_boxes(function: Callable[[Tensor], object], boxes: Tensor) -> dict[str, Call]:
    parts = boxes.chunk(torch.get_num_threads() if boxes.is_cpu else 1)
    return {"torchvision": on_all_threads(function, parts)}


def region_pool(device: torch.device) -> Iterator[Case]:
    for shape, features, boxes, side, in_mean in _inputs(device):
        yield Case(
            shape,
            lambda: ops.region_pool(features, boxes, side, SCALE),
            over_boxes(lambda some: torchvision.ops.roi_pool(features, some, side, SCALE), boxes),
            features.nbytes + len(boxes) * features.shape[1] * side**2 * features.itemsize,
            in_mean=in_mean,
        )


def region_scores(device: torch.device) -> Iterator[Case]:
    """The peer leaves out the background, which torchvision cannot pool."""
    for shape, features, boxes, side, in_mean in _inputs(device):
        weight = torch.randn(CLASSES, features.shape[1] * (side**2 + 1), device=device)
        inside = weight[:, : -features.shape[1]].T

        def pool_then_multiply(some: Tensor) -> Tensor:
            return torchvision.ops.roi_pool(features, some, side, SCALE).flatten(1) @ inside

        yield Case(
            shape,
            lambda: ops.region_scores(features, boxes, weight, side, SCALE),
            over_boxes(pool_then_multiply, boxes),
            features.nbytes + weight.nbytes,
            2 * len(boxes) * weight.numel(),
            in_mean,
        )
