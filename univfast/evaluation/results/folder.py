"""The files of a results folder, which replace earlier results and nothing else.

Anyone's table may look like ours, so one counts as ours only if its checksum is on record. The
report and the summary both record them, and are written first and last: wherever a run is killed,
one of the two vouches for each table.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from univfast.common.files import prepare_folder, write_atomically
from univfast.common.records import Record, digest
from univfast.metrics.tables import format_scores, read_scores

# Raised whenever a key of results.json is removed or changes its meaning.
FORMAT_VERSION = 2

SUMMARY, REPORT, FITTED, SPLITS = "results.json", "report.html", "fitted", "splits"
SCORES, PREDICTIONS, DOUBTS = TABLES = "scores.csv", "predictions.csv", "doubtful_labels.csv"
_REPORT_TITLE = b"<title>univfast report</title>"
_REPORT_CHECKSUMS = re.compile(rb'<meta name="checksums" content="([0-9a-f ]*)">')
_FITTED_FILE = re.compile(r"[0-9a-f]{32}\.safetensors")


def check_replaceable(folder: Path, tables: Iterable[str] = TABLES) -> None:
    """Raise if saving these tables there would overwrite a file that no evaluation wrote."""
    ours = read_tables(folder, _recorded_checksums(folder))
    tests = {SUMMARY: _is_summary, REPORT: _is_report, SCORES: _is_scores}
    for name in (SUMMARY, REPORT, *tables):
        path = folder / name
        if path.parent != folder and os.path.lexists(path.parent) and not path.parent.is_dir():
            path = path.parent
        elif name in ours or not os.path.lexists(path):
            continue
        else:
            with suppress(OSError, ValueError, KeyError):
                if path.is_file() and (not path.stat().st_size or tests[name](path)):
                    continue
        raise FileExistsError(
            f"{path} is not as an evaluation wrote it, and would be overwritten: "
            "move it, or choose another folder for the results"
        )


def write_folder(
    folder: Path,
    summary: Mapping[str, Any],
    report: str,
    tables: Mapping[str, bytes],
    fitted: Mapping[str, Record],
) -> None:
    """Replace earlier results, or change nothing. `tables` and `fitted` are by file name."""
    check_replaceable(folder, tables)
    earlier = read_tables(folder, _recorded_checksums(folder))
    # An earlier run's manifest may be this one's task, and then belongs to these results too.
    sources = {os.path.realpath(task["source"]) for task in summary["tasks"].values()}
    used = {
        name: own for name, own in earlier.items() if os.path.realpath(folder / name) in sources
    }
    tables = {**used, **tables}
    stale = [folder / name for name in earlier.keys() - tables.keys()]
    stale += [folder / FITTED / name for name in _fitted_files(folder / SUMMARY) - fitted.keys()]

    if summary["format_version"] > 1:
        summary = {**summary, "files": checksums(tables)}
    text = json.dumps(summary, indent=2, ensure_ascii=False, allow_nan=False)
    files = {f"{FITTED}/{name}": record.to_bytes() for name, record in fitted.items()}
    files |= {REPORT: encode(report), **tables, SUMMARY: encode(text)}
    for own in sorted({folder / FITTED, *((folder / name).parent for name in files)}):
        prepare_folder(own, "results")
    write_atomically({folder / name: content for name, content in files.items()})
    for path in stale:
        path.unlink(missing_ok=True)


def checksums(tables: Mapping[str, bytes]) -> dict[str, str]:
    """They cover the name, since a copy under another name is the user's."""
    return {name: digest(name, content) for name, content in sorted(tables.items())}


def encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # Paths need not be valid Unicode.


def read_tables(folder: Path, recorded: Iterable[str]) -> dict[str, bytes]:
    """By name, those that still have one of these checksums."""
    tables, recorded = {}, set(recorded)
    for path in [*(folder / name for name in TABLES), *folder.glob(f"{SPLITS}/*.csv")]:
        with suppress(OSError):
            if recorded and path.is_file():
                tables[path.relative_to(folder).as_posix()] = path.read_bytes()
    return {name: tables[name] for name, own in checksums(tables).items() if own in recorded}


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


def saved_sources(folder: Path) -> set[Path]:
    """Where the tasks of the results there were read, if it holds any."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        tasks = read_summary(folder / SUMMARY)["tasks"].values()
        return {Path(task["source"]).resolve() for task in tasks}
    return set()


def _recorded_checksums(folder: Path) -> set[str]:
    recorded: set[str] = set()
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        recorded.update(read_summary(folder / SUMMARY)["files"].values())
    with suppress(OSError):
        if found := _REPORT_CHECKSUMS.search((folder / REPORT).read_bytes()):
            recorded.update(found[1].decode().split())
    return recorded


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
    """Version 1 has no checksums, so its table must hold the scores of the summary beside it."""
    scores, recorded = read_scores(path), read_summary(path.with_name(SUMMARY))["scores"]
    same_form = path.read_bytes() == format_scores(scores).encode()
    return same_form and scores.to_dict(orient="index") == recorded
