"""Ridge regression to class labels in closed form, with exact leave-out errors. Plain torch.

It minimises `sum_i weights_i |x_i W + b - y_i|^2 + alpha |W|^2`, where y is 1 for a row's classes
and -1 for the others.
"""

import torch

from univfast.ops.ridge.dual import DualRidge
from univfast.ops.ridge.primal import PrimalRidge
from univfast.ops.ridge.problem import Problem, Ridge, RoundingError

__all__ = ["Problem", "Ridge", "prepare_ridge"]

_MAX_GRAM_SPREAD = 1e10  # A column's variance over the median's: it leaves the rest five digits.
_MAX_COVARIANCE_COLUMNS = 8192


def prepare_ridge(problem: Problem, least_alpha: float) -> Ridge:
    """Does the work that all penalties from `least_alpha` upwards share.

    It works on the products of the rows or of the columns, whichever are fewer, and in float32 if
    the features have no more than that and the equations are conditioned well enough.
    """
    wide = problem.weights.count_nonzero() <= problem.features.shape[1] + 1
    form = DualRidge if wide else PrimalRidge
    if not problem.needs_float64:
        try:
            return form(problem, least_alpha, torch.float32)
        except RoundingError:
            pass
    if wide and _has_huge_column(problem, least_alpha):
        form = PrimalRidge
    return form(problem, least_alpha, torch.float64)


def _has_huge_column(problem: Problem, least_alpha: float) -> bool:
    """Whether one would drown the rest in the rows' products. A covariance keeps them apart."""
    variances = problem.variances(problem.weights.nonzero()[:, 0])
    ratio = variances.max() / (variances.median() + least_alpha / len(variances))
    if ratio > _MAX_GRAM_SPREAD and len(variances) > _MAX_COVARIANCE_COLUMNS:
        raise ValueError(
            f"column {variances.argmax()} varies {ratio.sqrt():.0e} times as much as most, and "
            "would drown them: scale the columns first"
        )
    return bool(ratio > _MAX_GRAM_SPREAD)
