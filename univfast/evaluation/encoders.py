"""Encoders turn a backbone's outputs into one unit-length vector per image."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from univfast import ops
from univfast.evaluation.vocabulary import Vocabulary
from univfast.features import Backbone, Outputs

ENCODERS = ("avg", "spm", "fisher", "super", "cbs")
PYRAMID_LEVELS = (1, 2)
# A plain softmax leaves almost nothing beside the top class to describe the image with.
CONCEPT_TEMPERATURE = 3.0

_MIXTURE_ENCODERS = ("fisher", "super")


def missing_part(backbone: Backbone, encoder: str) -> str | None:
    """Name what the encoder needs and the backbone lacks, if anything."""
    if encoder == "cbs" and not backbone.has_classifier:
        return "classifier"
    if encoder in ("spm", *_MIXTURE_ENCODERS) and backbone.map_layer is None:
        return "feature map"
    return None


class Encoders:
    """Several encoders applied together, so that they share whatever work they can."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self.needs_fitting = any(name in _MIXTURE_ENCODERS for name in names)
        self.vocabulary: Vocabulary | None = None

    def fit(self, sample: Sequence[Outputs], seed: int) -> None:
        """Learn from the outputs for some training images."""
        if self.needs_fitting:
            self.vocabulary = Vocabulary.fit([_present(batch.map) for batch in sample], seed)

    def __call__(self, outputs: Outputs) -> dict[str, Tensor]:
        """Return `[B, dimension]` features by encoder name."""
        codes = {"avg": outputs.pooled}
        if "spm" in self.names:
            codes["spm"] = _pyramid_maxima(_present(outputs.map))
        if self.vocabulary is not None:
            codes["fisher"], codes["super"] = self.vocabulary.encode(_present(outputs.map))
        if "cbs" in self.names:
            concepts = (_present(outputs.logits) / CONCEPT_TEMPERATURE).softmax(dim=1)
            codes["cbs"] = ops.content_sparsity(concepts)
        return {name: F.normalize(codes[name]) for name in self.names}


def _pyramid_maxima(maps: Tensor) -> Tensor:
    count, _, height, width = maps.shape
    boxes = maps.new_tensor([[image, 0, 0, width - 1, height - 1] for image in range(count)])
    return torch.cat([ops.region_pool(maps, boxes, n).flatten(1) for n in PYRAMID_LEVELS], dim=1)


def _present(part: Tensor | None) -> Tensor:
    assert part is not None, "pairs for which missing_part() names something are never encoded"
    return part
