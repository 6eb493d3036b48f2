"""The frozen image and text encoders that the scripts share, and a vocabulary from the latter."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from univfast.common.devices import PRECISIONS, choose_device, choose_precision
from univfast.data import ImageSource, WordVectors
from univfast.data.semantics.wordnet import load_wordnet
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
            middle.append(batch.map.float().cpu().mean((2, 3)))
    return torch.cat(pooled).numpy(), torch.cat(middle).numpy()


def text_encoder() -> Any:
    from sentence_transformers import SentenceTransformer  # Not every script needs it.

    return SentenceTransformer(TEXT_MODEL)


def vocabulary(classes: tuple[str, ...], count: int) -> WordVectors:
    """The class names, and the commonest of the text encoder's words that are WordNet nouns."""
    encoder, nouns = text_encoder(), set(load_wordnet().all_lemma_names("n"))
    ids = encoder.tokenizer.get_vocab()
    common = [w for w in sorted(ids, key=ids.get) if w in nouns and re.fullmatch("[a-z]{3,}", w)]
    words = list(dict.fromkeys([*classes, *common]))[:count]
    return WordVectors(words, encoder.encode([w.replace("_", " ") for w in words], batch_size=256))
