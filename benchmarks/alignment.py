"""roi_align on one map and on a detector's pyramid, for an 800 x 1216 image.

torchvision's CPU kernels use one thread. "torchvision" is the call as a model makes it, and
"split torchvision" deals the boxes out to a pool of threads, which a model cannot easily do.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import torch
import torchvision
from torch import Tensor

import univfast as uf
from benchmarks.boxes import proposals
from benchmarks.harness import Call, Case, on_all_threads

HEIGHT, WIDTH = 800, 1216
STRIDES = 4, 8, 16, 32
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
# (images, boxes in each, channels, bins along a side, sampling ratio)
SHAPES = {
    "cpu": [(1, 1000, 256, 7, 2), (1, 512, 256, 7, 2), (1, 100, 256, 14, 2), (1, 1000, 256, 7, 0)],
    "cuda": [(2, 1000, 256, 7, 2), (8, 512, 256, 7, 2), (8, 100, 256, 14, 2), (2, 1000, 256, 7, 0)],
}

Pool = Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]
PoolMaker = Callable[[bool, int, int], Pool]


def _one_map(ours: bool, side: int, ratio: int) -> Pool:
    op = uf.ops.roi_align if ours else torchvision.ops.roi_align
    return lambda maps, boxes: op(maps[0], list(boxes), side, 1 / 16, ratio, True)


def _pyramid(ours: bool, side: int, ratio: int) -> Pool:
    names = list(map(str, STRIDES))
    layer = (uf.nn if ours else torchvision.ops).MultiScaleRoIAlign(names, side, ratio)
    return lambda maps, boxes: layer(
        dict(zip(names, maps, strict=True)), list(boxes), [(HEIGHT, WIDTH)]
    )


def _both_passes(
    pool: Pool, upstream: Tensor, maps: Sequence[Tensor], boxes: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    pooled = pool(maps, boxes)
    return pooled, *torch.autograd.grad(pooled, maps, upstream[: len(pooled)])


def _cases(
    device: torch.device, make: PoolMaker, strides: Sequence[int], backward: bool
) -> Iterator[Case]:
    for shape, layout in product(SHAPES[device.type], LAYOUTS):
        images, count, channels, side, ratio = shape
        maps = [
            torch.randn(images, channels, HEIGHT // stride, WIDTH // stride, device=device)
            .contiguous(memory_format=LAYOUTS[layout])
            .requires_grad_(backward)
            for stride in strides
        ]
        boxes = [proposals(count, WIDTH, HEIGHT).to(device) for _ in range(images)]
        pools = make(True, side, ratio), make(False, side, ratio)
        pooled = pools[0](maps, boxes).detach()
        torch.testing.assert_close(pooled, pools[1](maps, boxes), atol=1e-3, rtol=0)
        ours, theirs = (
            functools.partial(_both_passes, pool, pooled) if backward else pool for pool in pools
        )
        peers: dict[str, Call] = {"torchvision": functools.partial(theirs, maps, boxes)}
        if device.type == "cpu" and (threads := torch.get_num_threads()) > 1:
            parts = list(zip(*(own.chunk(threads) for own in boxes), strict=True))
            peers["split torchvision"] = on_all_threads(functools.partial(theirs, maps), parts)
        samples = f"{ratio}x{ratio}" if ratio else "adaptive"
        yield Case(
            f"{images} x {count:,} boxes, {channels} channels, {side}x{side}, {samples} samples, "
            + layout,
            functools.partial(ours, maps, boxes),
            peers,
            (1 + backward) * (pooled.nbytes + sum(level.nbytes for level in maps)),
        )


def roi_align(device: torch.device) -> Iterator[Case]:
    return _cases(device, _one_map, [16], False)


def roi_align_both_passes(device: torch.device) -> Iterator[Case]:
    return _cases(device, _one_map, [16], True)


def pyramid_align(device: torch.device) -> Iterator[Case]:
    return _cases(device, _pyramid, STRIDES, False)


def pyramid_align_both_passes(device: torch.device) -> Iterator[Case]:
    return _cases(device, _pyramid, STRIDES, True)
