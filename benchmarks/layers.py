"""Each layer against plain torch or torchvision: both passes, and one call on a tiny input.

Run as a module, it prints the peak memory of both passes.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn import functional

from benchmarks import mixtures, neighbors, sparsity
from benchmarks.boxes import random_boxes
from benchmarks.harness import Call, Case, torch_peers
from benchmarks.memory import peak_bytes, return_freed_memory_at_once
from benchmarks.tables import report
from univfast import nn

SCALE = 1 / 16
GPU_BATCH_FACTOR = 16


@dataclass
class Job:
    """A layer, and a peer that computes the same from the same input and parameters."""

    shape: str
    layer: torch.nn.Module
    peer: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    leaves: int = 1  # how many of the inputs get gradients

    @property
    def name(self) -> str:
        return f"{type(self.layer).__name__}, {self.shape}"

    def both_passes(self) -> tuple[Call, dict[str, Call]]:
        leaves = [tensor.requires_grad_() for tensor in self.inputs[: self.leaves]]
        leaves += self.layer.parameters()
        upstream = torch.randn_like(self.layer(*self.inputs))

        def differentiate(forward: Callable[[], Any]) -> Call:
            return lambda: torch.autograd.grad(forward(), leaves, upstream)

        peers = torch_peers(self.peer, *self.inputs)
        ours = functools.partial(self.layer, *self.inputs)
        return differentiate(ours), {name: differentiate(peer) for name, peer in peers.items()}


def _sparsity_jobs(device: torch.device, rows: int, columns: int, k: int) -> Iterator[Job]:
    def keep_best(scores: Tensor) -> Tensor:
        values, indices = scores.topk(k, sorted=False)
        return torch.zeros_like(scores).scatter_(1, indices, values)

    shape = f"{rows:,} x {columns:,}, k {k}"
    scores = (6 * torch.randn(rows, columns, device=device)).softmax(1)
    yield Job(shape, nn.TopK(k), keep_best, (scores,))
    by_content = functools.partial(sparsity.torch_content_sparsity, k_max=k)
    yield Job(shape, nn.ContentSparsity(k_max=k), by_content, (scores,))


def _mixture_jobs(device: torch.device, images: int, count: int, size: int) -> Iterator[Job]:
    pool = mixtures.daisy_descriptors()[:, :64].to(device)
    x = pool[torch.randint(len(pool), (images, count))]
    fisher = nn.FisherVector(64, size).to(device).fit(pool[None])
    adapted = nn.SuperCoding(64, size).to(device)
    adapted.load_state_dict(fisher.state_dict())

    def fisher_vector(x: Tensor) -> Tensor:
        return mixtures.torch_fisher_vector(x, fisher.weights, fisher.means, fisher.variances)

    def super_coding(x: Tensor) -> Tensor:
        weights, means, variances = adapted.weights, adapted.means, adapted.variances
        n, first, second = mixtures.moments(x, weights, means, variances)
        mass, scale = n + adapted.relevance, weights.sqrt()[:, None]
        shift = (first - n * means) * variances.rsqrt() / mass
        z2 = (second - 2 * means * first + n * means * means) / variances
        code = torch.cat([shift * scale, ((z2 - n) / mass - shift * shift) * (scale / 2**0.5)], 1)
        return functional.normalize((code.sign() * code.abs().sqrt()).flatten(1))

    shape = f"{images:,} x {count:,} DAISY, D 64, K {size}"
    yield Job(shape, fisher, fisher_vector, (x,))
    yield Job(shape, adapted, super_coding, (x,))


def _box_jobs(device: torch.device, images: int, channels: int, count: int) -> Iterator[Job]:
    """The peer of ObjectCentricPool pools the whole map in place of the background."""
    maps = torch.randn(images, channels, 38, 50, device=device).relu()
    boxes = random_boxes(images * count, 800, 600, images).to(device)
    owners = boxes[:, 0].long()

    def object_centric(maps: Tensor, boxes: Tensor) -> Tensor:
        inside = [torchvision.ops.roi_pool(maps, boxes, n, SCALE).flatten(1) for n in (1, 3)]
        return functional.normalize(torch.cat([*inside, maps.amax((2, 3))[owners]], 1))

    shape = f"{images} x {count} boxes, {channels} channels"
    yield Job(shape, nn.RegionPool(7, SCALE), torchvision.ops.RoIPool(7, SCALE), (maps, boxes))
    yield Job(shape, nn.ObjectCentricPool((1, 3), SCALE), object_centric, (maps, boxes))


def _pyramid_jobs(device: torch.device, images: int, channels: int, side: int) -> Iterator[Job]:
    def pyramid(maps: Tensor) -> Tensor:
        return torch.cat([functional.adaptive_max_pool2d(maps, n).flatten(1) for n in (1, 2, 4)], 1)

    maps = torch.randn(images, channels, side, side, device=device).relu()
    shape = f"{images} x {channels} x {side} x {side}"
    yield Job(shape, nn.SpatialPyramidPool(), pyramid, (maps,))
    maps = maps.detach().contiguous(memory_format=torch.channels_last)
    yield Job(f"{shape}, channels-last", nn.SpatialPyramidPool(), pyramid, (maps,))


def _vote_jobs(device: torch.device, queries: int, size: int, classes: int) -> Iterator[Job]:
    scores, _ = neighbors.predictions(queries, classes, device)
    bank, labels = neighbors.predictions(size, classes, device)
    layer = nn.Rectification(bank.sqrt_(), labels, neighbors.K)
    peer = functools.partial(neighbors.torch_rectify, bank=bank, labels=labels)
    yield Job(f"{queries:,} x {size:,}, {classes} classes", layer, peer, (scores, scores.sqrt()), 2)


def _jobs(device: torch.device) -> Iterator[Job]:
    factor = GPU_BATCH_FACTOR if device.type == "cuda" else 1
    yield from _sparsity_jobs(device, 4000 * factor, 1000, 20)
    yield from _sparsity_jobs(device, 250 * factor, 20_000, 100)
    yield from _mixture_jobs(device, 64 * factor, 196, 32)
    yield from _mixture_jobs(device, 4 * factor, 5000, 256)
    yield from _box_jobs(device, factor, 256, 512)
    yield from _pyramid_jobs(device, 32 * factor, 256, 14)
    yield from _vote_jobs(device, 512 * factor, 25_000, 300)


def layers(device: torch.device) -> Iterator[Case]:
    for job in _jobs(device):
        moved = 2 * (job.inputs[0].nbytes + job.layer(*job.inputs).nbytes)
        yield Case(job.name, *job.both_passes(), moved)


def layer_overhead(device: torch.device) -> Iterator[Case]:
    """Forwards only. What counts here is the difference between the times, not their ratio."""
    for job in (
        *_sparsity_jobs(device, 1, 16, 3),
        *_mixture_jobs(device, 1, 4, 2),
        *_box_jobs(device, 1, 1, 1),
        *_pyramid_jobs(device, 1, 2, 4),
        *_vote_jobs(device, 1, 64, 4),
    ):
        ours, peer = (functools.partial(f, *job.inputs) for f in (job.layer, job.peer))
        yield Case(job.name, ours, {"torch": peer}, job.inputs[0].nbytes, in_mean=False)


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints the peak memory of each layer's passes.")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--save", type=Path, metavar="FILE.csv", help="also write the table there")
    arguments = parser.parse_args()
    device = arguments.device
    if device.type == "cpu":
        return_freed_memory_at_once()
    torch.manual_seed(0)
    rows = []
    for job in _jobs(device):
        ours, peers = job.both_passes()
        own, other = (f"{peak_bytes(call, device) / 1e6:.1f}" for call in (ours, peers["torch"]))
        rows.append({"Layer": job.name, "Peak, MB": own, "Peer's peak, MB": other})
    report(rows, 1, arguments.save)


if __name__ == "__main__":
    main()
