"""rectify, with the square roots of class probabilities as keys, then with awkward ones."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Case, torch_peers
from benchmarks.serial_blas import map_with_serial_blas
from univfast import ops

K = 50
# (queries, bank size, classes)
SHAPES = {
    "cpu": [(2000, 10_000, 100), (1000, 25_000, 300), (1000, 50_000, 1000)],
    "cuda": [(20_000, 10_000, 100), (10_000, 25_000, 300), (10_000, 50_000, 1000)],
}
SINGLE_QUERIES = [(1, 10_000, 100), (1, 50_000, 1000)]
# (queries, bank size, D, k, kind of key), on the CPU
AWKWARD = [
    (1000, 25_000, 300, K, "Gaussian"),
    (500, 10_000, 300, K, "identical"),
    (500, 10_000, 300, K, "nearly identical"),
    (500, 10_000, 300, K, "in 3 tight clusters"),
    (500, 10_000, 300, K, "nearly one-hot"),
    (4, 1000, 16, 10, "Gaussian"),
    (1000, 10_000, 2, 10, "Gaussian"),
    (500, 10_000, 100, 1000, "Gaussian"),
    (100, 10_000, 100, 10_000, "Gaussian"),
    (1000, 10_000, 100, K, "transposed"),
    (1000, 10_000, 100, K, "bfloat16"),
    (1000, 10_000, 100, K, "float64"),
]


def predictions(count: int, classes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """An expert's probabilities, from unsure to confident, and the true labels."""
    labels = torch.randint(classes, (count,), device=device)
    margins = 12 * torch.rand(count, 1, device=device)
    logits = 1.5 * torch.randn(count, classes, device=device)
    return logits.scatter_add(1, labels[:, None], margins).softmax(1), labels


def _vote(scores: Tensor, distances: Tensor, neighbor_labels: Tensor) -> Tensor:
    weights = (-distances / (0.1 * distances[:, -1:] + 1e-12)).softmax(1)
    return (0.5 * scores).scatter_add_(1, neighbor_labels, 0.5 * weights)


def torch_rectify(scores: Tensor, keys: Tensor, bank: Tensor, labels: Tensor, k: int = K) -> Tensor:
    norms = torch.linalg.vector_norm(bank, dim=1).square()
    chunks = keys.split(256 if keys.is_cpu else len(keys))
    nearest = [torch.addmm(norms, some, bank.T, alpha=-2).topk(k, largest=False) for some in chunks]
    distances, indices = map(torch.cat, zip(*nearest, strict=True))
    return _vote(scores, distances + keys.square().sum(1, keepdim=True), labels[indices])


def _faiss_rectify(scores: Tensor, keys: Tensor, bank: Tensor, labels: Tensor, k: int) -> Tensor:
    import faiss

    distances, indices = map(torch.from_numpy, faiss.knn(keys.numpy(), bank.numpy(), k))
    return _vote(scores, distances, labels[indices])


def _numpy_rectify(scores: Tensor, keys: Tensor, bank: Tensor, labels: Tensor, k: int) -> Tensor:
    rows = bank.numpy()
    norms = np.concatenate(map_with_serial_blas(lambda some: np.vecdot(some, some), rows))

    def search(queries: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        found, table = [], np.empty((min(256, len(queries)), len(rows)), rows.dtype)
        for chunk in np.split(queries, range(256, len(queries), 256)):
            products = np.matmul(-2 * chunk, rows.T, out=table[: len(chunk)])
            for some in np.split(products, range(8, len(chunk), 8)):  # these stay in the cache
                some += norms
                nearest = np.argpartition(some, k - 1)[:, :k].copy()
                found.append((np.take_along_axis(some, nearest, 1), nearest))
        return found

    found = [pair for part in map_with_serial_blas(search, keys.numpy()) for pair in part]
    unsorted, indices = (torch.from_numpy(np.concatenate(p)) for p in zip(*found, strict=True))
    distances, order = (unsorted + keys.square().sum(1, keepdim=True)).sort(1)
    return _vote(scores, distances, labels[indices.gather(1, order)])


def _keys(kind: str, queries: int, size: int, dim: int) -> tuple[Tensor, ...]:
    """The queries and the bank."""
    keys = torch.randn(queries + size, dim)
    if kind in ("identical", "nearly identical"):
        keys[queries:] = keys[-1] + (kind != "identical") * 1e-3 * keys[queries:]
    elif kind == "in 3 tight clusters":
        keys = torch.randn(3, dim)[torch.randint(3, (len(keys),))] + 1e-4 * keys
    elif kind == "nearly one-hot":
        keys[torch.arange(len(keys)), torch.randint(dim, (len(keys),))] += 20
        keys = keys.softmax(1).sqrt()
    elif kind == "transposed":
        keys = keys.T.contiguous().T
    elif kind != "Gaussian":
        keys = keys.to(getattr(torch, kind))
    return keys.split([queries, size])


def _case(shape: str, arguments: tuple[Tensor, ...], k: int, in_mean: bool) -> Case:
    scores, keys, bank, labels = arguments
    # On a CPU the peers are fastest in float32, so they get 16-bit input converted beforehand.
    wide = (scores, keys.to(scores.dtype), bank.to(scores.dtype), labels, k)
    peers = torch_peers(torch_rectify, *wide)
    if scores.is_cpu:
        peers["numpy"] = functools.partial(_numpy_rectify, *wide)
    if scores.is_cpu and scores.dtype == torch.float32:
        peers["faiss"] = functools.partial(_faiss_rectify, *wide)
    ours = functools.partial(ops.rectify, scores, keys, bank, labels, k)
    work = bank.nbytes + keys.nbytes + 2 * scores.nbytes, 2 * len(keys) * bank.numel()
    return Case(shape, ours, peers, *work, in_mean, screened=True)


def rectify(device: torch.device) -> Iterator[Case]:
    for queries, size, classes in SHAPES[device.type] + SINGLE_QUERIES:
        scores, _ = predictions(queries, classes, device)
        bank, labels = predictions(size, classes, device)
        arguments = (scores, scores.sqrt(), bank.sqrt_(), labels)
        yield _case(f"{queries:,} x {size:,}, {classes} classes", arguments, K, queries > 1)
    for queries, size, dim, k, kind in AWKWARD if device.type == "cpu" else []:
        keys, bank = _keys(kind, queries, size, dim)
        scores = torch.rand(queries, 10).to(torch.promote_types(keys.dtype, torch.float32))
        arguments = (scores, keys, bank, torch.randint(10, (size,)))
        yield _case(f"{queries:,} x {size:,} {kind}, D {dim}, k {k:,}", arguments, k, False)
