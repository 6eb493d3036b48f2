"""Object-centric pooling against a spatial pyramid, on four African animals.

They come small and pasted on clutter, and then as they were photographed. Training sees image
labels only, except for the upper bound. All figures are of the test images.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from reporting import Report, make_parser
from sklearn.base import clone

import univfast as uf
from univfast import metrics
from univfast.data import read_image
from univfast.estimators import Scene
from univfast.experts import ObjectCentricClassifier
from univfast.features import propose_boxes
from univfast.metrics import Detections, Objects

NETWORK = "timm/resnet18.a1_in1k"
SEEDS, QUICK_IMAGES, QUICK_WORDS = 4, 12, 128  # images of each class, in each split
SCENE, OBJECT_SIDES = 192, (56, 80)  # pixels; the range of the square root of an object's area
CURRICULUM = uf.LatentSVM(
    min_areas=(0.7, 0.5, 0.35, 0.25, 0.15, 0.1, 0.05), n_alternations=2, n_folds=1
)

Row = tuple[str, str, str, float, str, float]  # method, note, metric, value, baseline, its value


class Photo(NamedTuple):
    image: Image.Image
    label: str
    boxes: np.ndarray  # of its animals, largest first
    proposals: np.ndarray | None = None


def wildlife(folder: Path, split: str, per_class: int | None) -> list[Photo]:
    table = pd.read_csv(folder / "boxes.csv").query("split == @split")
    files = table.drop_duplicates("file").groupby("label").head(per_class or len(table))
    table = table.iloc[np.argsort((table.x1 - table.x2) * (table.y2 - table.y1), kind="stable")]
    boxes = table.set_index("file")[["x1", "y1", "x2", "y2"]]
    return [
        Photo(read_image(folder / "images" / file), label, boxes.loc[[file]].to_numpy(float))
        for file, label in zip(files.file, files.label, strict=True)
    ]


def in_clutter(photo: Photo, grounds: Sequence[Path], random: np.random.Generator) -> Photo:
    """Its largest animal, shrunk and pasted anywhere on a square of four other photographs."""
    scene, half = Image.new("RGB", (SCENE, SCENE)), SCENE // 2
    for cell, ground in enumerate(random.choice(len(grounds), 4, replace=False)):
        tile = read_image(grounds[ground]).resize((half, half))
        scene.paste(tile, (cell % 2 * half, cell // 2 * half))
    animal = photo.image.crop(tuple(photo.boxes[0]))
    size = np.array(animal.size) * random.uniform(*OBJECT_SIDES) / np.prod(animal.size) ** 0.5
    size = size.astype(int).clip(max=SCENE)
    corner = random.integers(SCENE - size + 1)
    scene.paste(animal.resize(size.tolist()), corner.tolist())
    return Photo(scene, photo.label, np.array([[*corner, *corner + size]], float), windows())


@functools.cache
def windows() -> np.ndarray:
    """Sliding windows. A selective search would find the pasted rectangle by its edges."""
    spans = [
        (start, start + length)
        for length in (48, 64, 96, 128, 160, SCENE)
        for start in range(0, SCENE - length + 1, 16 if length < 96 else 32)
    ]
    boxes = np.array([(x1, y1, x2, y2) for (x1, x2), (y1, y2) in itertools.product(spans, spans)])
    sides = boxes[:, 2:] - boxes[:, :2]
    return boxes[sides.max(1) <= 1.5 * sides.min(1)]


def cropped(scene: Scene, box: np.ndarray) -> Scene:
    """Only the cells of the map that the box touches."""
    corners = box.reshape(2, 2) / scene.size * scene.map.shape[:0:-1]
    (x1, y1), (x2, y2) = np.floor(corners[0]).astype(int), np.ceil(corners[1]).astype(int)
    return scene._replace(map=scene.map[:, y1:y2, x1:x2])


def pyramid_scores(scenes: Sequence[Scene], labels: np.ndarray) -> np.ndarray:
    """Of the scenes that follow the labelled ones. Cross-validation chooses C and the grids.

    A grid only hinders where the object may be anywhere, so the plain maximum is a candidate.
    """
    fits = []
    for levels in ((1,), (1, 3)):
        rows = torch.cat([uf.nn.ObjectCentricPool(levels)(scene.map[None]) for scene in scenes])
        svm = uf.LinearSVMCV(class_weight="balanced").fit(rows[: len(labels)], labels)
        fits.append((svm.cv_scores_.max(), svm.decision_function(rows[len(labels) :])))
    return max(fits, key=lambda fit: fit[0])[1]


def measure(
    classifier: ObjectCentricClassifier,
    others: dict[str, uf.LatentSVM],
    train: list[Photo],
    test: list[Photo],
) -> Iterator[Row]:
    """`others` are further SVMs to try on the classifier's maps."""
    images, names, boxes, proposals = zip(*train, *test, strict=True)
    labels, count = np.array(names), len(train)
    classes = classifier.fit(images[:count], labels[:count], proposals[:count]).classes_
    scenes, relevant = list(classifier.scenes(images, proposals)), labels[count:, None] == classes
    crops = [cropped(scene, own[0]) for scene, own in zip(scenes, boxes, strict=True)]
    spm, upper_bound = (
        metrics.average_precision(pyramid_scores(own, labels[:count]), relevant)
        for own in (scenes, crops)
    )
    yield "spm", "", "mAP", spm, "chance", 100 * relevant.mean()
    yield "true box", "", "mAP", upper_bound, "spm", spm

    truths = [Objects(own.boxes, [own.label] * len(own.boxes)) for own in test]
    wholes = [Detections([(0, 0, *own.image.size)], [own.label], [0]) for own in test]
    recalls = (
        metrics.proposal_recall(offered, boxes[count:])
        for offered in (proposals[count:], [own.boxes for own in wholes])
    )
    yield "ocp", "", "proposal recall", next(recalls), "whole image", next(recalls)
    whole = metrics.corloc(wholes, truths)
    svms = {"": classifier.svm_}
    for name, svm in others.items():
        seeded = clone(svm).set_params(random_state=classifier.random_state)
        svms[f", {name}"] = seeded.fit(scenes[:count], labels[:count])
    for note, svm in svms.items():
        scores, best = svm.locate(scenes[count:])
        yield "ocp", note, "mAP", metrics.average_precision(scores, relevant), "spm", spm
        found = [Detections(own, classes, row) for own, row in zip(best, scores, strict=True)]
        yield "ocp", note, "CorLoc", metrics.corloc(found, truths), "whole image", whole


def add_means(report: Report, variant: str, runs: list[Iterator[Row]]) -> None:
    for rows in zip(*runs, strict=True):
        method, note, metric, _, baseline, _ = rows[0]
        own, base = np.array([(row[3], row[5]) for row in rows]).T
        report.add_seeds(method, variant + note, metric, own, baseline, base)


def main() -> None:
    parser = make_parser(__doc__, quick="only clutter, with one seed, few images and few words")
    arguments = parser.parse_args()
    data, quick = arguments.data, arguments.quick
    per_class = QUICK_IMAGES if quick else None
    splits = [wildlife(data / "boxes/wildlife", split, per_class) for split in ("train", "test")]
    grounds = sorted((data / "captions/flickr8k/images").iterdir())
    draws = [
        [[in_clutter(own, grounds[half::2], random) for own in splits[half]] for half in (0, 1)]
        for random in map(np.random.default_rng, range(1 if quick else SEEDS))
    ]

    report, others = Report(), {"with a curriculum": CURRICULUM}
    for model, tried in ((NETWORK, others), ("llc", {})):
        classifier = ObjectCentricClassifier(model, side=SCENE)
        if quick:
            classifier.set_params(n_words=QUICK_WORDS)
        runs = [
            measure(clone(classifier).set_params(random_state=seed), tried, *draw)
            for seed, draw in enumerate(draws)
        ]
        add_means(report, f"clutter, {model}", runs)
    if not quick:
        splits = [[p._replace(proposals=propose_boxes(p.image)) for p in own] for own in splits]
        run = measure(ObjectCentricClassifier(NETWORK), others, *splits)
        add_means(report, f"photographs, {NETWORK}", [run])
    report.finish()


if __name__ == "__main__":
    main()
