"""Principal components of local descriptors, as plain arrays that any store can hold."""

import numpy as np
import torch

from univfast.common.arrays import Array, as_floats, keeps_array_kind
from univfast.common.checks import check_integer, check_number, check_shape, check_values
from univfast.ops.reference import real_type

_CENTER_ROWS = 256
_CHUNK_ROWS = 1024  # They stay in the cache, and longer sums go on in float64.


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
    dimension = check_integer("dimension", dimension, 1, x.shape[1])
    regularization = check_number("regularization", regularization, 0)

    rows = x.detach().to("cpu", real_type(x.dtype)).numpy()
    mean, covariance = _moments(rows)
    if not np.isfinite(covariance).all():
        check_values("descriptors", x, torch.finfo(x.dtype).min)
        mean, covariance = _moments(rows.astype(np.float64))  # Their squares overflowed.
    variances, axes = (part[..., : -dimension - 1 : -1] for part in np.linalg.eigh(covariance))
    axes = axes * np.sign(axes[np.abs(axes).argmax(0), range(dimension)])
    if whiten:
        spreads = np.sqrt(np.maximum(variances + regularization * variances[0], 0))
        axes /= np.where(spreads > 0, spreads, 1)
    mean, axes = (part.astype(rows.dtype, order="C") for part in (mean, axes))
    return torch.tensor(mean, device=x.device), torch.tensor(axes, device=x.device)


@np.errstate(all="ignore")  # The caller reports values that are not finite.
def _moments(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance in one pass, around a centre so near the mean that little cancels."""
    center = rows[:: max(1, len(rows) // _CENTER_ROWS)].mean(0)
    sums, products = np.zeros(len(center)), np.zeros((len(center), len(center)))
    for start in range(0, len(rows), _CHUNK_ROWS):
        offsets = rows[start : start + _CHUNK_ROWS] - center
        sums += np.ones(len(offsets), rows.dtype) @ offsets
        products += offsets.T @ offsets
    shift = sums / len(rows)
    return center + shift, products / len(rows) - np.outer(shift, shift)
