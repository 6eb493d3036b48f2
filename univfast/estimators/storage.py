"""Fitted estimators as safetensors files: arrays as tensors, all else as JSON in the header."""

import json
import os
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.numpy
import torch
from sklearn.utils.validation import check_is_fitted

from univfast.common.files import write_atomically
from univfast.common.saved_classes import saved_class

FORMAT_VERSION = 1
_HEADER = "univfast"

FilePath = str | os.PathLike[str]
_CLASSES: dict[str, type] = {}  # all that a file may name


class Stored:
    """Gives an estimator `save` and `load`. Loading runs no code from the file."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("univfast."):
            _CLASSES[cls.__name__] = cls

    def save(self, path: FilePath) -> None:
        """Writes the settings and what was learned. The file is replaced whole or not at all."""
        check_is_fitted(self)
        arrays: dict[str, np.ndarray] = {}
        header = {"format_version": FORMAT_VERSION, "content": _encode(self, "", arrays)}
        data = safetensors.numpy.save(arrays, {_HEADER: json.dumps(header)})
        write_atomically({Path(path): data})

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Reads what `save` wrote for an estimator of this class."""
        estimator = load(path)
        if not isinstance(estimator, cls):
            raise ValueError(f"{path} holds a {type(estimator).__name__}, not a {cls.__name__}")
        return estimator


def load(path: FilePath) -> Any:
    """Reads whichever estimator was saved at `path`."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_HEADER])
            if (version := header["format_version"]) == FORMAT_VERSION:
                estimator = _decode(header["content"], file)
                check_is_fitted(estimator)
                return estimator
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not an estimator that univfast saved: {error!r}") from error
    raise ValueError(
        f"{path} has format version {version}; this univfast reads version {FORMAT_VERSION}"
    )


def _encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """A plain JSON value, or {kind: content}."""
    if isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, torch.device):
        value = str(value)
    elif isinstance(value, torch.Tensor):
        value = value.numpy(force=True)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf":
            arrays[name] = np.ascontiguousarray(value)
            return {"tensor": name}
        if value.dtype.kind in "UO":
            return {"labels": [value.dtype.kind, _encode(value.tolist(), name, arrays)]}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{name}.{i}", arrays) for i, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    if isinstance(value, dict):
        return {"dict": _encode(list(value.items()), name, arrays)}
    if type(value) in _CLASSES.values():
        prefix = f"{name}." if name else ""
        public = {key: item for key, item in vars(value).items() if not key.startswith("_")}
        state = {key: _encode(item, prefix + key, arrays) for key, item in public.items()}
        return {"estimator": [type(value).__name__, state]}
    raise TypeError(
        f"cannot save {name or 'the estimator'}, a {type(value).__name__}: a file holds only "
        "univfast's own estimators, numbers, text and arrays. Replace it with set_params first."
    )


def _decode(value: Any, file: Any) -> Any:
    match value:
        case {"tensor": name}:
            return file.get_tensor(name)
        case {"labels": ["U" | "O" as kind, items]}:
            return np.array(_decode(items, file), dtype=kind)
        case {"list": items}:
            return [_decode(item, file) for item in items]
        case {"tuple": items}:
            return tuple(_decode(item, file) for item in items)
        case {"dict": pairs}:
            return dict(_decode(pairs, file))
        case {"estimator": [name, state]}:
            state = {key: _decode(item, file) for key, item in state.items()}
            learned = {key: state.pop(key) for key in list(state) if key.endswith("_")}
            estimator = saved_class(name, Stored)(**state)
            vars(estimator).update(learned)
            return estimator
        case dict() | list():
            raise ValueError(f"unknown entry {value!r:.80}")
    return value
