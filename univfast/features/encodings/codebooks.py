"""The check that the encodings on a codebook share."""

import torch
from torch import Tensor

from univfast.common.arrays import Array, as_floats
from univfast.common.checks import check_shape, check_values
from univfast.ops.reference import real_type


def checked_descriptors(descriptors: Array, codebook: Array) -> tuple[Tensor, Tensor]:
    """Finite descriptors [N, D] and words [K, D], both float32 or both float64."""
    x = as_floats("descriptors", descriptors)
    words = as_floats("codebook", codebook, x)
    check_shape("descriptors", x, "N", "D")
    check_shape("codebook", words, "K", x.shape[1])
    if words.numel() == 0:
        raise ValueError(f"codebook must not be empty, got shape {list(words.shape)}")
    real = real_type(x.dtype)
    for name, values in (("descriptors", x), ("codebook", words)):
        check_values(name, values, torch.finfo(real).min)
    return x.to(real), words.to(real)
