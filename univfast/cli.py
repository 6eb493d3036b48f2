"""The `univfast` command: parse, call, print.

Each command imports what it needs when it runs, so that `--help` answers at once.
"""

from __future__ import annotations

import argparse
import json
import math
import platform
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import univfast

if TYPE_CHECKING:
    import pandas as pd

    from univfast.evaluation import Evaluation

_DEMO_MODEL = "timm/resnet18.a1_in1k"
_FAILED = 1
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell("note", message)
            # Pillow warns of large images just before we refuse them in our own words.
            warnings.filterwarnings("ignore", "Image size .* exceeds limit")
            arguments.run(arguments)
    except (ValueError, OSError) as error:
        _tell("error", error)
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="univfast", description="Find the frozen image representation that transfers best."
    )
    parser.add_argument("--version", action="version", version=univfast.__version__)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    evaluate = command("evaluate", "rank models and encoders on your image folders")
    evaluate.set_defaults(run=_evaluate)
    option = evaluate.add_argument
    option("tasks", nargs="+", metavar="TASK", help="folder with train/<class>/ and test/<class>/")
    option(
        "--model",
        action="append",
        required=True,
        metavar="M",
        help="timm/<name> or torchvision/<name>; may be repeated",
    )
    option(
        "--encoder",
        action="append",
        metavar="E",
        help="avg (default), spm, fisher, super or cbs; may be repeated",
    )
    option("--reference", metavar="M:E", help="pair to measure gains from (default: lowest Avg)")
    option("--out", required=True, metavar="DIR", help="folder for scores.csv and results.json")
    option("--device", help="such as cpu or cuda:1 (default: cuda if available)")
    option("--batch-size", type=int, metavar="N", help="default: 8 on the CPU, 64 elsewhere")
    option("--seed", type=int, default=0, metavar="N", help="default: %(default)s")

    score = command("score", "compute the universality metrics of a table of scores")
    score.set_defaults(run=_score)
    option = score.add_argument
    option("table", metavar="TABLE.csv", help="a column 'model', then one per task, in percent")
    option("--reference", required=True, metavar="NAME", help="row to measure gains from")
    option("--vdc-factor", type=float, default=2, metavar="F", help="default: %(default)s")
    option("--json", action="store_true", help="print {model: {metric: value}}")

    info = command("info", "show the instruction set, threads and CUDA state")
    info.set_defaults(run=_info)
    info.add_argument("--json", action="store_true", help="print one JSON object")

    demo = command("demo", "run evaluate on sample images that come with the dependencies")
    demo.set_defaults(run=_demo)
    demo.add_argument("--model", default=_DEMO_MODEL, metavar="M", help="default: %(default)s")
    demo.add_argument("--out", metavar="DIR", help="also save the results in this folder")
    return parser


def _evaluate(arguments: argparse.Namespace) -> None:
    from univfast.evaluation import evaluate

    evaluation = evaluate(
        arguments.tasks,
        arguments.model,
        arguments.encoder or "avg",
        reference=arguments.reference,
        out=arguments.out,
        device=arguments.device,
        batch_size=arguments.batch_size,
        seed=arguments.seed,
    )
    _print_evaluation(evaluation, arguments.out)


def _demo(arguments: argparse.Namespace) -> None:
    from univfast.data.samples import write_sample_tasks
    from univfast.evaluation import evaluate
    from univfast.evaluation.encoders import ENCODERS

    with TemporaryDirectory() as folder:
        tasks = write_sample_tasks(Path(folder))
        evaluation = evaluate(tasks, arguments.model, ENCODERS, out=arguments.out)
    _print_evaluation(evaluation, arguments.out)


def _score(arguments: argparse.Namespace) -> None:
    from univfast.metrics import metrics_as_json, rank, read_scores, universality

    scores = read_scores(arguments.table)
    metrics = rank(universality(scores, arguments.reference, vdc_factor=arguments.vdc_factor))
    if arguments.json:
        print(json.dumps(metrics_as_json(metrics), indent=2))
    else:
        _print_ranking(metrics, arguments.reference, arguments.vdc_factor)


def _info(arguments: argparse.Namespace) -> None:
    import torch

    from univfast.ops import runtime_info

    facts = {
        "univfast": univfast.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        **runtime_info(),
    }
    if arguments.json:
        print(json.dumps(facts, indent=2))
        return
    width = max(map(len, facts))
    for name, value in facts.items():
        shown = ", ".join(map(str, value)) or "none" if isinstance(value, list | tuple) else value
        print(f"{name.replace('_', ' '):{width}}  {shown}")


def _print_evaluation(evaluation: Evaluation, out: str | None) -> None:
    _print_table("Test accuracy (%)", evaluation.scores)
    print()
    vdc_factor = evaluation.details["settings"]["vdc_factor"]
    _print_ranking(evaluation.metrics, evaluation.reference, vdc_factor)
    if out is not None:
        print(f"\nSaved scores.csv and results.json in {out}")


def _print_ranking(metrics: pd.DataFrame, reference: str, vdc_factor: float) -> None:
    _print_table(f"Ranking by mNRG (reference {reference}, VDC factor {vdc_factor:g})", metrics)


def _print_table(title: str, values: pd.DataFrame) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(str(name), justify="right") for name in values.columns)
    table = Table("model", *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for model, *row in values.itertuples(name=None):
        table.add_row(model, *("-" if math.isnan(value) else f"{value:z.1f}" for value in row))
    # Names are text, not markup, and a narrow window must not shorten them or the numbers.
    console = Console(markup=False, emoji=False, highlight=False, width=sys.maxsize)
    console.out(title, style="bold")
    console.print(table)


def _tell(kind: str, message: object) -> None:
    print(f"univfast: {kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)
