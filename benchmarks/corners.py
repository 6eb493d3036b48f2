"""Inputs that the headline shapes leave out: odd sizes, orders, strides, types and scales."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
import torchvision
from torch import Tensor

from benchmarks.boxes import random_boxes
from benchmarks.harness import Call, Case, on_all_threads
from benchmarks.regions import over_boxes
from benchmarks.sparsity import numpy_select, torch_content_sparsity
from univfast import ops

BACKWARD_TABLES = [(1, 1000, 5), (50_000, 10, 2), (2000, 1000, 500)]
LARGEST_UNSORTED_K = 100  # Up to here, NumPy is spared the sorting of what it selects.


def _score_tables() -> Iterator[tuple[str, Tensor, int]]:
    for rows, columns, k in (
        (100_000, 10, 1),
        (50_000, 32, 8),
        (10_000, 1000, 1),
        (500, 30_000, 5),
        (100, 30_000, 1000),
        (1000, 1000, 1000),
        (1, 10_000_000, 100),
    ):
        yield "", torch.rand(rows, columns), k
    for rows, columns, k in (30_000, 32, 8), (5000, 1000, 20), (500, 1000, 1000):
        yield ", ascending", torch.rand(rows, columns).sort().values, k
        yield ", constant", torch.ones(rows, columns), k
    yield ", transposed", torch.rand(1000, 5000).T, 20
    yield ", every other column", torch.rand(1000, 5000)[:, ::2], 20
    yield ", float16", torch.rand(1000, 5000).half(), 20
    yield ", float64", torch.rand(1000, 5000).double(), 20


def _numpy_topk(scores: np.ndarray, k: int) -> object:
    if k == 1:
        return scores.argmax(1)
    if k == scores.shape[1]:
        return np.take_along_axis(scores, scores.argsort(), 1)
    best = numpy_select(scores, k)
    if k <= LARGEST_UNSORTED_K:
        return best
    return np.take_along_axis(best, np.take_along_axis(scores, best, 1).argsort(), 1)


def _row_after_row(function: Callable[..., object], rows: Iterable[object], k: int) -> Call:
    """Never the same row twice running, whose branches the processor would learn."""
    stream = itertools.cycle(list(rows))
    return lambda: function(next(stream), k)


def topk_corners(device: torch.device) -> Iterator[Case]:
    if device.type != "cpu":
        return
    for note, scores, k in _score_tables():
        parts = (part.numpy() for part in scores.chunk(torch.get_num_threads()))
        peers: dict[str, Call] = {
            "torch": lambda: scores.max(1) if k == 1 else scores.topk(k),
            "numpy": on_all_threads(lambda part: _numpy_topk(part, k), parts),
        }
        shape = f"{len(scores):,} x {scores.shape[1]:,}, k {k:,}{note}"
        yield Case(shape, lambda: ops.topk(scores, k), peers, scores.nbytes, in_mean=False)
    for columns, k in (10, 3), (1000, 5), (1000, 20):
        tensors = torch.rand(500, 1, columns)
        for kind, rows, peer in (
            ("torch", tensors, torch.topk),
            ("numpy", tensors.numpy(), lambda row, k: np.argpartition(row, -k)),
        ):
            ours, peers = _row_after_row(ops.topk, rows, k), {kind: _row_after_row(peer, rows, k)}
            yield Case(f"1 x {columns:,}, k {k}, {kind} input", ours, peers, 4 * columns, 0, False)


def sparsity_corners(device: torch.device) -> Iterator[Case]:
    for note, table, k in _score_tables() if device.type == "cpu" else ():
        if 1 < k < table.shape[1]:
            scores = table * (k / 2 / table.shape[1])  # K then lies between its limits
            yield Case(
                f"{len(scores):,} x {scores.shape[1]:,}, k {k:,}{note}",
                lambda: ops.content_sparsity(scores, k_max=k),
                {"torch": lambda: torch_content_sparsity(scores, k)},
                2 * scores.nbytes,
                in_mean=False,
            )


def _maps() -> Iterator[tuple[str, Tensor, int, int]]:
    """A note, the maps, the number of boxes, and the bins along a side."""
    usual = torch.randn(1, 256, 38, 50).relu()
    yield ", channels-last", usual.contiguous(memory_format=torch.channels_last), 1500, 7
    yield ", transposed", usual.mT, 1500, 7
    yield ", float16", usual.half(), 300, 7
    yield ", float64", usual.double(), 1500, 7
    yield "", usual, 1, 7
    yield "", torch.randn(1, 8, 8, 8), 1, 2
    yield "", torch.randn(32, 512, 14, 14), 64, 3
    yield "", torch.randn(1, 3, 2000, 3000), 100, 7
    yield "", torch.randn(1, 3, 100, 100), 2000, 14
    yield "", torch.randn(1, 64, 1000, 1000), 20, 7


def _both_passes(function: Callable[[Tensor], Tensor], given: Tensor) -> Call:
    leaf = given.detach().requires_grad_()
    upstream = torch.ones_like(function(leaf))
    return lambda: torch.autograd.grad(function(leaf), leaf, upstream)


def _regions(device: torch.device) -> Iterator[tuple[str, Tensor, Tensor, int]]:
    for note, maps, count, side in _maps() if device.type == "cpu" else ():
        images, _, height, width = maps.shape
        boxes = random_boxes(count, width, height, images).to(maps)
        sizes = " x ".join(f"{size:,}" for size in maps.shape)
        yield f"{count:,} of {sizes}, {side}x{side}{note}", maps, boxes, side


def region_corners(device: torch.device) -> Iterator[Case]:
    for shape, maps, boxes, side in _regions(device):
        yield Case(
            shape,
            lambda: ops.region_pool(maps, boxes, side),
            over_boxes(lambda some: torchvision.ops.roi_pool(maps, some, side), boxes),
            len(boxes) * maps.shape[1] * side**2 * maps.itemsize,
            in_mean=False,
        )


def backward_corners(device: torch.device) -> Iterator[Case]:
    """Forwards and backwards."""
    for shape, maps, boxes, side in _regions(device):
        ours = _both_passes(lambda leaf: ops.region_pool(leaf, boxes, side), maps)
        peer = _both_passes(lambda leaf: torchvision.ops.roi_pool(leaf, boxes, side), maps)
        yield Case(f"region_pool, {shape}", ours, {"torchvision": peer}, maps.nbytes, in_mean=False)
    for rows, columns, k in BACKWARD_TABLES if device.type == "cpu" else ():
        scores = torch.rand(rows, columns)
        ours = _both_passes(lambda leaf: ops.topk(leaf, k)[0], scores)
        peer = _both_passes(lambda leaf: leaf.topk(k).values, scores)
        shape = f"topk, {rows:,} x {columns:,}, k {k}"
        yield Case(shape, ours, {"torch": peer}, 2 * scores.nbytes, in_mean=False)
