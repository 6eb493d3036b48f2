"""The frozen image and text encoders of the scripts that join the two."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from univfast.common.devices import PRECISIONS, choose_device, choose_precision
from univfast.data import ImageSource
from univfast.features import load_backbone

IMAGE_MODEL, TEXT_MODEL = "timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"


def image_features(images: Sequence[ImageSource], side: int) -> tuple[np.ndarray, np.ndarray]:
    """The pooled output, and the mean of the stride-16 map."""
    device = choose_device(None)
    backbone = load_backbone(IMAGE_MODEL)
    backbone = backbone.for_inference(PRECISIONS[choose_precision("auto", device)])
    backbone.preprocessing = replace(backbone.preprocessing, input_size=(3, side, side), crop_pct=1)
    pooled, middle = [], []
    with backbone.frozen_on(device):
        for batch in backbone.stream(images, 32, device):
            assert batch.map is not None
            pooled.append(batch.pooled.float().cpu())
            middle.append(batch.map.float().mean((2, 3)).cpu())
    return torch.cat(pooled).numpy(), torch.cat(middle).numpy()


def text_encoder() -> SentenceTransformer:
    return SentenceTransformer(TEXT_MODEL)
