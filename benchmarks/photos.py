"""Real features for the estimators: ResNet-18 on crops of the photos inside scikit-image."""

import functools
from typing import NamedTuple

import numpy as np
import skimage
import timm
import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torchvision.transforms import v2

PHOTOS = ("astronaut", "camera", "chelsea", "coffee", "coins", "immunohistochemistry", "rocket")
TILES = 4  # per side; each tile of each photo is a class
SIDE = 48  # pixels of a crop
MAPS_KEPT = 6000


class Crops(NamedTuple):
    labels: Tensor  # [count]
    pooled: Tensor  # [count, 512], of unit length
    cells: Tensor  # [up to MAPS_KEPT, 36, 64]: the stride-8 map after PCA


def tiles() -> list[Tensor]:
    found = []
    for name in PHOTOS:
        pixels = np.atleast_3d(getattr(skimage.data, name)())
        photo = torch.tensor(pixels).permute(2, 0, 1).expand(3, -1, -1)
        found += [tile for band in photo.chunk(TILES, 1) for tile in band.chunk(TILES, 2)]
    return found


@functools.cache
@torch.no_grad()
def crops(count: int, classes: int) -> Crops:
    """Random crops of `classes` tiles. The classes take turns, so any prefix is balanced."""
    torch.manual_seed(0)
    pieces = tiles()
    chosen = torch.randperm(len(pieces))[:classes]
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
    crop = v2.Compose([v2.RandomResizedCrop(SIDE, (0.1, 0.6)), v2.RandomHorizontalFlip()])
    normalize = v2.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)

    labels = torch.arange(count) % classes
    pooled, maps = [], []
    for batch in labels.split(200):
        images = normalize(torch.stack([crop(pieces[tile]) for tile in chosen[batch]]) / 255)
        stages = model(images.contiguous(memory_format=torch.channels_last))
        pooled.append(F.normalize(stages[-1].mean((2, 3))))
        maps.append(stages[2].flatten(2).mT)
    cells = torch.cat(maps)[:MAPS_KEPT]
    cells -= cells.mean((0, 1))
    axes = torch.linalg.eigh(cells.flatten(0, 1).T.cov()).eigenvectors[:, -64:]
    return Crops(labels, torch.cat(pooled), cells @ axes)
