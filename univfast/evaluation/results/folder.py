"""The files of a results folder, which replace earlier results and nothing else."""

import html
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from univfast.common.files import prepare_folder, write_atomically
from univfast.common.records import Record
from univfast.metrics.tables import format_scores, read_scores

# Raised whenever a key of results.json is removed or changes its meaning.
FORMAT_VERSION = 2

SUMMARY, SCORES, REPORT, FITTED = "results.json", "scores.csv", "report.html", "fitted"
_REPORT_TITLE = b"<title>univfast report</title>"
_FITTED_FILE = re.compile(r"[0-9a-f]{32}\.safetensors")


def check_replaceable(folder: Path) -> None:
    """Raise if saving there would overwrite a file that no evaluation wrote."""
    tests = {SUMMARY: _is_summary, REPORT: _is_report, SCORES: _is_scores}
    for name, is_ours in tests.items():
        if (path := folder / name).exists():
            with suppress(OSError, ValueError):
                if path.is_file() and (not path.stat().st_size or is_ours(path)):
                    continue
            raise FileExistsError(
                f"{path} is not as an evaluation wrote it, and would be overwritten: "
                "move it, or choose another folder for the results"
            )


def write_folder(
    folder: Path, summary: Mapping[str, Any], scores: str, report: str, fitted: Mapping[str, Record]
) -> None:
    """Replace earlier results, or change nothing. `fitted` is by file name."""
    check_replaceable(folder)
    earlier = _fitted_files(folder / SUMMARY)
    prepare_folder(folder, "results")
    prepare_folder(folder / FITTED, "results")
    texts = {
        REPORT: report,
        SCORES: scores,
        SUMMARY: json.dumps(summary, indent=2, ensure_ascii=False, allow_nan=False),
    }
    files = {folder / FITTED / name: record.to_bytes() for name, record in fitted.items()}
    # Paths need not be valid Unicode.
    files |= {folder / name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    write_atomically(files)
    for name in earlier - fitted.keys():
        (folder / FITTED / name).unlink(missing_ok=True)


def read_summary(path: Path) -> dict[str, Any]:
    """The content of a `results.json` of this or an earlier version."""
    try:
        summary = json.loads(path.read_bytes())
        version = summary["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not the results of an evaluation: {error!r}") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version}, and this univfast reads up to {FORMAT_VERSION}"
        )
    return summary


def read_fitted(folder: Path, name: str) -> Record:
    file = folder / FITTED / Path(name).name
    try:
        return Record.from_bytes(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"cannot load {file}: {error}") from error


def _fitted_files(summary: Path) -> set[str]:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        by_pair = read_summary(summary)["fitted"].values()
        return {name for own in by_pair for name in own.values() if _FITTED_FILE.fullmatch(name)}
    return set()


def _is_summary(path: Path) -> bool:
    summary = json.loads(path.read_bytes())
    return isinstance(summary, dict) and {"format_version", "ranking", "fitted"} <= summary.keys()


def _is_report(path: Path) -> bool:
    return _REPORT_TITLE in path.read_bytes()


def _is_scores(path: Path) -> bool:
    """Anyone's table may have this form, so it must hold the scores of the files beside it."""
    summary, report = path.with_name(SUMMARY), path.with_name(REPORT)
    scores = read_scores(path)
    if path.read_bytes() != format_scores(scores).encode():
        return False
    with suppress(OSError, ValueError, KeyError):
        if scores.to_dict(orient="index") == read_summary(summary)["scores"]:
            return True
    # A run that is killed while it saves can leave the table newer than the summary.
    page = html.unescape(report.read_text("utf-8")).replace("<b>", "")
    return all(name in page for name in (*scores.index, *scores.columns))
