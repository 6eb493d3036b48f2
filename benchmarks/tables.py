"""Rows of figures: printed as Markdown while they come, and kept as CSV in benchmarks/results."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path

RESULTS = Path(__file__).parent / "results"

Row = dict[str, str]


def markdown(rows: Iterable[Row], text_columns: int) -> Iterator[str]:
    """The lines of a table whose first columns are text, and whose others are numbers."""
    for number, row in enumerate(rows):
        if number == 0:
            yield f"| {' | '.join(row)} |"
            yield "|" + "---|" * text_columns + "--:|" * (len(row) - text_columns)
        yield f"| {' | '.join(row.values())} |"


def report(rows: Iterable[Row], text_columns: int, file: Path | None) -> None:
    """Print each row when it is ready, and then write them all to `file`."""
    kept: list[Row] = []

    def keep(row: Row) -> Row:
        kept.append(row)
        return row

    for line in markdown(map(keep, rows), text_columns):
        print(line, flush=True)
    if file:
        write_table(file, kept)


def write_table(file: Path, rows: list[Row]) -> None:
    with file.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def read_table(file: Path) -> list[Row]:
    with file.open(newline="") as stream:
        return list(csv.DictReader(stream))


def read_run(name: str) -> list[Row]:
    return read_table(RESULTS / f"{name}.csv")
