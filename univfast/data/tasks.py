"""Classification tasks, and the rules that every way of storing one shares."""

import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from univfast.data.images import ImageSource

# In a matrix of labels: the class is there, but too hard to see for the image to count for it.
DIFFICULT = -1
TEST_SHARE = 0.3

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

Rows = NDArray[np.int64]
_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Split:
    """Images, or ready features by name, with their labels.

    `labels` is each row's index in `Task.classes`, or for a multi-label task a matrix
    `[rows, classes]` of 1, 0 and `DIFFICULT`.
    """

    images: tuple[ImageSource, ...]
    labels: NDArray[np.int64]
    features: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Rows) -> "Split":
        images = tuple(self.images[row] for row in rows) if self.images else ()
        features = {name: matrix[rows] for name, matrix in self.features.items()}
        return Split(images, self.labels[rows], features)


@dataclass(frozen=True, eq=False)
class Task:
    """A named classification problem; `source` is where it was read from."""

    name: str
    source: str
    classes: tuple[str, ...]
    train: Split
    test: Split
    tested_on: str = "its test split"

    @property
    def multilabel(self) -> bool:
        return self.train.labels.ndim == 2

    def with_shots(self, shots: int, seed: int) -> Self:
        """Keep `shots` random training images of each class. More shots only add images."""
        return replace(self, train=self.train.take(first_of_each(self.train.labels, shots, seed)))


class Example(NamedTuple):
    """An image with the names of its classes, and of those that are `DIFFICULT` in it."""

    image: ImageSource
    classes: Sequence[str]
    difficult: Sequence[str] = ()


def task_from_examples(
    name: str, source: str, examples: Mapping[str, Sequence[Example]], multilabel: bool, seed: int
) -> Task:
    """Match classes by name across the splits `train`, `val` and `test`, of which one is needed."""
    examples = without_spare_split(source, examples)
    every = [example for split in examples.values() for example in split]
    classes = sorted({label for e in every for label in (*e.classes, *e.difficult)})
    _warn_of_near_duplicates(source, classes)
    index = {label: position for position, label in enumerate(classes)}

    def labels_of(split: Sequence[Example]) -> NDArray[np.int64]:
        if not multilabel:
            return np.array([index[example.classes[0]] for example in split], np.int64)
        matrix = np.zeros((len(split), len(classes)), np.int64)
        for row, example in zip(matrix, split, strict=True):
            row[[index[label] for label in example.difficult]] = DIFFICULT
            row[[index[label] for label in example.classes]] = 1
        return matrix

    splits = {
        role: Split(tuple(example.image for example in split), labels_of(split))
        for role, split in examples.items()
    }
    return task_from_splits(name, source, classes, splits, seed)


def task_from_splits(
    name: str, source: str, classes: Sequence[str], splits: Mapping[str, Split], seed: int
) -> Task:
    """Test on `test` or `val`, or else on a stratified draw from `train`."""
    if "train" not in splits:
        raise ValueError(f"{source} has no training images")
    train = splits["train"]
    if role := next((role for role in ("test", "val") if role in splits), None):
        test, tested_on = splits[role], f"its {role} split"
    else:
        held_out = _held_out(train.labels, seed)
        train, test = train.take(np.flatnonzero(~held_out)), train.take(np.flatnonzero(held_out))
        tested_on = f"a stratified {TEST_SHARE:.0%}, drawn with seed {seed}"

    trained = np.isin(np.arange(len(classes)), _memberships(train.labels)[1])
    if trained.sum() < 2:
        raise ValueError(f"{source} has one class to train on, and a task needs at least two")
    if not trained.all():
        unseen = ", ".join(np.array(classes)[~trained])
        raise ValueError(f"{source} has test classes with no training image: {unseen}")
    if not len(_memberships(test.labels)[0]):
        raise ValueError(f"{source} has too few labelled images to keep any for testing")
    return Task(clean_name(name), source, tuple(classes), train, test, tested_on)


def without_spare_split(source: str, splits: Mapping[str, _T]) -> Mapping[str, _T]:
    """Drop `val` where there is a `test`, and say so."""
    if not {"val", "test"} <= splits.keys():
        return splits
    message = f"ignoring the val split of {source}: probes cross-validate on the train split"
    warnings.warn(message, stacklevel=2)
    return {role: split for role, split in splits.items() if role != "val"}


def split_role(name: str, where: str) -> str:
    """Return `train`, `val` or `test` for any usual spelling of them."""
    if role := SPLIT_NAMES.get(name.strip().lower()):
        return role
    raise ValueError(f"{where}: the split must be train, val or test, got {name!r}")


def find_column(header: Sequence[str], names: Iterable[str], source: object) -> int:
    """Return the position of the first of `names` that the header has, in any letter case."""
    cells = [cell.strip().lower() for cell in header]
    for name in names:
        if cells.count(name) > 1:
            raise ValueError(f"{source} has two columns named {name!r}")
        if name in cells:
            return cells.index(name)
    raise ValueError(f"{source} needs a column {' or '.join(names)}, and has {', '.join(header)}")


def clean_name(name: str) -> str:
    """The name as valid text, with accents spelt one way whichever system wrote it."""
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text)


def first_of_each(labels: NDArray[np.int64], count: int, seed: int) -> Rows:
    """The rows that are among the first `count` of one of their classes, in a seeded order."""
    order = np.random.default_rng(seed).permutation(len(labels))
    rows, classes = _memberships(labels[order])
    by_class = np.argsort(classes, kind="stable")
    rows, classes = rows[by_class], classes[by_class]
    places = np.arange(len(rows)) - np.searchsorted(classes, classes)
    return np.unique(order[rows[places < count]])


def _warn_of_near_duplicates(source: str, classes: Sequence[str]) -> None:
    first_spelling: dict[str, str] = {}
    for label in classes:
        if (other := first_spelling.setdefault(label.casefold(), label)) != label:
            warnings.warn(f"{source}: {other!r} and {label!r} count as two classes", stacklevel=2)
            return


def _held_out(labels: NDArray[np.int64], seed: int) -> NDArray[np.bool_]:
    """Draw `TEST_SHARE` of each class, never its last image. An image counts for its rarest."""
    strata = labels
    if labels.ndim == 2:
        members = labels == 1
        rarest = np.where(members, members.sum(axis=0), np.inf).argmin(axis=1)
        strata = np.where(members.any(axis=1), rarest, -1)
    generator = np.random.default_rng(seed)
    held_out = np.zeros(len(labels), bool)
    for stratum in np.unique(strata):
        rows = generator.permutation(np.flatnonzero(strata == stratum))
        held_out[rows[: round(TEST_SHARE * len(rows))]] = True
    return held_out


def _memberships(labels: NDArray[np.int64]) -> tuple[Rows, ...]:
    """The row and the class of every label that is given."""
    return np.nonzero(labels == 1) if labels.ndim == 2 else (np.arange(len(labels)), labels)
