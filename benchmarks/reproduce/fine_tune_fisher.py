"""Fine-tunes ResNet-18 end to end through FisherVector, against frozen and average baselines.

Both networks start with a logistic regression on their frozen, unit-length codes, which is the
frozen result. Then all their weights train with the same settings. Those were fixed beforehand,
and the test split is read only to report.
"""

from typing import Any

import timm
import torch
from reporting import Report, make_parser
from sklearn.linear_model import LogisticRegression
from timm.data import resolve_model_data_config
from torch import Tensor, nn
from torchvision.transforms import v2

import univfast as uf
from univfast.data import Split, load_task
from univfast.data.images.preprocessing import Preprocessing
from univfast.training import Training, train

MODEL = "resnet18.a1_in1k"
DIM, COMPONENTS = 64, 32
BATCH, LEARNING_RATE, PROBE_C = 20, 1e-4, 100.0


class UnitAverage(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return nn.functional.normalize(maps.mean((2, 3)))


def average_network(images: Tensor, classes: int) -> nn.Sequential:
    return uf.nn.replace_pooling(timm.create_model(MODEL, pretrained=True), UnitAverage(), classes)


def fisher_network(images: Tensor, classes: int) -> nn.Sequential:
    """The stride-16 stage, a 1x1 convolution that starts as a PCA, then a fitted FisherVector."""
    model = timm.create_model(MODEL, pretrained=True).eval()
    model.layer4 = nn.Identity()
    maps = apply(model.forward_features, images)
    cells = maps.movedim(1, -1).flatten(0, 2)
    spreads, axes = torch.linalg.eigh(cells.T.cov())
    projection = axes[:, -DIM:].T / spreads[-DIM:].mean().sqrt()
    reduce = nn.Conv2d(maps.shape[1], DIM, 1)
    reduce.load_state_dict(
        {"weight": projection[..., None, None], "bias": -projection @ cells.mean(0)}
    )
    fisher = uf.nn.FisherVector(DIM, COMPONENTS).fit(apply(reduce, maps))
    return uf.nn.replace_pooling(model, nn.Sequential(reduce, fisher), classes)


@torch.no_grad()
def apply(function: Any, images: Tensor) -> Tensor:
    return torch.cat([function(batch) for batch in images.split(BATCH)])


def fit_classifier(network: nn.Sequential, images: Tensor, labels: Tensor) -> None:
    codes = apply(network[:-1], images)
    probe = LogisticRegression(C=PROBE_C, max_iter=1000).fit(codes.numpy(), labels.numpy())
    weight, bias = torch.from_numpy(probe.coef_), torch.from_numpy(probe.intercept_)
    if len(weight) == 1:  # two classes share one row
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    network[-1].load_state_dict({"weight": weight, "bias": bias})


def fine_tune(network: nn.Module, images: Tensor, labels: Tensor, training: Training) -> None:
    crop = v2.RandomResizedCrop(images.shape[2:], scale=(0.5, 1))

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        batch = torch.stack([crop(image) for image in images])
        logits = network(batch.contiguous(memory_format=torch.channels_last))
        return nn.functional.cross_entropy(logits, labels)

    # A few hundred images would spoil batch norm's statistics.
    train(network, (images, labels), loss, training, in_eval_mode=[network])


def accuracy(network: nn.Module, images: Tensor, labels: Tensor) -> float:
    return 100 * (apply(network, images).argmax(1) == labels).double().mean().item()


def read(split: Split, side: int) -> tuple[Tensor, Tensor]:
    config = resolve_model_data_config(timm.create_model(MODEL)) | {"input_size": (3, side, side)}
    batches = Preprocessing(**config).batches(split.images, BATCH, torch.device("cpu"))
    return torch.cat(list(batches)), torch.from_numpy(split.labels)


def main() -> None:
    parser = make_parser(__doc__, quick="smaller images, and one epoch")
    parser.add_argument("--task", default="eurosat")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    side, epochs = (64, 1) if arguments.quick else (96, 8)
    task = load_task(arguments.data / "classification" / arguments.task)
    known, test = read(task.train, side), read(task.test, side)
    training = Training(epochs, BATCH, LEARNING_RATE, 0.01, "adamw", seed=arguments.seed)

    scores = {}
    for pooling, build in ("average", average_network), ("Fisher", fisher_network):
        torch.manual_seed(arguments.seed)
        network = build(known[0], len(task.classes)).eval()
        fit_classifier(network, *known)
        scores[f"{pooling}, frozen"] = accuracy(network, *test)
        fine_tune(network, *known, training)
        scores[f"{pooling}, fine-tuned"] = accuracy(network, *test)

    report, ours = Report(), scores.pop("Fisher, fine-tuned")
    for baseline, score in scores.items():
        report.add("fine_tune_fisher", task.name, "accuracy", ours, baseline, score)
    report.finish()


if __name__ == "__main__":
    main()
