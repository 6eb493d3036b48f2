"""The input of the layers that pool local descriptors: maps, or padded sets with their lengths."""

import torch
from torch import Tensor

from univfast.common.arrays import as_floats, as_integers
from univfast.common.checks import check_shape, check_values


def as_descriptors(x: Tensor, dim: int | None, lengths: Tensor | None) -> Tensor:
    """[B, N, dim], from that or from maps [B, dim, H, W]."""
    x, width = as_floats("x", x), "D" if dim is None else dim
    # Older compilers of torch take `in` to be false for a symbolic size.
    if x.ndim == 3 and (dim is None or x.shape[2] == dim):
        return x
    if x.ndim != 4 or (dim is not None and x.shape[1] != dim):
        raise ValueError(
            f"x must have shape [B, {width}, H, W] or [B, N, {width}], got {list(x.shape)}"
        )
    if lengths is not None:
        raise ValueError(f"lengths need x of shape [B, N, {width}], got {list(x.shape)}")
    return x.flatten(2).mT.contiguous()  # one copy for both passes, and none if channels-last


def unpadded(x: Tensor, lengths: Tensor) -> Tensor:
    """[B, N] of bool: the descriptors that are not padding."""
    lengths = as_integers("lengths", lengths, x)
    check_shape("lengths", lengths, x.shape[0])
    check_values("lengths", lengths, 0, x.shape[1])
    return torch.arange(x.shape[1], device=x.device) < lengths[:, None]
