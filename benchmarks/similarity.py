"""knn by cosine, and KNeighborsClassifier, on real features that are not yet of unit length."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor

import univfast as uf
from benchmarks.harness import Call, Case, torch_peers
from benchmarks.serial_blas import map_with_serial_blas
from benchmarks.sparsity import numpy_select
from benchmarks.tokens import tokens

# (queries, bank size, channels, k)
SHAPES = [(2000, 50_000, 384, 10), (1000, 20_000, 512, 50), (1000, 50_000, 1024, 20)]
FEW_QUERIES = [(1, 50_000, 384, 10), (32, 50_000, 384, 10)]


def _rows(count: int, size: int, channels: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return tokens(channels)[-count:].to(device), tokens(channels)[:size].to(device)


def _torch_cosines(queries: Tensor, bank: Tensor, k: int) -> object:
    factors = 1 / torch.linalg.vector_norm(bank, dim=1)
    chunks = torch.nn.functional.normalize(queries).split(256 if bank.is_cpu else len(queries))
    return [(some @ bank.T).mul_(factors).topk(k) for some in chunks]


def _faiss_cosines(queries: np.ndarray, bank: np.ndarray, k: int) -> object:
    import faiss

    queries, bank = queries.copy(), bank.copy()
    faiss.normalize_L2(queries)
    faiss.normalize_L2(bank)
    return faiss.knn(queries, bank, k, faiss.METRIC_INNER_PRODUCT)


def _numpy_cosines(queries: np.ndarray, bank: np.ndarray, k: int) -> object:
    """It is spared the queries' lengths, and ranking the k."""
    factors = np.concatenate(map_with_serial_blas(lambda some: np.vecdot(some, some), bank)) ** -0.5

    def search(own: np.ndarray) -> list[np.ndarray]:
        found, table = [], np.empty((min(256, len(own)), len(bank)), bank.dtype)
        for chunk in np.split(own, range(256, len(own), 256)):
            products = np.matmul(chunk, bank.T, out=table[: len(chunk)])
            for some in np.split(products, range(4, len(chunk), 4)):  # these stay in the cache
                found.append(numpy_select(np.multiply(some, factors, out=some), k).copy())
        return found

    return map_with_serial_blas(search, queries)


def cosine_knn(device: torch.device) -> Iterator[Case]:
    for count, size, channels, k in SHAPES + FEW_QUERIES:
        queries, bank = _rows(count, size, channels, device)
        peers = torch_peers(_torch_cosines, queries, bank, k)
        if bank.is_cpu:
            peers["numpy"] = functools.partial(_numpy_cosines, queries.numpy(), bank.numpy(), k)
            peers["faiss"] = functools.partial(_faiss_cosines, queries.numpy(), bank.numpy(), k)
        ours = functools.partial(uf.ops.knn, queries, bank, k, "cosine")
        work = bank.nbytes + queries.nbytes, 2 * count * bank.numel()
        shape = f"{count:,} x {size:,}, D {channels:,}, k {k}"
        yield Case(shape, ours, peers, *work, count > 100, screened=True)


def k_neighbors_classifier(device: torch.device) -> Iterator[Case]:
    """Many queries are timed with the fit, and a few without."""
    for count, size, channels, k in SHAPES + FEW_QUERIES if device.type == "cpu" else ():
        queries, bank = (rows.numpy() for rows in _rows(count, size, channels, device))
        labels, with_fit = np.arange(size) // 500, count > 100

        def job(classifier: KNeighborsClassifier) -> Call:
            if with_fit:
                return lambda: classifier.fit(bank, labels).predict(queries)
            return functools.partial(classifier.fit(bank, labels).predict, queries)

        for metric in "cosine", "euclidean":
            kinds = uf.KNeighborsClassifier, KNeighborsClassifier
            ours, theirs = (job(kind(k, metric=metric)) for kind in kinds)
            shape = f"{count:,} x {size:,}, D {channels:,}, k {k}, {metric}"
            work = bank.nbytes + queries.nbytes, 2 * count * bank.size
            yield Case(
                shape + ("" if with_fit else ", fitted"),
                ours,
                {"scikit-learn": theirs},
                *work,
                with_fit,
            )
