"""Scores on one task, and those that summarise how well a representation serves many."""

from univfast.metrics.aggregates import metrics_as_json, rank, universality
from univfast.metrics.bootstrap import Interval, Intervals, intervals, resample_scores
from univfast.metrics.boxes import Detections, Objects, box_iou
from univfast.metrics.classification import task_score
from univfast.metrics.detection import ilsvrc_detection_map, voc_detection_map
from univfast.metrics.localization import corloc, localization_error, proposal_recall
from univfast.metrics.ranking import average_precision, top_k_error
from univfast.metrics.tables import format_scores, read_scores

__all__ = [
    "Detections",
    "Interval",
    "Intervals",
    "Objects",
    "average_precision",
    "box_iou",
    "corloc",
    "format_scores",
    "ilsvrc_detection_map",
    "intervals",
    "localization_error",
    "metrics_as_json",
    "proposal_recall",
    "rank",
    "read_scores",
    "resample_scores",
    "task_score",
    "top_k_error",
    "universality",
    "voc_detection_map",
]
