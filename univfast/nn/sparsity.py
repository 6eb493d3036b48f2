"""Layers that keep each row's best scores in place, and zero the rest."""

from torch import Tensor, nn

from univfast import ops
from univfast.common.checks import check_integer, check_number


class TopK(nn.Module):
    """Keeps the `k` best scores along the last axis: `ContentSparsity` with a fixed K.

    Ties go to the lower index. A row shorter than `k` is kept whole, and a row with NaN or +inf
    comes out all NaN.
    """

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = check_integer("k", k, 1)

    def forward(self, scores: Tensor) -> Tensor:
        """The scores [..., N], with all but each row's `k` best zeroed."""
        return ops.content_sparsity(scores, 0.0, self.k, self.k)

    def extra_repr(self) -> str:
        return f"k={self.k}"


class ContentSparsity(nn.Module):
    """`ops.content_sparsity`: K follows each row's confidence and entropy."""

    def __init__(self, alpha: float = 4.0, k_min: int = 1, k_max: int = 100) -> None:
        super().__init__()
        self.alpha = check_number("alpha", alpha, 0)
        self.k_min = check_integer("k_min", k_min, 0)
        self.k_max = check_integer("k_max", k_max, max(self.k_min, 1))

    def forward(self, scores: Tensor) -> Tensor:
        """The scores [..., N], with all but each row's K best zeroed."""
        return ops.content_sparsity(scores, self.alpha, self.k_min, self.k_max)

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, k_min={self.k_min}, k_max={self.k_max}"
