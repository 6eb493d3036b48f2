"""Prints how time and peak memory grow when one size is ten times the usual."""

import argparse
import functools
import inspect
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import univfast as uf
from benchmarks import neighbors
from benchmarks.boxes import random_boxes
from benchmarks.harness import Call, seconds
from benchmarks.memory import peak_bytes, return_freed_memory_at_once
from benchmarks.tables import report
from univfast import ops

CPU = torch.device("cpu")


def _probabilities(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns).mul_(5).softmax(1)


def topk(rows: int = 2000, columns: int = 5000, k: int = 50) -> Call:
    return functools.partial(ops.topk, _probabilities(rows, columns), k)


def content_sparsity(rows: int = 2000, columns: int = 5000) -> Call:
    return functools.partial(ops.content_sparsity, _probabilities(rows, columns))


def fisher_vector(images: int = 4, descriptors: int = 5000, components: int = 256) -> Call:
    means = torch.randn(components, 64)
    mixture = torch.full([components], 1 / components), means, torch.rand_like(means) + 0.5
    return functools.partial(ops.fisher_vector, torch.randn(images, descriptors, 64), *mixture)


def region_pool(boxes: int = 1500, channels: int = 256, cells: int = 2000) -> Call:
    side = round(cells**0.5)
    maps = torch.randn(1, channels, side, side)
    return functools.partial(ops.region_pool, maps, random_boxes(boxes, side, side), 7)


def rectify(queries: int = 1000, bank: int = 25_000, classes: int = 300) -> Call:
    scores, _ = neighbors.predictions(queries, classes, CPU)
    known, labels = neighbors.predictions(bank, classes, CPU)
    return functools.partial(ops.rectify, scores, scores.sqrt(), known.sqrt_(), labels)


def linear_svm_cv(rows: int = 2000, features: int = 512, classes: int = 10) -> Call:
    labels = torch.arange(rows) % classes
    centers = torch.randn(classes, features) * 6 / features**0.5
    X = torch.nn.functional.normalize((centers[labels] + torch.randn(rows, features)).relu())
    return functools.partial(uf.LinearSVMCV().fit, X.numpy(), labels.numpy())


def gaussian_mixture(rows: int = 20_000, components: int = 64) -> Call:
    mixture = uf.GaussianMixture(components, max_iter=5, tol=0, random_state=0)
    return functools.partial(mixture.fit, torch.randn(rows, 64).numpy())


JOBS: list[Callable[..., Call]] = [
    topk,
    content_sparsity,
    fisher_vector,
    region_pool,
    rectify,
    linear_svm_cv,
    gaussian_mixture,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, metavar="FILE.csv", help="also write the table there")
    file = parser.parse_args().save
    calls = {}
    for job in JOBS:
        calls[job, "usual"] = job
        for name, size in inspect.signature(job).parameters.items():
            calls[job, name] = functools.partial(job, **{name: 10 * size.default})
    warnings.simplefilter("ignore")  # A fixed number of iterations does not converge.
    times = {key: seconds(make(), CPU, 0.2) for key, make in calls.items()}
    return_freed_memory_at_once()
    peaks = {key: peak_bytes(make(), CPU) / 1e6 for key, make in calls.items()}

    rows = (
        {
            "Op": job.__name__,
            "Ten times the": name,
            "From": f"{size.default:,}",
            "Time grows by": f"{times[job, name] / times[job, 'usual']:.1f}",
            "Peak memory, MB": f"{peaks[job, 'usual']:,.1f} to {peaks[job, name]:,.1f}",
        }
        for job in JOBS
        for name, size in inspect.signature(job).parameters.items()
    )
    report(rows, 2, file)


if __name__ == "__main__":
    main()
