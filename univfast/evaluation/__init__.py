"""Measure how well frozen representations transfer to a set of tasks."""

from univfast.evaluation.protocol import evaluate
from univfast.evaluation.results import Evaluation

__all__ = ["Evaluation", "evaluate"]
