"""Scores that summarise how well a representation serves many tasks."""

from univfast.metrics.aggregates import metrics_as_json, rank, universality
from univfast.metrics.tables import format_scores, read_scores

__all__ = ["format_scores", "metrics_as_json", "rank", "read_scores", "universality"]
