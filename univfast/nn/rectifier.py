"""A layer that fuses experts, and rectifies each prediction with the setting that suits it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from univfast import ops
from univfast.common.arrays import as_floats
from univfast.common.checks import check_integer, check_shape
from univfast.ops.reference import neighbors as reference


class Neighborhood(NamedTuple):
    """All that decides the rectification of Q predictions."""

    fused: Tensor  # [Q, C]
    distances: Tensor  # [Q, K], squared
    indices: Tensor  # [Q, K]
    settings: Tensor  # [Q, 3]: k, alpha and bandwidth


def keys_of(probabilities: Tensor) -> Tensor:
    """[n, experts, C] -> [n, experts * C]. Distances between square roots are Hellinger's."""
    return probabilities.detach().sqrt().flatten(1)


class AdaptiveRectification(nn.Module):
    """A fitted `Rectifier` as a layer; `Rectifier.as_layer()` builds it.

    Takes probabilities [Q, C] or [Q, experts, C]. Gradients pass through the experts' own share of
    the result, and not through the vote.

    Args:
        bank_keys: [M, experts * C].
        bank_labels: Classes [M].
        weights: The experts' shares [experts].
        settings: Rows of (k, alpha, bandwidth), [S, 3].
        losses: Each bank item's loss under each setting, [M, S]. Not needed for one setting.
        n_judges: How many of the nearest bank items choose a prediction's setting.
    """

    bank_keys: Tensor
    bank_labels: Tensor
    weights: Tensor
    settings: Tensor
    losses: Tensor | None

    def __init__(
        self,
        bank_keys: Tensor,
        bank_labels: Tensor,
        weights: Tensor,
        settings: Tensor,
        losses: Tensor | None = None,
        n_judges: int = 50,
    ) -> None:
        super().__init__()
        check_shape("bank_keys", bank_keys, "M", "D")
        check_shape("bank_labels", bank_labels, len(bank_keys))
        check_shape("weights", weights, "experts")
        check_shape("settings", settings, 1 if losses is None else "S", 3)
        if losses is not None:
            check_shape("losses", losses, len(bank_keys), len(settings))
        self.register_buffer("bank_keys", bank_keys)
        self.register_buffer("bank_labels", bank_labels)
        self.register_buffer("weights", weights)
        self.register_buffer("settings", settings)
        self.register_buffer("losses", losses)
        self.n_judges = 0 if losses is None else check_integer("n_judges", n_judges, 1)
        self.reach = min(max(self.n_judges, int(settings[:, 0].max())), len(bank_keys))

    def forward(self, probabilities: Tensor) -> Tensor:
        """The rectified probabilities [Q, C]."""
        return self.vote(self.look_up(probabilities))

    def look_up(self, probabilities: Tensor) -> Neighborhood:
        """Fuses the experts, finds each prediction's neighbours, and chooses its setting."""
        probabilities = as_floats("probabilities", probabilities)
        experts = len(self.weights)
        if probabilities.ndim == 2 and experts == 1:
            probabilities = probabilities[:, None]
        classes = self.bank_keys.shape[1] // experts
        check_shape("probabilities", probabilities, "Q", experts, classes)
        probabilities = probabilities.to(self.bank_keys.dtype)
        distances, indices = ops.knn(keys_of(probabilities), self.bank_keys, self.reach)
        if self.losses is None:
            settings = self.settings.expand(len(indices), 3)
        else:
            local = nn.functional.embedding_bag(indices[:, : self.n_judges], self.losses)
            settings = self.settings[local.argmin(1)]
        fused = (self.weights[:, None] * probabilities).sum(1, dtype=distances.dtype)
        return Neighborhood(fused, distances, indices, settings.to(distances.dtype))

    def vote(self, found: Neighborhood) -> Tensor:
        """Blends the fused probabilities with the labels of the neighbours that `look_up` found."""
        fused, distances, indices, settings = found
        with torch.autocast(fused.device.type, enabled=False):
            return reference.vote(fused, distances, indices, self.bank_labels, settings)

    def extra_repr(self) -> str:
        bank = list(self.bank_keys.shape)
        return f"bank={bank}, experts={len(self.weights)}, settings={len(self.settings)}"
