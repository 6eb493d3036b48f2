from tests.evaluation.conftest import (
    evaluate,
    hard_task,
    make_task,
    private_cache_home,
    ready_task,
    tiny_backbone,
    univfast,
)

__all__ = [
    "evaluate",
    "hard_task",
    "make_task",
    "private_cache_home",
    "ready_task",
    "tiny_backbone",
    "univfast",
]
