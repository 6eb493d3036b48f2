"""The task that tables describe: a column of images, their labels, perhaps splits and groups."""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby, repeat
from pathlib import Path
from typing import Any

from univfast.data.images.decoding import ImageSource
from univfast.data.images.spool import Spool
from univfast.data.tasks.cells import as_text
from univfast.data.tasks.examples import Example, Label, roles_in, split_role, task_from_examples
from univfast.data.tasks.formats import columns
from univfast.data.tasks.formats.columns import Choices
from univfast.data.tasks.formats.image_names import ImageFinder
from univfast.data.tasks.formats.split_columns import guess_roles
from univfast.data.tasks.formats.table_files import Table
from univfast.data.tasks.groups import check_uncrossed, group_names, is_id_name
from univfast.data.tasks.labels.classes import Labels, holds_lists, read_flag_columns, read_labels
from univfast.data.tasks.labels.unlabelled import check_whole_numbers, is_multilabel, labelled_rows
from univfast.data.tasks.task import Task


def task_from_tables(
    name: str, source: Path, tables: Sequence[Table], choices: Choices, seed: int
) -> Task:
    """Columns are chosen in the training table. A test table may lack the labels."""
    tables = sorted((t for t in tables if t.length), key=lambda t: t.role not in (None, "train"))
    if not tables:
        raise ValueError(f"{source} has no rows")
    first = tables[0]
    image = _image_column(first)
    classes = columns.label_columns(first, choices, image, lambda c: _read(tables, c))
    split, roles = _split(tables, classes, [image, choices.group])
    taken = [image, split, *classes]
    group = columns.group_column(first, choices.group, taken)
    labels, listed = _labels(tables, classes, source, named=choices.label is not None)
    rows = labelled_rows(labels, roles, str(source), lambda row: _where(tables, row))

    used = {row for own in rows.values() for row in own}
    column = next(iter(classes))
    if len(classes) == 1 and column not in first.class_names:
        floats, picked = "." in str(first.sample(column)), column if choices.label else None
        check_whole_numbers((labels[row] for row in used), str(source), floats, picked)
    images = dict(_images(tables, source, used, roles, choices.images))
    groups = _read(tables, group.name) if group else [None] * len(roles)
    if group:
        for table, start in _starts(tables):
            if not used.isdisjoint(range(start, start + table.length)):
                columns.require(table, group.name, "--group (pass --group none to go without)")
    examples = {
        role: [Example(images[row], *(labels[row] or Label(())), groups[row]) for row in own]
        for role, own in rows.items()
    }
    multilabel = listed or is_multilabel({labels[row] for row in used})
    merged = {role: _one_per_image(split) for role, split in examples.items()}
    if not multilabel:
        several = next((e for split in merged.values() for e in split if e.classes[1:]), None)
        if multilabel := several is not None:
            message = (
                f"{source} is multi-label, as {several.image} has {', '.join(several.classes)}"
            )
            warnings.warn(message, stacklevel=2)
    examples = merged if multilabel else examples
    task = task_from_examples(name, str(source), examples, multilabel, seed, group)
    if group is None and choices.group is None:
        _check_other_ids(task, tables, taken, images, labels)
    return task


def _check_other_ids(
    task: Task,
    tables: Sequence[Table],
    taken: Collection[str],
    images: Mapping[int, ImageSource],
    labels: Labels,
) -> None:
    row_of = {id(image): row for row, image in images.items()}
    rows = [row_of[id(image)] for image in (*task.train.images, *task.test.images)]
    for column in filter(is_id_name, tables[0].header):
        if column not in taken and columns.holds_values(tables[0], column):
            cells = _read(tables, column)
            names = group_names(cells[row] for row in rows)
            check_uncrossed(task.source, column, names, [labels[r] for r in rows], len(task.train))


def _image_column(table: Table) -> str:
    if (column := columns.image_column(table)) is None:
        raise ValueError(
            f"{table.path} needs a column {' or '.join(columns.IMAGE_COLUMNS)}, and has "
            f"{', '.join(table.header)}: name the images' column 'image'"
        )
    return column


def _read(tables: Sequence[Table], name: str) -> list[Any]:
    cells: list[Any] = []
    for table in tables:
        column = name if name in table.header else columns.find(table, name)
        cells += repeat(None, table.length) if column is None else table.cells(column)
    return cells


def _labels(
    tables: Sequence[Table], classes: dict[str, str], source: Path, named: bool
) -> tuple[Labels, bool]:
    """Each row's label, and whether the labels are stored as lists."""
    if len(classes) > 1:
        flags = {name: _read(tables, column) for column, name in classes.items()}
        return read_flag_columns(flags, str(source)), False
    (column,) = classes
    labels: list[Label | None] = []
    listed = False
    usual = tables[0].class_names.get(column, ())
    # Shards may number their classes differently.
    for names, alike in groupby(tables, lambda table: table.class_names.get(column, usual)):
        cells = _read(own := list(alike), column)
        _refuse_open_quotes(own, cells)
        read = read_labels(
            cells, f"{source}, column {column!r}", columns.arity(column, named), names
        )
        listed |= holds_lists(cells, read)
        labels += read
    return labels, listed


def _refuse_open_quotes(tables: Sequence[Table], cells: Sequence[Any]) -> None:
    for row, cell in enumerate(cells):
        # NumPy wraps the arrays that it prints.
        if isinstance(cell, str) and "\n" in cell.strip() and not cell.endswith(("]", ")")):
            message = "a cell runs over several lines; is a quote left open?"
            raise ValueError(f"{_where(tables, row)}: {message}")


def _split(
    tables: Sequence[Table], classes: Collection[str], taken: Collection[str | None]
) -> tuple[str, list[str]]:
    """The column taken for `split`, if any, and each row's split."""
    first, roles = tables[0], [role for table in tables for role in _roles(table)]
    trained = [table for table in tables if table.role in (None, "train")]
    tested = (columns.find(table, *classes) for table in tables[len(trained) :])
    if not trained or columns.find(first, "split") or any(tested):
        return "", roles
    names = [name for name in first.header if name not in (*classes, *taken)]
    column, own = guess_roles(first, names, lambda name: _read(trained, name)) or ("", [])
    return column, own + roles[len(own) :]


def _roles(table: Table) -> Iterator[str]:
    column = columns.find(table, "split")
    known: dict[str | None, str] = {None: table.role or "train"}
    for row, cell in enumerate(table.cells(column) if column else repeat(None, table.length)):
        name = None if cell is None and (table.role or not column) else as_text(cell)
        if name not in known:
            known[name] = split_role(name or "", table.where(row))
        yield known[name]


def _images(
    tables: Sequence[Table], source: Path, used: set[int], roles: Sequence[str], folder: Path | None
) -> Iterator[tuple[int, ImageSource]]:
    spool, finder = Spool(), ImageFinder(folder)
    for table, start in _starts(tables):
        if used.isdisjoint(range(start, start + table.length)):
            continue
        folders = [table.path.parent, *([source] if source.is_dir() else [])]
        origin: list[Path | None] = []
        # `test.csv`, given alone, still lists the images of `test/`.
        implied = (
            None if columns.find(table, "split") else min(roles_in(table.path.stem), default=None)
        )
        for row, cell in enumerate(table.cells(_image_column(table)), start):
            if row not in used:
                continue
            if isinstance(cell, dict):
                cell = cell.get("bytes") or cell.get("path")
            if isinstance(cell, bytes):
                yield row, spool.add(table.where(row - start), cell)
                continue
            try:
                name = _file_name(cell)
                origin = origin or [finder.start(name, folders, needed=not table.lines)]
                yield row, finder.find(name, origin[0], implied or roles[row])
            except (ValueError, OSError) as error:
                raise ValueError(f"{table.where(row - start)}: {error}") from error


def _file_name(cell: Any) -> str:
    if isinstance(cell, list):
        raise ValueError("the image must be one file's bytes or path, got a list")
    if not (name := as_text(cell)):
        raise ValueError("the image is empty")
    if "\n" in name:
        raise ValueError("a cell runs over several lines; is a quote left open?")
    return name.replace("\\", "/")


def _one_per_image(examples: list[Example]) -> list[Example]:
    merged: dict[str, Example] = {}
    for example in examples:
        other = merged.setdefault(key := str(example.image), example)
        if other is not example:
            merged[key] = Example(
                example.image,
                sorted({*other.classes, *example.classes}),
                sorted({*other.difficult, *example.difficult}),
                other.group if group_names([other.group])[0] else example.group,
            )
    return list(merged.values())


def _starts(tables: Sequence[Table]) -> Iterator[tuple[Table, int]]:
    start = 0
    for table in tables:
        yield table, start
        start += table.length


def _where(tables: Sequence[Table], row: int) -> str:
    return next(t.where(row - start) for t, start in _starts(tables) if row < start + t.length)
