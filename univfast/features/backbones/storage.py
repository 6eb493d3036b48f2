"""Modules as files: a record of the weights, and of the settings that rebuild the layers."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from univfast.common.files import write_atomically
from univfast.common.modules import all_children
from univfast.common.records import Record, as_arrays
from univfast.common.saved_classes import saved_class, saved_name
from univfast.common.stored import Decoder, Encoder, FilePath, loading, read_saved, saved_content
from univfast.data.images.preprocessing import Preprocessing
from univfast.features.backbones import blueprints

FORMAT_VERSION = 1

_SETTINGS = "settings."  # Starts the names of their arrays.
_LOADING = ContextVar("loading", default=False)


class StoredModule(nn.Module):
    """Gives a module `save` and `load`. Loading runs no code from the file.

    Attributes:
        preprocessing: How images are prepared for it, which the evaluation follows. None if it
            takes features.
        has_map: False if no layer's feature map stands for its output, so that encoders which
            need one are skipped.
    """

    preprocessing: Preprocessing | None = None
    has_map = True

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments for a module whose tensors have the shapes that these have.

        They may be numbers, text, arrays, tensors, a `Preprocessing`, other modules, and lists,
        tuples and dicts of those. The state dict is loaded after construction.
        """
        raise NotImplementedError

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Build what a file describes. An older file may lack a setting that was added since."""
        return cls(**settings)

    def save(self, path: FilePath) -> None:
        """Write one safetensors file, which is replaced whole or not at all."""
        save(self, path)

    @classmethod
    def load(cls, path: FilePath, *instances: nn.Module) -> Self:
        """Read what `save` wrote for a module of this class."""
        module = load(path, *instances)
        if not isinstance(module, cls):
            raise ValueError(f"{path} holds a {type(module).__name__}, not a {cls.__name__}")
        return module


def save(module: nn.Module, path: FilePath) -> None:
    """Write any module, such as a `Sequential` of stored ones, for `load`."""
    encoder = _ModuleEncoder()
    with torch.random.fork_rng([]):  # Blueprints are checked by building them.
        content = encoder.encode(module)
    state = module.state_dict()
    halves = [name for name, tensor in state.items() if tensor.dtype == torch.bfloat16]
    notes = {"module_version": FORMAT_VERSION, "module": content, "bfloat16": halves}
    arrays = as_arrays("state", state) | {_SETTINGS + k: v for k, v in encoder.arrays.items()}
    write_atomically({Path(path): Record(arrays, notes).to_bytes()})


def load(path: FilePath, *instances: nn.Module) -> Any:
    """Read whichever module was saved at `path`. It comes on the CPU, in eval mode.

    Args:
        instances: One of each class of your own in it, which a file cannot build. The weights are
            loaded into copies of them.
    """
    with loading(path, "a module"):
        return module_from(read_saved(path), instances)


def module_from(record: Record, instances: Sequence[nn.Module]) -> nn.Module:
    content, outer = saved_content(record, "module", FORMAT_VERSION), _LOADING.set(True)
    try:
        with torch.random.fork_rng([]):
            module = _ModuleDecoder(record, instances).decode(content)
    finally:
        _LOADING.reset(outer)
    state = record.tensors("state")
    state |= {name: state[name].bfloat16() for name in record.notes["bfloat16"]}
    for name, tensor in module.state_dict(keep_vars=True).items():
        tensor.data = tensor.data.to("cpu", state.get(name, tensor).dtype)
    module.load_state_dict(state)
    return module.eval()


def check_not_named_by_file(name: str) -> None:
    """Constructors take a model's name too, by which a file could download or open others."""
    if _LOADING.get():
        raise ValueError(f"it names the model {name!r}, where it should hold one")


class _ModuleEncoder(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self._foreign = 0

    def encode_object(self, value: Any, name: str) -> Any:
        match value:
            case Preprocessing():
                return {"preprocessing": self.encode(asdict(value))}
            case nn.Module():
                layers, own = self._module(value), getattr(value, "preprocessing", None)
                carries = isinstance(own, Preprocessing)
                return {"prepared": [layers, self.encode(own)]} if carries else layers
        return super().encode_object(value, name)

    def _module(self, module: nn.Module) -> Any:
        if isinstance(module, StoredModule) and (kind := saved_name(type(module))):
            settings = self.encode(module.settings(), type(module).__name__)
            return {"stored": {"tuple": [kind, settings]}}
        if type(module) is nn.Sequential:
            return {"sequential": self.encode(all_children(module))}
        if type(module) is nn.ModuleList:
            return {"modules": self.encode(list(module))}
        for name, settings in blueprints.likely_blueprints(module):
            with suppress(TypeError, ValueError):  # It was a wrong guess.
                if found := self._from_blueprint(module, name, settings):
                    return found
        self._foreign += 1
        return {"foreign": [type(module).__qualname__, repr(module)]}

    def _from_blueprint(self, module: nn.Module, name: str, settings: dict[str, Any]) -> Any:
        """The blueprint and the parts that were replaced since, if all of those can be built."""
        replaced = blueprints.differing_parts(blueprints.build(name, settings), module)
        if "" in replaced:
            return None
        before = self._foreign
        content = self.encode((name, settings, {n: module.get_submodule(n) for n in replaced}))
        complete, self._foreign = self._foreign == before, before
        return {"blueprint": content} if complete else None


class _ModuleDecoder(Decoder):
    def __init__(self, record: Record, instances: Sequence[nn.Module]) -> None:
        super().__init__({name.removeprefix(_SETTINGS): a for name, a in record.arrays.items()})
        self._instances = instances

    def decode_object(self, value: Any) -> Any:
        match value:
            case {"preprocessing": fields}:
                return Preprocessing(**self.decode(fields))
            case {"prepared": [layers, preprocessing]}:
                module = self.decode(layers)
                module.preprocessing = self.decode(preprocessing)
                return module
            case {"sequential": children}:
                return nn.Sequential(OrderedDict(self.decode(children)))
            case {"modules": children}:
                return nn.ModuleList(self.decode(children))
            case {"stored": content}:
                name, settings = self.decode(content)
                return saved_class(name, StoredModule).from_settings(settings)
            case {"blueprint": content}:
                name, settings, replaced = self.decode(content)
                module = blueprints.build(name, settings)
                for path, part in replaced.items():
                    module.set_submodule(path, part)
                return module
            case {"foreign": [name, layers]}:
                return self._instance(name, layers)
        return super().decode_object(value)

    def _instance(self, name: str, layers: str) -> nn.Module:
        if not (given := [m for m in self._instances if type(m).__qualname__ == name]):
            raise ValueError(
                f"a file cannot build its {name}. Pass one that is made as the saved one was: "
                f"load(path, {name}(...))"
            )
        return copy.deepcopy(max(given, key=lambda instance: repr(instance) == layers))
