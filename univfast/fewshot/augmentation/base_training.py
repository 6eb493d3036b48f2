"""Training on the base classes: as a classifier of them all, or episode by episode."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from univfast.evaluation import Episodes
from univfast.fewshot.augmentation.episodic import EpisodeShape
from univfast.fewshot.augmentation.inputs import InputDataset
from univfast.training import History, Training, train
from univfast.training.images import Augmentation
from univfast.training.settings import seeded


@dataclass(frozen=True, eq=False)
class BaseTrainer:
    """Runs stages through the one training loop, and gathers their histories.

    Attributes:
        labels: For each item, its place in `classes`.
        augment: False for the baseline, which takes the same steps on real items alone.
        options: The augmenter's plain settings, on which a checkpoint depends.
    """

    items: InputDataset
    labels: Tensor
    classes: NDArray[Any]
    training: Training
    jitter: Augmentation | None
    augment: bool
    validation: tuple[InputDataset, Episodes] | None
    options: dict[str, Any]
    histories: dict[str, History]

    @property
    def class_names(self) -> NDArray[Any]:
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

    def train(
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

    def train_classifier(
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

        self.train(name, [network, head], loss, training, **options)

    def train_episodic(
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
        names, device = self.class_names, self.items.device
        size = shape.ways * (shape.shots + shape.queries)

        def episode_loss(batch: Tensor) -> Tensor:
            episodes = shape.draw(names, len(batch), int(torch.randint(2**31, ())))
            rows = (torch.as_tensor(r, device=device) for r in (episodes.support, episodes.queries))
            return loss(*rows)

        training = replace(self.training, batch_size=max(1, self.training.batch_size // size))
        self.train(name, parts, episode_loss, training, max(1, len(self.items) // size), **options)
