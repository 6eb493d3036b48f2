"""Semfeat, content-based sparsity, CLE and D-CL, on a frozen ResNet-18.

One bank learns the 119 concepts of the Tiny ImageNet subset; the other takes the network's own
1,000 classifiers. Both have that subset as their negatives. The six tasks are scored by a linear
SVM. VOC's images are all marked as test, so each is a query for the others that share a class.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch.nn.functional as F
from reporting import TASKS, Report, make_parser
from timm.data import ImageNetInfo
from torch import Tensor

import univfast as uf
from univfast.common.sampling import first_of_each
from univfast.data import Hierarchy, ImageSource, Split, load_task
from univfast.features import Embedder, embed_images
from univfast.universal import ConceptBank, SemanticCode

MODEL = "timm/resnet18.a1_in1k"
KS = (10, 50)
QUICK_IMAGES = 5


@dataclass
class Problem:
    """Features are `[images, regions, dim]`. Without `train`, `labels` says who is relevant."""

    test: Tensor
    labels: np.ndarray
    train: Tensor | None = None
    train_labels: np.ndarray | None = None

    def outcomes(self, code: Any) -> np.ndarray:
        """For each test image, in percent: whether it is classified correctly, or its AP."""
        test = F.normalize(code(self.test)).numpy()
        if self.train is not None:
            svm = uf.LinearSVMCV().fit(F.normalize(code(self.train)), self.train_labels)
            return 100.0 * (svm.predict(test) == self.labels)
        queries = zip(test @ test.T, self.labels, strict=True)
        return np.array([uf.metrics.average_precision(*q) for q in queries if (q[1] == 1).any()])


def classification(folder: Path, network: Embedder, quick: bool) -> Problem:
    task = load_task(folder)
    train, test = (few(split) if quick else split for split in (task.train, task.test))
    features = embed_images(network, train.images + test.images, regions=True)
    return Problem(features[len(train) :], test.labels, features[: len(train)], train.labels)


def retrieval(folder: Path, network: Embedder) -> Problem:
    boxes = pd.read_csv(folder / "boxes.csv")
    shows = pd.crosstab(boxes["file"], boxes["label"])
    relevant = (shows.to_numpy() @ shows.to_numpy().T > 0).astype(int)
    np.fill_diagonal(relevant, -1)
    images: Sequence[ImageSource] = [folder / "images" / name for name in shows.index]
    return Problem(embed_images(network, images, regions=True), relevant)


def few(split: Split) -> Split:
    return split.take(first_of_each(split.labels, QUICK_IMAGES, seed=0))


def banks(data: Path, network: Embedder, quick: bool) -> Iterator[ConceptBank]:
    source = load_task(data / "hierarchy" / "tiny_imagenet.parquet")
    train = few(source.train) if quick else source.train
    features = embed_images(network, train.images)
    yield ConceptBank(features).add(features, [source.classes[label] for label in train.labels])
    head = network.network.get_parameter("fc.weight")
    yield ConceptBank(features).add_classifiers(ImageNetInfo().label_names(), head)


def outcomes(
    problem: Problem, bank: ConceptBank, k: int, hierarchy: Hierarchy
) -> tuple[dict[str, np.ndarray], Tensor]:
    """Each method's outcomes, and the K that cbs gave each test image."""
    # Alpha needs no labels. It is fitted on the training images, where there are some.
    known = problem.test if problem.train is None else problem.train
    fixed = SemanticCode(bank, k, content_based=False)
    levels = SemanticCode(bank, k, content_based=False, hierarchy=hierarchy)
    cbs = SemanticCode(bank, k).fit(known[:, 0])
    methods = {
        "pooled": lambda regions: regions[:, 0],
        "pooled maximum": lambda regions: F.normalize(regions, dim=2).amax(dim=1),
        "dense": lambda regions: bank(regions[:, 0]),
        "semfeat": lambda regions: fixed(regions[:, 0]),
        "cbs": lambda regions: cbs(regions[:, 0]),
        "cle": cbs,
        "dcl": lambda regions: levels(regions[:, 0]),
    }
    counts = cbs(problem.test[:, 0]).count_nonzero(dim=1)
    return {name: problem.outcomes(code) for name, code in methods.items()}, counts


def compare(
    report: Report, variant: str, metric: str, by_task: Sequence[dict[str, np.ndarray]]
) -> None:
    """Means over tasks, with a paired interval over their test images."""
    for method, baseline in [
        ("semfeat", "pooled"),
        ("semfeat", "dense"),
        ("cbs", "semfeat"),
        ("cle", "cbs"),
        ("cle", "pooled maximum"),
        ("dcl", "semfeat"),
    ]:
        value, base = (np.mean([t[name].mean() for t in by_task]) for name in (method, baseline))
        margins = [uf.metrics.paired_difference(t[method], t[baseline]).margin for t in by_task]
        margin = np.linalg.norm(margins) / len(by_task)
        interval = float(value - base - margin), float(value - base + margin)
        report.add(method, variant, metric, value, baseline, base, interval)


def main() -> None:
    parser = make_parser(__doc__, quick=f"smaller images, {QUICK_IMAGES} a class, and one K")
    arguments = parser.parse_args()
    data, quick = arguments.data, arguments.quick
    network = Embedder.of(MODEL, size=64 if quick else 128)
    problems = {n: classification(data / "classification" / n, network, quick) for n in TASKS}
    problems["voc"] = retrieval(data / "boxes" / "voc", network)

    report = Report()
    for bank in banks(data, network, quick):
        hierarchy = Hierarchy.from_wordnet(bank.names)
        for k in KS[-1:] if quick else KS:
            results, counts = {}, {}
            for name, problem in problems.items():
                results[name], counts[name] = outcomes(problem, bank, k, hierarchy)
            setting = f"{len(bank.names)} concepts, K {k}"
            compare(report, f"six tasks, {setting}", "accuracy", [results[n] for n in TASKS])
            compare(report, f"voc, {setting}", "mAP", [results["voc"]])
            for name, own in counts.items():
                low, high = np.quantile(own, [0.05, 0.95])
                scores = ", ".join(f"{m} {found.mean():.1f}" for m, found in results[name].items())
                print(f"  {name}: {scores}; K {own.double().mean():.1f}, {low:.0f} to {high:.0f}")
    report.finish()


if __name__ == "__main__":
    main()
