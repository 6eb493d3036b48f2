"""Label new images with a model that evaluate has fitted."""

import argparse
import csv
import json
import sys
from pathlib import Path

from univfast.cli.options import DEVICE_HELP


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("results", metavar="RESULTS", help="the --out folder of evaluate")
    option("task", metavar="TASK_NAME", help="the task whose classes to use")
    option("images", nargs="+", type=Path, metavar="IMAGE", help="a file, or a folder of them")
    option("--model", metavar="M:E", help="default: the first in the ranking")
    option("--device", help=DEVICE_HELP)
    option("--json", action="store_true", help="print {image: label}")


def run(arguments: argparse.Namespace) -> None:
    from univfast.common.devices import choose_device
    from univfast.common.spreadsheets import escape
    from univfast.data.tasks.examples import clean_name
    from univfast.data.tasks.formats.class_folders import find_images
    from univfast.evaluation import load_predictor

    images = [i for p in arguments.images for i in (find_images(p) if p.is_dir() else [p])]
    if not images:
        raise ValueError(f"there is no image in {', '.join(map(str, arguments.images))}")
    device = choose_device(arguments.device)
    predictor = load_predictor(arguments.results, arguments.task, arguments.model).to(device)
    rows = zip(map(str, images), predictor.predict(images), strict=True)
    if arguments.json:
        print(json.dumps(dict(rows), indent=2))
        return
    writer = csv.writer(sys.stdout, delimiter="\t", lineterminator="\n")
    for image, label in rows:
        text = label if isinstance(label, str) else ";".join(label)
        writer.writerow([escape(clean_name(image)), escape(text)])
