"""Score tables as CSV: a column of model names, then one column per task."""

import os

import pandas as pd

from univfast.common.spreadsheets import format_sheet, read_sheet, unescape

_NAME_COLUMNS = ("model", "method")


def format_scores(scores: pd.DataFrame) -> str:
    """Return CSV text that `read_scores` restores exactly, and in which no name is a formula."""
    return format_sheet(["model", *scores.columns], scores.itertuples(name=None))


def read_scores(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read a table as a spreadsheet saves it. Scores may have a decimal comma or a percent sign."""
    sheet = read_sheet(path, _NAME_COLUMNS)
    tasks = sheet.header.copy()
    names = next((i for i, cell in enumerate(tasks) if cell.strip().lower() in _NAME_COLUMNS), 0)
    del tasks[names]
    models, values = [], []
    for line, cells in sheet.rows.items():
        where, model = f"{path}, line {line}", cells.pop(names)
        if not model:
            raise ValueError(f"{where}: the model's name is empty")
        models.append(unescape(model))
        values.append(
            [
                _number(cell, sheet.delimiter, f"{where}: the score of {model!r} on {task!r}")
                for task, cell in zip(tasks, cells, strict=True)
            ]
        )
    index = pd.Index(models, name="model")
    return pd.DataFrame(values, index=index, columns=[unescape(task) for task in tasks])


def _number(cell: str, delimiter: str, what: str) -> float:
    digits = cell.strip().removesuffix("%").replace("\N{MINUS SIGN}", "-")
    # Where commas also part the cells, "1,234" may as well be a thousand.
    if delimiter != "," or len(digits.partition(",")[2]) != 3:
        digits = digits.replace(",", ".")
    try:
        return float(digits)
    except ValueError:
        raise ValueError(f"{what} is not a number: {cell!r}") from None
