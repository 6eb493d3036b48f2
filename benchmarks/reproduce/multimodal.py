"""Image-text retrieval on a subset of Flickr8k, against chance and regularised CCA.

Images go through a frozen ResNet-18, and captions and words through MiniLM. Every method learns on
the train split, takes the settings with the best mean recall on val, and is then scored on test.
Intervals are over test images, each with its captions.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from frozen import image_features, text_encoder
from reporting import Report, make_parser
from scipy.stats import hypergeom
from sklearn.model_selection import ParameterGrid
from sklearn.preprocessing import normalize

from univfast.data import WordVectors
from univfast.metrics import match_ranks, paired_difference
from univfast.universal import amecon, caption_words, train_amecon, train_two_branch, two_branch

KS = (1, 5, 10)
WAYS = ("image_to_text", "text_to_image")
GRIDS: dict[str, dict[str, Any]] = {
    "cca": {
        "ridge": [0.1, 0.3, 1, 3, 10, 30],
        "dim": [16, 32, 64, 128, 256],
        "power": [0, 1, 2, 4],
    },
    "two_branch": {"margin": [0.05, 0.2], "epochs": [15, 30]},
    "two_branch_spv": {"clusters": [20, 100], "cluster_weight": [0.01, 0.1, 1]},
    "amecon": {"concepts": [50, 150, None], "epochs": [4, 8, 15]},
}
QUICK_GRIDS: dict[str, dict[str, Any]] = GRIDS | {
    "two_branch": {"margin": [0.2], "epochs": [8]},
    "two_branch_spv": {"clusters": [100]},
    "amecon": {"concepts": [150], "epochs": [8]},
}


@dataclass(frozen=True)
class Pairs:
    images: np.ndarray
    captions: list[str]
    texts: np.ndarray
    owners: np.ndarray


Embed = Callable[[Pairs], tuple[np.ndarray, np.ndarray]]


def load(folder: Path, quick: bool) -> tuple[dict[str, Pairs], WordVectors]:
    table = pd.read_csv(folder / "captions.csv")
    if quick:
        table = table[(table["split"] == "test") | (table.groupby("file").cumcount() < 2)]
    encoder, splits = text_encoder(), {}
    for split, rows in table.groupby("split"):
        owners, files = pd.factorize(rows["file"])
        images, _ = image_features([folder / "images" / f for f in files], 128 if quick else 224)
        captions = rows["caption"].tolist()
        splits[split] = Pairs(normalize(images), captions, encoder.encode(captions), owners)
    words = sorted({word for text in table["caption"] for word in caption_words(text.lower())})
    return splits, WordVectors(words, encoder.encode(words, batch_size=256))


def learners(train: Pairs, words: WordVectors) -> dict[str, Callable[..., Embed]]:
    views = train.images[train.owners].astype(float), train.texts.astype(float)
    means = [view.mean(0) for view in views]
    x, y = (view - mean for view, mean in zip(views, means, strict=True))

    @cache
    def canonical(ridge: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        spectra = np.linalg.eigh(x.T @ x), np.linalg.eigh(y.T @ y)
        a, b = (axes / np.sqrt(values + ridge * values.mean()) for values, axes in spectra)
        left, correlations, right = np.linalg.svd(a.T @ (x.T @ y) @ b, full_matrices=False)
        return a @ left, b @ right.T, correlations

    def cca(seed: int, ridge: float, dim: int, power: float) -> Embed:
        """Each canonical axis is weighted by a power of its correlation."""
        *axes, correlations = canonical(ridge)
        a, b = ((own * correlations**power)[:, :dim] for own in axes)
        return lambda pairs: ((pairs.images - means[0]) @ a, (pairs.texts - means[1]) @ b)

    def branches(seed: int, epochs: int, **settings: Any) -> Embed:
        training = replace(two_branch.TRAINING, epochs=epochs, seed=seed, progress=False)
        model = train_two_branch(train.images, train.texts, train.owners, training, **settings)
        return lambda pairs: (model.embed_images(pairs.images), model.embed_texts(pairs.texts))

    def meta_concepts(seed: int, epochs: int, **settings: Any) -> Embed:
        training = replace(amecon.TRAINING, epochs=epochs, seed=seed, progress=False)
        model = train_amecon(
            train.images, train.captions, train.owners, words, training, **settings
        )
        return lambda p: (model.embed_images(p.images), model.embed_texts(p.captions, words))

    return {"cca": cca, "two_branch": branches, "two_branch_spv": branches, "amecon": meta_concepts}


def recalls(embed: Embed, pairs: Pairs) -> np.ndarray:
    """[ways, ks, images]: the recall of the image, and the mean over its captions."""
    ranks, sizes = match_ranks(*embed(pairs), pairs.owners, max(KS)), np.bincount(pairs.owners)
    annotation = [ranks["image_to_text"] <= k for k in KS]
    illustration = [np.bincount(pairs.owners, ranks["text_to_image"] <= k) / sizes for k in KS]
    return 100 * np.array([annotation, illustration])


def chance(pairs: Pairs) -> np.ndarray:
    sizes = np.bincount(pairs.owners)
    annotation = [hypergeom.sf(0, len(pairs.owners), sizes, k) for k in KS]
    return 100 * np.array([annotation, [np.full(len(sizes), k / len(sizes)) for k in KS]])


def compare(report: Report, method: str, baseline: str, results: dict[str, np.ndarray]) -> None:
    both = np.stack([results[method], results[baseline]])
    rows = {("both ways", "mean recall"): both.mean((1, 2))}
    rows |= {(way, f"R@{k}"): both[:, i, j] for i, way in enumerate(WAYS) for j, k in enumerate(KS)}
    for (variant, metric), (own, other) in rows.items():
        gain, margin = paired_difference(own, other)
        interval = gain - margin, gain + margin
        report.add(method, variant, metric, own.mean(), baseline, other.mean(), interval)


def main() -> None:
    quick = "smaller images, two captions each to learn from, one seed, and only CCA tuned"
    arguments = make_parser(__doc__, quick=quick).parse_args()
    splits, words = load(arguments.data / "captions" / "flickr8k", arguments.quick)
    grids, seeds = (QUICK_GRIDS, 1) if arguments.quick else (GRIDS, 5)

    results = {"chance": chance(splits["test"])}
    chosen: dict[str, dict[str, Any]] = {}
    for method, learn in learners(splits["train"], words).items():
        inherited = chosen["two_branch"] if method == "two_branch_spv" else {}
        options = (inherited | own for own in ParameterGrid(grids[method]))
        trials = ((learn(0, **settings), settings) for settings in options)
        first, chosen[method] = max(trials, key=lambda t: recalls(t[0], splits["val"]).mean())
        print(f"{method} takes {chosen[method]}", flush=True)
        runs = [first, *(learn(seed, **chosen[method]) for seed in range(1, seeds))]
        results[method] = np.mean([recalls(run, splits["test"]) for run in runs], axis=0)

    report = Report()
    for method in ("two_branch", "two_branch_spv", "amecon"):
        compare(report, method, "chance", results)
        compare(report, method, "cca", results)
    compare(report, "two_branch_spv", "two_branch", results)
    report.finish()


if __name__ == "__main__":
    main()
