"""Folders of images with `metadata` files, in which paths may still give splits and classes."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from univfast.data.tasks.cells import as_text
from univfast.data.tasks.examples import HUB_SPLIT_NAMES, SPLIT_NAMES
from univfast.data.tasks.formats import columns
from univfast.data.tasks.formats.class_folders import find_images, holds_classes, holds_images
from univfast.data.tasks.formats.columns import Choices
from univfast.data.tasks.formats.table_files import Table


def with_folder_columns(tables: Sequence[Table], root: Path, choices: Choices) -> list[Table]:
    """Add the columns `split` and `label` where only the images' folders tell them."""
    first = next((table for table in tables if table.role == "train"), tables[0])
    image, has_classes = columns.image_column(first), holds_classes(root)
    if image is None:
        return _ignore(first, choices, "names no images") if has_classes else list(tables)
    # Beside class folders, columns of 0 and 1 are notes unless the user picks them.
    by_folder = has_classes and not (choices.label or columns.find(first, *columns.LABEL_COLUMNS))
    if has_classes and (by_folder or not choices.images) and not _lists_files(first, image):
        return _ignore(first, choices, "does not give the paths of the images")
    described = {table.role for table in tables}
    for folder in sorted(root.iterdir()) if None not in described else ():
        role = SPLIT_NAMES.get(folder.name.lower())
        if role and role not in described and holds_images(folder):
            if has_classes and (role == "train" or holds_classes(folder)):
                return _ignore(first, choices, f"has no counterpart in {folder}")
            warnings.warn(f"ignoring {folder}: it has no metadata file", stacklevel=2)
    if has_classes:
        _report_unlisted(tables, root, image)
    return [_extended(table, root, image, by_folder) for table in tables]


def _ignore(table: Table, choices: Choices, fault: str) -> list[Table]:
    """Leave the task to its class folders, unless that would lose its groups."""
    if group := columns.group_column(table, choices.group, ()):
        raise ValueError(
            f"{table.path} {fault}, so its column {group.name!r} cannot keep related images "
            "together: mend that, or pass --group none to read the class folders alone"
        )
    warnings.warn(f"ignoring {table.path}: it {fault}", stacklevel=2)
    return []


def _report_unlisted(tables: Sequence[Table], root: Path, image: str) -> None:
    listed = sum(len(set(_names(table, image))) for table in tables)
    folders = {table.path.parent if table.role else root for table in tables}
    present = len({file for folder in folders for file in find_images(folder)})
    if listed < present:
        message = (
            f"reading only the {listed} of {present} images in {root} that {tables[0].path.name} "
            "lists: move it away to read the class folders whole"
        )
        warnings.warn(message, stacklevel=2)


def _lists_files(table: Table, image: str) -> bool:
    return any((table.path.parent / name).is_file() for name in _names(table, image))


def _names(table: Table, image: str) -> Iterator[str]:
    column = columns.require(table, image, "the images")
    return (as_text(cell).replace("\\", "/") for cell in table.cells(column))


def _extended(table: Table, root: Path, image: str, by_folder: bool) -> Table:
    above = table.path.parent.relative_to(root).parts
    folders = [
        [part for part in (*above, *name.split("/")[:-1]) if part not in (".", "data")]
        for name in _names(table, image)
    ]
    added: dict[str, Sequence[Any]] = {}
    roles = [HUB_SPLIT_NAMES.get(parts[0].lower()) if parts else None for parts in folders]
    in_splits = table.role is not None or ("train" in roles and None not in roles)
    if in_splits and table.role is None and not columns.find(table, "split"):
        added["split"] = roles
    if by_folder:
        added["label"] = ["".join(parts[in_splits:][:1]) for parts in folders]

    def cells(column: str) -> Iterator[Any]:
        return iter(added[column]) if column in added else table.cells(column)

    return replace(table, header=[*table.header, *added], cells=cells)
