"""Fuses two experts, then rectifies them, on subsets of CIFAR-100 and Tiny ImageNet.

Both experts are linear SVMs on a frozen ResNet-18: one on its pooled output, one on Fisher vectors
of its stride-16 map. Everything is fitted on training images, and scored on test images.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from frozen import image_outputs
from reporting import Report, make_parser
from sklearn.model_selection import StratifiedKFold, cross_val_predict, train_test_split
from sklearn.preprocessing import normalize

import univfast as uf
from univfast.data import ImageSource, load_task
from univfast.features.encodings.vocabulary import Vocabulary

TASKS = ("cifar100", "tiny_imagenet")
SIDE = 128
QUICK_CLASSES = 20

Scores = tuple[np.ndarray, np.ndarray, np.ndarray]  # the bank's, its labels, the test images'


def describe(images: Sequence[ImageSource], training: int) -> list[np.ndarray]:
    """Each expert's features. The first `training` images decide the PCA and the mixture."""
    outputs = image_outputs(images, SIDE, "float32")
    pooled, maps = map(torch.cat, zip(*outputs, strict=True))
    fisher, _ = Vocabulary.fit([maps[:training]], seed=0).encode(maps)
    return [normalize(pooled.numpy()), fisher.numpy()]


def held_out_bank(features: list[np.ndarray], labels: np.ndarray) -> Scores:
    """The experts learn from half of the training images, and the other half is the bank."""
    own, bank = train_test_split(
        np.arange(len(labels)), test_size=0.5, stratify=labels, random_state=0
    )
    scores = np.stack(
        [uf.LinearSVM().fit(X[own], labels[own]).decision_function(X) for X in features], 1
    )
    return scores[bank], labels[bank], scores[len(labels) :]


def cross_validated_bank(features: list[np.ndarray], labels: np.ndarray) -> Scores:
    """The experts learn from all training images, and the bank is out-of-fold predictions."""
    svm, folds, count = (
        uf.LinearSVM(),
        StratifiedKFold(5, shuffle=True, random_state=0),
        len(labels),
    )
    bank = [
        cross_val_predict(svm, X[:count], labels, cv=folds, method="decision_function")
        for X in features
    ]
    test = [svm.fit(X[:count], labels).decision_function(X[count:]) for X in features]
    return np.stack(bank, 1), labels, np.stack(test, 1)


def compare(scores: Scores, truth: np.ndarray) -> Iterator[tuple[str, float, str, float]]:
    bank, labels, test = scores

    def accuracy(probabilities: np.ndarray) -> float:
        return round(100 - uf.metrics.top_k_error(probabilities, truth, 1), 2)

    fusion = uf.WeightedFusion(inputs="scores").fit(bank, labels)
    fused = accuracy(fusion.predict_proba(test))
    yield "fusion", fused, "best expert", max(map(accuracy, test.swapaxes(0, 1)))
    for method, adaptive in (("rectified", False), ("adaptive", True)):
        rectifier = uf.Rectifier(adaptive, weights=fusion.weights_)
        rectifier.fit(fusion.transform(bank), labels)
        yield method, accuracy(rectifier.predict_proba(fusion.transform(test))), "fusion", fused


def main() -> None:
    parser = make_parser(__doc__, quick=f"only {QUICK_CLASSES} classes a task")
    arguments = parser.parse_args()

    report = Report()
    for name in TASKS:
        task = load_task(arguments.data / "hierarchy" / f"{name}.parquet")
        classes = QUICK_CLASSES if arguments.quick else len(task.classes)
        train, test = (s.take(np.flatnonzero(s.labels < classes)) for s in (task.train, task.test))
        features = describe(train.images + test.images, len(train))
        for bank, build in (("held-out", held_out_bank), ("cross-validated", cross_validated_bank)):
            for method, value, baseline, base in compare(
                build(features, train.labels), test.labels
            ):
                report.add(method, f"{name}, {bank} bank", "accuracy", value, baseline, base)
    report.finish()


if __name__ == "__main__":
    main()
