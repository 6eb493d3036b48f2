"""Run evaluate on sample images that come with the dependencies."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from univfast.cli.tables import print_evaluation

_MODEL = "timm/resnet18.a1_in1k"
_ENCODERS = ("avg", "fused")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=_MODEL, metavar="M", help="default: %(default)s")
    parser.add_argument("--out", metavar="DIR", help="keep the images, report and results here")


def run(arguments: argparse.Namespace) -> None:
    from univfast.data.samples import write_sample_tasks
    from univfast.evaluation import evaluate
    from univfast.evaluation.results.folder import check_replaceable

    if arguments.out:
        check_replaceable(Path(arguments.out))
    with TemporaryDirectory() as scratch:
        tasks = write_sample_tasks(Path(arguments.out or scratch, "demo-tasks"))
        evaluation = evaluate(tasks, arguments.model, _ENCODERS, out=arguments.out)
    print_evaluation(evaluation, arguments.out)
