"""The finite Newton method (Keerthi and DeCoste, 2005), for SVMs with the squared hinge.

The rows inside the margin make a problem a ridge regression, and each step moves towards its
solution. Problems step together, so that each product with the rows serves them all.
"""

import numpy as np
import torch
from sklearn.linear_model import ridge_regression

from univfast.common.arrays import Array
from univfast.ops import backends

_HESSIAN_ELEMENTS = 1 << 24  # kept at one time
_LINE_SEARCH_STEPS = 20
_LENGTH_TOLERANCE = 1e-9  # A step just past a heavy row's margin can raise the objective manyfold.
_KERNEL_PRODUCTS = 1 << 26  # in a step, up to which the C++ form is the faster


def is_tiny(X: Array) -> bool:
    """Whether this method, in C++, is quicker than descent even on an easy problem."""
    return 16 * _step_products(X) <= _KERNEL_PRODUCTS


def _step_products(X: Array) -> float:
    """Of a Hessian and its factor. The C++ form takes only dense rows."""
    return sum(X.shape) * X.shape[1] ** 2 if isinstance(X, np.ndarray) else np.inf


def newton(
    X: Array, costs: Array, planes: Array, tol: float, max_steps: Array
) -> tuple[Array, Array, Array]:
    """Improves `planes`; returns them, their relative duality gaps and the steps that each took.

    `costs` [problems, rows] are the labels times each row's C.
    """
    planes = np.where(np.isfinite(planes).all(1, keepdims=True), planes, 0)
    if _step_products(X) <= _KERNEL_PRODUCTS:
        results = planes, np.empty(len(planes)), np.zeros_like(max_steps)
        rows, own, *rest = map(torch.from_numpy, (X, costs, max_steps, *results))
        backends.run_on_cpu("svm_newton", rows, own, tol, *rest)
        return results
    size = max(1, _HESSIAN_ELEMENTS // X.shape[1] ** 2)
    groups = [slice(start, start + size) for start in range(0, len(costs), size)]
    solved = [_solve(X, costs[own], planes[own], tol, max_steps[own]) for own in groups]
    planes, gaps, steps = map(np.concatenate, zip(*solved, strict=True))
    return planes, gaps, steps


def _solve(
    X: Array, costs: Array, planes: Array, tol: float, max_steps: Array
) -> tuple[Array, Array, Array]:
    gaps, objectives = np.full((2, len(planes)), np.inf)
    steps = np.zeros_like(max_steps)
    ridges = [_Ridge(X, own) for own in costs]
    pending, labels, weights = np.arange(len(planes)), np.sign(costs), 2 * np.abs(costs)
    while True:
        w = planes[pending]
        shortfalls = 1 - labels * (w @ X.T)
        pulls = weights * np.maximum(shortfalls, 0)
        objective = (np.vecdot(w, w) + np.vecdot(pulls, shortfalls)) / 2
        gradients = w - (pulls * labels) @ X
        gap = np.vecdot(gradients, gradients) / 2  # to the dual point `pulls`
        gap = np.divide(gap, objective - gap, out=np.full_like(gap, np.inf), where=gap < objective)
        going = (gap > tol) & (steps[pending] < max_steps[pending])
        going &= objective < objectives[pending]
        gaps[pending], objectives[pending] = gap, objective
        if not going.any():
            return planes, gaps, steps

        directions = np.stack(
            [
                ridges[pending[i]].direction(w[i], gradients[i], pulls[i] > 0)
                for i in going.nonzero()[0]
            ]
        )
        if not going.all():
            pending, labels, weights = pending[going], labels[going], weights[going]
            w, shortfalls = w[going], shortfalls[going]
        rates = labels * (directions @ X.T)
        planes[pending] += _best_lengths(w, directions, weights, shortfalls, rates) * directions
        steps[pending] += 1


class _Ridge:
    """The regression on the rows inside one problem's margin, few of which change in a step."""

    def __init__(self, X: Array, costs: Array) -> None:
        self.X, self.costs = X, costs
        self.inside, self.hessian = np.zeros(len(costs), bool), np.zeros(())

    def direction(self, w: Array, gradient: Array, inside: Array) -> Array:
        """From `w` to the regression's solution."""
        count = int(np.count_nonzero(inside))
        if count == 0:
            return -w
        if not isinstance(self.X, np.ndarray) or len(w) > max(3 * count, 256):
            # There a Hessian would be too large: this works on the rows' products, or iterates.
            labels, weights = np.sign(self.costs[inside]), np.abs(self.costs[inside])
            return (
                ridge_regression(self.X[inside], labels, 0.5, sample_weight=weights, tol=1e-12) - w
            )
        if np.count_nonzero(inside != self.inside) >= count:
            self.hessian = self._curvature(inside)
        else:
            self.hessian += self._curvature(inside & ~self.inside)
            self.hessian -= self._curvature(self.inside & ~inside)
        self.inside = inside
        # The second term keeps it invertible where rounding swallows the first.
        return -np.linalg.solve(
            self.hessian + np.diag(1 + 1e-14 * self.hessian.diagonal()), gradient
        )

    def _curvature(self, chosen: Array) -> Array:
        rows = self.X[chosen]
        rows *= np.sqrt(2 * np.abs(self.costs[chosen, None]))
        return rows.T @ rows


def _best_lengths(
    w: Array, directions: Array, weights: Array, shortfalls: Array, rates: Array
) -> Array:
    """[problems, 1]. The slope is piecewise linear, so Newton's method soon finds its zero."""
    along, squares = np.vecdot(w, directions), np.vecdot(directions, directions)
    drives, stiffness = weights * rates * shortfalls, weights * rates * rates
    lengths, low, high = np.ones(len(w)), np.zeros(len(w)), np.full(len(w), np.inf)
    for _ in range(_LINE_SEARCH_STEPS):
        inside = (shortfalls > lengths[:, None] * rates).astype(float)
        curvature = squares + np.vecdot(inside, stiffness) + np.finfo(float).tiny
        zeros = (np.vecdot(inside, drives) - along) / curvature
        moving = np.abs(zeros - lengths) > _LENGTH_TOLERANCE * lengths
        if not moving.any():
            return zeros[:, None]
        low = np.where(moving & (zeros > lengths), lengths, low)
        high = np.where(moving & (zeros < lengths), lengths, high)
        lengths = np.where(~moving | (low < zeros) & (zeros < high), zeros, (low + high) / 2)
    return np.where(moving, low, lengths)[:, None]  # Up to `low`, the objective falls.
