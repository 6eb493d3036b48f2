"""scikit-learn estimators on the native kernels."""

from univfast.estimators._scenes import Scene
from univfast.estimators.fusion import WeightedFusion
from univfast.estimators.latent_svm import LatentSVM
from univfast.estimators.mixture import GaussianMixture
from univfast.estimators.mixture_encoder import MixtureEncoder
from univfast.estimators.neighbors import KNeighborsClassifier
from univfast.estimators.rectifier import Explanation, Rectifier
from univfast.estimators.ridge import RidgeClassifierCV
from univfast.estimators.storage import load
from univfast.estimators.svm import AveragedLinearSVM, LinearSVM, LinearSVMCV

__all__ = [
    "AveragedLinearSVM",
    "Explanation",
    "GaussianMixture",
    "KNeighborsClassifier",
    "LatentSVM",
    "LinearSVM",
    "LinearSVMCV",
    "MixtureEncoder",
    "Rectifier",
    "RidgeClassifierCV",
    "Scene",
    "WeightedFusion",
    "load",
]
