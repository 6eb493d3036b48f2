"""Fit an affine map under a smooth loss and a squared penalty, with no learning rate to choose."""

import warnings
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

_MIN_BLOCK_ROWS, _BLOCK_OUTPUTS = 512, 1 << 15
_MAX_ROUNDS, _ITERATIONS_A_ROUND = 200, 5
_NEGLIGIBLE = (
    1e-9  # With constant targets, the objective nears 0 and its relative fall stays large.
)


class AffineSolver:
    """Minimises `sum_i weights_i loss_i(x_i W + b) + penalty |W|^2` by L-BFGS.

    Args:
        loss: Takes the outputs of some rows and their slice, and returns each row's loss.
        curvature: About half the loss's second derivative. The search runs in coordinates that
            make the objective round if that is exact.
        whiten: Search along the features' principal axes. That takes fewer iterations, but first
            an eigendecomposition, whose time is cubic in the shorter side of the features.
        tol: Stop when a few iterations lower the objective by less than this share of it.
    """

    def __init__(
        self,
        features: Tensor,
        weights: Tensor,
        outputs: int,
        loss: Callable[[Tensor, slice], Tensor],
        curvature: float,
        whiten: bool = False,
        tol: float = 1e-6,
    ) -> None:
        self.weights, self.loss, self.curvature, self.tol = weights, loss, curvature, tol
        self.mean = weights @ features / weights.sum()
        self.rows, self.axes = features - self.mean, None
        if whiten:
            self.variances, self.axes = _principal_axes(self.rows * weights.sqrt()[:, None])
            self.rows = self.rows @ self.axes
        else:
            self.variances = weights @ self.rows.norm(dim=1).square() / min(features.shape)
        self.matrix = features.new_zeros(outputs, self.rows.shape[1])
        self.bias = features.new_zeros(outputs)

    def solve(self, penalty: float, others: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """Return W and b. The search starts from the solution before.

        Args:
            others: Further tensors that the loss depends on, which are fitted in place.
        """
        step = (self.curvature * self.variances + penalty).rsqrt()
        bias_step = (self.curvature * self.weights.sum()).rsqrt()
        scaled, scaled_bias = self.matrix / step, self.bias / bias_step
        size = max(_MIN_BLOCK_ROWS, _BLOCK_OUTPUTS // len(scaled))

        def objective() -> float:
            matrix, bias = step * scaled, bias_step * scaled_bias
            value = penalty * matrix.square().sum().item()
            matrix.grad, bias.grad = 2 * penalty * matrix, torch.zeros_like(bias)
            matrix.requires_grad = bias.requires_grad = True
            for start in range(0, len(self.rows), size):  # Only one block's graph is held.
                rows = slice(start, start + size)
                term = self.weights[rows] @ self.loss(F.linear(self.rows[rows], matrix, bias), rows)
                term.backward()
                value += term.item()
            scaled.grad, scaled_bias.grad = step * matrix.grad, bias_step * bias.grad
            return value

        _minimise(objective, [scaled, scaled_bias, *others], self.tol)
        self.matrix, self.bias = step * scaled, bias_step * scaled_bias
        matrix = self.matrix.T if self.axes is None else self.axes @ self.matrix.T
        return matrix, self.bias - self.mean @ matrix


def _principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of `rows.T @ rows`, within the span of the rows."""
    if len(rows) < rows.shape[1]:
        span, triangle = torch.linalg.qr(rows.T)
        values, axes = _principal_axes(triangle.T)
        return values, span @ axes
    values, axes = torch.linalg.eigh((rows.T @ rows).double())
    return values.clamp(min=0).to(rows.dtype), axes.to(rows.dtype)


def _minimise(objective: Callable[[], float], unknowns: list[Tensor], tol: float) -> None:
    # Its own tolerances are absolute, and one of them serves for both steps and values.
    optimizer = torch.optim.LBFGS(
        unknowns,
        max_iter=_ITERATIONS_A_ROUND,
        max_eval=2 * _ITERATIONS_A_ROUND,
        tolerance_grad=0,
        tolerance_change=0,
        history_size=_ITERATIONS_A_ROUND,
        line_search_fn="strong_wolfe",
    )
    values = []

    def evaluate() -> float:
        optimizer.zero_grad()
        values.append(objective())
        return values[-1]

    for _ in range(_MAX_ROUNDS):
        if optimizer.step(evaluate) - min(values) <= max(tol * min(values), _NEGLIGIBLE):
            return
    warnings.warn(
        f"the fit did not converge in {_MAX_ROUNDS * _ITERATIONS_A_ROUND} iterations: "
        "regularise it more",
        ConvergenceWarning,
        stacklevel=2,
    )
