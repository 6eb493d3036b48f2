"""Score tables as CSV: a column of model names, then one column per task."""

import csv
import io
import os
import re
from pathlib import Path

import pandas as pd

# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first. Names that
# already have apostrophes there get one more, so that reading undoes exactly what writing did.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")


def format_scores(scores: pd.DataFrame) -> str:
    """Return CSV text that `read_scores` restores exactly, and in which no name is a formula."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["model", *map(_escape, scores.columns)])
    writer.writerows([_escape(model), *row] for model, *row in scores.itertuples(name=None))
    return text.getvalue()


def read_scores(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read a UTF-8 table whose cells are separated by commas, semicolons or tabs."""
    try:
        text = Path(path).read_bytes().decode("utf-8-sig")
        lines, delimiter = io.StringIO(text, newline=""), _delimiter(text)
        rows = [row for row in csv.reader(lines, delimiter=delimiter) if any(row)]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not a CSV file in UTF-8: {error}") from error
    if len(rows) < 2 or len(rows[0]) < 2:
        raise ValueError(f"{path} needs a header 'model,<task>,...' and a row for each model")

    (_, *tasks), *body = rows
    values = []
    for model, *cells in body:
        if len(cells) != len(tasks):
            raise ValueError(f"{path}: {model!r} has {len(cells)} scores for {len(tasks)} tasks")
        try:
            # Spreadsheets separate with semicolons where the comma is the decimal mark.
            values.append([float(c if delimiter == "," else c.replace(",", ".")) for c in cells])
        except ValueError as error:
            raise ValueError(f"{path}: a score of {model!r} is not a number: {error}") from error
    models = pd.Index([_unescape(row[0]) for row in body], name="model")
    return pd.DataFrame(values, index=models, columns=[_unescape(task) for task in tasks])


def _delimiter(text: str) -> str:
    """The one that ends the header's first cell: task names may hold any of the others."""
    first = re.search(r"[,;\t]", text)
    return first.group() if first else ","


def _escape(name: str) -> str:
    return f"'{name}" if _FORMULA.match(name) else name


def _unescape(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
