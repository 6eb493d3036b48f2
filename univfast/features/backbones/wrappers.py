"""See through what training leaves around a network: data parallelism and compilation."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

_HOLDERS = (nn.DataParallel, nn.parallel.DistributedDataParallel, AveragedModel)
_COMPILED = "_orig_mod"  # The child in which `torch.compile` holds the module that it was given.


def unwrap(network: nn.Module) -> tuple[nn.Module, str]:
    """Return the network itself, and what its wrappers put before the names of its layers."""
    if _COMPILED not in network._modules and not isinstance(network, _HOLDERS):
        return network, ""
    child = _COMPILED if _COMPILED in network._modules else "module"
    inner, prefix = unwrap(network.get_submodule(child))
    return inner, f"{child}.{prefix}"


def uncompiled(network: nn.Module) -> AbstractContextManager[object]:
    """Run its compiled parts as plain Python, since compiled code ignores hooks added later."""
    if any(_COMPILED in m._modules or m._compiled_call_impl for m in network.modules()):
        return torch.compiler.set_stance("force_eager")
    return nullcontext()
