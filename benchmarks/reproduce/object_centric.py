"""Object-centric pooling against a spatial pyramid, on four African animals.

Training sees image labels only. All figures are of the test images.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from reporting import Report, make_parser

import univfast as uf
from univfast import metrics
from univfast.data import read_image
from univfast.estimators import Scene
from univfast.experts import ObjectCentricClassifier
from univfast.features import propose_boxes
from univfast.metrics import Detections, Objects

MODELS = ("llc", "timm/resnet18.a1_in1k")
QUICK_IMAGES, QUICK_WORDS = 8, 128  # images of each class, in each split

Row = tuple[str, str, float, str, float]  # method, metric, value, baseline, its value


class Photos:
    def __init__(self, folder: Path, split: str, per_class: int | None) -> None:
        table = pd.read_csv(folder / "boxes.csv").query("split == @split")
        files = table.drop_duplicates("file").groupby("label").head(per_class or len(table))
        rows = [table[table.file == file] for file in files.file]
        self.images = [read_image(folder / "images" / file) for file in files.file]
        self.labels = files.label.to_numpy(str)
        self.truths = [Objects(own[["x1", "y1", "x2", "y2"]], own.label) for own in rows]
        self.proposals = [propose_boxes(image) for image in self.images]


def pyramids(scenes: Iterable[Scene]) -> torch.Tensor:
    """The same maps and grids as the latent SVM has, laid over the whole image."""
    return torch.cat([uf.nn.ObjectCentricPool()(scene.map[None]) for scene in scenes])


def compare(classifier: ObjectCentricClassifier, train: Photos, test: Photos) -> Iterator[Row]:
    classes = classifier.fit(train.images, train.labels, train.proposals).classes_
    relevant = test.labels[:, None] == classes
    known, scenes = (list(classifier.scenes(own.images, own.proposals)) for own in (train, test))
    svm = uf.LinearSVMCV(class_weight="balanced").fit(pyramids(known), train.labels)
    spm = metrics.average_precision(svm.decision_function(pyramids(scenes)), relevant)
    yield "spm", "mAP", spm, "chance", 100 * relevant.mean()

    scores, boxes = classifier.svm_.locate(scenes)
    yield "ocp", "mAP", metrics.average_precision(scores, relevant), "spm", spm
    found = [Detections(own, classes, row) for own, row in zip(boxes, scores, strict=True)]
    wholes = [
        Detections(own[:1], [label], [0])
        for own, label in zip(test.proposals, test.labels, strict=True)
    ]
    corloc, whole = (metrics.corloc(guesses, test.truths) for guesses in (found, wholes))
    yield "ocp", "CorLoc", corloc, "whole image", whole


def recall(photos: Photos) -> Row:
    truths = [truth.boxes for truth in photos.truths]
    every, first = (
        metrics.proposal_recall([boxes[:count] for boxes in photos.proposals], truths)
        for count in (None, 1)
    )
    return "ocp", "proposal recall", every, "whole image", first


def main() -> None:
    parser = make_parser(__doc__, quick="few images and a small codebook")
    arguments = parser.parse_args()
    folder, per_class = arguments.data / "boxes/wildlife", QUICK_IMAGES if arguments.quick else None
    train, test = (Photos(folder, split, per_class) for split in ("train", "test"))
    report = Report()
    method, metric, value, baseline, base = recall(test)
    boxes = np.mean(list(map(len, test.proposals)))
    report.add(method, f"{boxes:.0f} boxes an image", metric, value, baseline, base)
    for model in MODELS:
        classifier = ObjectCentricClassifier(model)
        if arguments.quick:
            classifier.set_params(n_words=QUICK_WORDS)
        for method, metric, value, baseline, base in compare(classifier, train, test):
            report.add(method, model, metric, value, baseline, base)
    report.finish()


if __name__ == "__main__":
    main()
