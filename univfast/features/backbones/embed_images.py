"""A network's pooled features for a list of images."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from univfast.common.devices import choose_device
from univfast.data.images.decoding import AnyImage
from univfast.data.images.lists import in_nominal_range, list_images
from univfast.features.backbones.backbone import Backbone
from univfast.features.backbones.embedder import Embedder, ImageModel

_BATCH = 32


def embed_images(
    model: ImageModel,
    images: Iterable[AnyImage],
    regions: bool = False,
    device: str | torch.device | None = None,
) -> Tensor:
    """Return `[images, dim]` on the CPU, or with `regions` `[images, 6, dim]`, the whole first.

    `model` is as for `Embedder.of`. It runs in float32 on `device`, by default CUDA if available.
    Regions are cut from all of the image, and not from the model's centre crop.
    """
    backbone = (model if isinstance(model, Embedder) else Embedder.of(model)).backbone
    return pooled_features(backbone.with_edges() if regions else backbone, images, regions, device)


def pooled_features(
    backbone: Backbone,
    images: Iterable[AnyImage],
    regions: bool,
    device: str | torch.device | None = None,
) -> Tensor:
    """`embed_images`, with the images framed just as `backbone` says."""
    files, where = in_nominal_range(list_images(images)), choose_device(device)
    backbone = backbone.for_inference(torch.float32)
    with backbone.frozen_on(where):
        batches: Any = backbone.stream(files, _BATCH, where, regions)
        return torch.cat([(b.region_pooled if regions else b.pooled).cpu() for b in batches])
