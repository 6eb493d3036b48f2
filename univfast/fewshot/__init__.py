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
    Fused,
    GeneratorTuner,
    GridFusion,
    IDeMeNet,
    MetaIRNet,
    SelfJig,
    VideoSegments,
)
from univfast.metrics import mean_interval, paired_difference

__all__ = [
    "Augmenter",
    "DualTriNet",
    "Episodes",
    "Fused",
    "GeneratorTuner",
    "GridFusion",
    "IDeMeNet",
    "MetaIRNet",
    "SelfJig",
    "VideoSegments",
    "check_disjoint",
    "classify",
    "classify_episodes",
    "draw_episodes",
    "mean_interval",
    "paired_difference",
    "prototype_logits",
]
