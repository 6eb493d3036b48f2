"""Hierarchies listed in a CSV file."""

import os
from itertools import pairwise

from univfast.common.spreadsheets import read_sheet, unescape
from univfast.data.tasks import clean_name, find_column

_CLASS_COLUMNS = ("class", "child", "label", "fine_label", "concept", "name", "subordinate")
_LEVEL_COLUMNS = ("basic", "superordinate")


def read_hierarchy(path: str | os.PathLike[str]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Return each name's parents, and the levels that the file marks.

    With a column `parent`, a row is one link, and `level` is the level of its class. Without, a
    row is a class and then ever broader names, of which `basic` and `superordinate` are marked.
    """
    sheet = read_sheet(path, (*_CLASS_COLUMNS, *_LEVEL_COLUMNS, "parent"))
    header = [cell.strip().lower() for cell in sheet.header]
    first = find_column(sheet.header, _CLASS_COLUMNS, path)
    columns = _chain_columns(header, first, path)

    parents: dict[str, list[str]] = {}
    levels: dict[str, str] = {}
    for line, row in sheet.rows.items():
        where = f"{path}, line {line}"
        cells = [clean_name(unescape(cell).strip()) for cell in row]
        if not cells[first]:
            raise ValueError(f"{where}: the class is empty")
        if any("\n" in cells[column] for column in columns):
            raise ValueError(f"{where}: a cell runs over several lines; is a quote left open?")
        chain = [cells[column] for column in columns if cells[column]]
        parents.setdefault(chain[0], [])
        for child, parent in pairwise(chain):
            # "dog, dog, animal" says that a class is its own basic level.
            if child != parent or "parent" in header:
                parents.setdefault(child, []).append(parent)

        marks = {cells[c]: header[c] for c in columns if header[c] in _LEVEL_COLUMNS and cells[c]}
        if "level" in header and cells[header.index("level")]:
            marks[cells[first]] = cells[header.index("level")].lower()
        for name, level in marks.items():
            if levels.setdefault(name, level) != level:
                raise ValueError(f"{where}: {name!r} is {level} here, and {levels[name]} above")
    return parents, levels


def _chain_columns(header: list[str], first: int, path: str | os.PathLike[str]) -> list[int]:
    """The columns of the class and of what it is a kind of, from narrow to broad."""
    for named in (("parent",), _LEVEL_COLUMNS):
        if found := [header.index(name) for name in named if name in header]:
            return [first, *found]
    broader = [column for column in range(first + 1, len(header)) if header[column] != "level"]
    if not broader:
        raise ValueError(f"{path} needs a column 'parent', or broader names after the class")
    return [first, *broader]
