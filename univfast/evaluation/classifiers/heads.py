"""Fitted probes as modules: unit features `[B, D]` in, decisions `[B, classes]` out.

The highest decision names the class. In a multi-label task, each positive one names a label.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from univfast import ops

# DINO's weighted vote: a neighbour counts exp(cosine / temperature).
NEIGHBOR_TEMPERATURE = 0.07


class LinearHead(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)
        self.bias = nn.Buffer(bias)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


class NeighborHead(nn.Module):
    """Decides by each class's share of the k nearest training rows' votes, less a half.

    `weights` multiplies each row's vote.
    """

    def __init__(
        self, bank: Tensor, members: Tensor, k: Tensor, weights: Tensor | None = None
    ) -> None:
        super().__init__()
        self.bank = nn.Buffer(bank)
        self.members = nn.Buffer(members)  # [rows, classes] of bool
        self.k = nn.Buffer(k)
        self.weights = nn.Buffer(bank.new_ones(len(bank)) if weights is None else weights)

    def forward(self, features: Tensor) -> Tensor:
        squared_distances, neighbors = ops.knn(features, self.bank, int(self.k))
        closeness = -squared_distances / (2 * NEIGHBOR_TEMPERATURE)
        weights = (closeness + self.weights[neighbors].log()).softmax(dim=1)
        votes = torch.zeros(len(features), self.members.shape[1], device=features.device)
        for weight, neighbor in zip(weights.T, neighbors.T, strict=True):
            votes += weight[:, None] * self.members[neighbor]
        return votes - 0.5


def load_head(tensors: dict[str, Tensor]) -> nn.Module:
    return NeighborHead(**tensors) if "bank" in tensors else LinearHead(**tensors)
