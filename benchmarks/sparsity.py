"""topk and content_sparsity."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Call, Case, on_all_threads, torch_peers
from univfast import ops

# (rows, columns, k)
SHAPES = {
    "cpu": [(20_000, 300, 5), (10_000, 1000, 20), (2000, 5000, 50), (500, 30_000, 100)],
    "cuda": [(400_000, 300, 5), (131_072, 1000, 20), (32_768, 5000, 50), (8192, 30_000, 100)],
}
SINGLE_ROWS = [(1, 1000, 20), (1, 30_000, 100)]


def _inputs(device: torch.device) -> Iterator[tuple[str, Tensor, int]]:
    """Scores as concept classifiers give them: mostly near zero, a few confident."""
    shapes = [(*shape, torch.float32) for shape in SHAPES[device.type] + SINGLE_ROWS]
    for rows, columns, k, dtype in [*shapes, (*SHAPES[device.type][2], torch.bfloat16)]:
        logits = torch.randn(rows, columns, device=device) * (
            3 + 6 * torch.rand(rows, 1, device=device)
        )
        note = "" if dtype == torch.float32 else ", bfloat16"
        yield f"{rows:,} x {columns:,}, k {k}{note}", logits.softmax(1).to(dtype), k


def _is_headline(scores: Tensor) -> bool:
    return len(scores) > 1 and scores.dtype == torch.float32


def _torch_topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return torch.topk(scores, k)


def numpy_select(scores: np.ndarray, k: int, largest: bool = True) -> np.ndarray:
    """The k best columns, unsorted. Blocks keep argpartition's full-width result in the cache."""
    place, kept = (-k, slice(-k, None)) if largest else (k - 1, slice(k))
    if (step := max(1, (1 << 16) // scores.shape[1])) >= len(scores):
        return np.argpartition(scores, place)[:, kept]
    best = np.empty((len(scores), k), np.int64)
    for first in range(0, len(scores), step):
        best[first : first + step] = np.argpartition(scores[first : first + step], place)[:, kept]
    return best


def topk(device: torch.device) -> Iterator[Case]:
    for shape, scores, k in _inputs(device):
        peers = torch_peers(_torch_topk, scores, k)
        if scores.dtype == torch.float32 and scores.is_cpu:
            peers["numpy"] = on_all_threads(
                lambda part: numpy_select(part, k),
                (part.numpy() for part in scores.chunk(torch.get_num_threads())),
            )
        elif scores.dtype == torch.float32:
            import cupy

            peers["cupy"] = lambda: cupy.argpartition(cupy.from_dlpack(scores), -k)
        moved = scores.nbytes + len(scores) * k * (scores.itemsize + 8)
        in_mean = _is_headline(scores)
        scanned = scores if in_mean else None
        yield Case(shape, lambda: ops.topk(scores, k), peers, moved, 0, in_mean, scanned=scanned)


def torch_content_sparsity(scores: Tensor, k_max: int) -> Tensor:
    values, indices = torch.topk(scores, k_max)
    positive = scores.float().clamp(min=0)
    total = positive.sum(1, keepdim=True)
    entropy = total.log() - (positive * (positive + 1e-38).log()).sum(1, keepdim=True) / total
    counts = (4 * values[:, :1] * entropy.exp() + 0.5).floor().clamp(1, k_max)
    kept = values * (torch.arange(k_max, device=scores.device) < counts)
    return torch.zeros_like(scores).scatter_(1, indices, kept)


def content_sparsity(device: torch.device) -> Iterator[Case]:
    for shape, scores, k in _inputs(device):
        yield Case(
            shape,
            lambda: ops.content_sparsity(scores, k_max=k),
            torch_peers(torch_content_sparsity, scores, k),
            2 * scores.nbytes,
            in_mean=_is_headline(scores),
        )


def _keyword_tables(device: torch.device) -> Iterator[tuple[str, Tensor, int, dict[str, Any]]]:
    for rows, columns, k in SHAPES[device.type]:
        scores = torch.randn(rows, columns, device=device)
        yield "largest=False", scores, k, {"largest": False}
        yield "sorted=False", scores, k, {"sorted": False}
        yield "sorted=False", scores[: rows // 2], min(columns // 5, 10 * k), {"sorted": False}
        yield "dim=0", scores.T.contiguous(), k, {"dim": 0}
        for dtype in torch.int32, torch.int64:
            yield str(dtype).removeprefix("torch."), (1e4 * scores).to(dtype), k, {}


def _numpy_keywords(scores: Tensor, k: int, dim: int = 1, largest: bool = True, **_: bool) -> Call:
    """NumPy is spared the ranking, and taking the values."""
    rows = scores.numpy() if dim else scores.numpy().T
    parts = np.array_split(rows, torch.get_num_threads())
    return on_all_threads(lambda part: numpy_select(part, k, largest), parts)


def topk_keywords(device: torch.device) -> Iterator[Case]:
    for note, scores, k, keywords in _keyword_tables(device):
        peers: dict[str, Call] = {"torch": lambda: scores.topk(k, **keywords)}
        if scores.is_cpu:
            peers["numpy"] = _numpy_keywords(scores, k, **keywords)
        kept = scores.numel() // scores.shape[keywords.get("dim", 1)] * k
        moved = scores.nbytes + kept * (scores.itemsize + 8)
        shape = f"{len(scores):,} x {scores.shape[1]:,}, k {k:,}, {note}"
        yield Case(shape, lambda: ops.topk(scores, k, **keywords), peers, moved)
