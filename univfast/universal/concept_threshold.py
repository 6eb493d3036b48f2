"""Content-based sparsity by one threshold for all images."""

from typing import Self

import torch
from torch import Tensor, nn

from univfast import ops
from univfast.common.checks import check_number
from univfast.features.encodings.concepts import content_k_max
from univfast.nn import TopK


class ScoreThreshold(nn.Module):
    """Keeps each row's best score, and up to `k_max` in all that reach `alpha`."""

    def __init__(self, alpha: float, k_max: int) -> None:
        super().__init__()
        self.alpha, self.limit = check_number("alpha", alpha, 0, 1), TopK(k_max)

    @classmethod
    def fit(cls, scores: Tensor, mean_k: int) -> Self:
        """The layer that keeps `mean_k` of a row of `scores [rows, concepts]` on average."""
        k_max, wanted = content_k_max(mean_k), (mean_k - 1) * len(scores)
        others = ops.topk(scores, min(k_max, scores.shape[1])).values[:, 1:].flatten().double()
        ranked = torch.cat([others, others.new_tensor([1, 0])]).sort(descending=True).values
        # Halfway between the last score kept and the first dropped, so that rounding moves neither.
        return cls(ranked[wanted : wanted + 2].mean().item(), k_max)

    def forward(self, scores: Tensor) -> Tensor:
        kept = self.limit(scores)
        return kept * (kept >= self.alpha).scatter(-1, kept.argmax(-1, keepdim=True), True)

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}"
