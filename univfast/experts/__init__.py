"""Complete recognisers: shallow and deep experts, and object-centric pooling."""

import importlib
from typing import Any

# Each loads on first use, so that one recipe does not wait for the imports of another.
_EXPORTS = {
    "ImageEncoder": "image_encoder",
    "ObjectCentricClassifier": "object_centric",
    "ShallowExpert": "shallow",
    "deconvolve": "deconvnet",
    "deep_expert": "networks",
    "draw_detections": "object_centric",
    "limit_filters": "networks",
    "picture_unit": "deconvnet",
}

__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name in _EXPORTS:
        return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
