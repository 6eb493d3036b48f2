"""Trains a small network from scratch on Tiny ImageNet, under every variation of its labels.

Each representation is frozen and scored on the six tasks, by mNRG against the network that was
trained on the original labels. All share one architecture and one schedule. The learning rate was
chosen by that network's accuracy on held-out Tiny ImageNet images; the tasks decided nothing.
"""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from reporting import TASKS, Report, make_parser
from torch import nn

import univfast as uf
from univfast.common.sampling import first_of_each
from univfast.data import Hierarchy, Task, load_task
from univfast.training import Training
from univfast.universal import (
    MulDiPNet,
    SourceProblem,
    SourceTrainer,
    group_at_random,
    group_by_clustering,
    group_by_depth,
    group_by_level,
    split_by_bucbam,
)

CHANNELS, FEATURES = (3, 32, 64, 128, 256), 256
DEPTH = 7
# The paper's 32 clusters of 15 images or more are for classes of 1,300 images. These have 20.
BUCBAM = {"clusters": 4, "min_size": 4}
REFERENCE = "original labels"

Representations = dict[tuple[str, str], nn.Module]  # By method and variant.


def small_network() -> nn.Module:
    """Four convolutions that each halve the map, then a dense layer like AlexNet's fc7."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(CHANNELS):
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    dense = nn.Linear(CHANNELS[-1], FEATURES, bias=False), nn.BatchNorm1d(FEATURES), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *dense)


def read_source(data: Path, per_class: int) -> SourceProblem:
    """Both splits, since nothing is tested on the source."""
    task = load_task(data / "hierarchy" / "tiny_imagenet.parquet")
    images = task.train.images + task.test.images
    labels = np.concatenate([task.train.labels, task.test.labels])
    rows = first_of_each(labels, per_class, seed=0)
    return SourceProblem.of([images[row] for row in rows], np.array(task.classes)[labels[rows]])


def train_all(trainer: SourceTrainer, source: SourceProblem, bucbam: dict) -> Representations:
    """Methods that ask for the same network find it in the trainer's checkpoints."""
    specific, wordnet = trainer.network(source), Hierarchy.from_wordnet(source.classes)
    features, seed = source.features(specific), trainer.training.seed
    basic = group_by_level(source, wordnet)
    groupings = {
        "random": group_at_random(source, len(basic.classes), seed),
        "clustering": group_by_clustering(source, features, len(basic.classes), seed),
        "WordNet depth": group_by_depth(source, wordnet, DEPTH),
        "basic level": basic,
        "superordinate level": group_by_level(source, wordnet, "superordinate"),
    }
    found: Representations = {}
    for name, problem in groupings.items():
        found["muldip", f"{name}, {len(problem.classes)} groups"] = trainer.muldip(
            [source, problem]
        )
    several = [groupings[name] for name in ("basic level", "WordNet depth", "clustering")]
    found["muldip", "basic level, depth and clustering"] = trainer.muldip([source, *several])

    for name, alpha in ("FSFT", 0.1), ("FrST", 0), ("SFT", 1):
        found["fsft", name] = trainer.fsft(specific, source, alpha)
    pair, mucale = [source, basic], trainer.mucale(source, wordnet)
    found["fsft", "FSFT-DR"] = trainer.fsft(specific, source, width=FEATURES // 2)
    found["fsft", "MulDiP+FSFT"] = trainer.muldip_fsft(mucale, pair)
    found["fsft", "MulDiP+FSFT-DR"] = trainer.muldip_fsft(mucale, pair, reduce=True)

    for merging in "SS", "AS":
        finer = split_by_bucbam(source, features, merging, seed=seed, **bucbam)
        finet, label = trainer.network(finer), f"{merging}, {len(finer.classes)} classes"
        found["bucbam", f"FiNet {label}"] = finet
        found["bucbam", f"SpeFiNet {label}"] = MulDiPNet([specific, finet])

    found["ensemble", "two networks"] = ensemble = trainer.ensemble(source)
    found["ensemble", "its second network alone"] = ensemble.networks[1]
    found["ensemble", "four networks"] = trainer.ensemble(source, 4)
    for method in "multi_task", "multi_label", "recursive":
        found[method, "original and basic labels"] = getattr(trainer, method)(pair)
    return found


def shrunk(task: Task) -> Task:
    test = task.test.take(first_of_each(task.test.labels, 2, seed=0))
    return replace(task.with_shots(2, seed=0), test=test)


def main() -> None:
    parser = make_parser(__doc__, quick="four epochs on a few small images, and smaller tasks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoints", type=Path, help="a folder to resume from")
    arguments = parser.parse_args()
    tasks = [load_task(arguments.data / "classification" / name) for name in TASKS]
    size, epochs, per_class, bucbam = 56, 30, 20, BUCBAM
    if arguments.quick:
        size, epochs, per_class, bucbam = 28, 4, 4, BUCBAM | {"clusters": 2, "min_size": 2}
        tasks = list(map(shrunk, tasks))

    with TemporaryDirectory() as temporary:
        training = Training(epochs, 64, 0.03, warmup=0.05, seed=arguments.seed, precision="auto")
        training = replace(training, checkpoints=arguments.checkpoints or temporary)
        trainer = SourceTrainer(small_network, training, pretrained=False, size=size)
        source = read_source(arguments.data, per_class)
        found = train_all(trainer, source, bucbam)
        models = {REFERENCE: trainer.network(source)} | {" ".join(k): m for k, m in found.items()}
    result = uf.evaluate(tasks, models, reference=f"{REFERENCE}:avg")

    print(result.scores.assign(Avg=result.metrics["Avg"]).round(1).to_string())
    report, ends = Report(), result.intervals.metrics
    for method, variant in found:
        cell = f"{method} {variant}:avg", "mNRG"
        interval = ends.low.loc[cell], ends.high.loc[cell]
        report.add(method, variant, "mNRG", result.metrics.loc[cell], REFERENCE, 0, interval)
    report.finish()


if __name__ == "__main__":
    main()
