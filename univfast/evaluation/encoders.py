"""Encoders turn a backbone's outputs into one unit-length vector per image.

`fused` gives several, side by side, which `fusion` then weighs for a task.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast import ops
from univfast.features import Outputs
from univfast.features.encodings.concepts import REGIONS, sparse_concepts
from univfast.features.encodings.vocabulary import Vocabulary
from univfast.nn import SpatialPyramidPool

ENCODERS = ("avg", "fused", "spm", "fisher", "super", "cbs", "cle")
FUSED = "fused"
MIXTURE_ENCODERS = ("fisher", "super")
REGION_ENCODER = "cle"
PYRAMID_LEVELS = (1, 2)
# A plain softmax leaves almost nothing beside the top class to describe the image with.
CONCEPT_TEMPERATURE = 3.0


def passes(encoder: str) -> int:
    """How often the network runs for one image."""
    return REGIONS if encoder == REGION_ENCODER else 1


def missing_part(card: Mapping[str, Any], encoder: str) -> str | None:
    """Name what the encoder needs and the network on the card lacks, if anything."""
    if encoder in ("cbs", "cle") and not card.get("has_classifier"):
        return "classifier"
    if encoder in ("spm", *MIXTURE_ENCODERS) and not card.get("map_layer"):
        return "feature map"
    return None


def fit_vocabulary(sample: Sequence[Outputs], seed: int, components: int) -> Vocabulary:
    """Learn what `MIXTURE_ENCODERS` need from the outputs for some training images."""
    return Vocabulary.fit([_present(batch.map) for batch in sample], seed, components)


def encode(
    outputs: Outputs, names: Sequence[str], vocabulary: Vocabulary | None = None
) -> dict[str, Tensor]:
    """Return `[B, dimension]` features by encoder name. The encoders share what work they can."""
    codes = {"avg": outputs.pooled}
    if "spm" in names:
        codes["spm"] = SpatialPyramidPool(PYRAMID_LEVELS)(_present(outputs.map))
    if vocabulary is not None:
        codes["fisher"], codes["super"] = vocabulary.encode(_present(outputs.map))
    if "cbs" in names:
        codes["cbs"] = _classifier_concepts(_present(outputs.logits))
    if "cle" in names:
        codes["cle"] = _classifier_concepts(_present(outputs.region_logits))
    return {
        name: _present(outputs.experts).half() if name == FUSED else F.normalize(codes[name])
        for name in names
    }


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """Join unit rows into a unit row, in which every part has the same weight."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=1) / math.sqrt(len(parts))


def _classifier_concepts(logits: Tensor) -> Tensor:
    return sparse_concepts((logits / CONCEPT_TEMPERATURE).softmax(dim=-1), ops.content_sparsity)


def _present(part: Tensor | None) -> Tensor:
    assert part is not None, "pairs for which missing_part() names something are never encoded"
    return part
