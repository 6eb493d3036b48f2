"""Label new images with a model that evaluate has fitted."""

import argparse
import csv
import json
import sys
from pathlib import Path
from typing import Any

from univfast.cli.images import add_images, image_files, report_unreadable
from univfast.cli.options import DEVICE_HELP, add_results

_COLUMNS = ("image", "label", "confidence")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    add_results(parser)
    add_images(parser)
    option("--csv", type=Path, metavar="FILE", help="also write image, label and confidence there")
    option("--json", action="store_true", help="print {image: label}")
    option("--device", help=DEVICE_HELP)


def run(arguments: argparse.Namespace) -> None:
    from univfast.common.devices import choose_device
    from univfast.common.files import check_overwritable
    from univfast.common.progress import show_progress
    from univfast.evaluation import load_predictor

    images = image_files(arguments.images)
    if arguments.csv:
        check_overwritable(arguments.csv, "a table of predictions", _is_table)
    device = choose_device(arguments.device)
    predictor = load_predictor(arguments.results, arguments.task, arguments.model).to(device)
    rows, errors = [], []
    with show_progress(True) as progress:
        progress.start("labelling", len(images))
        for image, prediction in zip(images, predictor.classify(images), strict=True):
            if isinstance(prediction, ValueError):
                errors.append(prediction)
            else:
                rows.append((str(image), *prediction))
            progress.advance(1)
    if rows:
        if arguments.csv:
            _write_table(arguments.csv, rows)
        _print(rows, arguments.json)
    report_unreadable(errors, len(images))


def _is_table(path: Path) -> bool:
    """A manifest has nearly these columns, and a slip of the shell may name an image."""
    header = ",".join(_COLUMNS).encode()
    with path.open("rb") as file:
        return file.readline(len(header) + 2).rstrip() == header


def _write_table(path: Path, rows: list[tuple[str, Any, Any]]) -> None:
    from univfast.common.files import write_atomically
    from univfast.common.spreadsheets import format_sheet, join_cells
    from univfast.data.tasks.examples import clean_name

    cells = (
        (clean_name(image), join_cells(_listed(label)), join_cells(_listed(confidence)))
        for image, label, confidence in rows
    )
    write_atomically({path: format_sheet(_COLUMNS, cells).encode()})


def _print(rows: list[tuple[str, Any, Any]], as_json: bool) -> None:
    from univfast.common.spreadsheets import escape
    from univfast.data.tasks.examples import clean_name

    if as_json:
        print(json.dumps({image: label for image, label, _ in rows}, indent=2))
        return
    writer = csv.writer(sys.stdout, delimiter="\t", lineterminator="\n")
    for image, label, _ in rows:
        writer.writerow([escape(clean_name(image)), escape(";".join(_listed(label)))])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
