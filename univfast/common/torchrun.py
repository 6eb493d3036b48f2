"""What torchrun tells each process that it starts. Asking does not load torch."""

import os


def launched() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def is_main() -> bool:
    """Whether this is the first process, or the only one."""
    return not launched() or os.environ["RANK"] == "0"


def local_rank() -> int | None:
    """This process's number on its own machine."""
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))
