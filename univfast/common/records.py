"""Arrays with notes: the one form in which anything is cached, saved or sent between processes.

A record is a safetensors file. Its array `header` is JSON: a version, the notes and a checksum.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import safetensors.numpy
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Record:
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        header = {"format_version": FORMAT_VERSION, "notes": self.notes, "sum": self.checksum()}
        arrays = {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        return safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Raises ValueError unless `content` is exactly what `to_bytes` gave."""
        try:
            arrays = safetensors.numpy.load(content)
            header = json.loads(arrays.pop("header").tobytes())
            version, checksum = header["format_version"], header["sum"]
            record = cls(arrays, header["notes"])
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ValueError("it is damaged, or univfast did not write it") from error
        if version != FORMAT_VERSION:
            raise ValueError(f"it has format version {version}, and not {FORMAT_VERSION}")
        if checksum != record.checksum():
            raise ValueError("it is damaged")
        return record

    def checksum(self) -> str:
        return digest(self.arrays, self.notes)

    def tensors(self, group: str) -> dict[str, Tensor]:
        """Undo `as_arrays`."""
        return {
            name.removeprefix(f"{group}."): torch.tensor(array)
            for name, array in self.arrays.items()
            if name.startswith(f"{group}.")
        }


def as_arrays(group: str, state: torch.nn.Module | Mapping[str, Tensor]) -> dict[str, NDArray[Any]]:
    """A module's state, or any named tensors, each named `<group>.<tensor>`."""
    tensors = state.state_dict() if isinstance(state, torch.nn.Module) else state
    return {f"{group}.{name}": as_array(tensor) for name, tensor in tensors.items()}


def as_array(tensor: Tensor) -> NDArray[Any]:
    """NumPy has no bfloat16, and float32 holds it exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def digest(*values: object) -> str:
    """128 bits that tell apart any nesting of JSON values, bytes, arrays and tensors."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=_summary).encode())


def row_digests(matrices: Mapping[str, NDArray[Any]]) -> list[str]:
    """A digest of each row of all the matrices, at a few times the speed of `digest`."""
    names = sorted(matrices)
    layout = digest([(name, matrices[name].dtype.str, matrices[name].shape[1:]) for name in names])
    start = layout.encode()
    return [
        xxhash.xxh3_128_hexdigest(b"".join([start, *map(np.ndarray.tobytes, rows)]))
        for rows in zip(*(matrices[name] for name in names), strict=True)
    ]


def _summary(value: object) -> object:
    if isinstance(value, Tensor):
        content = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return str(value.dtype), value.shape, xxhash.xxh3_128_hexdigest(content.data)
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())
    if isinstance(value, bytes):
        return xxhash.xxh3_128_hexdigest(value)
    raise TypeError(f"cannot digest a {type(value).__name__}")
