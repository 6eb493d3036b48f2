"""See through what training leaves around a network: data parallelism and compilation.

Of a network for images and text, only the image tower is kept.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from univfast.common.modules import COMPILED_CHILD, has_child, is_compiled
from univfast.features.backbones.hf.networks import ImageTower, has_two_towers

_HOLDERS = (nn.DataParallel, nn.parallel.DistributedDataParallel, AveragedModel)


def unwrap(network: nn.Module) -> tuple[nn.Module, str]:
    """Return the network itself, and what its wrappers put before the names of its layers."""
    if has_two_towers(network):
        return ImageTower(network), ""
    if not has_child(network, COMPILED_CHILD) and not isinstance(network, _HOLDERS):
        return network, ""
    child = COMPILED_CHILD if has_child(network, COMPILED_CHILD) else "module"
    inner, prefix = unwrap(network.get_submodule(child))
    return inner, f"{child}.{prefix}"


def uncompiled(network: nn.Module) -> AbstractContextManager[object]:
    """Run its compiled parts as plain Python, since compiled code ignores hooks added later."""
    if any(map(is_compiled, network.modules())):
        return torch.compiler.set_stance("force_eager")
    return nullcontext()
