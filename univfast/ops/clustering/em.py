"""EM for a diagonal Gaussian mixture, and its densities.

The parameters' own arithmetic is in NumPy, whose calls cost a third of torch's.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from univfast import ops
from univfast.common.arrays import Array
from univfast.ops.products import products
from univfast.ops.reference import real_type

# A vocabulary only has to cover the descriptors, so its EM is stopped early.
VOCABULARY_ITERATIONS = 25
# As a share of the mean variance. Flat backgrounds repeat one descriptor thousands of times.
VOCABULARY_VARIANCE_FLOOR = 1e-3

_CHUNK_ELEMENTS = 1 << 25  # of the rows, on the device at a time
_CHUNK_PRODUCTS = 1 << 34  # multiplications; Ctrl-C gets through between chunks
_TABLE_ELEMENTS = {"cpu": 1 << 17, "other": 1 << 24}  # rows times components
_LONG_ROW = 48  # features, from which the package's own product beats torch's
_MAX_COST_ERROR = 1e-3
_FAR_NATS = 128  # under the highest peak, and two more for each feature
_STARVED = 1e-3  # rows; a component that explains fewer has nothing to estimate itself from


class Mixture(NamedTuple):
    """In float64 on the CPU, whatever the rows are."""

    weights: Tensor  # [K]
    means: Tensor  # [K, D]
    variances: Tensor  # [K, D]


def run_em(
    rows: Tensor,
    mixture: Mixture,
    device: torch.device,
    reg_covar: float,
    max_iter: int,
    tol: float = 1e-3,
) -> tuple[Mixture, int, bool]:
    """EM from `mixture`. Also gives the number of iterations, and whether they converged."""
    for iteration in range(1, max_iter + 1):
        previous, mixture = mixture, regularized(em_step(rows, mixture, device), rows, reg_covar)
        if 2 * abs(_divergence(mixture, previous)) < tol:
            return mixture, iteration, True
    return mixture, max_iter, False


def regularized(mixture: Mixture, rows: Tensor, reg_covar: float) -> Mixture:
    """With `reg_covar` added to the variances and no starved component. It changes `mixture`."""
    mixture.variances.add_(reg_covar)
    restart_starved(mixture, len(rows))
    real = real_type(rows.dtype)
    if mixture.variances.min() < torch.finfo(real).tiny:
        raise ValueError(
            "a component collapsed onto rows that agree in some feature, so its variance "
            "there is 0; raise reg_covar or lower n_components"
        )
    # Rounded, so that EM can come to rest in the precision that the kernels use.
    return Mixture._make(part.to(real).double() for part in mixture)


def mean_variance(rows: Tensor) -> float:
    """The unit of a relative `reg_covar`. It is 1 for rows that are all equal."""
    return rows.to(real_type(rows.dtype)).var(0, correction=0).mean().item() or 1.0


def em_step(rows: Tensor, mixture: Mixture, device: torch.device) -> Mixture:
    """The weights, means and variances of the rows under the mixture's posteriors.

    The sums are taken about the old means, so they do not cancel far from the origin.
    """
    real = real_type(rows.dtype)
    _check_range(mixture.variances.to(real), rows)
    parts = [part.to(device, real) for part in mixture]
    size = min(_CHUNK_ELEMENTS // rows.shape[1], _CHUNK_PRODUCTS // mixture.means.numel())
    n, z1, z2 = totals = [np.zeros(part.shape) for part in mixture]
    for chunk in _chunks(rows, size, device):
        for total, sums in zip(totals, ops.gmm_statistics(chunk, *parts), strict=True):
            total += sums.numpy(force=True)
    _check_range(z2, rows)

    # As the kernel saw them.
    means, variances = (part.numpy(force=True).astype(float) for part in parts[1:])
    mass = np.maximum(n, np.finfo(float).tiny)[:, None]
    shift = z1 / mass
    spread = np.maximum(z2 / mass - shift**2, 0)
    found = n / n.sum(), means + shift * np.sqrt(variances), spread * variances
    return Mixture._make(map(torch.from_numpy, found))


def _check_range(squares: Array, rows: Tensor) -> None:
    if not math.isfinite(squares.max()):
        raise ValueError(f"X spans too wide a range to square in {rows.dtype}; scale it")


def restart_starved(mixture: Mixture, count: int) -> None:
    """Gives each starved component one half of the heaviest, cut across its widest axis."""
    weights, means, variances = mixture
    for starved in (weights * count < _STARVED).nonzero()[:, 0]:
        heaviest = weights.argmax()
        axis = variances[heaviest].argmax()
        weights[starved] = weights[heaviest] = (weights[starved] + weights[heaviest]) / 2
        means[starved], variances[starved] = means[heaviest], variances[heaviest]
        offset = variances[heaviest, axis].sqrt() / 2
        means[starved, axis] += offset
        means[heaviest, axis] -= offset


def _divergence(new: Mixture, old: Mixture) -> float:
    """KL(new || old) over rows and their components.

    Near convergence, an EM step gains between once and twice this much in mean log-likelihood.
    """
    ratios = new.variances / old.variances
    gaussians = (ratios - 1 - ratios.log() + (new.means - old.means).square() / old.variances) / 2
    return float(new.weights @ (gaussians.sum(1) + (new.weights / old.weights).log()))


def log_joints(rows: Tensor, mixture: Mixture, device: torch.device) -> Iterator[Tensor]:
    """log(weight_k) + log N(x | k), as [some rows, K] for one chunk after another."""
    real, (components, dim) = real_type(rows.dtype), mixture.means.shape
    terms, widest, highest = _expand_squares(mixture, real)
    exact = [torch.from_numpy(term).to(device) for term in terms]
    # Expanded squares cancel where components lie far apart for their width.
    dtype = real if widest * torch.finfo(real).eps < _MAX_COST_ERROR else torch.float64
    rounded = [term.to(dtype) for term in exact]
    far = highest - _FAR_NATS - 2 * dim
    size = _TABLE_ELEMENTS["cpu" if device.type == "cpu" else "other"] // max(components, dim // 4)
    for chunk in _chunks(rows, size, device):
        table = _quadratic(chunk, *rounded)
        # Far from every component, what they share would drown their differences.
        if dtype != torch.float64 and (table.amax(1) < far).any():
            table = _quadratic(chunk, *exact)
        yield table


@np.errstate(all="ignore")  # A weight may be 0.
def _expand_squares(mixture: Mixture, real: torch.dtype) -> tuple[list[Array], float, float]:
    """The terms for `_quadratic`, the means' largest squared offset, and the highest peak."""
    weights, means, variances = (part.numpy() for part in mixture)
    center = torch.from_numpy(weights @ means).to(real).double().numpy()
    offsets = means - center
    distances = (offsets**2 / variances).sum(1)
    peaks = np.log(weights) - np.log(2 * math.pi * variances).sum(1) / 2
    terms = [center, peaks - distances / 2, offsets / variances, -0.5 / variances]
    return terms, float(distances.max()), float(peaks.max())


def _chunks(rows: Tensor, size: int, device: torch.device) -> Iterator[Tensor]:
    return (chunk.to(device) for chunk in rows.split(max(1, size)))


def _quadratic(
    rows: Tensor, center: Tensor, bases: Tensor, slopes: Tensor, curvatures: Tensor
) -> Tensor:
    x = rows - center
    if x.is_cpu and x.shape[1] >= _LONG_ROW:
        return products(x, slopes).add_(products(x.square_(), curvatures)).add_(bases)
    # In place, which autocast leaves alone.
    table = x.new_empty(x.shape[0], bases.shape[0]).copy_(bases)
    return table.addmm_(x, slopes.T).addmm_(x.square_(), curvatures.T)
