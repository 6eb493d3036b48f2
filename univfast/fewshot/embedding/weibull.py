"""Maximum-likelihood Weibull fits to many small samples of distances at once."""

import math

import torch
from torch import Tensor

_MIN_SHAPE, _MAX_SHAPE = 0.01, 100.0
_BISECTIONS = 30


def fit_weibull(distances: Tensor) -> tuple[Tensor, Tensor]:
    """The shape k and the scale of each row's positive distances t. Zeros are left out.

        sum(t^k ln t) / sum(t^k) - 1 / k = mean(ln t)        scale = mean(t^k)^(1 / k)

    The left side rises with k. Equal distances have no root, and get the largest shape.
    """
    counted, longest = distances > 0, distances.amax(1, keepdim=True)
    count = counted.sum(1, keepdim=True).clamp(min=1)
    logs = torch.where(counted, distances / longest, 1).log()
    low, high = (torch.full_like(longest, end) for end in (_MIN_SHAPE, _MAX_SHAPE))
    for _ in range(_BISECTIONS):
        shape = (low * high).sqrt()
        powers = (shape * logs).exp() * counted
        left = (powers * logs).sum(1, True) / powers.sum(1, True) - 1 / shape
        beyond = left > logs.sum(1, True) / count
        low, high = torch.where(beyond, low, shape), torch.where(beyond, shape, high)
    return shape[:, 0], (longest * (powers.sum(1, True) / count) ** (1 / shape))[:, 0]


def weibull_median(distances: Tensor) -> Tensor:
    shape, scale = fit_weibull(distances)
    return scale * math.log(2) ** (1 / shape)
