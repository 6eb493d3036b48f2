from . import (
    data,
    estimators,
    evaluation,
    experts,
    features,
    fewshot,
    metrics,
    nn,
    ops,
    training,
    universal,
)
from .estimators import (
    AveragedLinearSVM,
    GaussianMixture,
    KNeighborsClassifier,
    LatentSVM,
    LinearSVM,
    LinearSVMCV,
    MixtureEncoder,
    Rectifier,
    RidgeClassifierCV,
    WeightedFusion,
)
from .evaluation import evaluate
from .experts import ShallowExpert
from .loading import load

__version__: str
__all__ = [
    "AveragedLinearSVM",
    "GaussianMixture",
    "KNeighborsClassifier",
    "LatentSVM",
    "LinearSVM",
    "LinearSVMCV",
    "MixtureEncoder",
    "Rectifier",
    "RidgeClassifierCV",
    "ShallowExpert",
    "WeightedFusion",
    "data",
    "estimators",
    "evaluate",
    "evaluation",
    "experts",
    "features",
    "fewshot",
    "load",
    "metrics",
    "nn",
    "ops",
    "training",
    "universal",
]
