"""Inner products of rows, for the package's own solvers."""

from torch import Tensor

from univfast.ops import backends

_PRODUCTS_PER_CALL = 1 << 36  # multiplications; Ctrl-C gets through between calls


def row_products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, for contiguous matrices that are both float32 or both float64.

    It computes only half of a Gram matrix, and keeps its speed when one side has few rows.
    """
    table = left.new_empty(len(left), len(right))
    step = max(1, _PRODUCTS_PER_CALL // right.numel())
    for first in range(0, len(left), step):
        end = min(first + step, len(left))
        backends.run_on_cpu("row_products", left, right, first, end, table)
    return table


def products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`. On a CPU our kernel is the faster, by far for a Gram matrix."""
    if not left.is_cpu:
        return left @ right.T
    own = left.contiguous()
    return row_products(own, own if right is left else right.contiguous())
