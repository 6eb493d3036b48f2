"""Few-shot, zero-shot and open-set recognition."""

from univfast.evaluation import (
    Episodes,
    check_disjoint,
    classify,
    classify_episodes,
    draw_episodes,
    prototype_logits,
)
from univfast.metrics import mean_interval, paired_difference

__all__ = [
    "Episodes",
    "check_disjoint",
    "classify",
    "classify_episodes",
    "draw_episodes",
    "mean_interval",
    "paired_difference",
    "prototype_logits",
]
