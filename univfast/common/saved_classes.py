"""The classes that a saved file may name. It can build no others."""

import importlib
from typing import TypeVar

T = TypeVar("T")

# A name stays for as long as files that hold it should open; where the class lives may change.
HOMES = {
    "AveragedLinearSVM": "univfast.estimators",
    "GaussianMixture": "univfast.estimators",
    "KNeighborsClassifier": "univfast.estimators",
    "LatentSVM": "univfast.estimators",
    "LinearSVM": "univfast.estimators",
    "LinearSVMCV": "univfast.estimators",
    "MixtureEncoder": "univfast.estimators",
    "Rectifier": "univfast.estimators",
    "RidgeClassifierCV": "univfast.estimators",
    "WeightedFusion": "univfast.estimators",
    "ImageEncoder": "univfast.experts",
    "ObjectCentricClassifier": "univfast.experts",
    "ShallowExpert": "univfast.experts",
    "Embedder": "univfast.features",
    "DAP": "univfast.fewshot",
    "DualTriNet": "univfast.fewshot",
    "FlipsAndCrops": "univfast.fewshot",
    "GeneratorTuner": "univfast.fewshot",
    "IDeMeNet": "univfast.fewshot",
    "LatentAttributes": "univfast.fewshot",
    "MetaIRNet": "univfast.fewshot",
    "SelfJig": "univfast.fewshot",
    "SSVoc": "univfast.fewshot",
    "VideoSegments": "univfast.fewshot",
    "WMMVoc": "univfast.fewshot",
    "Amecon": "univfast.universal",
    "ConceptBank": "univfast.universal",
    "ConceptLevels": "univfast.universal.concept_levels",
    "MulDiPNet": "univfast.universal",
    "SemanticCode": "univfast.universal",
    "SemanticFeatures": "univfast.universal",
    "SourceNetwork": "univfast.universal",
    "TwoBranch": "univfast.universal",
}


def saved_name(kind: type) -> str | None:
    """What files call the class, such as `estimators.LinearSVM`. None if it is not in the table."""
    name = kind.__name__
    if name in HOMES and _import(name) is kind:
        return f"{HOMES[name].split('.')[1]}.{name}"
    return None


def saved_class(name: str, base: type[T]) -> type[T]:
    """The class that a file names, with or without its package. It must derive from `base`."""
    bare = name.rpartition(".")[2]
    if bare not in HOMES:
        raise ValueError(f"it names the class {name!r}, which this univfast does not have")
    if not issubclass(kind := _import(bare), base):
        raise ValueError(f"it names the class {name!r} where that cannot stand")
    return kind


def _import(name: str) -> type:
    return getattr(importlib.import_module(HOMES[name]), name)
