"""Find the frozen image representation that transfers best, on fast CPU and CUDA kernels."""

import importlib
import os
import sys
from typing import Any

# Everything loads on first use, which keeps `univfast --help` free of torch.
_SUBPACKAGES = (
    "data",
    "estimators",
    "evaluation",
    "experts",
    "features",
    "fewshot",
    "metrics",
    "nn",
    "ops",
    "training",
    "universal",
)
_EXPORTS = {
    "AveragedLinearSVM": "estimators",
    "GaussianMixture": "estimators",
    "LatentSVM": "estimators",
    "LinearSVM": "estimators",
    "LinearSVMCV": "estimators",
    "MixtureEncoder": "estimators",
    "Rectifier": "estimators",
    "ShallowExpert": "experts",
    "WeightedFusion": "estimators",
    "evaluate": "evaluation",
    "load": "loading",
}

__all__ = [*_SUBPACKAGES, *_EXPORTS]


def _use_one_thread() -> None:
    """A forked child inherits a dead OpenMP pool, which one thread never touches."""
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


os.register_at_fork(after_in_child=_use_one_thread)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _EXPORTS:
        return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
