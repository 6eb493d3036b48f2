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


def learning_norms(model: nn.Module) -> list[BatchNorm]:
    """The batch norms whose statistics a forward pass would now change."""
    norms = (part for part in model.modules() if isinstance(part, BatchNorm))
    return [n for n in norms if n.training and n.track_running_stats and n.momentum != 0]


@contextmanager
def averaging_statistics(model: nn.Module, processes: ProcessGroup) -> Iterator[None]:
    """Replace the statistics by their mean over the forward passes within, in all processes.

    Dropout is off, as it will be when they are used. A layer that no pass reaches keeps its own.
    """
    norms: list[Any] = learning_norms(model)
    before = [(norm.momentum, norm.num_batches_tracked.clone()) for norm in norms]
    dropouts = [part for part in model.modules() if isinstance(part, _DROPOUTS) and part.training]
    try:
        for norm in norms:
            norm.momentum = None  # A plain mean, whose first term replaces the old value.
            norm.num_batches_tracked.zero_()
        for dropout in dropouts:
            dropout.eval()
        yield
        if processes.size > 1:
            for statistic in (s for n in norms for s in (n.running_mean, n.running_var)):
                torch.distributed.all_reduce(statistic.div_(processes.size))
    finally:
        for norm, (momentum, count) in zip(norms, before, strict=True):
            norm.momentum = momentum
            norm.num_batches_tracked.copy_(count)
        for dropout in dropouts:
            dropout.train()
