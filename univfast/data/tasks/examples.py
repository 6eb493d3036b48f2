"""Images with the names of their classes, as the readers find them, and the task that they make."""

import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from univfast.data.images.decoding import ImageSource
from univfast.data.tasks.groups import with_groups
from univfast.data.tasks.splits import task_from_splits
from univfast.data.tasks.task import DIFFICULT, GroupColumn, Split, Task

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# `datasets` knows these too, but they give way to the others.
HUB_SPLIT_NAMES = {**SPLIT_NAMES, "dev": "val", "eval": "test", "evaluation": "test"}
# What stands for a test image's label where it is withheld, unless a training class has the name.
PLACEHOLDERS = frozenset(("-1", "?", "-", "none", "unknown", "unlabeled", "unlabelled", "test"))

_T = TypeVar("_T")
_EVERY_SPLIT = ContextVar("every_split", default=False)


class Label(NamedTuple):
    """The names of an image's classes, and of those that are `DIFFICULT` in it."""

    classes: tuple[str, ...]
    difficult: tuple[str, ...] = ()


class Example(NamedTuple):
    """An image, the two parts of its `Label`, and the cell that names its group."""

    image: ImageSource
    classes: Sequence[str]
    difficult: Sequence[str] = ()
    group: Any = None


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
    splits = {
        role: Split(
            tuple(example.image for example in split), label_array(split, classes, multilabel)
        )
        for role, split in examples.items()
    }
    report_one_class(source, splits, classes)
    if group_column:
        splits = with_groups(splits, [example.group for example in every])
    return task_from_splits(clean_name(name), source, classes, splits, seed, group_column)


def label_array(
    rows: Sequence[Label | Example], classes: Sequence[str], multilabel: bool
) -> NDArray[np.int64]:
    """The labels as a `Split` holds them."""
    index = {name: position for position, name in enumerate(classes)}
    if not multilabel:
        return np.array([index[row.classes[0]] for row in rows], np.int64)
    matrix = np.zeros((len(rows), len(classes)), np.int64)
    for mark, lists in ((DIFFICULT, [r.difficult for r in rows]), (1, [r.classes for r in rows])):
        holders = np.repeat(np.arange(len(rows)), list(map(len, lists)))
        matrix[holders, [index[name] for names in lists for name in names]] = mark
    return matrix


@contextmanager
def every_split() -> Iterator[None]:
    """Let the tasks that are read meanwhile keep `val` beside `test`, as a part of it."""
    token = _EVERY_SPLIT.set(True)
    try:
        yield
    finally:
        _EVERY_SPLIT.reset(token)


def without_spare_split(source: str, splits: Mapping[str, _T]) -> Mapping[str, _T]:
    """Drop `val` where there is a `test`, and say so."""
    if _EVERY_SPLIT.get() or not {"val", "test"} <= splits.keys():
        return splits
    message = f"ignoring the val split of {source}: probes cross-validate on the train split"
    warnings.warn(message, stacklevel=2)
    return {role: split for role, split in splits.items() if role != "val"}


def report_unlabelled_split(source: str, role: str, labelled: Collection[str]) -> None:
    instead = next(
        (f"its {r} split" for r in ("test", "val") if r in labelled), "a draw from train"
    )
    message = f"the {role} split of {source} has no labels: testing on {instead}"
    warnings.warn(message, stacklevel=2)


def report_one_class(source: str, splits: Mapping[str, Split], classes: Sequence[str]) -> None:
    """Withheld labels are often written as one class."""
    for role in splits.keys() - {"train"}:
        labels = splits[role].labels
        if labels.ndim == 1 and len(labels) > 1 and (labels == labels[0]).all():
            message = (
                f"every {role} label of {source} is {classes[labels[0]]!r}: if that stands for "
                "withheld labels, the scores mean nothing, so remove the split"
            )
            warnings.warn(message, stacklevel=2)


def roles_in(name: object) -> set[str]:
    """The splits that the words of a name or path mention, as `seg_train` and `TestSet` do."""
    words = map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+", str(name)))
    return {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}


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
