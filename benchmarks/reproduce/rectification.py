"""Fuses and rectifies two experts that cannot be retrained: ImageNet classifiers, as published.

They label Tiny ImageNet's small images, on which they make mistakes of their own. Each image is
tested once, with the other folds as the bank. nus.py has experts that learn the task from scratch.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from paired import add_gain
from reporting import Report, make_parser
from sklearn.model_selection import StratifiedKFold
from timm.data import ImageNetInfo

import univfast as uf
from univfast.common.devices import PRECISIONS, choose_precision
from univfast.data import ImageSource, load_task
from univfast.features import load_backbone

EXPERTS = ("timm/resnet18.a1_in1k", "timm/mobilenetv3_small_100.lamb_in1k")
SEEDS, FOLDS, QUICK_CLASSES = 3, 5, 30
COMPARISONS = (
    ("fusion", "best expert"),
    ("rectified", "fusion"),
    ("adaptive", "fusion"),
    ("adaptive", "rectified"),
    ("adaptive", "stacking"),
)


def logits(model: str, images: Sequence[ImageSource], synsets: Sequence[str]) -> np.ndarray:
    cpu = torch.device("cpu")
    backbone = load_backbone(model).for_inference(PRECISIONS[choose_precision("auto", cpu)])
    columns = list(map(ImageNetInfo().label_names().index, synsets))
    with backbone.frozen_on(cpu):
        batches: Any = backbone.stream(images, 32, cpu)
        return np.concatenate([own.logits[:, columns] for own in batches])


def predict(bank: np.ndarray, labels: np.ndarray, test: np.ndarray) -> dict[str, np.ndarray]:
    """Each method's classes, from logits `[images, experts, classes]`."""
    best = np.argmax((bank.argmax(2) == labels[:, None]).mean(0))
    fusion = uf.WeightedFusion(inputs="scores").fit(bank, labels)
    found = {"best expert": test[:, best].argmax(1), "fusion": fusion.predict(test)}
    for method, adaptive in (("rectified", False), ("adaptive", True)):
        rectifier = uf.Rectifier(adaptive, weights=fusion.weights_)
        found[method] = rectifier.fit(fusion.transform(bank), labels).predict(
            fusion.transform(test)
        )
    # The control: a linear classifier that has the rectifier's keys and labels.
    keys = [np.sqrt(fusion.transform(own)).reshape(len(own), -1) for own in (bank, test)]
    return found | {"stacking": uf.RidgeClassifierCV().fit(keys[0], labels).predict(keys[1])}


def main() -> None:
    arguments = make_parser(__doc__, quick=f"only {QUICK_CLASSES} classes").parse_args()
    task = load_task(arguments.data / "hierarchy" / "tiny_imagenet.parquet")
    classes = task.classes[: QUICK_CLASSES if arguments.quick else None]
    splits = [s.take(np.flatnonzero(s.labels < len(classes))) for s in (task.train, task.test)]
    images, labels = splits[0].images + splits[1].images, np.concatenate([s.labels for s in splits])
    scores = np.stack([logits(model, images, classes) for model in EXPERTS], 1)

    right: dict[str, np.ndarray] = {}
    for seed in range(SEEDS):
        for bank, test in StratifiedKFold(FOLDS, shuffle=True, random_state=seed).split(
            scores, labels
        ):
            for method, found in predict(scores[bank], labels[bank], scores[test]).items():
                own = right.setdefault(method, np.zeros((SEEDS, len(labels)), bool))
                own[seed, test] = found == labels[test]

    report = Report()
    for method, baseline in COMPARISONS:
        add_gain(report, method, "tiny_imagenet", right[method], baseline, right[baseline])
    report.finish()


if __name__ == "__main__":
    main()
