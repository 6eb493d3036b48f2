"""Zero-shot, one-shot and open-set recognition of CIFAR-100 classes that are not in ImageNet-1k.

Features are from a frozen ResNet-18, word vectors from MiniLM, and attributes are WordNet
ancestors. Each seed draws training images, and deals the other images and the novel classes into
two halves. For each use, one half chooses the settings with which the other is scored. Intervals
are over paired seeds.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from frozen import image_features, vocabulary
from reporting import Report, make_parser
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.model_selection import ParameterGrid
from sklearn.preprocessing import normalize
from timm.data import ImageNetInfo

from univfast import metrics
from univfast.common.sampling import first_of_each
from univfast.data import Hierarchy, WordVectors, load_task
from univfast.fewshot import (
    DAP,
    LatentAttributes,
    SemanticEmbedding,
    SSVoc,
    WMMVoc,
    classify_episodes,
    draw_episodes,
)

# The classes that are not their name's first sense in WordNet. These are model-labelled.
SENSES = {
    **dict.fromkeys(("castle", "cloud", "dolphin", "flatfish", "lamp", "leopard", "lobster"), 2),
    **dict.fromkeys(("otter", "raccoon", "shrew", "sweet_pepper", "table", "tiger", "trout"), 2),
    **{"turtle": 2, "whale": 2, "television": 3, "plate": 4, "skunk": 4, "beaver": 7, "ray": 7},
    "seal": 9,
}
RENAMED = {
    "aquarium_fish": "fish.n.01",
    "maple_tree": "maple.n.02",
    "oak_tree": "oak.n.02",
    "palm_tree": "palm.n.03",
}
DIMENSIONS = 100  # Of the word vectors, as in the papers.
FEW = 8  # Attributes, for the case in which latent ones are meant to help.
GENERALISED = "generalised zero-shot", "AUSUC"
COMPARISONS = [  # Method, variant, baseline.
    ("dap", "DAP", "ridge on attributes"),
    ("latent_attributes", "latent attributes", "no latent topics"),
    ("latent_attributes", f"latent and {FEW} attributes", f"only {FEW} attributes"),
    ("ss_voc", "SS-Voc", "ridge"),
    ("ss_voc", "default SS-Voc", "ridge"),
    ("wmm_voc", "WMM-Voc", "SS-Voc"),
]

Scores = dict[tuple[str, str], float]  # By use and metric.


@dataclass(frozen=True)
class Size:
    side: int
    images: int  # Of each class.
    train: int  # Of each base class.
    words: int
    seeds: int
    episodes: int  # For each half.


FULL, QUICK = Size(128, 40, 24, 10_000, 5, 2), Size(96, 10, 6, 1000, 2, 1)


@dataclass(frozen=True)
class Data:
    features: np.ndarray
    widths: list[int]  # Of the two layers that the features join.
    labels: np.ndarray
    novel: np.ndarray  # The classes.
    attributes: pd.DataFrame
    words: WordVectors


@dataclass(frozen=True)
class Method:
    model: SemanticEmbedding
    descriptions: Any
    grid: Any

    def fit(self, data: Data, rows: np.ndarray, settings: dict, shots: Any = None) -> Any:
        X, y, model = data.features, data.labels, clone(self.model).set_params(**settings)
        given = None if shots is None else (X[shots], y[shots])
        return model.fit(X[rows], y[rows], self.descriptions, data.novel, given)


def load(path: Path, size: Size) -> Data:
    task = load_task(path)
    images = task.train.images + task.test.images
    labels = np.concatenate([task.train.labels, task.test.labels])
    used = first_of_each(labels, size.images, seed=0)
    layers = [normalize(layer) for layer in image_features([images[i] for i in used], size.side)]

    senses = {name: f"{name}.n.{SENSES.get(name, 1):02}" for name in task.classes} | RENAMED
    tree = Hierarchy.from_wordnet(task.classes, senses)
    ancestors = {name: dict.fromkeys(tree.ancestors(name), 1.0) for name in task.classes}
    words = vocabulary(task.classes, size.words)
    reduced = PCA(DIMENSIONS, svd_solver="full").fit_transform(words.vectors)
    return Data(
        np.hstack(layers),
        [layer.shape[1] for layer in layers],
        np.array(task.classes)[labels[used]],
        np.array(not_in_imagenet(task.classes, tree)),
        pd.DataFrame(ancestors).T.fillna(0),
        WordVectors(words.words, reduced),
    )


def not_in_imagenet(classes: tuple[str, ...], tree: Hierarchy) -> list[str]:
    """Those of which no ImageNet-1k class is a kind, and with which no such class's name ends."""
    info = ImageNetInfo()
    nodes = set(Hierarchy.from_wordnet(info.label_names()).nodes)
    names = [f" {name}" for own in info.label_descriptions() for name in own.split(", ")]
    return [
        own
        for own in classes
        if tree.node(own) not in nodes
        and not any(name.endswith(f" {own.replace('_', ' ')}") for name in names)
    ]


def methods(data: Data, quick: bool) -> dict[str, Method]:
    ridge, penalties = SSVoc(alpha=1, epsilon=0), {"penalty": [0.1, 0.3, 1, 3, 10]}
    margins = [
        {"margin": [0.07, 0.3, 0.6], "penalty": [0.2, 0.6], "epsilon": [0.1, 0.5]},
        {"warp_penalty": [3]},
    ]
    plain, latent = LatentAttributes(data.widths, 0, 0), LatentAttributes(data.widths)
    table = data.attributes
    few = table[table.drop(data.novel).var().nlargest(FEW).index]
    few = few.assign(other=1 - few.max(axis=1))  # Every class needs a topic.
    found = {
        "ridge on attributes": Method(ridge, table, penalties),
        "DAP": Method(DAP(), table, {"C": [1, 3, 10, 30]}),
        "no latent topics": Method(plain, table, {}),
        "latent attributes": Method(latent, table, {}),
        f"only {FEW} attributes": Method(plain, few, {}),
        f"latent and {FEW} attributes": Method(latent, few, {}),
        "ridge": Method(ridge, data.words, penalties),
        "SS-Voc": Method(SSVoc(), data.words, margins),
        "default SS-Voc": Method(SSVoc(), data.words, {}),
        "WMM-Voc": Method(WMMVoc(), data.words, margins),
    }
    return {name: replace(own, grid={}) if quick else own for name, own in found.items()}


def deal(data: Data, train: int, seed: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """The training rows, and two halves with no image and no novel class in common."""
    generator = np.random.default_rng(seed)
    labels = pd.Series(data.labels).sample(frac=1, random_state=generator)
    place = labels.groupby(labels).cumcount().sort_index().to_numpy()
    base, classes = ~np.isin(data.labels, data.novel), generator.permutation(data.novel)
    halves = [
        (base & (place >= train) & (place % 2 == half)) | np.isin(data.labels, classes[half::2])
        for half in range(2)
    ]
    return np.flatnonzero(base & (place < train)), list(map(np.flatnonzero, halves))


def uses(model: SemanticEmbedding, words: Any, data: Data, half: np.ndarray) -> Scores:
    """Only this half's novel classes are candidates."""
    X, y = data.features[half], data.labels[half]
    novel, present, seen = np.isin(y, data.novel), np.isin(model.classes_, y), model.n_base_
    truth = pd.Index(model.classes_[present]).get_indexer(y)

    def zero_shot(model: SemanticEmbedding) -> float:
        scores = model.decision_function(X[novel])[:, present][:, seen:]
        return 100 * np.mean(seen + scores.argmax(1) == truth[novel])

    scores = model.decision_function(X)[:, present]
    found = {
        ("zero-shot", "accuracy"): zero_shot(model),
        ("supervised", "accuracy"): 100 * np.mean(model.predict(X[~novel], "base") == y[~novel]),
        GENERALISED: metrics.seen_unseen_curve(scores, truth, range(seen)).area,
        ("open set, rejection", "AUROC"): metrics.auroc(scores[:, :seen].max(1), ~novel),
    }
    if isinstance(model, LatentAttributes):
        found["zero-shot, transductive", "accuracy"] = zero_shot(model.adapt(X[novel]))
    if isinstance(words, WordVectors):
        hits = model.search(X, words, 1)[0][:, 0] == y
        for group, own in ("base", ~novel), ("novel", novel):
            found[f"any word, {group} classes", "accuracy"] = 100 * hits[own].mean()
    return found


def trial(method: Method, data: Data, size: Size, seed: int) -> pd.Series:
    """The mean of each use over both halves."""
    train, halves = deal(data, size.train, seed)
    grid = list(ParameterGrid(method.grid))
    models = [method.fit(data, train, settings) for settings in grid]
    tables = [
        pd.DataFrame([uses(model, method.descriptions, data, half) for model in models])
        for half in halves
    ]
    rows = []
    for half, test, validation in zip(halves, tables, tables[::-1], strict=True):
        best = validation.idxmax()
        row = {use: test.loc[setting, [use]].item() for use, setting in best.items()}
        novel, chosen = half[np.isin(data.labels[half], data.novel)], best[GENERALISED]
        X, y = data.features[novel], data.labels[novel]
        ways = len(np.unique(y))
        episodes = draw_episodes(y, size.episodes, ways, queries=size.images - 1, seed=seed)
        if isinstance(model := models[chosen], LatentAttributes):  # Shots change no topic.
            hits = list(episodes.accuracy(classify_episodes(model.transform(X), episodes)))
        else:
            hits, present = [], np.isin(model.classes_, y)
            for shots, asked in zip(episodes.support, episodes.queries, strict=True):
                taught = method.fit(data, train, grid[chosen], novel[shots])
                columns = taught.decision_function(X[asked])[:, present].argmax(1)
                hits.append(100 * np.mean(model.classes_[present][columns] == y[asked]))
        row["one-shot", "accuracy"] = np.mean(hits)
        nearest = episodes.accuracy(classify_episodes(X, episodes))
        row["one-shot by the nearest shot", "accuracy"] = nearest.mean()
        rows.append(row)
    return pd.DataFrame(rows).mean()


def main() -> None:
    quick = "fewer and smaller images, 1,000 words, two seeds and the default settings"
    arguments = make_parser(__doc__, quick=quick).parse_args()
    size = QUICK if arguments.quick else FULL
    data = load(arguments.data / "hierarchy" / "cifar100.parquet", size)
    print(f"the {len(data.novel)} novel classes: {', '.join(data.novel)}")

    report, results = Report(), {}
    for name, method in methods(data, arguments.quick).items():
        results[name] = pd.DataFrame([trial(method, data, size, s) for s in range(size.seeds)])
        print(f"{name}:", {use: round(x, 1) for (use, _), x in results[name].mean().items()})
    for recipe, variant, baseline in COMPARISONS:
        for (use, metric), own in results[variant].items():
            if "nearest" not in use:
                other, label = results[baseline][use, metric], f"{variant}, {use}"
                report.add_seeds(recipe, label, metric, own, baseline, other)
    report.finish()


if __name__ == "__main__":
    main()
