"""One call of `fit`: the base classes, and the two ways of learning from them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from univfast.common.checks import check_integer
from univfast.evaluation import Episodes, draw_episodes, prototype_logits
from univfast.fewshot.augmentation.items import Items
from univfast.training import History, Training, seeded, train
from univfast.training.images import Augmentation

_FIRST_SCALE = 5.0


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


@dataclass(frozen=True, eq=False)
class Course:
    """Runs stages through the one training loop, and gathers their histories.

    Attributes:
        labels: For each item, its place in `classes`.
        augment: False for the baseline, which takes the same steps on real items alone.
        options: The augmenter's plain settings, on which a checkpoint depends.
    """

    items: Items
    labels: Tensor
    classes: NDArray[Any]
    training: Training
    jitter: Augmentation | None
    augment: bool
    validation: tuple[Items, Episodes] | None
    options: dict[str, Any]
    histories: dict[str, History]

    @property
    def names(self) -> NDArray[Any]:
        """Each item's class."""
        return self.classes[self.labels.cpu().numpy()]

    def jittered(self, inputs: Tensor) -> Tensor:
        """Crop images or clips at random. A clip's frames share one crop."""
        if self.jitter is None:
            return inputs
        return self.jitter(inputs.flatten(1, -3), inputs.shape[-2:]).view_as(inputs)

    def head(self, dim: int) -> nn.Module:
        """A new classifier of the base classes."""
        with seeded(self.training.seed):
            return nn.Linear(dim, len(self.classes)).to(self.items.device)

    def learn(
        self,
        name: str,
        parts: list[nn.Module],
        loss: Callable[[Tensor], Tensor],
        training: Training | None = None,
        count: int | None = None,
        **options: Any,
    ) -> None:
        """Train `parts`. The loss takes a batch of numbers below `count`, by default item rows."""
        model, training = nn.ModuleList(parts), training or self.training
        depends_on: dict[str, object] = {"settings": self.options, "jitter": repr(self.jitter)}
        depends_on |= {"augment": self.augment, "starting weights": model.state_dict()}
        if training.checkpoints is not None:
            depends_on |= {"items": self.items.fingerprints, "labels": self.labels}
            if self.validation:
                items, episodes = self.validation
                depends_on["validation"] = items.fingerprints, episodes.support, episodes.queries
        data = (torch.arange(count or len(self.items)),)
        self.histories[name] = train(
            model, data, loss, training, name=name, depends_on=depends_on, **options
        )

    def learn_classes(
        self,
        name: str,
        network: nn.Module,
        head: nn.Module,
        inputs: Callable[[Tensor], Tensor],
        training: Training | None = None,
        **options: Any,
    ) -> None:
        """Minimise the cross-entropy of the base classes, on the `inputs` made for some rows."""

        def loss(rows: Tensor) -> Tensor:
            return F.cross_entropy(head(network(self.jittered(inputs(rows)))), self.labels[rows])

        self.learn(name, [network, head], loss, training, **options)

    def learn_episodes(
        self,
        name: str,
        parts: list[nn.Module],
        shape: EpisodeShape,
        loss: Callable[[Tensor, Tensor], Tensor],
        **options: Any,
    ) -> None:
        """The loss takes the support and query rows of new episodes.

        As elsewhere, an epoch holds as many real items as there are, and a step `batch_size`.
        """
        names, device = self.names, self.items.device
        size = shape.ways * (shape.shots + shape.queries)

        def episode_loss(batch: Tensor) -> Tensor:
            episodes = shape.draw(names, len(batch), int(torch.randint(2**31, ())))
            rows = (torch.as_tensor(r, device=device) for r in (episodes.support, episodes.queries))
            return loss(*rows)

        training = replace(self.training, batch_size=max(1, self.training.batch_size // size))
        self.learn(name, parts, episode_loss, training, max(1, len(self.items) // size), **options)


def enlarged(features: Tensor, made: Tensor | None, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Put the features `[E, S, M, D]` made from each probe after the real ones `[E, S, D]`."""
    if made is None:
        return features, labels
    inherited = labels.repeat_interleave(made.shape[2])
    return torch.cat([features, made.flatten(1, 2)], 1), torch.cat([labels, inherited])


class PrototypeLoss(nn.Module):
    """The queries' cross-entropy, with distances in units of their spread times a learned scale.

    On raw distances, the easiest way to lower the loss would be to shrink the features.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(_FIRST_SCALE, device=device).log())

    def forward(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        """For queries `[E, Q, D]` that come class by class."""
        spread = queries.var(1).sum(1).clamp(min=1e-12)[:, None, None]
        logits = self.log_scale.exp() * prototype_logits(support, labels, queries) / spread
        count, asked, ways = logits.shape
        truth = torch.arange(ways, device=logits.device).repeat_interleave(asked // ways)
        return F.cross_entropy(logits.flatten(0, 1), truth.repeat(count))
