"""CSV, JSON Lines, Parquet and Arrow files as named columns, whatever these mean."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from univfast.common.spreadsheets import read_sheet
from univfast.data.tasks.formats.dataset_cards import class_names

_LFS_POINTER = b"version https://git-lfs"
_IMAGES_AT_ONCE = 64
_CELLS_AT_ONCE = 2**14


@dataclass(frozen=True, eq=False)
class Table:
    """One file's columns. Those of images can be large, so cells are read on demand.

    Attributes:
        lines: The line on which each row starts, if the file is text.
        class_names: What the numbers in a column stand for.
        role: The split of all its rows, if the file's name or place tells.
    """

    path: Path
    header: Sequence[str]
    length: int
    cells: Callable[[str], Iterator[Any]]
    lines: Sequence[int] = ()
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    role: str | None = None

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}" if self.lines else f"{self.path}, row {row}"

    def sample(self, column: str) -> Any:
        """The first cell that is not empty."""
        return next((cell for cell in self.cells(column) if cell not in (None, "")), None)


def open_table(path: Path, header_words: Collection[str]) -> Table:
    """`header_words` tell a CSV file's header from the titles above it."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, not the data: run 'git lfs pull'")
    if reader := _READERS.get(path.suffix.lower()):
        return reader(path)
    sheet = read_sheet(path, header_words)

    def cells(column: str) -> Iterator[str]:
        place = sheet.header.index(column)
        return (row[place] for row in sheet.rows.values())

    return Table(path, sheet.header, len(sheet.rows), cells, list(sheet.rows))


def _json_lines(path: Path) -> Table:
    records = {}
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    records[number] = {**json.loads(line)}
            except (ValueError, TypeError) as error:
                raise ValueError(f"{path}, line {number}: not a JSON object ({error})") from error
    header = list({key: None for record in records.values() for key in record})

    def cells(column: str) -> Iterator[Any]:
        return (record.get(column) for record in records.values())

    return Table(path, header, len(records), cells, list(records))


def _parquet(path: Path) -> Table:
    from pyarrow.parquet import ParquetFile

    with _naming(path, "Parquet"), ParquetFile(path) as file:
        schema, length = file.schema_arrow, file.metadata.num_rows

    def cells(column: str) -> Iterator[Any]:
        rows = _batch_rows(schema, column)
        with _naming(path, "Parquet"), ParquetFile(path, buffer_size=2**20, pre_buffer=False) as f:
            for batch in f.iter_batches(rows, columns=[column]):
                yield from batch[column].to_pylist()

    return Table(path, schema.names, length, cells, class_names=_recorded_names(schema))


def _arrow(path: Path) -> Table:
    import pyarrow

    with _naming(path, "Arrow"):
        mapped = pyarrow.ipc.open_stream(pyarrow.memory_map(str(path))).read_all()
    schema = mapped.schema

    def cells(column: str) -> Iterator[Any]:
        for batch in mapped.select([column]).to_batches(_batch_rows(schema, column)):
            yield from batch[column].to_pylist()

    return Table(path, schema.names, len(mapped), cells, class_names=_recorded_names(schema))


def _batch_rows(schema: Any, column: str) -> int:
    return _IMAGES_AT_ONCE if "binary" in str(schema.field(column).type) else _CELLS_AT_ONCE


def _recorded_names(schema: Any) -> Mapping[str, Sequence[str]]:
    recorded = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return class_names(recorded.get("info", {}).get("features"))


@contextmanager
def _naming(path: Path, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a readable {kind} file: {error}") from error


_READERS = {".jsonl": _json_lines, ".ndjson": _json_lines, ".parquet": _parquet, ".arrow": _arrow}
TABLE_SUFFIXES = (*_READERS, ".csv", ".tsv", ".txt")
