"""Fine-tunes ResNet-18 end to end through FisherVector, against frozen and average baselines.

Both networks start with a logistic regression on their frozen, unit-length codes, which is the
frozen result. Then all their weights train with the same settings. Those were fixed beforehand,
and the test split is read only to report.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import timm
import torch
from sklearn.linear_model import LogisticRegression
from timm.data import resolve_model_data_config
from torch import Tensor, nn
from torchvision.transforms import v2

import univfast as uf
from univfast.data import Split, load_task
from univfast.features.preprocessing import Preprocessing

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


def fine_tune(network: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> None:
    """The network stays in eval mode: a few hundred images would spoil batch norm's statistics."""
    crop = v2.RandomResizedCrop(images.shape[2:], scale=(0.5, 1))
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, fused=True)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images)).split(BATCH)]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for rows in batches:
        batch = torch.stack([crop(image) for image in images[rows]])
        optimizer.zero_grad()
        logits = network(batch.contiguous(memory_format=torch.channels_last))
        nn.functional.cross_entropy(logits, labels[rows]).backward()
        optimizer.step()
        schedule.step()


def accuracy(network: nn.Module, images: Tensor, labels: Tensor) -> float:
    return 100 * (apply(network, images).argmax(1) == labels).double().mean().item()


def read(split: Split, side: int) -> tuple[Tensor, Tensor]:
    config = resolve_model_data_config(timm.create_model(MODEL)) | {"input_size": (3, side, side)}
    batches = Preprocessing(**config).batches(split.images, BATCH, torch.device("cpu"))
    return torch.cat(list(batches)), torch.from_numpy(split.labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds classification/<task>")
    parser.add_argument("--task", default="eurosat")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="smaller images, and one epoch")
    arguments = parser.parse_args()
    side, epochs = (64, 1) if arguments.quick else (96, 8)
    task = load_task(arguments.data / "classification" / arguments.task)
    train, test = read(task.train, side), read(task.test, side)

    scores = {}
    for pooling, build in ("average", average_network), ("Fisher", fisher_network):
        torch.manual_seed(arguments.seed)
        network = build(train[0], len(task.classes)).eval()
        fit_classifier(network, *train)
        scores[f"{pooling}, frozen"] = accuracy(network, *test)
        fine_tune(network, *train, epochs)
        scores[f"{pooling}, fine-tuned"] = accuracy(network, *test)
    for variant, score in scores.items():
        print(f"{task.name}, {variant}: {score:.1f}%")

    ours = "Fisher, fine-tuned"
    common = {"method": "fine_tune_fisher", "variant": task.name, "metric": "accuracy"}
    rows = [
        common | {"value": scores[ours], "baseline": baseline, "baseline_value": score}
        for baseline, score in scores.items()
        if baseline != ours
    ]
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
