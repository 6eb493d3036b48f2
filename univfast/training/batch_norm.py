"""Batch-norm statistics that belong to the present weights.

The running averages of a training still hold part of their starting values, and of what earlier
weights gave. After a few dozen steps, those parts can outweigh the rest.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from univfast.common.modules import BatchNorm
from univfast.common.processes import ProcessGroup

_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d
_FORGOTTEN = 0.05  # the share that earlier statistics keep in a running average


def trained_norms(model: nn.Module) -> set[BatchNorm]:
    """The batch norms whose statistics have moved from their starting values."""
    return {n for n in _tracking(model) if n.running_mean.any() or (n.running_var != 1).any()}


def stale_norms(model: nn.Module, trained: set[BatchNorm], steps: int) -> list[BatchNorm]:
    """The batch norms to recompute after that many steps.

    Those that came `trained` have seen more data than a few steps show, and wait until their
    running averages have forgotten it anyway.
    """
    return [
        norm
        for norm in _tracking(model)
        if norm.training
        and norm.momentum != 0
        and (norm not in trained or (1 - (norm.momentum or 0)) ** steps < _FORGOTTEN)
    ]


@contextmanager
def averaging_statistics(
    model: nn.Module, norms: list[Any], processes: ProcessGroup
) -> Iterator[None]:
    """Replace the norms' statistics by their mean over the passes within, in all processes.

    Dropout is off, as it will be when they are used. A layer that no pass reaches keeps its own.
    """
    before = {n: (n.momentum, n.num_batches_tracked.clone()) for n in _tracking(model)}
    dropouts = [part for part in model.modules() if isinstance(part, _DROPOUTS) and part.training]
    try:
        for norm in before:
            # None is a plain mean, whose first term replaces the old value.
            norm.momentum = None if norm in norms else 0.0
            norm.num_batches_tracked.zero_()
        for dropout in dropouts:
            dropout.eval()
        yield
        if processes.size > 1:
            for statistic in (s for n in norms for s in (n.running_mean, n.running_var)):
                torch.distributed.all_reduce(statistic.div_(processes.size))
    finally:
        for norm, (momentum, count) in before.items():
            norm.momentum = momentum
            norm.num_batches_tracked.copy_(count)
        for dropout in dropouts:
            dropout.train()


def _tracking(model: nn.Module) -> list[Any]:
    return [n for n in model.modules() if isinstance(n, BatchNorm) and n.track_running_stats]
