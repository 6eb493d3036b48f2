"""Twins of `univfast.ops.mixtures`, for x [B, N, D] and a mixture in the type of the sums."""

import torch
from torch import Tensor

from univfast.ops.reference import rows_per_chunk

MIN_WEIGHT = 1e-6
_USUAL_BATCH = 32  # An exported program has the same chunks for every batch size.


def gmm_statistics(
    x: Tensor, weights: Tensor, means: Tensor, variances: Tensor, lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    images, count, _ = x.shape
    present = torch.arange(count, device=x.device) < _sizes(x, lengths)[:, None]
    used = weights != 0  # keeps log(0) out of the gradient
    log_weights = torch.where(used, weights, 1).log().masked_fill(~used, -torch.inf)
    offsets = log_weights - variances.log().sum(-1) / 2

    n = means.new_zeros((images, len(means)))
    z1 = z2 = means.new_zeros((images, *means.shape))
    step = rows_per_chunk(
        (_USUAL_BATCH if torch.compiler.is_exporting() else images) * means.numel()
    )
    for chunk, mask in zip(x.split(step, 1), present[..., None].split(step, 1), strict=True):
        z = (torch.where(mask, chunk.to(means.dtype), 0)[:, :, None] - means) * variances.rsqrt()
        # What all components share in a dimension may be so large that it would drown the rest.
        squares = z.square()
        excess = squares - squares.detach().amin(-2, keepdim=True)
        g = (offsets - excess.sum(-1) / 2).softmax(-1) * mask
        weighted = g[..., None] * z
        n, z1, z2 = n + g.sum(1), z1 + weighted.sum(1), z2 + (weighted * z).sum(1)
    return n, z1, z2


def fisher_vector(
    n: Tensor, z1: Tensor, z2: Tensor, weights: Tensor, x: Tensor, lengths: Tensor | None
) -> Tensor:
    scale = _power(weights, -0.5) / _sizes(x, lengths).clamp(min=1)[:, None, None]
    return _join(z1 * scale, (z2 - n[..., None]) * scale)


def super_coding(n: Tensor, z1: Tensor, z2: Tensor, weights: Tensor, relevance: float) -> Tensor:
    n = n[..., None]
    mass = torch.where(n + relevance == 0, 1, n + relevance)
    shift = z1 / mass
    scale = _power(weights, 0.5)
    return _join(shift * scale, ((z2 - n) / mass - shift.square()) * scale)


def normalize(codes: Tensor) -> Tensor:
    """Signed square root, then unit length; the gradient is 0 at zero."""
    zero = codes == 0
    roots = codes.sign() * codes.masked_fill(zero, 1).abs().sqrt()
    magnitude = codes.abs().sum(-1, keepdim=True)
    return roots * magnitude.masked_fill(magnitude == 0, 1).rsqrt()


def _sizes(x: Tensor, lengths: Tensor | None) -> Tensor:
    return torch.full(x.shape[:1], x.shape[1], device=x.device) if lengths is None else lengths


def _power(weights: Tensor, exponent: float) -> Tensor:
    return (weights.clamp(min=MIN_WEIGHT) ** exponent * (weights >= MIN_WEIGHT))[:, None]


def _join(mean_terms: Tensor, variance_terms: Tensor) -> Tensor:
    return torch.cat([mean_terms.flatten(1), variance_terms.flatten(1) / 2**0.5], 1)
