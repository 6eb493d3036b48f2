"""Inner products of rows on the CPU, for the package's own solvers."""

from torch import Tensor

from univfast.ops import backends

_PRODUCTS_PER_CALL = 1 << 36  # multiplications; Ctrl-C gets through between calls


def row_products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, for contiguous matrices that are both float32 or both float64.

    It computes only half of a Gram matrix, and keeps its speed when one side has few rows.
    """
    products = left.new_empty(len(left), len(right))
    step = max(1, _PRODUCTS_PER_CALL // right.numel())
    for first in range(0, len(left), step):
        end = min(first + step, len(left))
        backends.run_on_cpu("row_products", left, right, first, end, products)
    return products
