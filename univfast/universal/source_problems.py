"""A source problem: images, and the labels that a network is trained to give them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from univfast.common.labels import as_labels
from univfast.data import Task, load_task
from univfast.estimators.validation import as_rows
from univfast.features import embed_images
from univfast.features.backbones.embedder import ImageModel
from univfast.training.images import Images


@dataclass(frozen=True, eq=False)
class SourceProblem:
    """Make one with `SourceProblem.of`, and others from it by grouping or splitting its classes.

    Attributes:
        labels: Each image's index in `classes`. Every class has an image.
        name: Names the stage that trains on it, and so its checkpoint and its initial weights.
    """

    images: Images = field(repr=False)
    labels: NDArray[np.int64] = field(repr=False)
    classes: tuple[str, ...]
    name: str = "original"

    @classmethod
    def of(cls, images: Any, labels: Any = None) -> Self:
        """From the training split of a task or of a path to one, or from images and labels.

        Args:
            images: With `labels`: files, or `[N, 3, H, W]` of bytes or of floats in [0, 1].
            labels: A name or a whole number for each image.
        """
        if labels is None:
            if not isinstance(images, Task | str | os.PathLike):
                raise TypeError(f"expected a task, or labels for the {type(images).__name__}")
            task = images if isinstance(images, Task) else load_task(images)
            if task.multilabel or not task.train.images:
                raise ValueError(f"{task.name} is no source: it needs images with one label each")
            images, labels = task.train.images, np.array(task.classes)[task.train.labels]
        return cls(Images.fitted(images), np.empty(0, np.int64), ()).relabelled(labels, "original")

    def relabelled(self, labels: Any, name: str) -> Self:
        """The same images with other labels, a name or a whole number for each."""
        labels = as_labels("labels", labels, len(self.images))
        if labels.dtype.kind not in "biuU":
            raise TypeError(f"labels must be names or whole numbers, got {labels.dtype}")
        classes, numbers = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(
                f"a source problem needs at least two classes, and {name} has {classes.tolist()}"
            )
        return replace(self, labels=numbers, classes=tuple(map(str, classes)), name=name)

    def grouped(self, groups: Any, name: str) -> Self:
        """The same images, each with its class's group: by name, or in the order of `classes`."""
        if isinstance(groups, Mapping):
            groups = {str(label): group for label, group in groups.items()}
            if missing := [label for label in self.classes if label not in groups]:
                raise ValueError(f"groups lacks {len(missing)} classes, such as {missing[0]!r}")
            groups = [groups[label] for label in self.classes]
        return self.relabelled(as_labels("groups", groups, len(self.classes))[self.labels], name)

    def members(self, finer: "SourceProblem") -> dict[str, list[str]]:
        """For each class, the classes that `finer` gives to its images."""
        self.check_same_images(finer)
        members: dict[str, list[str]] = {name: [] for name in self.classes}
        for own, other in np.unique([self.labels, finer.labels], axis=1).T:
            members[self.classes[own]].append(finer.classes[other])
        return members

    def check_same_images(self, other: "SourceProblem") -> None:
        """Refuse a problem that labels another set of images."""
        if other.images is not self.images:
            raise ValueError(
                f"{self.name} and {other.name} must label the same images: "
                "make one from the other, by a grouping or with `relabelled`"
            )

    def features(self, model: Any, device: str | torch.device | None = None) -> Tensor:
        """`[images, D]` on the CPU, from a model or its name. Ready features are only checked."""
        if isinstance(model, ImageModel):
            model = embed_images(model, self.images.as_list(), device=device)
        rows = as_rows("features", model).cpu().float()
        if len(rows) != len(self.images):
            raise ValueError(
                f"expected features for each of {len(self.images)} images, got {len(rows)} rows"
            )
        return rows


def check_problem(problem: object) -> None:
    if not isinstance(problem, SourceProblem):
        raise TypeError(
            f"expected a SourceProblem, got {type(problem).__name__}: see SourceProblem.of"
        )
