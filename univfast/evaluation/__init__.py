"""Measure how well frozen representations transfer to a set of tasks.

`pipeline.evaluate` goes through `plan`, `extract`, `probe`, `compare`, `diagnose` and `report`.
It returns `results`, from which a `predictor` is built. Each step imports only earlier ones.

A rerun that finds everything in the cache never imports timm, torchvision or scikit-learn, which
would take longer than all the rest. So they are imported where they are used.
"""

from univfast.common.labels import check_disjoint
from univfast.evaluation.classifiers.few_shot import classify, classify_episodes, prototype_logits
from univfast.evaluation.episodes import Episodes, draw_episodes
from univfast.evaluation.pipeline import evaluate
from univfast.evaluation.predictor import Prediction, Predictor
from univfast.evaluation.results import Evaluation, load_predictor

__all__ = [
    "Episodes",
    "Evaluation",
    "Prediction",
    "Predictor",
    "check_disjoint",
    "classify",
    "classify_episodes",
    "draw_episodes",
    "evaluate",
    "load_predictor",
    "prototype_logits",
]
