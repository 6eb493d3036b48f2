"""Puts a model's layers on univfast's kernels."""

import sys
from typing import TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)


def accelerate(model: M, verbose: bool = True) -> M:
    """Swaps every module that univfast has a drop-in for, in place, and returns the model.

    Those are torchvision's `RoIAlign`, `MultiScaleRoIAlign` and `RoIPool`. Each keeps its settings
    and hooks, and the state dict is unchanged. A subclass may compute something else, so it stays.

    Args:
        model: Any module. Accelerate it before compiling it.
        verbose: Whether to say on standard error what was swapped.
    """
    from univfast.nn.drop_ins import DROP_INS

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, got {type(model).__name__}")
    swapped = []
    for name, module in model.named_modules():
        if drop_in := DROP_INS.get(type(module)):
            module.__class__ = drop_in  # It adds no state, and every reference to it follows.
            swapped.append(f"{name or 'the model'} ({drop_in.__name__})")
    if verbose:
        print(f"univfast swapped {', '.join(swapped) or 'nothing'}", file=sys.stderr)
    return model
