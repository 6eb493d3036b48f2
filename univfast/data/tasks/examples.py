"""Images with the names of their classes, as the readers find them, and the task that they make."""

import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from univfast.data.images.decoding import ImageSource
from univfast.data.tasks.groups import number_groups
from univfast.data.tasks.splits import task_from_splits
from univfast.data.tasks.task import DIFFICULT, GroupColumn, Split, Task

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

_T = TypeVar("_T")


class Example(NamedTuple):
    """An image with the names of its classes, and of those that are `DIFFICULT` in it."""

    image: ImageSource
    classes: Sequence[str]
    difficult: Sequence[str] = ()
    group: str = ""


def task_from_examples(
    name: str,
    source: str,
    examples: Mapping[str, Sequence[Example]],
    multilabel: bool,
    seed: int,
    group_column: GroupColumn | None = None,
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

    ends = np.cumsum([len(split) for split in examples.values()])
    groups = dict(
        zip(examples, np.split(number_groups([e.group for e in every]), ends), strict=False)
    )
    splits = {
        role: Split(
            tuple(example.image for example in split),
            labels_of(split),
            groups=groups[role] if group_column else None,
        )
        for role, split in examples.items()
    }
    return task_from_splits(clean_name(name), source, classes, splits, seed, group_column)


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


def _warn_of_near_duplicates(source: str, classes: Sequence[str]) -> None:
    first_spelling: dict[str, str] = {}
    for label in classes:
        if (other := first_spelling.setdefault(label.casefold(), label)) != label:
            warnings.warn(f"{source}: {other!r} and {label!r} count as two classes", stacklevel=2)
            return
