"""Trains a small network from scratch on letters, and on clothes, under variations of the labels.

Each representation is frozen, and scored with linear SVMs on letters that no network has seen and
on photographs. Each method meets a baseline of the same cost, and intervals are over paired seeds.
Held-out source images choose the learning rate; the target tasks decide nothing.
"""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image
from reporting import TASKS, Report, make_parser
from small_images import SIDE, fashion_mnist
from torch import Tensor, nn

from univfast.data import load_task
from univfast.data.images.decoding import read_image
from univfast.estimators import LinearSVMCV
from univfast.features import Backbone, Preprocessing
from univfast.training import Augmentation, Training
from univfast.training.images import prepare
from univfast.universal import (
    MulDiPNet,
    SourceProblem,
    SourceTrainer,
    group_by_clustering,
    split_by_bucbam,
)

CHANNELS, FEATURES = (3, 16, 32, 64), 128
GREY = Preprocessing((3, SIDE, SIDE), crop_pct=1, mean=(0.25,) * 3, std=(0.3,) * 3)
RATES, SHOTS = (0.01, 0.03, 0.1, 0.3, 1.0), 5
# The other three alphabets served to design this trial.
ALPHABETS = "Early_Aramaic", "Greek", "Japanese_(katakana)", "Korean", "Sanskrit"
# Of Fashion-MNIST's classes, in order. These are model-labelled.
KINDS = np.array(["top", "trousers", "top", "dress", "top", "shoe", "top", "shoe", "bag", "shoe"])

ONE, LONGER, ENSEMBLE = "one network", "twice the epochs", "ensemble"
COMPARISONS = [  # Method, variant, baseline.
    ("ensemble", ENSEMBLE, ONE),
    ("muldip", "MuCaLe", ENSEMBLE),
    ("muldip", "MulDiP by clustering", ENSEMBLE),
    ("fsft", "FSFT", LONGER),
    ("fsft", "SFT", LONGER),
    ("fsft", "FrST", LONGER),
    ("fsft", "FSFT-DR", LONGER),
    ("fsft", "MuCaLe+FSFT", "ensemble+FSFT"),
    ("bucbam", "FiNet", ONE),
    ("bucbam", "SpeFiNet", ENSEMBLE),
    ("bucbam", "SpeFiNet", "SpeFiNet without merging"),
    *((method, method, ONE) for method in ("multi_task", "multi_label", "recursive")),
]


@dataclass(frozen=True)
class Labelled:
    """Grey images `[N, 3, SIDE, SIDE]` and labels, of which `trains` marks the training part."""

    pixels: Tensor
    labels: np.ndarray
    trains: np.ndarray


@dataclass(frozen=True)
class Source:
    data: Labelled
    kinds: np.ndarray  # Each image's broader class.
    epochs: int
    groups: int  # For clustering.
    bucbam: dict[str, Any]

    def problem(self) -> SourceProblem:
        data = self.data
        return SourceProblem.of(data.pixels[data.trains], data.labels[data.trains])

    def trainer(self, rate: float, seed: int) -> SourceTrainer:
        training = Training(self.epochs, 64, rate, warmup=0.05, seed=seed, precision="auto")
        crops = Augmentation(min_area=0.7, flip=False)
        quiet = replace(training, progress=False)
        return SourceTrainer(small_network, quiet, pretrained=False, augmentation=crops)


def small_network() -> Backbone:
    """Three convolutions that each halve the map, then a dense layer like AlexNet's fc7."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(CHANNELS):
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    dense = nn.Linear(4 * 4 * CHANNELS[-1], FEATURES, bias=False), nn.BatchNorm1d(FEATURES)
    return Backbone("small", nn.Sequential(*layers, nn.Flatten(), *dense, nn.ReLU()), GREY)


def grey(images: Iterable[Any]) -> Tensor:
    size, bilinear = (SIDE, SIDE), Image.Resampling.BILINEAR
    small = np.array([read_image(image).convert("L").resize(size, bilinear) for image in images])
    return torch.from_numpy(small)[:, None].expand(-1, 3, -1, -1)


def read_omniglot(data: Path) -> tuple[Source, list[Labelled]]:
    """Every second letter is in the source. Each alphabet's others are a target task."""
    table = pd.read_parquet(data / "hierarchy" / "omniglot.parquet")
    pixels = 255 - grey(Image.open(io.BytesIO(image)) for image in table["image"])
    letters, alphabets = table["label"].to_numpy(str), table["alphabet"].to_numpy(str)
    drawers = table.groupby("label").cumcount().to_numpy()
    seen = np.unique(letters, return_inverse=True)[1] % 2 == 0
    # The paper's 32 clusters of 15 images or more are for large classes. These have 17.
    bucbam = {"clusters": 3, "min_size": 4}
    own = Labelled(pixels[seen], letters[seen], drawers[seen] < 17)
    tasks = (~seen & (alphabets == alphabet) for alphabet in ALPHABETS)
    targets = [Labelled(pixels[rows], letters[rows], drawers[rows] < SHOTS) for rows in tasks]
    return Source(own, alphabets[seen], 20, 30, bucbam), targets


def read_clothes(count: int) -> Source:
    images, labels = fashion_mnist(quick=False).train.take(slice(count))
    pixels = torch.tensor(images)[:, None].expand(-1, 3, -1, -1)
    return Source(Labelled(pixels, labels, np.arange(count) < 0.8 * count), KINDS[labels], 5, 5, {})


def read_photos(data: Path) -> Iterator[Labelled]:
    for name in sorted(set(TASKS) - {"omniglot_greek"}):
        task = load_task(data / "classification" / name)
        labels = np.concatenate([task.train.labels, task.test.labels])
        trains = np.arange(len(labels)) < len(task.train.labels)
        yield Labelled(grey(task.train.images + task.test.images), labels, trains)


def redrawn(task: Labelled, seed: int) -> Labelled:
    """A letter task in which other people's drawings are the training part."""
    by_drawer = task.trains.reshape(len(np.unique(task.labels)), -1)
    return replace(task, trains=np.random.default_rng(seed).permutation(by_drawer, 1).ravel())


def choose_rate(source: Source, rates: Iterable[float]) -> tuple[float, float]:
    """The rate at which one network best learns the source, and its accuracy on held-out images."""
    data, problem, accuracies = source.data, source.problem(), {}
    for rate in rates:
        network = source.trainer(rate, seed=100).network(problem)
        best = network.logits(prepare(data.pixels[~data.trains], GREY)).argmax(1)
        hits = np.array(network.classes)[best] == data.labels[~data.trains].astype(str)
        accuracies[rate] = 100 * hits.mean()
    return max(accuracies.items(), key=lambda pair: pair[1])


def train_all(source: Source, trainer: SourceTrainer) -> dict[str, nn.Module]:
    """Joined networks all have the same first one, so that they differ only in the second."""

    def trained_for(epochs: int) -> nn.Module:
        return replace(trainer, training=replace(trainer.training, epochs=epochs)).network(problem)

    problem, seed = source.problem(), trainer.training.seed
    specific = trainer.network(problem)
    features = problem.features(specific)
    unmerged = split_by_bucbam(problem, features, high=1, seed=seed, **source.bucbam)
    others = {
        ENSEMBLE: replace(problem, name="again"),
        "MuCaLe": problem.relabelled(source.kinds[source.data.trains], "kinds"),
        "MulDiP by clustering": group_by_clustering(problem, features, source.groups, seed),
        "SpeFiNet": split_by_bucbam(problem, features, seed=seed, **source.bucbam),
        "SpeFiNet without merging": unmerged,
    }
    print(f"seed {seed}, classes:", {name: len(other.classes) for name, other in others.items()})
    seconds = {name: trainer.network(other) for name, other in others.items()}
    found = {"untrained": trained_for(0), ONE: specific, LONGER: trained_for(2 * source.epochs)}
    found |= {name: MulDiPNet([specific, second]) for name, second in seconds.items()}
    found["FiNet"] = seconds["SpeFiNet"]

    for name, alpha in ("FSFT", 0.1), ("SFT", 1), ("FrST", 0):
        found[name] = trainer.fsft(specific, problem, alpha)
    found["FSFT-DR"] = trainer.fsft(specific, problem, width=FEATURES // 2)
    for name in ENSEMBLE, "MuCaLe":
        tuned = trainer.fsft(seconds[name], others[name])
        found[f"{name}+FSFT"] = MulDiPNet([found["FSFT"], tuned])
    for method in "multi_task", "multi_label", "recursive":
        found[method] = getattr(trainer, method)([problem, others["MuCaLe"]])
    return found


@torch.no_grad()
def accuracy(network: nn.Module, task: Labelled) -> float:
    X, y = F.normalize(network(prepare(task.pixels, GREY))).numpy(), task.labels
    svm = LinearSVMCV().fit(X[task.trains], y[task.trains])
    return 100 * svm.score(X[~task.trains], y[~task.trains])


def main() -> None:
    parser = make_parser(__doc__, quick="two seeds of one epoch, fewer clothes and two tasks")
    parser.add_argument("--seeds", type=int, default=5, choices=range(2, 101), metavar="N")
    parser.add_argument("--source", choices=["Omniglot", "Fashion-MNIST"], help="only this one")
    arguments = parser.parse_args()
    omniglot, letters = read_omniglot(arguments.data)
    sources = {"Omniglot": omniglot, "Fashion-MNIST": read_clothes(10_000)}
    photos, rates, seeds = list(read_photos(arguments.data)), list(RATES), arguments.seeds
    if arguments.quick:
        sources["Fashion-MNIST"] = replace(read_clothes(1500), bucbam={"min_size": 2})
        sources = {name: replace(source, epochs=1) for name, source in sources.items()}
        letters, photos, rates, seeds = letters[:1], photos[:1], [0.1], 2

    report = Report()
    for name in [arguments.source] if arguments.source else sources:
        rate, learned = choose_rate(source := sources[name], rates)
        print(f"{name}: at a rate of {rate}, one network gets {learned:.1f}% of its own problem")
        rows = []
        for seed in range(seeds):
            networks = train_all(source, source.trainer(rate, seed))
            targets = {"letters": [redrawn(task, seed) for task in letters], "photos": photos}
            row = {
                (target, variant): np.mean([accuracy(network, task) for task in tasks])
                for target, tasks in targets.items()
                for variant, network in networks.items()
            }
            rows.append(pd.Series(row))
            print(rows[-1].unstack(0).round(2).to_string(), flush=True)
        scores = pd.DataFrame(rows)
        print(f"mean of {seeds} seeds", scores.mean().unstack(0).round(1).to_string(), sep="\n")
        for target in "letters", "photos":
            for method, variant, baseline in COMPARISONS:
                own, other = scores[target, variant], scores[target, baseline]
                label = f"{variant}, {name} to {target}"
                report.add_seeds(method, label, "accuracy", own, baseline, other)
    report.finish()


if __name__ == "__main__":
    main()
