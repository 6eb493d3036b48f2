"""Twins of `univfast.ops.sparsity`."""

import torch
from torch import Tensor

from univfast.ops.reference import real_type

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def topk(
    scores: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    if signed := _SIGNED.get(scores.dtype):  # Torch has few ops for these, so they are shifted.
        shift = torch.iinfo(signed).min
        values, indices = topk(scores.view(signed) ^ shift, k, dim, largest, sorted)
        return (values ^ shift).view(scores.dtype), indices
    ranked = scores.detach()
    if scores.is_floating_point():  # On CUDA, torch.sort ranks a NaN whose sign bit is set lowest.
        ranked = ranked.masked_fill(scores.isnan(), torch.nan)
    indices = ranked.argsort(dim=dim, descending=largest, stable=True).narrow(dim, 0, k)
    indices = (indices if sorted else indices.sort(dim).values).contiguous()
    return scores.gather(dim, indices), indices


def select_by_content(
    scores: Tensor, alpha: float, k_min: int, k_max: int
) -> tuple[Tensor, Tensor]:
    """Each row's K, or -1 for a row with NaN or +inf, and its k_max best columns."""
    best, indices = topk(scores, k_max)
    real = real_type(scores.dtype)
    confidence = best[..., :1].to(real).clamp(min=0).sum(-1)
    relative = scores.to(real).clamp(min=0) / confidence[..., None]  # so that no sum overflows
    entropy = torch.special.entr(relative / relative.sum(-1, keepdim=True)).sum(-1)
    wanted = (alpha * confidence * entropy.exp() + 0.5).floor().nan_to_num(0)
    return wanted.clamp(k_min, k_max).long().masked_fill(~confidence.isfinite(), -1), indices


def keep(scores: Tensor, counts: Tensor, indices: Tensor) -> Tensor:
    """Zeroes all but the first `counts` of each row's `indices`."""
    counts, width = counts[..., None], scores.shape[-1]
    unused = torch.arange(indices.shape[-1], device=scores.device) >= counts
    kept = scores.new_zeros((*scores.shape[:-1], width + 1), dtype=torch.bool)
    kept = kept.scatter(-1, indices.masked_fill(unused, width), True)[..., :width]
    return torch.where(kept, scores, 0).masked_fill(counts < 0, torch.nan)
