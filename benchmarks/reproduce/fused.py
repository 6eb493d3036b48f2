"""`fused` against `avg`, the best single layer, and fine-tuning the whole network.

Every choice is made on training images: the experts' weights, the layer, and fine-tuning's rate
and epochs. Times are CPU seconds from image files to test predictions.
"""

import csv
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from fine_tuning import fine_tune
from reporting import TASKS, Report, make_parser
from torch import Tensor

import univfast as uf
from univfast.data import Task, load_task
from univfast.evaluation.classifiers.probes import fit_probe
from univfast.features import load_backbone
from univfast.metrics.classification import task_score

TUNED = "timm/resnet18.a1_in1k"
MODELS = (
    TUNED,
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/resnet50.a1_in1k",
    "timm/vit_small_patch14_dinov2.lvd142m@224px",
)
ENCODERS = "avg", "fused"
SHOTS = None, 2, 5
COLUMNS = "model", "shots", "task", "method", "score", "seconds", "low", "high"

Row = dict[str, Any]


def frozen(model: str, tasks: Sequence[Task]) -> Iterator[Row]:
    """`low` and `high` bound the gain over `avg`."""
    with TemporaryDirectory() as cache:
        for shots in SHOTS:
            result = uf.evaluate(tasks, model, ENCODERS, shots=shots, cache=cache, progress=False)
            gains = result.intervals.gains
            tables = {"score": result.scores, "low": gains.low, "high": gains.high}
            for task, method in product(tasks, ENCODERS):
                place = f"{model}:{method}", task.name
                row = {"model": model, "shots": shots or "", "task": task.name, "method": method}
                yield row | {name: table.loc[place] for name, table in tables.items()}


def fused_seconds(task: Task) -> float:
    start = time.process_time()
    uf.evaluate(task, TUNED, "fused", progress=False)
    return time.process_time() - start


def best_layer(task: Task) -> float:
    """The score of `avg` at the stage that does best on held-out training images."""
    backbone, means = load_backbone(TUNED), defaultdict(list)
    for stage in backbone.stages:
        backbone.network.get_submodule(stage.name).register_forward_hook(
            lambda _module, _inputs, maps, name=stage.name: means[name].append(maps.mean((2, 3)))
        )
    with backbone.frozen_on(device := torch.device("cpu")):
        for _ in backbone.stream(task.train.images + task.test.images, 16, device):
            pass

    def scores(batches: list[Tensor]) -> tuple[float, float]:
        train, test = F.normalize(torch.cat(batches)).tensor_split([len(task.train)])
        probe = fit_probe("svm", train, task.train.labels, 0, task.train.groups, balanced=True)
        held_out = task_score(probe.held_out, task.train.labels, balanced=True)
        return held_out, task_score(probe.head(test).numpy(), task.test.labels, balanced=True)

    return max(map(scores, reversed(means.values())), key=lambda both: both[0])[1]


def fine_tuned(task: Task, quick: bool) -> Iterator[Row]:
    search: dict[str, Any] = {"rates": (1e-3,), "epochs": (1,)} if quick else {}
    tuned = fine_tune(TUNED, task, flip="omniglot" not in task.name, **search)
    chosen = np.eye(len(task.classes))[tuned.predictions]
    row: Row = {"model": TUNED, "task": task.name, "method": "fine-tuning"}
    row |= {"score": task_score(chosen, task.test.labels, balanced=True)}
    yield row | {"seconds": tuned.search_seconds + tuned.final_seconds}
    yield row | {"method": "fine-tuning, last run", "seconds": tuned.final_seconds}


def compare(tasks: Sequence[Task], models: Sequence[str], tune: bool, quick: bool) -> Iterator[Row]:
    by_name = {task.name: task for task in tasks}
    for model in models:
        for row in frozen(model, tasks):
            timed = tune and (model, row["method"], row["shots"]) == (TUNED, "fused", "")
            yield row | ({"seconds": fused_seconds(by_name[row["task"]])} if timed else {})
    for task in tasks if tune else ():
        yield {"model": TUNED, "task": task.name, "method": "best layer", "score": best_layer(task)}
        yield from fine_tuned(task, quick)


def main() -> None:
    parser = make_parser(__doc__, "one task at five images a class, one model, and one epoch")
    parser.add_argument("--tasks", nargs="+", help="others than the six; they are not fine-tuned")
    parser.add_argument("--csv", type=Path, help="write every score here")
    arguments = parser.parse_args()
    sources = arguments.tasks or [arguments.data / "classification" / name for name in TASKS]
    tasks, models = list(map(load_task, sources)), MODELS[: 1 if arguments.quick else None]
    if arguments.quick:
        tasks = [tasks[0].with_shots(5, 0)]

    rows = list(compare(tasks, models, not arguments.tasks, arguments.quick))
    scores = defaultdict(list)
    for row in rows:
        variant = f"{row['model']}, {row['shots']} shots" if row.get("shots") else row["model"]
        scores[variant, row["method"]].append(row["score"])
    report = Report()
    for (variant, method), values in scores.items():
        if method in ("avg", "best layer", "fine-tuning"):
            fused = np.mean(scores[variant, "fused"])
            report.add("fused", variant, "balanced accuracy", fused, method, np.mean(values))
    if arguments.csv:
        with arguments.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
            writer.writeheader()
            writer.writerows({key: _short(value) for key, value in row.items()} for row in rows)
    report.finish()


def _short(value: Any) -> Any:
    return value if isinstance(value, str) else round(float(value), 2)


if __name__ == "__main__":
    main()
