"""Read the tensors of a file that a trainer saved, and run none of its code.

Trainers pickle their settings and scores beside the weights, as objects of any class. torch's
`weights_only` reader refuses those, so it is handed an inert stand-in for each class.
"""

import pickle
import pickletools
import re
import zipfile
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

# What DataParallel, torch.compile, FSDP and activation checkpointing add to names.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_MAPPING_CLASS = re.compile(r"dict|config|cfgnode|munch|bunch|box$", re.IGNORECASE)
_PICKLES_IN_OLD_FORMAT = 4  # A magic number, a version, the system's sizes, then the content.
_REMEDY = "loading reads weights only and never runs code: save the network's state_dict()"


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, Tensor]  # By their dotted path through the file's dicts, without wrappers.
    architecture: str | None  # As timm's and PyTorch's ImageNet scripts record it.


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a file of `torch.save` or of safetensors."""
    pickled = path.suffix != ".safetensors"
    classes = _pickled_classes(path) if pickled else []
    content = _unpickle(path, classes) if pickled else load_file(path)
    tensors: dict[str, Tensor] = {}
    for name, tensor in _walk(content):
        tensors[name if unwrapped(name) in tensors else unwrapped(name)] = tensor
    has_weights = any(name.endswith("weight") for name in tensors)
    if not has_weights and any(name.startswith("torch.nn.modules.") for name in classes):
        raise ValueError(f"the file holds a whole pickled module, but {_REMEDY}")
    if not tensors:
        raise ValueError(f"the file holds no dict of tensors; {_REMEDY}")
    architecture = content.get("arch") if isinstance(content, dict) else None
    return Checkpoint(tensors, architecture if isinstance(architecture, str) else None)


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


class _Ignored(list[object]):
    """Stands in for a class or function, and takes whatever a pickle gives it."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


class _PlainMapping:
    """Stands in for a subclass of dict, since torch's reader fills only the plain ones."""

    def __new__(cls, *_arguments: object) -> Any:
        return OrderedDict()


def _unpickle(path: Path, classes: list[str]) -> object:
    stand_ins: list[Any] = [
        (_PlainMapping if _MAPPING_CLASS.search(name.rpartition(".")[2]) else _Ignored, name)
        for name in classes
    ]
    try:
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # torch's own advice, to turn `weights_only` off, is no use here.
        cause = error.__context__ or error
        raise ValueError(f"the file holds more than data ({cause}), but {_REMEDY}") from error


def _pickled_classes(path: Path) -> list[str]:
    """The classes and functions that the file names. None of them is imported."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise ValueError(f"the file is a TorchScript program, but {_REMEDY}")
            for name in archive.namelist():
                if name.endswith("/data.pkl"):
                    with archive.open(name) as content:
                        _check_protocol(content.read(2))
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    try:
        with path.open("rb") as file:
            start = file.peek(2)[:2]
            classes = [
                str(name).replace("__builtin__ ", "builtins ").replace(" ", ".")
                for _ in range(_PICKLES_IN_OLD_FORMAT)
                for operation, name, _ in pickletools.genops(file)
                if operation.name == "GLOBAL"
            ]
    except ValueError as error:
        raise ValueError(
            "the file is cut short, or was written by neither torch.save nor safetensors"
        ) from error
    _check_protocol(start)
    return classes


def _check_protocol(start: bytes) -> None:
    if start in (pickle.PROTO + b"\x04", pickle.PROTO + b"\x05"):
        raise ValueError(
            f"the file was saved with pickle_protocol={start[1]}, which torch cannot read without "
            "running its code: save it again with torch.save's default protocol, or as safetensors"
        )


def _walk(content: object) -> Iterator[tuple[str, Tensor]]:
    """Shallow entries come first, and a container that occurs twice is listed once."""
    queue, seen = deque([("", content)]), set()
    while queue:
        prefix, container = queue.popleft()
        if id(container) in seen or type(container) is _Ignored:
            continue
        seen.add(id(container))
        if isinstance(container, list | tuple):
            container = dict(enumerate(container))
        for key, value in container.items() if isinstance(container, dict) else ():
            if isinstance(value, Tensor):
                yield f"{prefix}{key}", value
            elif isinstance(value, dict | list | tuple):
                queue.append((f"{prefix}{key}.", value))
