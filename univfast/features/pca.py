"""Principal components of local descriptors, as plain arrays that any store can hold."""

import torch
from torch import Tensor

from univfast.ops.arrays import Array, as_floats, keeps_array_kind
from univfast.ops.checks import check_integer, check_number, check_shape, check_values
from univfast.ops.reference import real_type


@keeps_array_kind
def fit_pca(
    descriptors: Array, dimension: int, whiten: bool = False, regularization: float = 1e-4
) -> tuple[Array, Array]:
    """The mean [D] and the axes [D, dimension] of rows [N, D]. Project by `(x - mean) @ axes`.

    The axes go by falling variance v, and the largest entry of each is positive. `whiten` divides
    each by sqrt(v + regularization * max(v)).
    """
    x = as_floats("descriptors", descriptors)
    check_shape("descriptors", x, "N", "D")
    if len(x) == 0:
        raise ValueError("descriptors must have at least one row, got none")
    check_values("descriptors", x, torch.finfo(x.dtype).min)
    dimension = check_integer("dimension", dimension, 1, x.shape[1])
    regularization = check_number("regularization", regularization, 0)

    sample = x.detach().cpu().double()
    mean = sample.mean(0)
    variances, axes = _leading_axes(sample - mean, dimension)
    if whiten:
        spreads = (variances + regularization * variances[0]).sqrt()
        axes = axes / spreads.where(spreads > 0, 1)
    real = real_type(x.dtype)
    return mean.to(x.device, real), axes.to(x.device, real).contiguous()


def _leading_axes(centered: Tensor, count: int) -> tuple[Tensor, Tensor]:
    variances, axes = torch.linalg.eigh(centered.T @ centered / len(centered))
    axes = axes[:, -count:].flip(1)
    return variances[-count:].flip(0), axes * axes.gather(0, axes.abs().argmax(0)[None]).sign()
