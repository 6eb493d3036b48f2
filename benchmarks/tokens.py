"""Real features to search: the cells of a network's map, for crops of photographs."""

import functools
import itertools
import random
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torchvision.transforms import v2

from benchmarks import photos
from univfast.data import read_image

FOLDER: Path | None = None  # of JPEGs, in place of the few photos inside scikit-image
PRETRAINED = True  # or else the networks have random weights, and need no download

# The number of channels: the network, its stage, and its other settings.
NETWORKS: dict[int, tuple[str, int, dict[str, Any]]] = {
    384: ("vit_small_patch14_dinov2.lvd142m", 11, {"img_size": 224}),
    512: ("resnet50.a1_in1k", 2, {}),
    1024: ("resnet50.a1_in1k", 3, {}),
}
COUNT = 52_000
_CELLS_OF_AN_IMAGE = 196


def _images() -> list[Tensor]:
    if FOLDER is None:
        return photos.tiles()
    files = sorted(FOLDER.rglob("*.jpg"))
    chosen = random.Random(0).sample(files, min(len(files), COUNT // _CELLS_OF_AN_IMAGE + 8))
    return [v2.functional.pil_to_tensor(read_image(file)) for file in chosen]


@functools.cache
@torch.no_grad()
def tokens(channels: int) -> Tensor:
    """[COUNT, channels], image after image, so that the last rows are of other crops."""
    name, stage, settings = NETWORKS[channels]
    settings = {"pretrained": PRETRAINED, "features_only": True, **settings}
    model = timm.create_model(name, out_indices=[stage], **settings).eval()
    normalize = v2.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    crop, images = v2.RandomResizedCrop(224, (0.3, 1)), itertools.cycle(_images())
    cells: list[Tensor] = []
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        while sum(map(len, cells)) < COUNT:
            batch = normalize(torch.stack([crop(next(images)) for _ in range(8)]) / 255)
            maps = model(batch.contiguous(memory_format=torch.channels_last))[0].flatten(2).mT
            cells.append(maps[:, torch.randperm(maps.shape[1])[:_CELLS_OF_AN_IMAGE]].flatten(0, 1))
    return torch.cat(cells)[:COUNT]
