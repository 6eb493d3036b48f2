"""A task's episodes: support images from its training split, and queries from its test split.

Encoders are fitted to training images, so they never see a query.
"""

import warnings

import numpy as np

from univfast.data import Task
from univfast.evaluation.episodes import Episodes, draw_episodes
from univfast.evaluation.plan.settings import Settings

WAYS, QUERIES = 5, 15


def task_episodes(task: Task, count: int, settings: Settings) -> Episodes:
    """Rows count the training images first. Ways and queries that are not given suit the task."""
    if task.multilabel:
        raise ValueError(f"{task.name} is multi-label, and episodes need one class an image")
    names, notes = np.array(task.classes), []
    tested, sizes = np.unique(task.test.labels, return_counts=True)
    if untested := np.delete(names, tested).tolist():
        notes.append(f"leaving out the classes with no test image: {', '.join(untested)}")
    ways = settings.ways or max(2, min(WAYS, len(tested)))
    if not settings.ways and ways < WAYS:
        notes.append(f"episodes are {ways}-way, as it has no more classes")
    queries = settings.queries or min(QUERIES, int(sizes.min()))
    if not settings.queries and queries < QUERIES:
        smallest = task.classes[tested[sizes.argmin()]]
        notes.append(f"queries are {queries} a class, as {smallest!r} has no more test images")

    rows = np.flatnonzero(np.isin(task.train.labels, tested))
    try:
        drawn = draw_episodes(
            names[task.train.labels[rows]],
            count,
            ways,
            settings.shots or 1,
            queries,
            seed=[settings.seed, *task.name.encode()],
            query_labels=names[task.test.labels],
        )
    except ValueError as error:
        raise ValueError(f"{task.name}: {error}") from None
    if notes:
        warnings.warn(f"{task.name}: {'; '.join(notes)}", stacklevel=2)
    return Episodes(drawn.classes, rows[drawn.support], len(task.train) + drawn.queries)
