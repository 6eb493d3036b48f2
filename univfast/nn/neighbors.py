"""A layer that corrects scores by the labels of similar, remembered predictions."""

from torch import Tensor, nn

from univfast import ops
from univfast.common.arrays import Array, as_floats, as_tensor
from univfast.common.checks import check_integer, check_number, check_shape


class Rectification(nn.Module):
    """`ops.rectify`, with a copy of the bank held as buffers.

    Args:
        bank_keys: [M, D]. Square roots of probabilities make better keys than the probabilities.
        bank_labels: Classes [M], or a matrix [M, C].
        k: How many neighbours vote.
        alpha: The vote's share of the result.
        bandwidth: The vote's temperature, as a share of the k-th squared distance.
    """

    bank_keys: Tensor
    bank_labels: Tensor

    def __init__(
        self,
        bank_keys: Array,
        bank_labels: Array,
        k: int = 50,
        alpha: float = 0.5,
        bandwidth: float = 0.1,
    ) -> None:
        super().__init__()
        keys = as_floats("bank_keys", bank_keys)
        labels = as_tensor("bank_labels", bank_labels, keys)
        check_shape("bank_keys", keys, "M", "D")
        check_shape("bank_labels", labels, len(keys), *["C"] * (labels.ndim > 1))
        self.register_buffer("bank_keys", keys.detach().clone().contiguous())
        self.register_buffer("bank_labels", labels.detach().clone().contiguous())
        self.k = check_integer("k", k, 1)
        self.alpha = check_number("alpha", alpha, 0, 1)
        self.bandwidth = check_number("bandwidth", bandwidth, 0)

    def forward(self, scores: Tensor, keys: Tensor | None = None) -> Tensor:
        """Rectifies scores [Q, C] by their keys [Q, D]. By default they are their own keys."""
        return ops.rectify(
            scores,
            scores if keys is None else keys,
            self.bank_keys,
            self.bank_labels,
            self.k,
            self.alpha,
            self.bandwidth,
        )

    def extra_repr(self) -> str:
        bank = list(self.bank_keys.shape)
        return f"bank={bank}, k={self.k}, alpha={self.alpha}, bandwidth={self.bandwidth}"
