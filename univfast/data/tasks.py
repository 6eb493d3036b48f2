"""Classification tasks, read from folders laid out as `train/<class>/` and `test/<class>/`."""

import os
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from univfast.data.images import IMAGE_SUFFIXES


@dataclass(frozen=True, eq=False)
class Split:
    """Image files, and for each the index of its class in `Task.classes`."""

    images: tuple[Path, ...]
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.images)


@dataclass(frozen=True, eq=False)
class Task:
    """A named classification problem; `source` is where it was read from."""

    name: str
    source: Path
    classes: tuple[str, ...]
    train: Split
    test: Split


def load_task(folder: str | os.PathLike[str]) -> Task:
    """List the images of a task folder, without opening them.

    Classes are matched by name across the splits, and may be absent from test. Names that start
    with a dot are ignored, as are files without an image extension.
    """
    folder = Path(folder)
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise ValueError(f"the task {folder} {problem}")
    train, test = _images_by_class(folder / "train"), _images_by_class(folder / "test")
    if len(train) < 2:
        raise ValueError(f"{folder / 'train'} has one class, and a task needs at least two")
    if unseen := sorted(test.keys() - train.keys()):
        raise ValueError(f"{folder} has test classes with no training image: {', '.join(unseen)}")

    classes = tuple(sorted(train))
    source = Path(os.path.abspath(folder))  # noqa: PTH100  # resolve() would rename a link.
    return Task(_name(source), source, classes, _split(train, classes), _split(test, classes))


def _images_by_class(split_folder: Path) -> dict[str, list[Path]]:
    if not split_folder.is_dir():
        raise ValueError(
            f"{split_folder} is missing: a task is a folder with train/<class>/ and test/<class>/"
        )
    by_class: dict[str, list[Path]] = {}
    unlabelled = []
    for image in _find_images(split_folder):
        if image.parent == split_folder:
            unlabelled.append(image)
        else:
            class_folder = Path(image.relative_to(split_folder).parts[0])
            by_class.setdefault(_name(class_folder), []).append(image)
    if not by_class:
        raise ValueError(f"{split_folder} has no class folder with images in it")
    if unlabelled:
        message = f"ignoring {len(unlabelled)} image(s) in no class folder, such as {unlabelled[0]}"
        warnings.warn(message, stacklevel=3)
    return by_class


def _find_images(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the images at any depth, in an order that does not depend on the file system."""
    target = folder.resolve()
    if target in ancestors:
        raise ValueError(f"{folder} links to a folder that contains it")
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _find_images(entry, (*ancestors, target))
        elif entry.suffix.lower() in IMAGE_SUFFIXES:
            yield entry


def _name(folder: Path) -> str:
    """The folder's name as valid text, with accents spelt one way whichever system made it."""
    return unicodedata.normalize("NFC", os.fsencode(folder.name).decode(errors="backslashreplace"))


def _split(by_class: dict[str, list[Path]], classes: tuple[str, ...]) -> Split:
    groups = [by_class.get(name, []) for name in classes]
    images = tuple(image for group in groups for image in group)
    return Split(images, np.repeat(np.arange(len(classes)), [len(group) for group in groups]))
