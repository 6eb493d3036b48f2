"""Hierarchies listed in a CSV file."""

import os
from itertools import pairwise

from univfast.common.spreadsheets import read_sheet, unescape
from univfast.data.tasks.examples import clean_name, find_column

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
    rows = {
        line: [clean_name(unescape(cell).strip()) for cell in row]
        for line, row in sheet.rows.items()
    }
    _check_columns(header, columns, list(rows.values()), path)

    parents: dict[str, list[str]] = {}
    levels: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for line, cells in rows.items():
        where = f"{path}, line {line}"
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
            if (other := spellings.setdefault(parent.casefold(), parent)) != parent:
                raise ValueError(f"{where}: {parent!r} is spelt {other!r} above")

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


def _check_columns(
    header: list[str], columns: list[int], rows: list[list[str]], path: str | os.PathLike[str]
) -> None:
    """Refuse two common kinds of table, which would be read as some other hierarchy."""
    if "id" in header and (ids := header.index("id")) not in columns:
        above, names, known = ({row[c] for row in rows} for c in (columns[1], columns[0], ids))
        if (above := above - names - {""}) and above <= known:
            raise ValueError(f"{path}: the column {header[columns[1]]!r} must hold names, not ids")
    for narrow, broad in pairwise(columns):
        links = [(row[narrow], row[broad]) for row in rows if row[narrow] and row[broad]]
        named = header[broad] in ("parent", *_LEVEL_COLUMNS)
        if not named and len({link[1] for link in links}) > len({link[0] for link in links}):
            raise ValueError(
                f"{path}: the column {header[broad]!r} has more names than {header[narrow]!r}. "
                "Those after the class must be ever broader; list several parents under 'parent'"
            )
