"""Rectifier, fitted and then applied, against the same steps in faiss and NumPy."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

import univfast as uf
from benchmarks.harness import Case
from benchmarks.neighbors import K, predictions

QUERIES, BANK, CLASSES = 5000, 50_000, 1000
GRID = uf.Rectifier()

Search = Callable[[np.ndarray, np.ndarray, int], Sequence[np.ndarray]]


def _weights(distances: np.ndarray, k: np.ndarray, bandwidth: np.ndarray) -> np.ndarray:
    farthest = np.take_along_axis(distances, k - 1, 1)
    weights = np.exp((distances[:, :1] - distances) / (bandwidth * farthest + 1e-12))
    weights *= np.arange(K) < k
    return weights / weights.sum(1, keepdims=True)


def faiss_search(queries: np.ndarray, bank: np.ndarray, k: int) -> Sequence[np.ndarray]:
    import faiss

    return faiss.knn(queries, bank, k)


def numpy_search(queries: np.ndarray, bank: np.ndarray, k: int) -> Sequence[np.ndarray]:
    """NumPy's BLAS can be faster than the one in faiss's wheel. The keys have unit length."""
    chunks = np.array_split(queries, -(-len(queries) // 1024))
    nearest = [torch.from_numpy(some @ bank.T).topk(k) for some in chunks]
    products, indices = map(np.concatenate, zip(*nearest, strict=True))
    return 2 - 2 * products, indices


def plain_rectifier(
    search: Search, bank: np.ndarray, labels: np.ndarray, queries: np.ndarray
) -> np.ndarray:
    """Like ours, it searches once for the whole grid and never builds a vote over all classes."""
    keys, rows = np.sqrt(bank), np.arange(len(bank))[:, None]
    distances, indices = search(keys, keys, K + 1)
    others = np.arange(K) + (indices[:, :K] == rows).cumsum(1)
    distances, voters = distances[rows, others], labels[indices[rows, others]]
    errors = bank.copy()
    errors[rows[:, 0], labels] -= 1
    e_e, at_voters = np.einsum("nc,nc->n", errors, errors), errors[rows, voters]
    slots = (K * rows + (voters[:, :, None] == voters[:, None]).argmax(2)).ravel()
    settings, columns = [], []
    for k, bandwidth in itertools.product(GRID.ks, GRID.bandwidths):
        weights = _weights(distances, np.full_like(rows, k), np.array(bandwidth, np.float32))
        by_class = np.bincount(slots, weights.ravel(), weights.size).reshape(weights.shape)
        e_v = (weights * at_voters).sum(1) - errors[rows[:, 0], labels]
        v_v = (by_class**2 - 2 * weights * (voters == labels[:, None])).sum(1) + 1
        for alpha in GRID.alphas:
            settings.append((k, alpha, bandwidth))
            columns.append((1 - alpha) ** 2 * e_e + 2 * alpha * (1 - alpha) * e_v + alpha**2 * v_v)
    losses = np.stack(columns, 1, dtype=np.float32)

    distances, indices = search(np.sqrt(queries), keys, K)
    ks, alphas, bandwidths = np.hsplit(np.array(settings)[losses[indices].sum(1).argmin(1)], 3)
    rectified = (1 - alphas) * queries
    shares = alphas * _weights(distances, ks.astype(int), bandwidths)
    np.add.at(rectified, (np.arange(len(queries))[:, None], labels[indices]), shares)
    return rectified


def rectifier(device: torch.device) -> Iterator[Case]:
    bank, labels = predictions(BANK, CLASSES, device)
    queries, _ = predictions(QUERIES, CLASSES, device)
    searches = {"faiss": faiss_search, "numpy": numpy_search} if bank.is_cpu else {}
    arrays = [tensor.numpy(force=True) for tensor in (bank, labels, queries)]
    yield Case(
        f"{QUERIES:,} x {BANK:,}, {CLASSES} classes",
        lambda: uf.Rectifier().fit(bank, labels).predict_proba(queries),
        {name: functools.partial(plain_rectifier, own, *arrays) for name, own in searches.items()},
        2 * (bank.nbytes + queries.nbytes),
        2 * (QUERIES + BANK) * bank.numel(),
    )
