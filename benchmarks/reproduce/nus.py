"""The NUS entry to ILSVRC 2013, whole: shallow experts, a deep one, fusion and rectification.

The experts learn from scratch on the training images. Fusion and rectification are fitted to their
predictions on held-out images. Every figure is of the test images.
"""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from paired import add_gain
from reporting import Report, make_parser
from scipy.special import softmax
from sklearn.preprocessing import normalize
from small_images import FASHION_MNIST, SIDE, Labelled, Splits, fashion_mnist, omniglot
from torch import Tensor, nn

import univfast as uf
from univfast.experts import AuxiliaryHeads, ImageEncoder, network_in_network
from univfast.training import Augmentation, Training, train
from univfast.training.settings import seeded

SEEDS = 3  # Of the network. The shallow experts are fitted once.
ENLARGED = {"sift": 40, "hog": 64}  # The side at which each descriptor sees an image.
WIDTH = 0.25  # Of the published network's filters.
# Epochs and crops. Omniglot has few drawings of a character, and a mirrored one is another.
SCHEDULES = {"fashion-mnist": (12, None), "omniglot": (30, Augmentation(0.6, flip=False))}

STEPS = (  # The method, what it is here, and its baseline.
    ("shallow", "SIFT and HOG", "pixels"),
    ("deep", "NIN", "SIFT and HOG"),
    ("deep", "NIN with auxiliary heads", "NIN"),
    ("fusion", "fused", "better of the two"),
    ("fusion", "fused", "two NINs"),
    ("rectification", "adaptive", "fused"),
    ("rectification", "one setting", "fused"),
)

Expert = np.ndarray  # Its probabilities: of the held-out images, then of the test images.


def pixel_expert(known: Labelled, images: np.ndarray) -> Expert:
    rows, others = (
        normalize(np.float32(own.reshape(len(own), -1))) for own in (known.images, images)
    )
    return softmax(uf.LinearSVMCV().fit(rows, known.labels).decision_function(others), 1)


def shallow_expert(known: Labelled, images: np.ndarray, descriptor: str) -> Expert:
    side = ENLARGED[descriptor]
    encoder = ImageEncoder(descriptor, n_components=16, dimension=32, levels=(1, 2), min_side=side)
    expert = uf.ShallowExpert(encoder, cv=2).fit(list(known.images), known.labels)
    return expert.predict_proba(list(images))


def deep_expert(
    known: Labelled, images: np.ndarray, dataset: str, seed: int, heads: bool
) -> Expert:
    epochs, augmentation = SCHEDULES[dataset]
    classes = int(known.labels.max()) + 1
    with seeded(seed):
        network = network_in_network(classes, WIDTH, batch_norm=True)
        model: nn.Module = AuxiliaryHeads(network, classes) if heads else network

    def loss(batch: Tensor, labels: Tensor) -> Tensor:
        inputs = as_inputs(batch, augmentation)
        if isinstance(model, AuxiliaryHeads):
            return model.loss(inputs, labels)
        return F.cross_entropy(network(inputs), labels)

    training = Training(
        epochs,
        learning_rate=0.01,
        weight_decay=0.05,
        optimizer="adamw",
        warmup=0.1,
        seed=seed,
        precision="auto",
    )
    model.to(memory_format=torch.channels_last)
    train(model, tuple(map(torch.tensor, known)), loss, training, name="NIN")
    with torch.no_grad():
        logits = [network(as_inputs(batch)) for batch in torch.tensor(images).split(250)]
    return torch.cat(logits).softmax(1).numpy()


def as_inputs(images: Tensor, augmentation: Augmentation | None = None) -> Tensor:
    grey = images[:, None] / 255
    grey = augmentation(grey, (SIDE, SIDE)) if augmentation else grey
    return grey.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


def combine(shallow: list[Expert], deep: Expert, labels: np.ndarray) -> dict[str, Expert]:
    """Each stage of the system. `labels` are those of the held-out images."""
    count = len(labels)
    stages = {"SIFT and HOG": fuse(shallow, labels), "NIN": deep}
    stages["better of the two"] = max(
        stages.values(), key=lambda expert: np.mean(expert[:count].argmax(1) == labels)
    )
    experts = np.stack([*shallow, deep], 1)
    fusion = uf.WeightedFusion().fit(experts[:count], labels)
    stages["fused"], calibrated = fusion.predict_proba(experts), fusion.transform(experts)
    for name, adaptive in (("adaptive", True), ("one setting", False)):
        rectifier = uf.Rectifier(adaptive, weights=fusion.weights_).fit(calibrated[:count], labels)
        stages[name] = rectifier.predict_proba(calibrated)
    return stages


def fuse(experts: list[Expert], labels: np.ndarray) -> Expert:
    stacked = np.stack(experts, 1)
    return uf.WeightedFusion().fit(stacked[: len(labels)], labels).predict_proba(stacked)


def run(dataset: str, splits: Splits, seeds: int, heads: bool) -> dict[str, np.ndarray]:
    """By stage, which test images it gets right: `[seeds, images]`."""
    known, held_out, test = splits
    images = np.concatenate([held_out.images, test.images])
    pixels, network = pixel_expert(known, images), partial(deep_expert, known, images, dataset)
    shallow = [shallow_expert(known, images, descriptor) for descriptor in ENLARGED]
    runs = []
    for seed in range(seeds):
        runs.append({"pixels": pixels} | combine(shallow, network(seed, False), held_out.labels))
        if heads:
            runs[-1]["NIN with auxiliary heads"] = network(seed, True)
    if seeds > 1:  # The control for fusion: a second network, in place of the shallow experts.
        for own, other in zip(runs, runs[1:] + runs[:1], strict=True):
            own["two NINs"] = fuse([own["NIN"], other["NIN"]], held_out.labels)
    tested = slice(len(held_out.labels), None)
    return {
        stage: np.stack([own[stage][tested].argmax(1) == test.labels for own in runs])
        for stage in runs[0]
    }


def main() -> None:
    parser = make_parser(__doc__, quick="one seed and fewer images")
    parser.add_argument(
        "--dataset",
        choices=SCHEDULES,
        default="fashion-mnist" if FASHION_MNIST.is_dir() else "omniglot",
        help=f"by default Fashion-MNIST if it is in {FASHION_MNIST}, and else DATA's Omniglot",
    )
    parser.add_argument("--auxiliary-heads", action="store_true", help="also train NIN with them")
    arguments = parser.parse_args()
    dataset, quick = arguments.dataset, arguments.quick
    if dataset == "omniglot":
        splits = omniglot(arguments.data, quick)
    elif FASHION_MNIST.is_dir():
        splits = fashion_mnist(quick)
    else:
        parser.error(f"there is no {FASHION_MNIST}: install Debian's dataset-fashion-mnist")

    seeds, sizes = 1 if quick else SEEDS, (len(split.labels) for split in splits)
    print("{}: {} training, {} held-out and {} test images".format(dataset, *sizes), flush=True)
    right, report = run(dataset, splits, seeds, arguments.auxiliary_heads), Report()
    for method, stage, baseline in STEPS:
        if stage in right and baseline in right:
            add_gain(report, method, f"{dataset}, {stage}", right[stage], baseline, right[baseline])
    report.finish()


if __name__ == "__main__":
    main()
