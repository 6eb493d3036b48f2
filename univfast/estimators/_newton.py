"""The finite Newton method (Keerthi and DeCoste, 2005), for one SVM with the squared hinge."""

import numpy as np
from scipy.optimize import brentq
from sklearn.linear_model import ridge_regression

from univfast.ops.arrays import Array


def newton(
    X: Array, costs: Array, w: Array, tol: float, max_steps: int
) -> tuple[Array, float, int]:
    """Improves `w`; returns it, its relative duality gap and the number of steps taken.

    `costs` are the labels times each row's C. The rows inside the margin make the problem a ridge
    regression, and each step moves towards its solution.
    """
    labels, costs = np.sign(costs), np.abs(costs)
    if not np.isfinite(w).all():
        w = np.zeros_like(w)
    steps, previous = 0, np.inf
    while True:
        shortfalls = 1 - labels * (X @ w)
        inside = np.flatnonzero((shortfalls > 0) & (costs > 0))
        support, pulls = X[inside], 2 * costs[inside] * shortfalls[inside]
        objective = (w @ w + pulls @ shortfalls[inside]) / 2
        gradient = w - (pulls * labels[inside]) @ support
        gap = gradient @ gradient / 2  # to the dual point `pulls`
        gap = gap / (objective - gap) if gap < objective else np.inf
        if gap <= tol or steps == max_steps or objective >= previous:
            return w, gap, steps

        direction = -w
        if len(inside):
            direction += ridge_regression(
                support, labels[inside], 0.5, sample_weight=costs[inside], tol=1e-12
            )
        w = w + _best_length(w, direction, costs, shortfalls, labels * (X @ direction)) * direction
        steps, previous = steps + 1, objective


def _best_length(
    w: Array, direction: Array, costs: Array, shortfalls: Array, rates: Array
) -> float:
    def slope(length: float) -> float:
        losses = np.maximum(shortfalls - length * rates, 0)
        return (w + length * direction) @ direction - 2 * (costs * losses) @ rates

    return brentq(slope, 0, 1, disp=False) if slope(0) < 0 < slope(1) else 1.0
