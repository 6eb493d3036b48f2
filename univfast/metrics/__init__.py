"""Scores on one task, and those that summarise how well a representation serves many."""

from univfast.metrics.aggregates import metrics_as_json, rank, universality
from univfast.metrics.bootstrap import Interval, Intervals, intervals, resample_scores
from univfast.metrics.classification import task_score
from univfast.metrics.tables import format_scores, read_scores

__all__ = [
    "Interval",
    "Intervals",
    "format_scores",
    "intervals",
    "metrics_as_json",
    "rank",
    "read_scores",
    "resample_scores",
    "task_score",
    "universality",
]
