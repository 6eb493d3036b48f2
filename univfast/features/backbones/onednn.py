"""Send a network's float32 products to oneDNN, which torch keeps for larger jobs.

Torch gives linear layers, and 1x1 convolutions of a small batch on one thread, to MKL. On AMD's
processors that takes nearly twice as long. A dilation makes torch choose oneDNN, and changes
nothing for a kernel of one cell.
"""

import platform

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_DILATION = (2, 2)


def prefer_onednn(network: nn.Module) -> None:
    """Change, in place, a network that runs on the CPU without autocast."""
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return
    for module in network.modules():
        if type(module) is nn.Conv2d and module.kernel_size == (1, 1):
            module.dilation = _DILATION
        elif type(module) is nn.Linear and module.weight.dtype == torch.float32:
            module.__class__ = _PointwiseLinear


class _PointwiseLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        cells = input.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        mapped = F.conv2d(cells, self.weight[:, :, None, None], self.bias, dilation=_DILATION)
        return mapped.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1).contiguous()
