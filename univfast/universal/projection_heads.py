"""The projection heads that take image and text features into one space."""

import torch
from torch import Tensor, nn

from univfast.common.arrays import Array
from univfast.common.checks import check_shape
from univfast.common.eval_mode import eval_mode
from univfast.estimators.validation import as_rows, like

_ROWS_AT_ONCE = 4096


def embed(network: nn.Module, name: str, features: Array, width: int) -> Array:
    """Run `network` in eval mode over rows of any array kind, and return that kind."""
    rows = as_rows(name, features, min_rows=0)
    check_shape(name, rows, "n", width)
    weight = next(network.parameters())
    with eval_mode(network):
        blocks = [network(b.to(weight)).to(rows.device) for b in rows.split(_ROWS_AT_ONCE)]
    return like(features, torch.cat(blocks))


def perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """One hidden layer, on features scaled to unit length."""
    return nn.Sequential(
        UnitLength(),
        nn.Linear(inputs, hidden, bias=False),
        nn.BatchNorm1d(hidden),
        nn.ReLU(),
        nn.Dropout(),
        nn.Linear(hidden, outputs),
    )


class UnitLength(nn.Module):
    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.normalize(rows)
