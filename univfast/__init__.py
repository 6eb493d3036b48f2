"""Find the frozen image representation that transfers best, on fast CPU and CUDA kernels."""

import os
import sys
from typing import Any

import lazy_loader

# The names are in __init__.pyi. Each loads on first use, which keeps `--help` free of torch.
_import, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _use_one_thread() -> None:
    """A forked child inherits a dead OpenMP pool, which one thread never touches."""
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


os.register_at_fork(after_in_child=_use_one_thread)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    return _import(name)
