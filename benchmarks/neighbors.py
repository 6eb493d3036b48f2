"""rectify, with the square roots of class probabilities as keys."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.harness import Case, torch_peers
from univfast import ops

K = 50
# (queries, bank size, classes)
SHAPES = {
    "cpu": [(2000, 10_000, 100), (1000, 25_000, 300), (1000, 50_000, 1000)],
    "cuda": [(20_000, 10_000, 100), (10_000, 25_000, 300), (10_000, 50_000, 1000)],
}
SINGLE_QUERIES = [(1, 10_000, 100), (1, 50_000, 1000)]


def predictions(count: int, classes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """An expert's probabilities, from unsure to confident, and the true labels."""
    labels = torch.randint(classes, (count,), device=device)
    margins = 12 * torch.rand(count, 1, device=device)
    logits = 1.5 * torch.randn(count, classes, device=device)
    return logits.scatter_add(1, labels[:, None], margins).softmax(1), labels


def _vote(scores: Tensor, distances: Tensor, neighbor_labels: Tensor) -> Tensor:
    weights = (-distances / (0.1 * distances[:, -1:] + 1e-12)).softmax(1)
    return (0.5 * scores).scatter_add_(1, neighbor_labels, 0.5 * weights)


def torch_rectify(scores: Tensor, keys: Tensor, bank: Tensor, labels: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(bank, dim=1).square()
    chunks = keys.split(256 if keys.is_cpu else len(keys))
    nearest = [torch.addmm(norms, some, bank.T, alpha=-2).topk(K, largest=False) for some in chunks]
    distances, indices = map(torch.cat, zip(*nearest, strict=True))
    return _vote(scores, distances + keys.square().sum(1, keepdim=True), labels[indices])


def _faiss_rectify(scores: Tensor, keys: Tensor, bank: Tensor, labels: Tensor) -> Tensor:
    import faiss

    distances, indices = map(torch.from_numpy, faiss.knn(keys.numpy(), bank.numpy(), K))
    return _vote(scores, distances, labels[indices])


def rectify(device: torch.device) -> Iterator[Case]:
    for queries, size, classes in SHAPES[device.type] + SINGLE_QUERIES:
        scores, _ = predictions(queries, classes, device)
        bank, labels = predictions(size, classes, device)
        arguments = (scores, scores.sqrt(), bank.sqrt_(), labels)
        peers = torch_peers(torch_rectify, *arguments)
        if scores.is_cpu:
            peers["faiss"] = functools.partial(_faiss_rectify, *arguments)
        yield Case(
            f"{queries:,} x {size:,}, {classes} classes",
            functools.partial(ops.rectify, *arguments, k=K),
            peers,
            bank.nbytes + 3 * scores.nbytes,
            2 * queries * bank.numel(),
            in_mean=queries > 1,
        )
