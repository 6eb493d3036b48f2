"""Plant wrong labels among tasks' training images, and see which the report doubts."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import univfast as uf
from benchmarks.tables import Row, report
from univfast.data import Task

MODEL = "timm/resnet18.a1_in1k"
SHARES = 0, 0.05, 0.2


def mislabelled(task: Task, share: float) -> tuple[Task, set[str]]:
    """With the names of the images that got another class, at random."""
    generator, labels, count = np.random.default_rng(1), task.train.labels.copy(), len(task.classes)
    rows = generator.permutation(len(labels))[: round(share * len(labels))]
    labels[rows] = (labels[rows] + generator.integers(1, count, len(rows))) % count
    return replace(task, train=replace(task.train, labels=labels)), set(map(task.row_name, rows))


def measure(folders: list[Path], cache: str) -> Iterator[Row]:
    for share in SHARES:
        tasks, names = zip(
            *(mislabelled(uf.data.load_task(f), share) for f in folders), strict=True
        )
        result = uf.evaluate(tasks, MODEL, "fused", cache=cache, progress=False)
        planted, doubted = set().union(*names), set(result.doubtful_labels["image"])
        counts = {
            "Training labels": sum(len(task.train) for task in tasks),
            "Made wrong": len(planted),
            "Doubted": len(doubted),
            "Both": len(planted & doubted),
        }
        yield {name: f"{count:,}" for name, count in counts.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--save", type=Path, metavar="FILE.csv", help="also write the table there")
    arguments = parser.parse_args()
    with TemporaryDirectory() as cache:
        report(measure(arguments.tasks, cache), 0, arguments.save)
