"""Ridge regression to class labels in closed form, with exact leave-out errors. Plain torch.

It minimises `sum_i weights_i |x_i W + b - y_i|^2 + alpha |W|^2`, where y is 1 for a row's classes
and -1 for the others.
"""

import torch

from univfast.ops.ridge.dual import DualRidge, leave_out_residuals
from univfast.ops.ridge.primal import PrimalRidge
from univfast.ops.ridge.problem import Problem, Ridge, RoundingError

__all__ = ["Problem", "Ridge", "leave_out_residuals", "prepare_ridge"]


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
    return form(problem, least_alpha, torch.float64)
