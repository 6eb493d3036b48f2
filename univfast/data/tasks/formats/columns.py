"""Choose the columns that hold a table's images, labels and groups."""

import re
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from univfast.data.images.decoding import IMAGE_SUFFIXES
from univfast.data.tasks.cells import as_text, bare
from univfast.data.tasks.formats.split_columns import column_roles
from univfast.data.tasks.formats.table_files import Table
from univfast.data.tasks.groups import NO_GROUP, guess_group, is_group_name
from univfast.data.tasks.labels.classes import as_flags
from univfast.data.tasks.labels.tags import Arity
from univfast.data.tasks.task import GroupColumn

IMAGE_COLUMNS = (
    *("image", "path", "file", "filename", "file_name", "filepath", "image_path", "img"),
    "image_name",
)
LABEL_COLUMNS = ("label", "labels", "class", "category", "fine_label", "target")
# These name the images only if no column plainly does.
_ID_COLUMNS = ("image_id", "img_id", "id_code", "id")
_PLURAL = re.compile(".*(labels|tags|classes|categories|targets|ids)")
# Row numbers as pandas writes them, and flags that part the rows.
_BOOKKEEPING = re.compile(r"(unnamed|index|indexlevel|level|k?fold|is(train|val|valid|test))\d*|")
_DUMMY = re.compile(f"({'|'.join(LABEL_COLUMNS)})_(.+)", re.IGNORECASE)
# Columns of 0 and 1 are the classes if they outnumber by this much the others that might be.
_FLAGS_PER_RIVAL = 3


class Choices(NamedTuple):
    """What the user said about a task: its label and group columns, and its images' folder."""

    label: str | None = None
    group: str | None = None
    images: Path | None = None

    @property
    def header_words(self) -> set[str]:
        named = [self.label.strip().lower()] if self.label else []
        return {*IMAGE_COLUMNS, *LABEL_COLUMNS, *_ID_COLUMNS, *named}


def find(table: Table, *names: str) -> str | None:
    """The first of `names` that is a column, whatever its letter case, spaces and underscores."""
    for name in names:
        for spell in (lambda text: text.strip().lower(), bare):
            found = [column for column in table.header if spell(column) == spell(name)]
            if len(found) > 1:
                raise ValueError(f"{table.path} has two columns named {name!r}: rename one")
            if found:
                return found[0]
    return None


def image_column(table: Table) -> str | None:
    named = [column for name in IMAGE_COLUMNS if (column := find(table, name))]
    if named:
        return next((column for column in named if _is_embedded(table.sample(column))), named[0])
    found = [column for column in table.header if _is_image(table.sample(column))]
    if len(found) > 1:
        raise ValueError(f"{table.path} has images in {_list(found)}: name one column 'image'")
    return found[0] if found else find(table, *_ID_COLUMNS)


def group_column(table: Table, group: str | None, taken: Collection[str]) -> GroupColumn | None:
    if group == NO_GROUP:
        return None
    if group is not None:
        return GroupColumn(require(table, group, "--group"), guessed=False)
    names = (column for column in table.header if is_group_name(column) and column not in taken)
    found = guess_group((name for name in names if holds_values(table, name)), table.path)
    return GroupColumn(found, guessed=True) if found else None


def holds_values(table: Table, column: str) -> bool:
    """Whether the cells are numbers or text, and not lists or records."""
    return not isinstance(table.sample(column), dict | list)


def label_columns(
    table: Table, choices: Choices, image: str, read: Callable[[str], Sequence[Any]]
) -> dict[str, str]:
    """The column of labels, or else one column for each class. The values name the classes."""
    if choices.label is not None:
        several = find(table, choices.label) is None
        names = choices.label.split(",") if several else [choices.label]
        columns = [require(table, name, "--label") for name in names]
    elif column := find(table, *LABEL_COLUMNS):
        columns = [column]
        _report_other_labels(table, column, image, read)
    else:
        columns = _flag_columns(table, choices, image, read)
    dummies = [match[2] for column in columns if (match := _DUMMY.fullmatch(column))]
    return dict(zip(columns, dummies if len(dummies) == len(columns) else columns, strict=True))


def arity(column: str, named: bool) -> Arity:
    if _PLURAL.fullmatch(bare(column)):
        return "several"
    if bare(column) in set(map(bare, LABEL_COLUMNS)) - {"target"}:
        return "confirmed" if named else "one"
    return "unknown"


def require(table: Table, name: str, option: str) -> str:
    if (column := find(table, name)) is None:
        raise ValueError(
            f"{table.path} has no column {name!r} for {option}; it has {_list(table.header)}"
        )
    return column


def _report_other_labels(
    table: Table, column: str, image: str, read: Callable[[str], Sequence[Any]]
) -> None:
    """The first of the labels' names wins, but the table may mean another column, or several."""
    cells, readings = read(column), []
    for other in table.header:
        if other != column and bare(other) in map(bare, LABEL_COLUMNS):
            if _is_embedded(table.sample(other)):
                continue
            pairs = set(zip(map(as_text, cells), map(as_text, read(other)), strict=True))
            if not len(pairs) == len(dict(pairs)) == len({b for _, b in pairs}):  # Not a recoding.
                readings.append(f"If they are in {other!r}, pass --label {other}")
    if as_flags(cells) is not None and len(flags := _flags_and_rivals(table, [image], read)[0]) > 2:
        readings.append(f"If each column of 0 and 1 is a class, pass --label '{','.join(flags)}'")
    if readings:
        message = ". ".join([f"{table.path}: taking the labels from {column!r}", *readings])
        warnings.warn(message, stacklevel=2)


def _flags_and_rivals(
    table: Table, taken: Collection[str | None], read: Callable[[str], Sequence[Any]]
) -> tuple[list[str], list[str]]:
    """The columns of 0 and 1, and the others whose values recur as labels do."""
    flags, rivals = [], []
    for column in table.header:
        if column in taken or _BOOKKEEPING.fullmatch(bare(column)):
            continue
        if _is_embedded(table.sample(column)) or column_roles(table, column, read):
            continue
        cells = read(column)
        if as_flags(cells) is not None:
            if any(map(as_text, cells)):
                flags.append(column)
        elif 1 < len(set(map(as_text, cells))) <= len(cells) / 2:
            rivals.append(column)
    return flags, rivals


def _flag_columns(
    table: Table, choices: Choices, image: str, read: Callable[[str], Sequence[Any]]
) -> list[str]:
    group = group_column(table, choices.group, [image])
    taken = {image, find(table, "split"), group.name if group else None}
    flags, rivals = _flags_and_rivals(table, taken, read)
    flags = [require(table, column, "a class") for column in flags]  # Refuses a repeated name.
    if len(dummies := list(filter(_DUMMY.fullmatch, flags))) > 1:
        return dummies
    if len(flags) < 2:
        raise ValueError(
            f"{table.path} needs a column {' or '.join(LABEL_COLUMNS)}, and has "
            f"{_list(table.header)}: pick the labels with --label COLUMN"
        )
    if group and group.guessed and as_flags(read(group.name)) is not None:
        raise ValueError(
            f"{table.path}: the column {group.name!r} may be a class (pass --group none), or mark "
            f"related images (pass --group {group.name})"
        )
    if len(flags) <= _FLAGS_PER_RIVAL * len(rivals):
        raise ValueError(
            f"{table.path}: the labels may be in {' or '.join(rivals)} (pass --label COLUMN), or "
            f"the columns of 0 and 1 may be the classes (pass --label '{','.join(flags)}')"
        )
    # An attribute beside one-hot classes looks just like a second label.
    if rivals or np.max(sum(as_flags(read(column)) == 1 for column in flags)) > 1:
        message = f"{table.path}: the classes are the columns {_list(flags)}; --label picks others"
        warnings.warn(message, stacklevel=2)
    return flags


def _is_embedded(cell: Any) -> bool:
    return isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell)


def _is_image(cell: Any) -> bool:
    return _is_embedded(cell) or Path(as_text(cell)).suffix.lower() in IMAGE_SUFFIXES


def _list(columns: Sequence[str]) -> str:
    return ", ".join(filter(None, columns))
