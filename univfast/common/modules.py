"""Questions about torch modules. This is the only file that may use torch's private names.

Each of them has no public substitute, and tests/common/test_modules.py fails if torch drops it.
"""

from collections.abc import Callable
from typing import TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

Function = TypeVar("Function", bound=Callable[..., object])

BatchNorm = _BatchNorm
"""The base of all batch normalisations, those of other libraries included."""

COMPILED_CHILD = "_orig_mod"
"""The child in which `torch.compile` holds the module that it was given."""


def all_children(module: nn.Module) -> dict[str, nn.Module]:
    """As `named_children`, but a child that has several names is listed under each."""
    parts = module.named_modules(remove_duplicate=False)
    return {name: part for name, part in parts if name and "." not in name}


def has_child(module: nn.Module, name: str) -> bool:
    return name in dict(module.named_children())


def is_compiled(module: nn.Module) -> bool:
    """Whether it came from `torch.compile`, or its own `compile` was called."""
    return has_child(module, COMPILED_CHILD) or module._compiled_call_impl is not None


def is_quantized_linear(module: nn.Module) -> bool:
    """Also once it is traced or scripted, which hides its class."""
    return has_child(module, "_packed_params")


def count_forward_hooks(module: nn.Module) -> int:
    return len(module._forward_hooks) + len(module._forward_pre_hooks)


def run_when_traced(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which takes a second to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
