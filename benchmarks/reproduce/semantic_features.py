"""Semfeat, content-based sparsity, CLE and D-CL, on a frozen ResNet-18.

CBS and D-CL meet mosaics of one to six Tiny ImageNet objects, and CLE one small object on a
texture. Each seed has its own third of the classes, and no photograph serves two of training,
validation and test. Then all four meet ordinary images with their default settings: the six tasks,
and VOC, whose images are each a query for the others that share a class.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from mosaics import CELL, COLUMNS, ROWS, Tiles, mosaics, small_objects
from reporting import TASKS, Report, make_parser
from sklearn.metrics import f1_score
from timm.data import ImageNetInfo
from torch import Tensor

import univfast as uf
from univfast.common.devices import PRECISIONS, choose_device, choose_precision
from univfast.common.sampling import first_of_each
from univfast.data import Hierarchy, Split, load_task, read_image
from univfast.data.images.decoding import AnyImage
from univfast.features import load_backbone
from univfast.metrics import average_precision, paired_difference
from univfast.universal import ConceptBank, SemanticCode

MODEL = "timm/resnet18.a1_in1k"
SEEDS, MOSAICS, TRAINING_TILES = 3, 480, 10
COSTS = (0.1, 1, 10)  # Of the probe, and of a learnt bank.
MEAN_KS, LEVELS_K, REGION_KS = (4, 8), 16, (10, 50, 200)
QUICK_CLASSES, QUICK_MOSAICS, QUICK_IMAGES = 12, 96, 3

Code = Callable[[Tensor], Tensor]
Outcomes = dict[str, np.ndarray]  # By method: a percentage for each test image or each class.


class Sample(NamedTuple):
    features: Tensor
    labels: np.ndarray


class Network:
    def __init__(self) -> None:
        backbone, self.device = load_backbone(MODEL), choose_device(None)
        self.head = backbone.network.get_parameter("fc.weight").detach()
        self.tuned = backbone.for_inference(PRECISIONS[choose_precision("auto", self.device)])

    def __call__(
        self, images: Sequence[AnyImage], size: tuple[int, int], edges: bool, regions: bool = False
    ) -> Tensor:
        """Features of all of each image, or without `edges` of its centre crop."""
        framing = replace(self.tuned.preprocessing, input_size=(3, *size))
        backbone = self.tuned.with_preprocessing(framing.with_edges() if edges else framing)
        with backbone.frozen_on(self.device):
            batches: Any = backbone.stream(images, 32, self.device, regions)
            return torch.cat([(b.region_pooled if regions else b.pooled).cpu() for b in batches])

    def bank(self, negatives: Tensor) -> ConceptBank:
        """Of its own 1,000 classifiers."""
        return ConceptBank(negatives).add_classifiers(ImageNetInfo().label_names(), self.head)


def score(decisions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether each image is classified correctly, or with several labels each class's AP."""
    if labels.ndim == 1:
        return 100.0 * (decisions.argmax(1) == labels)
    return np.array(list(map(average_precision, decisions.T, labels.T)))


def probe(codes: Iterable[Code], train: Sample, validation: Sample, test: Sample) -> np.ndarray:
    """The test outcomes of the code and the linear SVM that do best on the validation images."""

    def outcomes(code: Code, svm: uf.LinearSVM, sample: Sample) -> np.ndarray:
        decisions = svm.decision_function(F.normalize(code(sample.features)).numpy())
        return score(decisions, sample.labels)

    fitted = (
        (code, uf.LinearSVM(cost).fit(F.normalize(code(train.features)).numpy(), train.labels))
        for code in codes
        for cost in COSTS
    )
    code, svm = max(fitted, key=lambda own: outcomes(own[0], own[1], validation).mean())
    return outcomes(code, svm, test)


def learnt_bank(source: Sample, validation: Sample) -> ConceptBank:
    """A concept for each column of the labels, in their order."""
    columns, rows = source.labels.T.nonzero()
    examples = source.features[rows], list(map(str, columns))
    banks = (ConceptBank(source.features, cost).add(*examples) for cost in COSTS)
    return max(banks, key=lambda b: average_precision(b(validation.features), validation.labels))


def sparsity_trial(bank: ConceptBank, k: int, samples: list[Sample]) -> dict[str, Outcomes]:
    """Each rule's alpha is fitted on the test features, unlabelled, so that the mean K is `k`."""
    by_metric: dict[str, Outcomes] = defaultdict(dict)
    test = samples[-1]
    objects = test.labels.sum(1)
    codes = {
        "semfeat": SemanticCode(bank, k, content_based=False),
        "cbs": SemanticCode(bank, k).fit(test.features),
        "cbs threshold": SemanticCode(bank, k, rule="threshold").fit(test.features),
    }
    coded = {name: [code(own.features) for own in samples] for name, code in codes.items()}
    coded["true count"] = [by_true_count(bank(own.features), own.labels, k) for own in samples]
    for name, rows in coded.items():
        kept = rows[-1].numpy() > 0
        own = map(Sample, rows, (sample.labels for sample in samples))
        by_metric["mAP"][name] = probe([torch.clone], *own)
        by_metric["naming F1"][name] = 100 * f1_score(test.labels, kept, average=None)
        by_metric["K"][name] = np.array([[kept[objects == n].sum(1).mean() for n in (1, 6)]])
    return by_metric


def by_true_count(scores: Tensor, shown: np.ndarray, k: int) -> Tensor:
    """What a rule could gain if it knew the number of objects: K in proportion to that."""
    objects = torch.from_numpy(shown.sum(1, keepdims=True)).double()
    return scores * (
        scores.argsort(descending=True).argsort() < (k * objects / objects.mean()).round()
    )


def levels_trial(
    bank: ConceptBank, hierarchy: Hierarchy, classes: Sequence[str], samples: list[Sample]
) -> dict[str, Outcomes]:
    """The labels are the objects' basic and superordinate levels, which the bank learns as well."""
    above = [
        {hierarchy.at_level(c, level) for level in ("basic", "superordinate")} for c in classes
    ]
    targets = sorted(set().union(*above))
    is_a = np.array([[target in own for target in targets] for own in above])
    train, _, test = samples = [Sample(s.features, (s.labels @ is_a).clip(max=1)) for s in samples]
    broad = sorted(set(targets) - set(map(hierarchy.node, bank.names)))
    labels = [[t for t in np.compress(row, targets).tolist() if t in broad] for row in train.labels]
    bank.add(train.features, labels)

    dcl = SemanticCode(bank, LEVELS_K, content_based=False, hierarchy=hierarchy)
    kept = round(dcl(train.features).count_nonzero(1).double().mean().item())
    print(f"  {len(broad)} broad concepts; D-CL keeps {kept} of {len(dcl.names)}")
    codes: dict[str, Code] = {
        "dcl": dcl,
        "semfeat": SemanticCode(bank, LEVELS_K, content_based=False),
        "semfeat as dense": SemanticCode(bank, kept, content_based=False),
        "pooled": torch.clone,
    }
    raised = [name for name in broad if hierarchy.level(name) == "superordinate"]
    truth = test.labels[:, list(map(targets.index, raised))]
    columns = list(map(bank.names.index, raised))
    return {
        "mAP": {name: probe([code], *samples) for name, code in codes.items()},
        "superordinate AP": {
            name: score(code(test.features)[:, columns].numpy(), truth)
            for name, code in {"dcl": dcl, "own classifier": bank}.items()
        },
    }


def pooled_maximum(regions: Tensor) -> Tensor:
    return F.normalize(regions, dim=2).amax(dim=1)


def regions_trial(network: Network, whole: list[Sample], cropped: list[Sample]) -> Outcomes:
    """Features are `[images, regions, dim]`, from all of the image and from its centre crop."""
    outcomes = {}
    for suffix, samples in {" of the crop": cropped, "": whole}.items():
        bank = network.bank(samples[0].features[:, 0])
        codes = [SemanticCode(bank, k) for k in REGION_KS]
        plain = [Sample(own.features[:, 0], own.labels) for own in samples]
        outcomes[f"cbs{suffix}"] = probe(codes, *plain)
        outcomes[f"cle{suffix}"] = probe(codes, *samples)
    return outcomes | {
        "dense maximum": probe([lambda regions: bank(regions).amax(dim=1)], *whole),
        "pooled maximum": probe([pooled_maximum], *whole),
    }


def by_class(split: Split, classes: np.ndarray) -> Tiles:
    rows = (np.flatnonzero(split.labels == label) for label in classes)
    return [[read_image(split.images[row]) for row in own] for own in rows]


def staged_trials(data: Path, network: Network, report: Report, quick: bool) -> None:
    source = load_task(data / "hierarchy" / "tiny_imagenet.parquet")
    textures = load_task(data / "classification" / "kth_tips")
    grounds = [list(map(read_image, s.images)) for s in (textures.train, textures.test)]
    hierarchy = Hierarchy.from_wordnet(ImageNetInfo().label_names())
    thirds = np.array_split(np.random.default_rng(0).permutation(len(source.classes)), SEEDS)
    found: dict[tuple[str, str], list[Outcomes]] = defaultdict(list)
    for seed, classes in enumerate([thirds[0][:QUICK_CLASSES]] if quick else thirds):
        random, known = np.random.default_rng(seed), by_class(source.train, classes)
        training = [own[:TRAINING_TILES] for own in known]
        tiles = training, [own[TRAINING_TILES:] for own in known], by_class(source.test, classes)

        made = (mosaics(own, QUICK_MOSAICS if quick else MOSAICS, random) for own in tiles)
        samples = [Sample(network(x, (ROWS * CELL, COLUMNS * CELL), True), y) for x, y in made]
        single = network([tile for own in training for tile in own], (CELL, CELL), True)
        alone = Sample(single, np.eye(len(classes)).repeat(TRAINING_TILES, 0))
        for name, examples in {"single objects": alone, "mosaics": samples[0]}.items():
            bank = learnt_bank(examples, samples[1])
            for k in MEAN_KS:
                for metric, own in sparsity_trial(bank, k, samples).items():
                    found[f"mosaics, bank of {name}, K {k}", metric].append(own)
        names, bank = [source.classes[c] for c in classes], network.bank(samples[0].features)
        for metric, own in levels_trial(bank, hierarchy, names, samples).items():
            found["mosaics, broad labels", metric].append(own)

        scenes = [small_objects(t, grounds[i == 2], random) for i, t in enumerate(tiles)]
        size = (96, 96) if quick else (160, 160)
        framed = (
            [Sample(network(x, size, e, True), y) for x, y, _ in scenes] for e in (True, False)
        )
        outcomes, near_side = regions_trial(network, *framed), scenes[-1][2]
        for place, rows in {
            "anywhere": ...,
            "near a side": near_side,
            "inside": ~near_side,
        }.items():
            own = {name: right[rows] for name, right in outcomes.items()}
            found[f"small objects, {place}", "accuracy"].append(own)

    for (variant, metric), seeds in found.items():
        joined = {name: np.concatenate([own[name] for own in seeds]) for name in seeds[0]}
        if metric == "K":
            means = {name: own.mean(0).round(1).tolist() for name, own in joined.items()}
            print(f"  {variant}: K for one object and for six: {means}")
        else:
            compare(report, variant, metric, [joined])


def ordinary_trials(data: Path, network: Network, report: Report, quick: bool) -> None:
    size = (64, 64) if quick else (128, 128)
    source = load_task(data / "hierarchy" / "tiny_imagenet.parquet")

    def few(split: Split) -> Split:
        return split.take(first_of_each(split.labels, QUICK_IMAGES, seed=0)) if quick else split

    bank = network.bank(network(few(source.train).images, size, False))
    fixed = SemanticCode(bank, content_based=False)
    levels = SemanticCode(bank, content_based=False, hierarchy=Hierarchy.from_wordnet(bank.names))

    def coded(images: Sequence[AnyImage], known: int) -> dict[str, np.ndarray]:
        """Alpha is fitted on the first `known`, without their labels."""
        pooled, regions = network(images, size, False), network(images, size, True, True)
        cbs = SemanticCode(bank).fit(pooled[:known])
        codes = {
            "pooled": pooled,
            "semfeat": fixed(pooled),
            "cbs": cbs(pooled),
            "cbs threshold": SemanticCode(bank, rule="threshold").fit(pooled[:known])(pooled),
            "cle": cbs(regions),
            "dcl": levels(pooled),
            "pooled maximum": pooled_maximum(regions),
        }
        return {name: F.normalize(rows).numpy() for name, rows in codes.items()}

    def classify(folder: Path) -> Outcomes:
        task = load_task(folder)
        train, test, outcomes = few(task.train), few(task.test), {}
        for name, rows in coded(train.images + test.images, len(train)).items():
            svm = uf.LinearSVMCV().fit(rows[: len(train)], train.labels)
            outcomes[name] = 100.0 * (svm.predict(rows[len(train) :]) == test.labels)
        return outcomes

    compare(report, "six tasks", "accuracy", [classify(data / "classification" / n) for n in TASKS])

    boxes = pd.read_csv(data / "boxes" / "voc" / "boxes.csv")
    shows = pd.crosstab(boxes["file"], boxes["label"])
    relevant = (shows.to_numpy() @ shows.to_numpy().T > 0).astype(int)
    np.fill_diagonal(relevant, -1)
    asked = (relevant == 1).any(0)
    codes = coded([data / "boxes" / "voc" / "images" / name for name in shows.index], len(shows))
    found = {name: score(rows @ rows[asked].T, relevant[:, asked]) for name, rows in codes.items()}
    compare(report, "voc", "mAP", [found])


def compare(report: Report, variant: str, metric: str, by_task: Sequence[Outcomes]) -> None:
    """Means over tasks, with a paired interval over their test images or classes."""
    for method, baselines in {
        "semfeat": ["pooled"],
        "cbs": ["semfeat"],
        "cbs threshold": ["semfeat"],
        "true count": ["semfeat"],
        "cle": ["cbs", "cbs of the crop", "cle of the crop", "dense maximum", "pooled maximum"],
        "dcl": ["semfeat", "semfeat as dense", "own classifier", "pooled"],
    }.items():
        for baseline in (name for name in baselines if {method, name} <= by_task[0].keys()):
            value, base = (np.mean([t[n].mean() for t in by_task]) for n in (method, baseline))
            margins = [paired_difference(t[method], t[baseline]).margin for t in by_task]
            margin = np.linalg.norm(margins) / len(by_task)
            interval = float(value - base - margin), float(value - base + margin)
            report.add(method, variant, metric, value, baseline, base, interval)


def main() -> None:
    arguments = make_parser(__doc__, quick="fewer and smaller images, and one seed").parse_args()
    network, report = Network(), Report()
    staged_trials(arguments.data, network, report, arguments.quick)
    ordinary_trials(arguments.data, network, report, arguments.quick)
    report.finish()


if __name__ == "__main__":
    main()
