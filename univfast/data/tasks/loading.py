"""Tell what kind of task a path or name is, and read it."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

from univfast.data.tasks.formats.class_folders import read_folders
from univfast.data.tasks.formats.columns import Choices
from univfast.data.tasks.formats.ready_features import holds_arrays, read_arrays
from univfast.data.tasks.formats.repositories import find_listing, find_tables, names_config
from univfast.data.tasks.formats.table_files import TABLE_SUFFIXES
from univfast.data.tasks.formats.tables import task_from_tables
from univfast.data.tasks.formats.torchvision_sets import PREFIX, read_published
from univfast.data.tasks.groups import NO_GROUP
from univfast.data.tasks.task import Task


def load_task(
    source: str | os.PathLike[str],
    seed: int = 0,
    *,
    label: str | None = None,
    group: str | None = None,
    images: str | os.PathLike[str] | None = None,
) -> Task:
    """List the images of a task, without decoding them.

    Args:
        source: Class folders, a table, a folder of tables, ready features, or `torchvision/<name>`.
        seed: Decides the test images of a task that names none.
        label: The column of labels, or one column for each class, parted by commas.
        group: The column that marks related images, or "none" to use no such column.
        images: The folder that holds a table's images, at any depth.
    """
    choices = Choices(label, group, None if images is None else _absolute(images))
    if choices.images and not choices.images.is_dir():
        raise ValueError(f"--images must be a folder, got {images}")
    try:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            task = _read(source, choices, seed)
    finally:
        for warning in caught:
            warnings.warn(warning.message, stacklevel=2)
    return replace(task, notes=tuple(str(w.message) for w in caught if w.category is UserWarning))


def _read(source: str | os.PathLike[str], choices: Choices, seed: int) -> Task:
    path, label, group = _absolute(source), choices.label, choices.group
    if not path.exists() and not names_config(path):
        if not str(source).startswith(PREFIX):
            raise ValueError(f"the task {source} does not exist")
        _check_no_columns(source, label, group)
        return read_published(str(source), seed)
    name = path.stem if path.is_file() else path.name
    if holds_arrays(path):
        _check_no_columns(source, label, None)
        return read_arrays(name, path, seed, group)
    if path.is_file() and path.suffix.lower() not in TABLE_SUFFIXES:
        raise ValueError(
            f"the task {source} is not a folder, or a .csv, .jsonl, .parquet or .safetensors file"
        )
    if tables := find_tables(path, choices):
        return task_from_tables(name, path if path.exists() else path.parent, tables, choices, seed)
    if listing := find_listing(path):
        choices = choices._replace(images=choices.images or path)
        return task_from_tables(name, path, find_tables(listing, choices), choices, seed)
    _check_no_columns(source, label, group)
    return read_folders(name, path, seed)


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  # resolve() would rename a link.


def _check_no_columns(source: object, label: str | None, group: str | None) -> None:
    """A run may mix tables with other tasks, whose classes are plain but whose groups are not."""
    if group not in (None, NO_GROUP):
        raise ValueError(
            f"{source} has no columns, so --group {group} cannot keep its related images together: "
            "list them in a table. A table's column named 'group' needs no --group"
        )
    if label is not None:
        warnings.warn(f"ignoring --label {label} for {source}: it has no columns", stacklevel=3)
