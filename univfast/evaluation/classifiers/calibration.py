"""Temperatures that turn a probe's decisions into probabilities, fitted to held-out decisions.

A temperature is set so that the mean confidence equals the share of right answers. That share is
smoothed as by Laplace, so ten right answers of ten give a confidence of 11 in 12.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_MAX_DECISIONS = 1 << 22  # Rows beyond these would change little.
_RANGE = 1e3, 30.0  # How far a temperature may lie below and above the decisions' spread.
_BISECTIONS = 14
_LEAST_OWN_ANSWERS = 10  # With fewer, a label shares the temperature of all the labels.


def probabilities(decisions: Tensor, temperature: Tensor) -> Tensor:
    """A softmax under one temperature, or under `[2, labels]` of them a sigmoid for each label.

    Those are for the negative and the positive decisions. Platt's offset would fit the two as
    well, but would move the threshold: here a label is given just if its probability is over 1/2.
    """
    if temperature.ndim == 0:
        return (decisions / temperature).softmax(dim=-1)
    return (decisions / torch.where(decisions > 0, temperature[1], temperature[0])).sigmoid()


def fit_temperature(decisions: Tensor, truth: Tensor, default: Tensor) -> Tensor:
    """The temperature for `probabilities`, or `default` where the decisions cannot tell.

    Args:
        decisions: `[rows, classes]`, with NaN in the rows to ignore.
        truth: A class for each row, or `[rows, labels]` of bool.
    """
    rows = decisions[:, 0].isnan().logical_not().nonzero()[:, 0]
    if len(rows) > (most := max(_MAX_DECISIONS // decisions.shape[1], 1)):
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:most]]
    decisions, truth = decisions[rows].float(), truth[rows]
    if not len(rows):
        return default
    if truth.ndim == 2:
        sides = [(decisions <= 0, ~truth), (decisions > 0, truth)]
        by_side = [
            _for_answers(decisions.abs(), given, right, own)
            for (given, right), own in zip(sides, default, strict=True)
        ]
        return torch.stack(by_side)
    gaps = decisions - decisions.amax(dim=1, keepdim=True)
    accuracy = ((decisions.argmax(dim=1) == truth).sum() + 1) / (len(rows) + 2)
    fitted = _bisect(lambda t: (1 / (gaps / t).exp_().sum(1)).mean(), accuracy, -gaps.mean())
    return torch.where(gaps.any(), fitted, default)


def _for_answers(margins: Tensor, given: Tensor, right: Tensor, default: Tensor) -> Tensor:
    """Each label's temperature for one answer, yes or no, from the rows where it was `given`."""

    def fit(dim: int | tuple[int, int]) -> tuple[Tensor, Tensor]:
        def mean(values: Tensor) -> Tensor:
            return (values * given).sum(dim) / count.clamp(min=1)

        count = given.sum(dim)
        accuracy = ((right & given).sum(dim) + 1) / (count + 2)
        spread = mean(margins)
        return _bisect(lambda t: mean((margins / t).sigmoid()), accuracy, spread), count * (
            spread > 0
        )

    (own, counts), (shared, total) = fit(0), fit((0, 1))
    return torch.where(counts >= _LEAST_OWN_ANSWERS, own, torch.where(total > 0, shared, default))


def _bisect(confidence: Callable[[Tensor], Tensor], wanted: Tensor, spread: Tensor) -> Tensor:
    """The confidence falls as the temperature rises."""
    low, width = spread.log() - math.log(_RANGE[0]), math.log(math.prod(_RANGE))
    for _ in range(_BISECTIONS):
        width /= 2
        low = low + width * (confidence((low + width).exp()) > wanted)
    return (low + width / 2).exp()
