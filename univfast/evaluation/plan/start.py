"""Open what the steps of a run share, and close it however the run ends."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from tempfile import TemporaryDirectory

import torch

from univfast.common.processes import ProcessGroup, gloo_group
from univfast.common.progress import show_progress
from univfast.data.images.reduced import PixelStore
from univfast.evaluation.cache import Cache
from univfast.evaluation.plan.settings import Run, Settings


@contextmanager
def start_run(
    settings: Settings,
    cache: str | os.PathLike[str] | None,
    cache_size: float,
    distributed: bool,
    progress: bool,
) -> Iterator[Run]:
    with ExitStack() as stack:
        processes = stack.enter_context(gloo_group()) if distributed else ProcessGroup()
        if cache is None:  # Models that share a part still compute it once.
            cache = stack.enter_context(TemporaryDirectory(prefix="univfast-"))
        display = stack.enter_context(show_progress(progress and processes.is_main))
        stored = Cache(cache, cache_size)
        stack.callback(stored.trim)
        pixels = stack.enter_context(closing(PixelStore(stored.scratch_folder)))
        try:
            yield Run(settings, stored, pixels, processes, display)
        except torch.OutOfMemoryError as error:
            advice = f"try a batch size under {settings.batch_size}"
            raise MemoryError(f"{settings.device} is out of memory: {advice}") from error
