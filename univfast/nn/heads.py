"""A linear classifier that learns from unit-length codes as fast as from ordinary features."""

from typing import Any

import torch
from torch import Tensor, nn

from univfast.common.checks import check_number


class CodeClassifier(nn.Linear):
    """A linear layer on `scale * softshrink(codes, threshold)`. `replace_pooling` sets both.

    Optimisers are set for features whose entries are near 1. Those of a long code of unit length
    are far smaller, which `scale` makes up for. A signed square root is infinitely steep at zero,
    so its smallest entries would send huge gradients back, and `threshold` leaves those out.

    Both are buffers. Loading the state of a plain linear layer makes it compute what that did.
    """

    scale: Tensor
    threshold: Tensor

    def __init__(
        self, in_features: int, out_features: int, scale: float = 1.0, threshold: float = 0.0
    ) -> None:
        super().__init__(in_features, out_features)
        for name, value in {"scale": scale, "threshold": threshold}.items():
            number = value.item() if isinstance(value, Tensor) else value  # as a file has them
            self.register_buffer(name, torch.tensor(check_number(name, number, 0)))
        self.register_load_state_dict_pre_hook(_complete_plain_state)

    def forward(self, input: Tensor) -> Tensor:
        """Scores codes [..., in_features]."""
        threshold = self.threshold.to(input.dtype)
        return super().forward(self.scale * (input - input.clamp(-threshold, threshold)))


def _complete_plain_state(layer: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    if (weight := state.get(f"{prefix}weight")) is not None:
        state.setdefault(f"{prefix}scale", weight.new_ones(()))
        state.setdefault(f"{prefix}threshold", weight.new_zeros(()))
