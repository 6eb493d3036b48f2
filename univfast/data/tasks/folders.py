"""Tasks stored as `train/<class>/` with `test/<class>/` or `val/<class>/`, or just `<class>/`."""

import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from univfast.data.images.decoding import IMAGE_SUFFIXES
from univfast.data.tasks.examples import SPLIT_NAMES, Example, clean_name, task_from_examples
from univfast.data.tasks.task import Task

_ARCHIVE_LITTER = "__MACOSX"


def read_folders(name: str, folder: Path, seed: int) -> Task:
    """Names that start with a dot are ignored, as are files without an image extension."""
    splits = _split_folders(folder)
    if splits:
        _warn_of_other_folders(folder, splits.values())
    else:
        _refuse_misnamed_splits(folder)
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
    if len(splits) == 1 and not _holds_folders(*splits.values()):
        return {}  # A class may well be called "train".
    return splits


def _refuse_misnamed_splits(folder: Path) -> None:
    """`seg_train/<class>/` and `seg_test/<class>/` would otherwise be scored as two classes."""
    nested = {
        SPLIT_NAMES[word]: entry.name
        for entry in _entries(folder)
        for word in map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+", entry.name))
        if word in SPLIT_NAMES and _holds_folders(entry)
    }
    if "train" in nested and len(set(nested.values())) > 1:
        names = " and ".join(sorted(nested.values()))
        raise ValueError(f"{names} in {folder} look like splits: name them train, test or val")


def _warn_of_other_folders(folder: Path, splits: Collection[Path]) -> None:
    """Without a test or val split, a folder beside `train` was probably meant as one."""
    if len(splits) > 1:
        return
    if others := [e.name for e in _entries(folder) if e not in splits and _holds_folders(e)]:
        message = f"ignoring {', '.join(others)} in {folder}: splits are named train, test or val"
        warnings.warn(message, stacklevel=3)


def _holds_folders(entry: Path) -> bool:
    return entry.is_dir() and any(child.is_dir() for child in _entries(entry))


def _entries(folder: Path) -> list[Path]:
    visible = (e for e in folder.iterdir() if e.name[0] != "." and e.name != _ARCHIVE_LITTER)
    return sorted(visible, key=lambda entry: entry.name)
