"""The `univfast` command: parse, call, print.

Each command imports what it needs when it runs, so that `--help` answers at once.
"""

from __future__ import annotations

import argparse
import atexit
import csv
import gc
import json
import math
import os
import platform
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import univfast

if TYPE_CHECKING:
    import pandas as pd

    from univfast.evaluation import Evaluation
    from univfast.metrics import Interval

_DEMO_MODEL = "timm/resnet18.a1_in1k"
_DEMO_ENCODERS = ("avg", "spm", "fisher", "super", "cbs")
_DEVICE_HELP = "such as cpu or cuda:1 (default: cuda if available)"
_FAILED = 1
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    # Importing torch and timm makes a million objects, which the collector would keep rescanning.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _note(message)
            # Pillow warns of large images just before we refuse them in our own words.
            warnings.filterwarnings("ignore", "Image size .* exceeds limit")
            arguments.run(arguments)
    except (ValueError, OSError, MemoryError) as error:
        _tell("error", _describe(error))
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


class _Version(argparse.Action):
    """Looks the version up only when asked, which takes as long as all the rest of `--help`."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(univfast.__version__)
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="univfast", description="Find the frozen image representation that transfers best."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    evaluate = command("evaluate", "rank models and encoders on your labelled images")
    evaluate.set_defaults(run=_evaluate)
    option = evaluate.add_argument
    option(
        "tasks",
        nargs="+",
        metavar="TASK",
        help="class folders, a CSV manifest, Parquet, ready features, or torchvision/<name>[=ROOT]",
    )
    option(
        "--model",
        action="append",
        metavar="M",
        help="timm/<name> or torchvision/<name>, then perhaps @LAYER and =CHECKPOINT; "
        "a saved module, FILE.safetensors; sift, hog or color; features/<name> for ready features; "
        "A+B concatenates; may be repeated",
    )
    option(
        "--encoder",
        action="append",
        metavar="E",
        help="avg (default), spm, fisher, super, cbs or cle; may be repeated",
    )
    option("--out", required=True, metavar="DIR", help="folder for the report and the results")
    option("--label", metavar="COLUMN", help="a table's column of labels (default: by its name)")
    option(
        "--group",
        metavar="COLUMN",
        help="its column that marks related images, which stay on one side of every split, or "
        "none (default: a column named group, patient, subject or video)",
    )
    option("--images", metavar="DIR", help="the folder of its images (default: the table's own)")
    option(
        "--metric",
        default="balanced",
        help="balanced (default), the mean of the classes' recalls; or accuracy",
    )
    option(
        "--probe",
        metavar="P",
        help="svm (default), logistic or knn; for episodes, prototype (default), knn or svm",
    )
    option(
        "--shots",
        type=int,
        metavar="N",
        help="train on at most N images per class; in an episode, on N (default: 1)",
    )
    option("--episodes", type=int, metavar="N", help="score by N few-shot episodes of each task")
    option("--ways", type=int, metavar="N", help="classes in an episode (default: up to 5)")
    option("--queries", type=int, metavar="N", help="its test images per class (default: up to 15)")
    option("--reference", metavar="M:E", help="rank by mNRG from this pair (default: rank by Avg)")
    caching = evaluate.add_mutually_exclusive_group()
    caching.add_argument("--cache", metavar="DIR", help="default: ~/.cache/univfast/features")
    caching.add_argument("--no-cache", action="store_true", help="keep nothing for later runs")
    option("--device", help=_DEVICE_HELP)
    option("--precision", default="auto", help="auto (default), float32 or bfloat16")
    option("--batch-size", type=int, metavar="N", help="default: 8 on the CPU, 64 elsewhere")
    option("--seed", type=int, default=0, metavar="N", help="default: %(default)s")

    predict = command("predict", "label new images with a model that evaluate has fitted")
    predict.set_defaults(run=_predict)
    option = predict.add_argument
    option("results", metavar="RESULTS", help="the --out folder of evaluate")
    option("task", metavar="TASK_NAME", help="the task whose classes to use")
    option("images", nargs="+", type=Path, metavar="IMAGE", help="a file, or a folder of them")
    option("--model", metavar="M:E", help="default: the first in the ranking")
    option("--device", help=_DEVICE_HELP)
    option("--json", action="store_true", help="print {image: label}")

    score = command("score", "compute the universality metrics of a table of scores")
    score.set_defaults(run=_score)
    option = score.add_argument
    option("table", metavar="TABLE.csv", help="a column 'model', then one per task, in percent")
    option("--reference", required=True, metavar="NAME", help="row to measure gains from")
    option("--vdc-factor", type=float, default=2, metavar="F", help="default: %(default)s")
    option(
        "--lower-is-better",
        action="append",
        default=[],
        metavar="TASK",
        help="a column of errors, whose best is 0; may be repeated",
    )
    option("--best", type=float, default=100, metavar="B", help="of the others (default: 100)")
    option("--json", action="store_true", help="print {model: {metric: value}}")

    info = command("info", "show the instruction set, threads and CUDA state")
    info.set_defaults(run=_info)
    info.add_argument("--json", action="store_true", help="print one JSON object")

    demo = command("demo", "run evaluate on sample images that come with the dependencies")
    demo.set_defaults(run=_demo)
    demo.add_argument("--model", default=_DEMO_MODEL, metavar="M", help="default: %(default)s")
    demo.add_argument("--out", metavar="DIR", help="keep the images, report and results here")
    return parser


def _evaluate(arguments: argparse.Namespace) -> None:
    from univfast.common.locations import cache_home
    from univfast.evaluation import evaluate

    evaluation = evaluate(
        arguments.tasks,
        arguments.model,
        arguments.encoder or "avg",
        label=arguments.label,
        group=arguments.group,
        images=arguments.images,
        metric=arguments.metric,
        probe=arguments.probe,
        shots=arguments.shots,
        episodes=arguments.episodes,
        ways=arguments.ways,
        queries=arguments.queries,
        reference=arguments.reference,
        out=arguments.out,
        cache=None if arguments.no_cache else arguments.cache or cache_home() / "features",
        device=arguments.device,
        precision=arguments.precision,
        batch_size=arguments.batch_size,
        seed=arguments.seed,
        distributed=_under_torchrun(),
    )
    if _speaks():
        _print_evaluation(evaluation, arguments.out)


def _predict(arguments: argparse.Namespace) -> None:
    from univfast.common.devices import choose_device
    from univfast.common.spreadsheets import escape
    from univfast.data.tasks.examples import clean_name
    from univfast.data.tasks.folders import find_images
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


def _demo(arguments: argparse.Namespace) -> None:
    from univfast.data.samples import write_sample_tasks
    from univfast.evaluation import evaluate
    from univfast.evaluation.folder import check_replaceable

    if arguments.out:
        check_replaceable(Path(arguments.out))
    with TemporaryDirectory() as scratch:
        tasks = write_sample_tasks(Path(arguments.out or scratch, "demo-tasks"))
        evaluation = evaluate(tasks, arguments.model, _DEMO_ENCODERS, out=arguments.out)
    _print_evaluation(evaluation, arguments.out)


def _score(arguments: argparse.Namespace) -> None:
    from univfast.metrics import metrics_as_json, rank, read_scores, universality

    scores = read_scores(arguments.table).rename(index=str.strip, columns=str.strip)
    if unknown := [task for task in arguments.lower_is_better if task not in scores.columns]:
        raise ValueError(f"{unknown[0]!r} is not one of the tasks: {', '.join(scores.columns)}")
    best = [0 if task in arguments.lower_is_better else arguments.best for task in scores.columns]
    metrics = rank(universality(scores, arguments.reference, best, arguments.vdc_factor))
    if arguments.json:
        print(json.dumps(metrics_as_json(metrics), indent=2))
    else:
        _print_ranking(metrics, "mNRG", arguments.reference, arguments.vdc_factor)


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
    if evaluation.episodes:
        _print_episodes(evaluation)
    else:
        kinds = dict.fromkeys(task["metric"] for task in evaluation.details["tasks"].values())
        _print_table(f"Test {' or '.join(kinds)} (%)", _rounded(evaluation.scores))
    print()
    vdc_factor = evaluation.details["settings"]["vdc_factor"]
    _print_ranking(evaluation.metrics, evaluation.ranked_by, evaluation.reference, vdc_factor)
    if tied := evaluation.tied_with_best:
        print(f"\nWithin noise of the first: {', '.join(tied)}")
    if out is not None:
        print(f"\nThe report is {Path(out, 'report.html')}")


def _print_episodes(evaluation: Evaluation) -> None:
    def with_margins(values: pd.DataFrame, interval: Interval, sign: str = "") -> pd.DataFrame:
        return _rounded(values, sign) + " ± " + _rounded(interval.high - values)

    scores, intervals, reference = evaluation.scores, evaluation.intervals, evaluation.reference
    tasks = evaluation.details["tasks"]
    names = {name: f"{name}\n{task['episodes']['ways']}-way" for name, task in tasks.items()}
    title = "{shots}-shot accuracy (%) with 95% intervals: {episodes:,} episodes, {probe} probe"
    table = with_margins(scores, intervals.scores).rename(columns=names)
    _print_table(title.format(**evaluation.details["settings"]), table)
    if len(scores) > 1:
        print()
        gains = with_margins(scores - scores.loc[reference], intervals.gains, "+")
        _print_table(f"Gain over {reference}, paired by episode", gains.drop(reference))


def _print_ranking(metrics: pd.DataFrame, by: str, reference: str, vdc_factor: float) -> None:
    title = f"Ranking by {by} (reference {reference}, VDC factor {vdc_factor:g})"
    _print_table(title, _rounded(metrics))


def _rounded(values: pd.DataFrame, sign: str = "") -> pd.DataFrame:
    return values.map(lambda value: "-" if math.isnan(value) else f"{value:{sign}z.1f}")


def _print_table(title: str, cells: pd.DataFrame) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(str(name), justify="right") for name in cells.columns)
    table = Table("model", *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in cells.itertuples(name=None):
        table.add_row(*row)
    # Names are text, not markup, and a narrow window must not shorten them or the numbers.
    console = Console(markup=False, emoji=False, highlight=False, width=sys.maxsize)
    console.out(title, style="bold")
    console.print(table)


def _under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def _speaks() -> bool:
    """Of several processes, only the first prints anything but errors."""
    return not _under_torchrun() or os.environ["RANK"] == "0"


def _note(message: object) -> None:
    if _speaks():
        _tell("note", message)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename2 or error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def _tell(kind: str, message: object) -> None:
    print(f"univfast: {kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)
