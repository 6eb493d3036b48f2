"""A classification task: labelled images or features, parted into a training and a test split."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from univfast.common.sampling import Rows, first_of_each
from univfast.data.images.decoding import ImageSource

# In a matrix of labels: the class is there, but too hard to see for the image to count for it.
DIFFICULT = -1


@dataclass(frozen=True, eq=False)
class Split:
    """Images, or ready features by name, with their labels.

    Attributes:
        images: What `read_image` opens; none for ready features.
        features: Ready features `[rows, dimension]`, by name.
        labels: Each row's index in `Task.classes`, or for a multi-label task a matrix
            `[rows, classes]` of 1, 0 and -1, with which a row does not count for that class.
        groups: Related rows, such as one patient's, share a number, in both splits of a task.
            None if no rows are known to be related.
        stored_rows: Where the rows stood before any were taken out; None if they still do.
    """

    images: tuple[ImageSource, ...]
    labels: NDArray[np.int64]
    features: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    groups: NDArray[np.int64] | None = None
    stored_rows: Rows | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Rows) -> "Split":
        """The split with only these rows, in this order."""
        return Split(
            tuple(self.images[row] for row in rows) if self.images else (),
            self.labels[rows],
            {name: matrix[rows] for name, matrix in self.features.items()},
            None if self.groups is None else self.groups[rows],
            np.asarray(rows) if self.stored_rows is None else self.stored_rows[rows],
        )


class GroupColumn(NamedTuple):
    """Where a task's groups came from. It is `guessed` if only its name says that it holds them."""

    name: str
    guessed: bool


@dataclass(frozen=True, eq=False)
class Task:
    """A named classification problem, no group of which is in both splits.

    Attributes:
        name: What results call it.
        source: Where it was read from.
        classes: Their names, in the order of the labels.
        train: The training split.
        test: The test split.
        split_seed: The seed that drew the splits, or None if they were given.
        left_out: The test images that were dropped, each with a training image that it is
            related to.
        notes: What its reader warned of, such as images without a label.
    """

    name: str
    source: str
    classes: tuple[str, ...]
    train: Split
    test: Split
    tested_on: str = "its test split"
    split_seed: int | None = None
    group_column: GroupColumn | None = None
    left_out: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def multilabel(self) -> bool:
        """Whether an image may have any number of classes."""
        return self.train.labels.ndim == 2

    def row_name(self, row: int) -> str:
        """An image's name, or where its ready features stand. Training rows count first."""
        role, split = ("train", self.train) if row < len(self.train) else ("test", self.test)
        row -= len(self.train) * (role == "test")
        if split.images:
            return str(split.images[row])
        place = f"row {row if split.stored_rows is None else split.stored_rows[row]}"
        return place if self.split_seed is not None else f"{role} {place}"

    def with_shots(self, shots: int, seed: int) -> Self:
        """Keep `shots` random training images of each class, from as many groups as it has.

        More shots only add images.
        """
        rows = first_of_each(self.train.labels, shots, seed, self.train.groups)
        return replace(self, train=self.train.take(rows), split_seed=None)
