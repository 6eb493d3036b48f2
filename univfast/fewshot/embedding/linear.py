"""Fit an affine map under a smooth loss and a squared penalty, with no learning rate to choose."""

import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

_ROWS_AT_ONCE = 512
_MAX_ROUNDS, _ITERATIONS_A_ROUND = 200, 5
_TOLERANCE = 1e-4  # of the objective's relative fall in a round


def fit_affine(
    features: Tensor,
    weights: Tensor,
    outputs: int,
    loss: Callable[[Tensor, slice], Tensor],
    penalty: float,
    curvature: float,
    others: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    """Minimise `sum_i weights_i loss_i(x_i W + b) + penalty s |W|^2` by L-BFGS, and return W, b.

    s is the features' mean squared distance from their mean, so that their unit does not matter.

    Args:
        loss: Takes the outputs of some rows and their slice, and returns each row's loss.
        curvature: About half the loss's second derivative. The search runs in coordinates that
            make the objective round if that is exact.
        others: Further tensors that the loss depends on, which are fitted in place.
    """
    mean = weights @ features / weights.sum()
    if (features == features[0]).all():
        raise ValueError("the items of X are all the same")
    centred = features - mean
    scale = (weights @ centred.square().sum(1) / weights.sum()).sqrt()
    centred /= scale
    variances, axes = _principal_axes(centred * weights.sqrt()[:, None])
    steps = (curvature * variances + penalty).rsqrt()
    whitened, bias_step = centred @ (axes * steps), (curvature * weights.sum()).rsqrt()
    matrix = features.new_zeros(len(steps), outputs, requires_grad=True)
    bias = features.new_zeros(outputs, requires_grad=True)

    def terms() -> Iterator[Tensor]:
        yield penalty * (steps[:, None] * matrix).square().sum()
        for start in range(0, len(features), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            yield weights[rows] @ loss(torch.addmm(bias * bias_step, whitened[rows], matrix), rows)

    _minimise(terms, [matrix, bias, *others])
    coefficients = (axes * steps / scale) @ matrix.detach()
    return coefficients, bias.detach() * bias_step - mean @ coefficients


def _principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of `rows.T @ rows`, within the span of the rows."""
    if len(rows) < rows.shape[1]:
        span, triangle = torch.linalg.qr(rows.T)
        values, axes = _principal_axes(triangle.T)
        return values, span @ axes
    values, axes = torch.linalg.eigh((rows.T @ rows).double())
    return values.clamp(min=0).to(rows.dtype), axes.to(rows.dtype)


def _minimise(terms: Callable[[], Iterator[Tensor]], unknowns: list[Tensor]) -> None:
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

    def objective() -> float:
        optimizer.zero_grad()
        values.append(0.0)
        for term in terms():  # One at a time, so that only one block's graph is held.
            term.backward()
            values[-1] += term.item()
        return values[-1]

    for _ in range(_MAX_ROUNDS):
        if optimizer.step(objective) - min(values) <= _TOLERANCE * min(values):
            return
    warnings.warn(
        f"the fit did not converge in {_MAX_ROUNDS * _ITERATIONS_A_ROUND} iterations: "
        "regularise it more",
        ConvergenceWarning,
        stacklevel=2,
    )
