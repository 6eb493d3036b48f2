"""The parts of episodic training: an episode's shape, and the prototypical loss."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from univfast.common.checks import check_integer
from univfast.evaluation import Episodes, draw_episodes

_INITIAL_SCALE = 5.0


@dataclass(frozen=True)
class EpisodeShape:
    ways: int
    shots: int
    queries: int

    def __post_init__(self) -> None:
        for name, least in (("ways", 2), ("shots", 1), ("queries", 1)):
            check_integer(name, getattr(self, name), least)

    def draw(self, labels: NDArray[Any], count: int, seed: int = 0) -> Episodes:
        return draw_episodes(labels, count, self.ways, self.shots, self.queries, seed=seed)

    def support_labels(self, device: torch.device) -> Tensor:
        return torch.arange(self.ways, device=device).repeat_interleave(self.shots)


def with_synthetic(
    features: Tensor, synthetic: Tensor | None, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Put the features `[E, S, M, D]` made from each probe after the real ones `[E, S, D]`."""
    if synthetic is None:
        return features, labels
    inherited = labels.repeat_interleave(synthetic.shape[2])
    return torch.cat([features, synthetic.flatten(1, 2)], 1), torch.cat([labels, inherited])


def class_means(features: Tensor, labels: Tensor) -> Tensor:
    """`[E, ways, D]` from features `[E, S, D]`."""
    members = F.one_hot(labels).to(features.dtype)
    return (members / members.sum(0)).T @ features


class PrototypeLoss(nn.Module):
    """The queries' cross-entropy, on distances to unit prototypes times a learned scale.

    On raw distances, the easiest way to lower the loss would be to shrink the features.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(_INITIAL_SCALE, device=device).log())

    def forward(self, support: Tensor, labels: Tensor, queries: Tensor, center: Tensor) -> Tensor:
        """For raw features. The queries `[E, Q, D]` come class by class."""
        with torch.autocast(support.device.type, enabled=False):
            support, queries = (F.normalize(x.float() - center, dim=2) for x in (support, queries))
            cosines = queries @ F.normalize(class_means(support, labels), dim=2).mT
        logits = 2 * self.log_scale.exp() * (cosines - 1)
        count, query_count, ways = logits.shape
        truth = torch.arange(ways, device=logits.device).repeat_interleave(query_count // ways)
        return F.cross_entropy(logits.flatten(0, 1), truth.repeat(count))
