"""Tasks stored as `train/<class>/` with `test/<class>/` or `val/<class>/`, or just `<class>/`."""

import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from univfast.data.images.decoding import IMAGE_SUFFIXES
from univfast.data.tasks.examples import (
    HUB_SPLIT_NAMES,
    PLACEHOLDERS,
    SPLIT_NAMES,
    Example,
    clean_name,
    report_unlabelled_split,
    roles_in,
    task_from_examples,
)
from univfast.data.tasks.task import Task

_ARCHIVE_LITTER = "__MACOSX"
# Folders that hold images without saying what they show.
_CONTAINERS = ("data", "image", "images", "img", "imgs")


def read_folders(name: str, folder: Path, seed: int) -> Task:
    """Names that start with a dot are ignored, as are files without an image extension."""
    folder = _content(folder)
    splits = _split_folders(folder)
    if splits:
        _warn_of_other_folders(folder, splits.values())
        splits = _labelled(folder, splits)
    else:
        _refuse_misnamed_splits(folder)
        for child in _entries(folder):
            if child.is_dir() and "train" in _split_folders(child):
                raise ValueError(f"{folder} holds tasks, such as {child.name}: name each of them")
            if child.name.lower() == "test" and child.is_dir():
                message = f"{child} counts as a class; if its images are unlabelled, move it away"
                warnings.warn(message, stacklevel=2)
        splits = {"train": folder}
    examples = {role: class_examples(split) for role, split in splits.items()}
    return task_from_examples(name, str(folder), examples, multilabel=False, seed=seed)


def holds_classes(folder: Path) -> bool:
    """Whether several folders with images, in `train` if there is one, can be taken for classes."""
    folder = _content(folder)
    if train := next(
        (
            e
            for e in _entries(folder)
            if SPLIT_NAMES.get(e.name.lower()) == "train" and _holds_folders(e)
        ),
        None,
    ):
        names = [e.name.lower() for e in _entries(train) if holds_images(e)]
    else:
        names = [
            e.name.lower() for e in _entries(folder) if holds_images(e) and not roles_in(e.name)
        ]
    return len(names) > 1 and set(names).isdisjoint(_CONTAINERS)


def lacks_classes(folder: Path) -> bool:
    """Whether the images lie loose, or in folders such as `train` that name no class."""
    names = [entry.name for entry in _entries(folder) if holds_images(entry)]
    nameless = all(roles_in(name) or name.lower() in _CONTAINERS for name in names)
    return (nameless or len(names) == 1) and not holds_classes(folder)


def holds_images(entry: Path) -> bool:
    return entry.is_dir() and any(find_images(entry))


def is_visible(name: str) -> bool:
    return name[0] != "." and name != _ARCHIVE_LITTER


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


def _content(folder: Path) -> Path:
    """A repository keeps its splits or classes in `data`."""
    data = folder / "data"
    if not data.is_dir() or _split_folders(folder):
        return folder
    alone = all(entry == data or not holds_images(entry) for entry in _entries(folder))
    return data if "train" in _split_folders(data) or (alone and _holds_folders(data)) else folder


def _labelled(folder: Path, splits: dict[str, Path]) -> dict[str, Path]:
    """Leave out a split whose images lie loose, or all in one folder such as `unknown`."""

    def is_unlabelled(split: Path) -> bool:
        names = [entry.name for entry in _entries(split) if holds_images(entry)]
        stand_ins = (*PLACEHOLDERS, *_CONTAINERS, split.name.lower())
        return holds_images(split) and all(
            name.lower() in stand_ins and not (splits["train"] / name).is_dir() for name in names
        )

    if "train" not in splits:
        return splits
    kept = {role: s for role, s in splits.items() if role == "train" or not is_unlabelled(s)}
    for role in sorted(splits.keys() - kept.keys()):
        report_unlabelled_split(str(folder), role, kept)
    return kept


def _split_folders(folder: Path) -> dict[str, Path]:
    splits: dict[str, Path] = {}
    for entry in _entries(folder):
        role = SPLIT_NAMES.get(entry.name.lower())
        if role and entry.is_dir() and splits.setdefault(role, entry) != entry:
            raise ValueError(f"{splits[role]} and {entry} are both the {role} split: keep one")
    if len(splits) == 1 and not _holds_folders(*splits.values()):
        return {}  # A class may well be called "train".
    for entry in _entries(folder) if "train" in splits else ():
        if (role := HUB_SPLIT_NAMES.get(entry.name.lower())) and _holds_folders(entry):
            splits.setdefault(role, entry)
    return splits


def _refuse_misnamed_splits(folder: Path) -> None:
    """`seg_train/<class>/` and `seg_test/<class>/` would otherwise be scored as two classes."""
    nested = {
        role: entry.name
        for entry in _entries(folder)
        for role in roles_in(entry.name)
        if _holds_folders(entry)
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
    visible = (e for e in folder.iterdir() if is_visible(e.name))
    return sorted(visible, key=lambda entry: entry.name)
