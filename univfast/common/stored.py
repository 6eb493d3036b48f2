"""Saved estimators and modules: one record, whose notes hold the settings as tagged JSON.

A setting becomes a plain JSON value, or `{tag: content}`. Its arrays are set aside by name.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from numpy.typing import NDArray
from torch import Tensor

from univfast.common.records import Record, as_array

FilePath = str | os.PathLike[str]


def read_saved(path: FilePath) -> Record:
    """The record in a file. It raises ValueError if there is none."""
    content = Path(path).read_bytes()
    try:
        return Record.from_bytes(content)
    except ValueError:
        if record := _read_first_estimator_format(path):
            return record
        raise


def saved_content(record: Record, kind: str, newest: int) -> Any:
    """The settings of the `kind` of thing that the record must hold."""
    if (version := record.notes.get(f"{kind}_version")) is None:
        raise ValueError("it holds something else")
    if version not in range(1, newest + 1):
        raise ValueError(f"it has format version {version}, and this univfast reads up to {newest}")
    return record.notes[kind]


@contextmanager
def loading(path: FilePath, what: str) -> Iterator[None]:
    """Names the file in whatever its content makes go wrong."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Constructors refuse their settings with any type at all.
        raise ValueError(f"cannot load {path} as {what} that univfast saved: {error}") from error


class Encoder:
    """Encodes numbers, text, arrays, tensors and containers. A subclass adds its own objects."""

    def __init__(self) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}

    def encode(self, value: Any, name: str = "") -> Any:
        """`name` is the value's place, for its arrays and for errors."""
        match value:
            case np.generic():
                return self.encode(value.item(), name)
            case torch.device():
                return str(value)
            case None | bool() | int() | float() | str():
                return value
            case list() | tuple():
                items = [self.encode(item, within(name, i)) for i, item in enumerate(value)]
                return {"list" if isinstance(value, list) else "tuple": items}
            case dict():
                pairs = [
                    {"tuple": [self.encode(key, name), self.encode(item, within(name, key))]}
                    for key, item in value.items()
                ]
                return {"dict": {"list": pairs}}
            case Tensor():
                return {"tensor": self._set_aside(as_array(value), name)}
            case np.ndarray() if value.dtype.kind in "biuf":
                return {"array": self._set_aside(value, name)}
            case np.ndarray() if value.dtype.kind in "UO":
                return {"labels": [value.dtype.kind, self.encode(value.tolist(), name)]}
        return self.encode_object(value, name)

    def encode_object(self, value: Any, name: str) -> Any:
        raise TypeError(
            f"cannot save {name or 'it'}, a {type(value).__name__}: a file holds only numbers, "
            "text, arrays and univfast's own classes"
        )

    def _set_aside(self, array: NDArray[Any], name: str) -> str:
        while name in self.arrays:  # The keys 1 and "1" give one name.
            name += "'"
        self.arrays[name] = array
        return name


class Decoder:
    """Undoes `Encoder`."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.arrays = arrays

    def decode(self, value: Any) -> Any:
        match value:
            case {"list": items}:
                return [*map(self.decode, items)]
            case {"tuple": items}:
                return tuple(map(self.decode, items))
            case {"dict": pairs}:
                return dict(self.decode(pairs))
            case {"tensor": name}:
                return self.decode_tensor(name)
            case {"array": name}:
                return self.arrays[name]
            case {"labels": ["U" | "O" as kind, items]}:
                return np.array(self.decode(items), dtype=kind)
            case dict() | list():
                return self.decode_object(value)
        return value

    def decode_tensor(self, name: str) -> Any:
        return torch.tensor(self.arrays[name])

    def decode_object(self, value: Any) -> Any:
        raise ValueError(f"unknown entry {value!r:.80}")


def within(name: str, part: object) -> str:
    return f"{name}.{part}" if name else str(part)


def _read_first_estimator_format(path: FilePath) -> Record | None:
    """Version 1 of an estimator was no record: its JSON stood in safetensors' own metadata."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})["univfast"])
            notes = {"estimator_version": header["format_version"], "estimator": header["content"]}
            names = file.keys()
            return Record({name: file.get_tensor(name) for name in names}, notes)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        return None
