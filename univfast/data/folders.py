"""Tasks stored as `train/<class>/` with `test/<class>/` or `val/<class>/`, or just `<class>/`."""

import warnings
from collections.abc import Iterator
from pathlib import Path

from univfast.data.images import IMAGE_SUFFIXES
from univfast.data.tasks import SPLIT_NAMES, Example, Task, clean_name, task_from_examples

_ARCHIVE_LITTER = "__MACOSX"


def read_folders(name: str, folder: Path, seed: int) -> Task:
    """Names that start with a dot are ignored, as are files without an image extension."""
    splits = _split_folders(folder)
    if not splits:
        for child in _entries(folder):
            if child.is_dir() and "train" in _split_folders(child):
                raise ValueError(f"{folder} holds tasks, such as {child.name}: name each of them")
        splits = {"train": folder}
    examples = {role: class_examples(split) for role, split in splits.items()}
    return task_from_examples(name, str(folder), examples, multilabel=False, seed=seed)


def class_examples(folder: Path) -> list[Example]:
    """The images of each class folder, at any depth."""
    examples, unlabelled = [], []
    for entry in _entries(folder):
        if entry.is_dir():
            classes = (clean_name(entry.name),)
            examples += [Example(i, classes) for i in find_images(entry, (folder.resolve(),))]
        elif entry.suffix.lower() in IMAGE_SUFFIXES:
            unlabelled.append(entry)
    if not examples:
        raise ValueError(f"{folder} has no class folder with images in it")
    if unlabelled:
        message = f"ignoring {len(unlabelled)} image(s) in no class folder, such as {unlabelled[0]}"
        warnings.warn(message, stacklevel=2)
    return examples


def find_images(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the images at any depth, in an order that does not depend on the file system."""
    target = folder.resolve()
    if target in ancestors:
        raise ValueError(f"{folder} links to a folder that contains it")
    for entry in _entries(folder):
        if entry.is_dir():
            yield from find_images(entry, (*ancestors, target))
        elif entry.suffix.lower() in IMAGE_SUFFIXES:
            yield entry


def _split_folders(folder: Path) -> dict[str, Path]:
    splits: dict[str, Path] = {}
    for entry in _entries(folder):
        role = SPLIT_NAMES.get(entry.name.lower())
        if role and entry.is_dir() and splits.setdefault(role, entry) != entry:
            raise ValueError(f"{splits[role]} and {entry} are both the {role} split: keep one")
    if len(splits) == 1 and not any(e.is_dir() for e in _entries(*splits.values())):
        return {}  # A class may well be called "train".
    return splits


def _entries(folder: Path) -> list[Path]:
    visible = (e for e in folder.iterdir() if e.name[0] != "." and e.name != _ARCHIVE_LITTER)
    return sorted(visible, key=lambda entry: entry.name)
