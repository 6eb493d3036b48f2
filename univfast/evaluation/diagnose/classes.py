"""The test images class by class: how many are found, and what the others are taken for."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from univfast.common.sampling import Rows
from univfast.data import Task
from univfast.metrics.classification import task_score
from univfast.metrics.ranking import top_k_error

TOP5_FROM_CLASSES = 10
_CONFUSIONS = 4
_EXAMPLES = 5


class ClassScore(NamedTuple):
    name: str
    score: float  # The recall in percent, or in a multi-label task the average precision.
    found: int
    out_of: int
    false_alarms: int | None = None  # Images of other classes that were given this one.


@dataclass(frozen=True)
class Confusion:
    truth: str
    prediction: str
    count: int
    out_of: int  # Test images with that truth.
    rows: list[int] = field(repr=False)  # The surest few.
    examples: dict[str, str] = field(default_factory=dict, repr=False)  # Their JPEGs, by name.


def class_scores(task: Task, decisions: NDArray) -> list[ClassScore]:
    """Of the classes that have a test image, the weakest first."""
    labels = task.test.labels
    if not task.multilabel:
        predicted = decisions.argmax(axis=1)
        alarms = Counter(task.classes[c] for c in predicted[predicted != labels].tolist())
        scores = recalls(task.classes, labels, predicted == labels)
        return [own._replace(false_alarms=alarms[own.name]) for own in scores]
    given, chosen = labels == 1, decisions > 0
    counts = np.stack([own.sum(axis=0) for own in (given & chosen, given, chosen & (labels == 0))])
    return _weakest_first(
        [
            ClassScore(name, task_score(decisions[:, [c]], labels[:, [c]]), *counts[:, c].tolist())
            for c, name in enumerate(task.classes)
            if given[:, c].any()
        ]
    )


def recalls(names: Sequence[str], labels: Rows, right: NDArray[np.bool_]) -> list[ClassScore]:
    found, sizes = (
        np.bincount(own, minlength=len(names)).tolist() for own in (labels[right], labels)
    )
    tested = (own for own in zip(names, found, sizes, strict=True) if own[2])
    return _weakest_first([ClassScore(name, 100 * n / size, n, size) for name, n, size in tested])


def top5(task: Task, decisions: NDArray) -> float | None:
    """The percentage of test images whose class is among the five highest."""
    if task.multilabel or len(task.classes) < TOP5_FROM_CLASSES:
        return None
    return 100 - top_k_error(decisions, task.test.labels, 5)


def worst_confusions(task: Task, decisions: NDArray, probabilities: NDArray) -> list[Confusion]:
    """An image is confused if its highest decision is for a class that is not in it."""
    labels, predictions = task.test.labels, decisions.argmax(axis=1)
    if task.multilabel:
        truths = [" + ".join(task.classes[c] for c in np.flatnonzero(own == 1)) for own in labels]
        wrong = (labels[np.arange(len(labels)), predictions] == 0) & (labels == 1).any(axis=1)
        wrong &= decisions.max(axis=1) > 0
    else:
        truths, wrong = [task.classes[c] for c in labels.tolist()], predictions != labels
    rows, sizes, confused = np.flatnonzero(wrong), Counter(truths), defaultdict(list)
    for row in rows[np.argsort(-probabilities[rows, predictions[rows]], kind="stable")].tolist():
        confused[truths[row], task.classes[predictions[row]]].append(len(task.train) + row)
    commonest = sorted(confused.items(), key=lambda item: (-len(item[1]), item[0]))[:_CONFUSIONS]
    return [Confusion(*pair, len(own), sizes[pair[0]], own[:_EXAMPLES]) for pair, own in commonest]


def _weakest_first(scores: list[ClassScore]) -> list[ClassScore]:
    return sorted(scores, key=lambda own: (own.score, -own.out_of))
