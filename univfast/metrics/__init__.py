"""Scores on one task, and those that summarise how well a representation serves many."""

from univfast.metrics.aggregates import universality
from univfast.metrics.boxes import Detections, Objects, box_iou
from univfast.metrics.confidence import Interval, Intervals
from univfast.metrics.detection import ilsvrc_detection_map, voc_detection_map
from univfast.metrics.estimates import Estimate, mean_interval, paired_difference
from univfast.metrics.localization import corloc, localization_error, proposal_recall
from univfast.metrics.open_set import auroc, fpr_at_tpr, openness, oscr, vocabulary_accuracy
from univfast.metrics.ranking import average_precision, top_k_error
from univfast.metrics.retrieval import match_ranks, recall_at_k
from univfast.metrics.zero_shot import (
    SeenUnseen,
    SeenUnseenCurve,
    class_accuracy,
    seen_unseen,
    seen_unseen_curve,
)

__all__ = [
    "Detections",
    "Estimate",
    "Interval",
    "Intervals",
    "Objects",
    "SeenUnseen",
    "SeenUnseenCurve",
    "auroc",
    "average_precision",
    "box_iou",
    "class_accuracy",
    "corloc",
    "fpr_at_tpr",
    "ilsvrc_detection_map",
    "localization_error",
    "match_ranks",
    "mean_interval",
    "openness",
    "oscr",
    "paired_difference",
    "proposal_recall",
    "recall_at_k",
    "seen_unseen",
    "seen_unseen_curve",
    "top_k_error",
    "universality",
    "voc_detection_map",
    "vocabulary_accuracy",
]
