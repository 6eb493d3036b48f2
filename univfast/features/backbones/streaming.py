"""Give each core whole batches, to decode and to run.

Cores that share a batch meet after every layer, and all wait for any that is decoding.
"""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

import torch
from torch import Tensor

from univfast.common.threads import map_ahead, torch_threads
from univfast.data.images.decoding import AnyImage
from univfast.data.images.preprocessing import Preprocessing

_MAX_BATCHES_AT_ONCE = 16

Result = TypeVar("Result")


def stream_side_by_side(
    replicate: Callable[[], Callable[[Tensor], Result]],
    preprocessing: Preprocessing,
    images: Sequence[AnyImage],
    batch_size: int,
) -> Generator[Result, None, None]:
    """Yield each batch's result in order. `replicate` makes a model for one thread at a time."""
    batches = [images[i : i + batch_size] for i in range(0, len(images), batch_size)]
    threads = torch.get_num_threads()
    workers = max(1, min(threads, len(batches), _MAX_BATCHES_AT_ONCE))
    idle: SimpleQueue[Callable[[Tensor], Result]] = SimpleQueue()
    for _ in range(workers):
        idle.put(replicate())

    @torch.no_grad()
    def run(batch: Sequence[AnyImage]) -> Result:
        pixels = [preprocessing.decode(image) for image in batch]
        replica = idle.get()
        try:
            return replica(preprocessing.normalize(pixels, torch.device("cpu")))
        finally:
            idle.put(replica)

    with torch_threads(threads // workers), ThreadPoolExecutor(workers) as pool:
        yield from map_ahead(pool, run, batches, ahead=2 * workers)
