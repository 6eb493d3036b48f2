"""Solves many binary SVMs on the same rows, in rounds.

A round scores every row for every unfinished problem in one matrix product. csrc/svm then turns
the scores into a duality gap, and descends on the few rows that matter. Rounds are short, so
Ctrl-C gets through between them.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from univfast.estimators._svm_newton import is_tiny, newton
from univfast.estimators._svm_rows import Rows
from univfast.ops import backends

_BATCH_PRODUCTS = 1 << 30  # a thread's multiplications in one pass: bounds a round's time
_BATCH_ELEMENTS = 1 << 24  # problems times rows, or times features: bounds its memory
_MOST_PASSES_BEFORE_NEWTON = 300


def batches(rows: Rows, problems: int, copies: int = 1) -> Iterator[slice]:
    """Splits problems, each to be solved `copies` times over, into groups of a workable size."""
    threads = torch.get_num_threads()
    in_time = threads * _BATCH_PRODUCTS // (rows.values.numel() + 1)
    size = max(min(in_time, _BATCH_ELEMENTS // max(rows.X.shape)) // copies, threads)
    return (slice(start, min(start + size, problems)) for start in range(0, problems, size))


def _passes_before_newton(rows: Rows) -> int:
    """Descent gets about as long as Newton's method would take, by measured costs."""
    if rows.offsets is not None:
        return _MOST_PASSES_BEFORE_NEWTON
    count, features = rows.X.shape
    calls = 1 if is_tiny(rows.X) else 10 + features // 8 + 10_000 // count
    return min(_MOST_PASSES_BEFORE_NEWTON, calls + features**2 // count)


class DualSolver:
    """Binary problems and their current solutions, from which the next `solve` starts.

    `costs` [problems, rows] holds each row's label, +1 or -1, times its weight.
    """

    def __init__(self, rows: Rows, costs: Tensor, squared: bool, seed: int) -> None:
        self.rows, self.squared, self.seed = rows, squared, seed
        self.costs = costs.to(rows.values.dtype).contiguous()
        self.duals = torch.zeros_like(self.costs, dtype=torch.float64)
        self.weights = self.costs.new_zeros((len(costs), rows.width))
        self.shifts, self.gaps = self.duals.new_zeros((2, len(costs)))
        self.passes = torch.zeros_like(self.gaps, dtype=torch.int64)
        self._products = torch.zeros_like(self.costs)
        self._by_newton: dict[int, Tensor] = {}

    def solve(self, C: float, tol: float, max_iter: int) -> None:
        """Brings the relative duality gaps within `tol`, if `max_iter` allows.

        Descent crawls on badly scaled features, so Newton's method takes over where it can.
        """
        patience = _passes_before_newton(self.rows) if self.squared else max_iter
        self.descend(C, tol, min(max_iter, patience))
        stuck = (~(self.gaps <= tol) & (self.passes < max_iter)).nonzero()[:, 0]
        if not len(stuck):
            return
        costs, starts = C * self.costs[stuck].double().numpy(), self.hyperplanes()[stuck].numpy()
        allowed = max_iter - self.passes[stuck].numpy()
        solved = newton(self.rows.padded, costs, starts, tol, allowed)
        planes, self.gaps[stuck], steps = map(torch.from_numpy, solved)
        self._by_newton.update(zip(stuck.tolist(), planes, strict=True))
        self.passes[stuck] += steps

    def descend(self, C: float, tol: float, max_passes: int) -> None:
        """Dual coordinate descent alone."""
        rows = self.rows
        self.passes.zero_()
        self.gaps.fill_(torch.inf)
        pending = self.passes.new_tensor(
            [p for p in range(len(self.gaps)) if p not in self._by_newton]
        )
        products = self._products[pending]
        while len(pending):
            before = self.passes.clone()
            backends.run_on_cpu(
                "svm_descend",
                *(rows.values, rows.columns, rows.offsets, rows.gram, rows.bias, rows.geometry),
                *(self.costs, C, self.squared, tol, max_passes, self.seed),
                *(pending, products, self.duals, self.weights, self.shifts, self.passes, self.gaps),
            )
            pending = (self.passes > before).nonzero()[:, 0]
            self._products[pending] = products = rows.products(self.weights[pending])

    def hyperplanes(self) -> Tensor:
        """[problems, features + 1]: the coefficients, then that of the constant feature."""
        coefficients = self.rows.coefficients(self.duals, self.weights)
        planes = torch.cat([coefficients, self._last_coefficients()], dim=1)
        planes.addr_(self.shifts, self.rows.axis, alpha=-1)
        for problem, plane in self._by_newton.items():
            planes[problem] = plane
        return planes

    def scores(self) -> Tensor:
        """[problems, rows]: the decision values, also of the rows that a problem leaves out."""
        scores = self._products + self.rows.constant * self._last_coefficients()
        scores.addr_(self.shifts, self.rows.geometry[:, 0], alpha=-1)
        for problem, plane in self._by_newton.items():
            scores[problem] = torch.from_numpy(self.rows.padded @ plane.numpy())
        return scores

    def _last_coefficients(self) -> Tensor:
        return self.rows.constant * self.duals.sum(1, keepdim=True)
