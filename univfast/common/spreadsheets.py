"""CSV as spreadsheets save it, and cells that they will not run."""

import csv
import io
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

_DELIMITERS = ",;\t|"
# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first. Names that
# already have apostrophes there get one more, so that reading undoes exactly what writing did.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")


@dataclass(frozen=True)
class Sheet:
    """A header, and rows of the same width by the line on which they start."""

    header: list[str]
    rows: dict[int, list[str]]
    delimiter: str


def read_sheet(path: str | os.PathLike[str], header_words: Collection[str]) -> Sheet:
    """Read UTF-8 cells, passing over titles, empty rows and empty columns.

    The header is the first row in which a cell is one of `header_words`, and that decides the
    delimiter. Failing that, it is the first row with several cells.
    """
    try:
        text = Path(path).read_bytes().decode("utf-8-sig")
        if "\0" in text:
            raise csv.Error("it is binary, or in UTF-16")
        delimiter, start = _find_header(text, header_words)
        rows = {line: row for line, row in _parse(text, delimiter).items() if line >= start}
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(
            f"{path} is not a CSV file in UTF-8 ({error}): save it as 'CSV UTF-8'"
        ) from error
    if len(rows) < 2:
        raise ValueError(f"{path} needs a header, and at least one row under it")

    width = max(map(len, rows.values()))
    used = [c for c in range(width) if any(c < len(row) and row[c] for row in rows.values())]
    header = rows.pop(start)
    for line, row in rows.items():
        if len(row) > len(header) and any(row[len(header) :]):
            raise ValueError(f"{path}, line {line}: {len(row)} cells for {len(header)} columns")

    def cells(row: list[str]) -> list[str]:
        if len(row) == len(used) == width:
            return row
        return [row[column] if column < len(row) else "" for column in used]

    body = {line: cells(row) for line, row in rows.items() if row != header}
    return Sheet(cells(header), body, delimiter)


def format_sheet(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Return CSV text in which no text is a formula."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(escape, header))
    writer.writerows([escape(c) if isinstance(c, str) else c for c in row] for row in rows)
    return text.getvalue()


def join_cells(items: list[str] | list[float]) -> str:
    """Some spreadsheets part cells at a semicolon, so what follows one must be text too."""
    cells = [item if isinstance(item, str) else f"{item:.4f}" for item in items]
    return ";".join(cells[:1] + list(map(escape, cells[1:])))


def escape(name: str) -> str:
    """Return a cell that a spreadsheet shows as text."""
    return f"'{name}" if _FORMULA.match(name) else name


def unescape(cell: str) -> str:
    """Undo `escape`."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _find_header(text: str, words: Collection[str]) -> tuple[str, int]:
    candidates = []
    for preference, delimiter in enumerate(_DELIMITERS):
        for line, row in _parse(text[: csv.field_size_limit()], delimiter).items():
            if len(row) > 1 and any(row[1:]):
                named = any(cell.strip().lower() in words for cell in row)
                candidates.append((not named, line, len(row[0]), preference))
    if not candidates:
        first = text.partition("\n")[0].strip().strip('"').lower()
        return ",", 1 if first in words else len(text) + 1  # A list of one column.
    _, line, _, preference = min(candidates)
    return _DELIMITERS[preference], line


def _parse(text: str, delimiter: str) -> dict[int, list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    rows, line = {}, 1
    for row in reader:
        if "".join(row).strip():
            rows[line] = row
        line = reader.line_num + 1
    return rows
