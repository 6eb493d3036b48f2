"""Fitted probes as modules: unit features `[B, D]` in, decisions `[B, classes]` out.

The highest decision names the class. In a multi-label task, each positive one names a label.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from univfast.evaluation.classifiers.calibration import fit_temperature, probabilities
from univfast.ops.neighbors import PreparedBank

# DINO's weighted vote: a neighbour counts exp(cosine / temperature).
NEIGHBOR_TEMPERATURE = 0.07
# What calibration finds on most tasks. The first is in lengths of a hyperplane's normal.
_USUAL_LINEAR_TEMPERATURE = 0.03
_USUAL_ODDS_OF_UNANIMITY = 50
_ONE_SHOT_CAUTION = 3  # times the usual temperature, where no row could be held out


class Head(nn.Module):
    """`temperature` is one number, or `[2, labels]` in a multi-label task."""

    temperature: Tensor

    def probabilities(self, decisions: Tensor) -> Tensor:
        """`[B, classes]`, in the decisions' order. They sum to 1, or else each is of one label."""
        return probabilities(torch.as_tensor(decisions).to(self.temperature), self.temperature)

    def calibrate(self, held_out: Tensor, truth: Tensor) -> None:
        """Takes the arguments of `fit_temperature`."""
        usual = self.usual_temperature(multilabel=truth.ndim == 2)
        self.temperature = fit_temperature(held_out, truth, _ONE_SHOT_CAUTION * usual)

    def usual_temperature(self, multilabel: bool) -> Tensor:
        """One that is about right for most tasks."""
        raise NotImplementedError


class LinearHead(Head):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)
        self.bias = nn.Buffer(bias)
        self.temperature = nn.Buffer(self.usual_temperature(multilabel=False))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def usual_temperature(self, multilabel: bool) -> Tensor:
        if multilabel:
            lengths = self.weight.norm(dim=1).repeat(2, 1)
        else:
            lengths = (self.weight - self.weight.mean(0)).norm(dim=1).mean()
        return torch.where(lengths > 0, _USUAL_LINEAR_TEMPERATURE * lengths, 1).float()


class NeighborHead(Head):
    """Decides by each class's share of the k nearest training rows' votes, less a half.

    `weights` multiplies each row's vote. Heads that are given one `PreparedBank` share its work.
    """

    def __init__(
        self, bank: Tensor | PreparedBank, members: Tensor, k: Tensor, weights: Tensor | None = None
    ) -> None:
        super().__init__()
        self._prepared = bank if isinstance(bank, PreparedBank) else PreparedBank(bank)
        self.register_load_state_dict_post_hook(NeighborHead._prepare_anew)
        self.bank = nn.Buffer(self._prepared.rows)
        self.members = nn.Buffer(members)  # [rows, classes] of bool
        self.k = nn.Buffer(k)
        self.weights = nn.Buffer(self.bank.new_ones(len(members)) if weights is None else weights)
        self.temperature = nn.Buffer(self.usual_temperature(multilabel=False))
        self._voters = int(k)  # An exported graph cannot take a shape from a buffer's value.

    def forward(self, features: Tensor) -> Tensor:
        squared_distances, neighbors = self._nearest(features)
        closeness = -squared_distances / (2 * NEIGHBOR_TEMPERATURE)
        weights = (closeness + self.weights[neighbors].log()).softmax(dim=1)
        votes = weights.new_zeros(features.shape[0], self.members.shape[1])
        for place in range(self._voters):
            votes += weights[:, place, None] * self.members[neighbors[:, place]]
        return votes - 0.5

    def usual_temperature(self, multilabel: bool) -> Tensor:
        classes = self.members.shape[1]
        if multilabel:
            return self.bank.new_full((2, classes), 0.5 / math.log(_USUAL_ODDS_OF_UNANIMITY))
        return self.bank.new_tensor(1 / math.log(_USUAL_ODDS_OF_UNANIMITY * max(classes - 1, 1)))

    def _prepare_anew(self, *_: object) -> None:
        self._prepared = PreparedBank(self.bank)

    def _nearest(self, features: Tensor) -> tuple[Tensor, Tensor]:
        if not torch.compiler.is_exporting():
            if self._prepared.rows.data_ptr() != self.bank.data_ptr():  # as after `to`
                self._prepare_anew()
            return self._prepared.search(features, self._voters)
        # An exported file runs without our kernels. The vote ignores a query's own length.
        distances = self.bank.square().sum(1) - 2 * features @ self.bank.T
        return distances.topk(self._voters, largest=False)


def load_head(tensors: dict[str, Tensor], multilabel: bool = False) -> Head:
    """`multilabel` matters only to a head from results of format 1, which has no temperature."""
    own = {name: tensor for name, tensor in tensors.items() if name != "temperature"}
    head = NeighborHead(**own) if "bank" in own else LinearHead(**own)
    stored = tensors.get("temperature")
    head.temperature = head.usual_temperature(multilabel) if stored is None else stored
    return head
