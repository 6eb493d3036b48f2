"""Few-shot, zero-shot and open-set recognition."""

from univfast.evaluation import (
    Episodes,
    check_disjoint,
    classify,
    classify_episodes,
    draw_episodes,
    prototype_logits,
)
from univfast.fewshot.augmentation import (
    Augmenter,
    DualTriNet,
    FlipsAndCrops,
    Fused,
    GeneratorTuner,
    GridFusion,
    IDeMeNet,
    MetaIRNet,
    SelfJig,
    VideoSegments,
)
from univfast.fewshot.embedding import DAP, LatentAttributes, SemanticEmbedding, SSVoc, WMMVoc
from univfast.metrics import mean_interval, paired_difference

__all__ = [
    "DAP",
    "Augmenter",
    "DualTriNet",
    "Episodes",
    "FlipsAndCrops",
    "Fused",
    "GeneratorTuner",
    "GridFusion",
    "IDeMeNet",
    "LatentAttributes",
    "MetaIRNet",
    "SSVoc",
    "SelfJig",
    "SemanticEmbedding",
    "VideoSegments",
    "WMMVoc",
    "check_disjoint",
    "classify",
    "classify_episodes",
    "draw_episodes",
    "mean_interval",
    "paired_difference",
    "prototype_logits",
]
