"""What an evaluation found, and the files that record it."""

import json
import os
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from univfast.metrics import format_scores, metrics_as_json

# Raised whenever a key of results.json is removed or changes its meaning.
FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The outcome of `evaluate`. Rows are named `model:encoder` and ranked, best first.

    Attributes:
        scores: Test accuracy in percent, with one column per task.
        metrics: The columns `Avg RG VDC BC aNRG mNRG`.
        reference: The row that gains are measured from.
        details: The tasks, models, probes, skipped pairs, settings and library versions.
    """

    scores: pd.DataFrame
    metrics: pd.DataFrame
    reference: str
    details: dict[str, Any] = field(repr=False)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `scores.csv` and `results.json`. Each is replaced whole, or not at all."""
        record = {
            "format_version": FORMAT_VERSION,
            "reference": self.reference,
            "ranking": list(self.metrics.index),
            "metrics": metrics_as_json(self.metrics),
            "scores": self.scores.to_dict(orient="index"),
            **self.details,
        }
        text = json.dumps(record, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
        folder = prepare_folder(folder)
        _write_atomically(folder / "scores.csv", format_scores(self.scores))
        _write_atomically(folder / "results.json", text)


def prepare_folder(folder: str | os.PathLike[str]) -> Path:
    """Create the folder for results, and raise unless files can be written in it."""
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        trial = _temporary_file(folder)
        trial.touch()
        trial.unlink()
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise OSError(f"cannot write results to {folder}: {cause}") from error
    return folder


def _write_atomically(path: Path, text: str) -> None:
    temporary = _temporary_file(path.parent)
    try:
        with temporary.open("xb") as file:
            file.write(text.encode(errors="backslashreplace"))  # Paths need not be valid Unicode.
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _temporary_file(folder: Path) -> Path:
    # Not from tempfile, whose files only their owner may read.
    return folder / f".{uuid.uuid4().hex}.tmp"
