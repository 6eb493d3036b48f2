"""Zero-shot, one-shot and open-set recognition on a subset of CIFAR-100.

Each superclass gives three base classes, one for validation and one novel. Features are from a
frozen ResNet-18, word vectors from MiniLM, and attributes are WordNet ancestors. Settings and the
calibration are chosen on the validation classes. Intervals are over test images, or over episodes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from frozen import image_features, vocabulary
from reporting import Report, make_parser
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid
from sklearn.preprocessing import normalize
from timm.data import ImageNetInfo

from univfast import metrics
from univfast.data import Hierarchy, WordVectors, load_task
from univfast.fewshot import (
    DAP,
    Episodes,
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
RESAMPLES, TOP = 500, 5


@dataclass(frozen=True)
class Size:
    side: int
    train: int  # Images of each base class, as are the next two.
    val: int
    test: int
    novel: int  # Images of each validation and novel class.
    words: int
    episodes: int


FULL, QUICK = Size(128, 24, 6, 10, 40, 10_000, 20), Size(96, 8, 2, 3, 16, 1000, 3)


@dataclass(frozen=True)
class Data:
    features: np.ndarray
    widths: list[int]  # of the two layers that the features join
    labels: np.ndarray
    rows: dict[str, np.ndarray]  # "train"; and "val" and "test", with base images among them
    classes: dict[str, np.ndarray]  # by the same names
    attributes: pd.DataFrame
    words: WordVectors
    in_imagenet: list[str]


@dataclass(frozen=True)
class Method:
    model: SemanticEmbedding
    descriptions: Any
    grid: dict[str, list[Any]]

    def fit(self, data: Data, split: str, shots: np.ndarray | None = None) -> SemanticEmbedding:
        X, y, rows = data.features, data.labels, data.rows["train"]
        given = None if shots is None else (X[shots], y[shots])
        return clone(self.model).fit(
            X[rows], y[rows], self.descriptions, data.classes[split], given
        )


Score = Callable[[np.ndarray], float]  # of a resample of the test images


def load(path: Path, size: Size) -> Data:
    groups = pd.read_parquet(path, columns=["label", "coarse_label"]).groupby("coarse_label")
    generator = np.random.default_rng(0)
    drawn = np.array([generator.permutation(sorted(own)) for own in groups["label"].unique()])
    parts = {"train": drawn[:, 2:], "val": drawn[:, 1], "test": drawn[:, 0]}
    classes = {name: np.unique(part) for name, part in parts.items()}

    task = load_task(path)
    images = task.train.images + task.test.images
    labels = np.array(task.classes)[np.concatenate([task.train.labels, task.test.labels])]
    place = pd.Series(labels).groupby(labels).cumcount().to_numpy()
    base = np.isin(labels, classes["train"])
    masks = {
        "train": base & (place < size.train),
        "val": base & (size.train <= place) & (place < size.train + size.val),
        "test": base & (place > place.max() - size.test),
    }
    for split in ("val", "test"):
        masks[split] |= np.isin(labels, classes[split]) & (place < size.novel)
    used = np.flatnonzero(np.any(list(masks.values()), axis=0))
    layers = [normalize(layer) for layer in image_features([images[i] for i in used], size.side)]

    senses = {name: f"{name}.n.{SENSES.get(name, 1):02}" for name in task.classes} | RENAMED
    tree = Hierarchy.from_wordnet(task.classes, senses)
    ancestors = {name: dict.fromkeys(tree.ancestors(name), 1.0) for name in task.classes}
    return Data(
        np.hstack(layers),
        [layer.shape[1] for layer in layers],
        labels[used],
        {name: np.flatnonzero(mask[used]) for name, mask in masks.items()},
        classes,
        pd.DataFrame(ancestors).T.fillna(0),
        vocabulary(task.classes, size.words),
        in_imagenet(classes["test"].tolist(), tree),
    )


def in_imagenet(classes: list[str], tree: Hierarchy) -> list[str]:
    """Those of which an ImageNet-1k class is a kind, or whose name one of them has."""
    info = ImageNetInfo()
    nodes = set(Hierarchy.from_wordnet(info.label_names()).nodes)
    names = {
        name.replace(" ", "_") for own in info.label_descriptions() for name in own.split(", ")
    }
    return [name for name in classes if tree.node(name) in nodes or name in names]


def methods(data: Data, quick: bool) -> dict[str, Method]:
    penalties = {"penalty": [1, 3, 10, 30]}
    margins: dict[str, list[Any]] = {"penalty": [1, 3, 10], "epsilon": [0.1, 0.5]}
    margins["warp_penalty"] = [None, 10]
    found = {
        "ridge on attributes": Method(SSVoc(alpha=1, epsilon=0), data.attributes, penalties),
        "dap": Method(DAP(), data.attributes, {"C": [1, 3, 10, 30]}),
        "no latent topics": Method(LatentAttributes(data.widths, 0, 0), data.attributes, {}),
        "latent_attributes": Method(LatentAttributes(data.widths), data.attributes, {}),
        "ridge": Method(SSVoc(alpha=1, epsilon=0), data.words, penalties),
        "ss_voc": Method(SSVoc(), data.words, margins),
        "wmm_voc": Method(WMMVoc(), data.words, margins),
    }
    return {
        name: Method(m.model, m.descriptions, {} if quick else m.grid) for name, m in found.items()
    }


BASELINES = {
    "dap": ["ridge on attributes"],
    "latent_attributes": ["no latent topics"],
    "ss_voc": ["ridge"],
    "wmm_voc": ["ridge", "ss_voc"],
}


def tune(method: Method, data: Data) -> float:
    """Set the settings with the largest area under validation's S-U curve, and return gamma."""
    rows, trials = data.rows["val"], []
    for settings in ParameterGrid(method.grid):
        method.model.set_params(**settings)
        model = method.fit(data, "val")
        columns = pd.Index(model.classes_).get_indexer(data.labels[rows])
        scores = model.decision_function(data.features[rows])
        trials.append((metrics.seen_unseen_curve(scores, columns, range(model.n_base_)), settings))
    curve, settings = max(trials, key=lambda trial: trial[0].area)
    method.model.set_params(**settings)
    return curve.best_gamma


def uses(
    model: SemanticEmbedding, words: Any, gamma: float, data: Data
) -> Iterator[tuple[tuple[str, str], Score, float]]:
    """Each use's name and metric, its score, and chance."""
    X, y = data.features[data.rows["test"]], data.labels[data.rows["test"]]
    novel, scores = np.isin(y, data.classes["test"]), model.decision_function(X)
    seen, unseen = model.n_base_, len(model.classes_) - model.n_base_

    def share(hits: np.ndarray, of: np.ndarray) -> Score:
        return lambda rows: 100 * hits[rows][of[rows]].mean()

    hits = model.predict(X, "novel") == y
    yield ("zero-shot", "accuracy"), share(hits, novel), 100 / unseen
    fresh = novel & ~np.isin(y, data.in_imagenet)
    yield ("zero-shot, classes not in ImageNet", "accuracy"), share(hits, fresh), 100 / unseen
    if isinstance(model, LatentAttributes):
        hits = model.adapt(X[novel]).predict(X, "novel") == y
        yield ("zero-shot, transductive", "accuracy"), share(hits, novel), 100 / unseen
    yield ("supervised", "accuracy"), share(model.predict(X, "base") == y, ~novel), 100 / seen

    columns, best = pd.Index(model.classes_).get_indexer(y), scores[:, :seen].max(1)

    def harmonic(rows: np.ndarray) -> float:
        return metrics.seen_unseen(scores[rows], columns[rows], range(seen), gamma).harmonic

    yield ("generalised zero-shot", "H"), harmonic, 100 / (seen + unseen)
    yield ("open set, rejection", "AUROC"), lambda r: metrics.auroc(best[r], ~novel[r]), 50
    if isinstance(words, WordVectors):
        hits = (model.search(X, words, TOP)[0] == y[:, None]).any(1)
        for group, own in (("base", ~novel), ("novel", novel)):
            name = f"open set, {len(words)} words, {group} classes", f"top-{TOP} accuracy"
            yield name, share(hits, own), 100 * TOP / len(words)


def one_shot(
    method: Method, model: SemanticEmbedding, data: Data, rows: np.ndarray, episodes: Episodes
) -> np.ndarray:
    if isinstance(model, LatentAttributes):  # Shots change no topic, so there is nothing to refit.
        return episodes.accuracy(classify_episodes(model.transform(data.features[rows]), episodes))
    hits = [
        method.fit(data, "test", shots).predict(data.features[asked], "novel") == data.labels[asked]
        for shots, asked in zip(rows[episodes.support], rows[episodes.queries], strict=True)
    ]
    return 100 * np.mean(hits, axis=1)


def main() -> None:
    quick = "fewer and smaller images, 1,000 words, three episodes and the default settings"
    arguments = make_parser(__doc__, quick=quick).parse_args()
    size = QUICK if arguments.quick else FULL
    data = load(arguments.data / "hierarchy" / "cifar100.parquet", size)
    others = sorted(set(data.classes["test"].tolist()) - set(data.in_imagenet))
    print(f"novel classes that the backbone saw in ImageNet: {', '.join(data.in_imagenet)}")
    print(f"the other novel classes: {', '.join(others)}", flush=True)

    test = data.rows["test"]
    draws = [
        np.arange(len(test)),
        *np.random.default_rng(0).choice(len(test), (RESAMPLES, len(test))),
    ]
    novel = test[np.isin(data.labels[test], data.classes["test"])]
    ways = len(data.classes["test"])
    episodes = draw_episodes(data.labels[novel], size.episodes, ways, base=data.classes["train"])
    by_episode = {
        "chance": np.full(len(episodes), 100 / ways),
        "nearest shot": episodes.accuracy(classify_episodes(data.features[novel], episodes)),
    }

    report = Report()
    results: dict[str, dict[tuple[str, str], np.ndarray]] = {"chance": {}}
    for name, method in methods(data, arguments.quick).items():
        gamma = tune(method, data)
        print(f"{name} takes {method.model}", flush=True)
        model, results[name] = method.fit(data, "test"), {}
        for use, score, chance in uses(model, method.descriptions, gamma, data):
            results[name][use] = np.array([score(rows) for rows in draws])
            results["chance"][use] = np.full(len(draws), chance)
        by_episode[name] = one_shot(method, model, data, novel, episodes)
        if name not in BASELINES:
            continue
        for (variant, metric), own in results[name].items():
            for baseline in ("chance", *BASELINES[name]):
                other = results[baseline][variant, metric]
                low, high = np.quantile((own - other)[1:], [0.025, 0.975])
                report.add(name, variant, metric, own[0], baseline, other[0], (low, high))
        for baseline in ("chance", "nearest shot", *BASELINES[name]):
            own, other = by_episode[name], by_episode[baseline]
            gain, margin = metrics.paired_difference(own, other)
            interval = gain - margin, gain + margin
            report.add(name, "one-shot", "accuracy", own.mean(), baseline, other.mean(), interval)
    report.finish()


if __name__ == "__main__":
    main()
