"""The SVM's training rows, held in the form that makes its solver quickest."""

import functools

import numpy as np
import scipy.sparse
import torch
from sklearn.utils import assert_all_finite
from torch import Tensor

from univfast.common.arrays import Array, as_tensor
from univfast.ops.products import row_products

_SAMPLED_ROWS = 16
_GRAM_BYTES = 1 << 28  # allowed even if the rows themselves take less
# Working on the rows costs a problem about as much as this many rows of the Gram matrix.
_GRAM_ROWS_PER_PROBLEM = 160


class Rows:
    """Dense rows, each followed by the feature `constant`, whose square is `bias`.

    A problem's `weights` are its duals times `values`.
    """

    gram = False
    columns: Tensor | None = None
    offsets: Tensor | None = None

    def __init__(self, X: Array, constant: float) -> None:
        bias = constant**2
        self.X, self.constant, self.bias = X, constant, bias
        self.count, self.width = X.shape
        self._hold(X)
        mean, products, squares = (part.double() for part in self._moments())
        if not squares.max() < torch.finfo(self.values.dtype).max / self.count:
            assert_all_finite(X, input_name="X")
            raise ValueError(f"X holds values too large to square in {X.dtype}; scale it")
        length = (mean.square().sum() + bias).sqrt().item() or 1.0
        along = (products + bias) / length
        self.geometry = torch.stack([along, (squares + bias - along**2).clamp(min=0)], dim=1)
        self.axis = torch.cat([mean, mean.new_tensor([constant])]) / length

    @functools.cached_property
    def padded(self) -> Array:
        """A float64 copy with the constant feature written out."""
        parts = [self.X, np.full((self.count, 1), self.constant)]
        return np.hstack(parts) if self.offsets is None else scipy.sparse.hstack(parts, "csr")

    def products(self, weights: Tensor) -> Tensor:
        """[problems, count]: the products with all rows, leaving out the constant feature."""
        return row_products(weights, self.values)

    def coefficients(self, duals: Tensor, weights: Tensor) -> Tensor:
        """[problems, features]: the duals times the rows."""
        return weights

    def _hold(self, X: Array) -> None:
        self.values = self.dense = as_tensor("X", X)

    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean row, each row's product with it, and each row's squared length."""
        mean = self.dense.mean(0)
        lengths = torch.linalg.vector_norm(self.dense, dim=1)
        return mean, self.products(mean[None])[0], lengths.square()


class GramRows(Rows):
    """Few, long rows, which all problems see through one matrix of their inner products."""

    gram = True

    def products(self, weights: Tensor) -> Tensor:
        return weights

    @torch.autocast("cpu", enabled=False)
    def coefficients(self, duals: Tensor, weights: Tensor) -> Tensor:
        return duals.to(self.dense) @ self.dense

    def _hold(self, X: Array) -> None:
        self.dense = as_tensor("X", X)
        self.width = self.count
        self.values = row_products(self.dense, self.dense)

    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.dense.mean(0), self.values.mean(1), self.values.diagonal()


class SparseRows(Rows):
    """Rows in CSR form."""

    def products(self, weights: Tensor) -> Tensor:
        return torch.from_numpy(self.X @ weights.numpy().T).T.contiguous()

    def _hold(self, X: Array) -> None:
        self.X = scipy.sparse.csr_array(X, copy=True)
        self.X.check_format()  # the solver trusts the indices
        self.X.sum_duplicates()
        self.values = torch.from_numpy(self.X.data)
        self.columns = torch.from_numpy(self.X.indices).long()
        self.offsets = torch.from_numpy(self.X.indptr).long()

    @np.errstate(all="ignore")  # the caller reports values that are not finite
    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        X = self.X.astype(np.float64, copy=False)
        mean = X.mean(axis=0)
        squares = X.power(2).sum(axis=1)
        return torch.from_numpy(mean), torch.from_numpy(X @ mean), torch.from_numpy(squares)


@np.errstate(over="ignore")  # Rows reports it
def typical_square(X: Array) -> float:
    """The mean squared length of a few rows."""
    sample = X[:: -(-X.shape[0] // _SAMPLED_ROWS)]
    entries = sample.data if scipy.sparse.issparse(X) else sample
    return float(np.square(entries, dtype=np.float64).sum() / sample.shape[0])


def training_rows(X: Array, constant: float, problems: int) -> Rows:
    """Prepares a C-ordered or CSR matrix for solving that many binary problems."""
    count, features = X.shape
    if scipy.sparse.issparse(X):
        return SparseRows(X, constant)
    fits = count <= features or count**2 * X.itemsize <= _GRAM_BYTES
    pays = count <= 2 * features and count <= _GRAM_ROWS_PER_PROBLEM * problems
    return (GramRows if fits and pays else Rows)(X, constant)
