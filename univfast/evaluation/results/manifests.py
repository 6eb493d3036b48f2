"""A drawn split as a manifest, which gives the same task when it is read.

Labels have several spellings, and a name such as `1.0` or `red car` survives only some. So each is
put to the reader of manifests, plainest first, until the task comes back.
"""

import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from univfast.common.records import Record
from univfast.common.sampling import Labels
from univfast.common.spreadsheets import escape, format_sheet
from univfast.data import Task
from univfast.data.images import with_grey_range
from univfast.data.tasks.formats.columns import Choices
from univfast.data.tasks.formats.table_files import Table
from univfast.data.tasks.formats.tables import task_from_tables
from univfast.evaluation.plan.settings import Run
from univfast.evaluation.plan.tasks import PreparedTask
from univfast.evaluation.results.folder import SPLITS, encode

_LONGEST_FILE_NAME = 255

_Columns = dict[str, list[Any]]


class Manifest(NamedTuple):
    """A file of the results folder, or else the reason that there is none."""

    file: str | None = None
    content: bytes = b""
    obstacle: str | None = None


def make_manifest(prepared: PreparedTask, run: Run) -> Manifest:
    """It has the task's name, which seeds episodes and intervals."""
    task, name = prepared.task, f"{prepared.name}.csv"
    files = [with_grey_range(image, None) for image in prepared.images]
    if not files:
        return Manifest(obstacle="ready features have no files to list")
    if not all(isinstance(file, Path) for file in files):
        return Manifest(obstacle="its images are not files of their own")
    if Path(name).stem != task.name or len(encode(name)) > _LONGEST_FILE_NAME:
        return Manifest(obstacle="no file can have the task's name")
    paths = [str(file.absolute()) for file in files]

    def write() -> Record:
        return Record({"content": np.frombuffer(format_manifest(task, paths), np.uint8)})

    record = run.cached(("manifest", prepared.digest, task.classes, paths), write)
    if content := record.arrays["content"].tobytes():
        return Manifest(f"{SPLITS}/{name}", content)
    return Manifest(obstacle="the name of some image or class would not be read back as it is")


def format_manifest(task: Task, paths: list[str]) -> bytes:
    """The training and then the test rows, or nothing if no spelling gives them back."""
    train, test = task.train, task.test
    labels = np.concatenate([train.labels, test.labels])
    rest = {"split": ["train"] * len(train) + ["test"] * len(test)}
    if train.groups is not None and test.groups is not None:
        rest["group"] = np.concatenate([train.groups, test.groups]).astype(str).tolist()

    for spelling in _spellings(labels, task.classes):
        columns = {"image": paths, **spelling, **rest}
        if (read := _read(columns)) is None or read.classes != task.classes:
            continue
        same_images = list(map(str, read.train.images + read.test.images)) == paths
        if same_images and np.array_equal(np.r_[read.train.labels, read.test.labels], labels):
            with suppress(UnicodeEncodeError):
                return format_sheet(columns, zip(*columns.values(), strict=True)).encode()
    return b""


def _spellings(labels: Labels, classes: tuple[str, ...]) -> Iterator[_Columns]:
    """None has a cell that a spreadsheet would run."""
    names, multilabel = np.array(classes, object), labels.ndim == 2
    column = "labels" if multilabel else "label"
    listed = [names[row == 1].tolist() if multilabel else [names[row]] for row in labels]
    if all(escape(name) == name for name in classes):
        yield {column: [";".join(own) for own in listed]}
    yield {column: [json.dumps(own, ensure_ascii=False) for own in listed]}
    flags = labels if multilabel else (labels[:, None] == np.arange(len(classes))).astype(np.int8)
    yield {f"class_{n}": own.tolist() for n, own in zip(classes, flags.T, strict=True)}


def _read(columns: _Columns) -> Task | None:
    path, rows = Path("manifest.csv"), len(columns["image"])
    table = Table(path, list(columns), rows, lambda name: iter(columns[name]), range(rows))
    try:
        with warnings.catch_warnings(action="ignore"):
            return task_from_tables(path.stem, path, [table], Choices(), seed=0)
    except ValueError:
        return None
