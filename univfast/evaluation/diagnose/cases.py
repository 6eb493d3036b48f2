"""Single images: what the winner predicts for each, and the labels that it disputes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from univfast.common.sampling import Labels, Rows
from univfast.data import Task
from univfast.data.tasks.task import DIFFICULT

_DOUBT_ODDS = 3, 20  # The least and the most that are asked of a rival, against the given label.
_LEAST_CONFIRMED, _LEAST_RECALL = 2, 1 / 3  # Of a class, for the probe to be a judge of it.


class Outcome(NamedTuple):
    """A single-label task has one of each."""

    image: str
    labels: list[str]
    predicted: list[str]
    confidences: list[float]


class Dispute(NamedTuple):
    """In a multi-label task it is about one class, so that `cat` stands against `no cat`."""

    row: int
    image: str
    label: str
    rival: str
    confidence: float  # In the rival.


def predictions(task: Task, decisions: NDArray, probabilities: NDArray) -> list[Outcome]:
    """For each test image."""
    names, first = np.array(task.classes, object), len(task.train)
    given = task.test.labels == 1 if task.multilabel else task.test.labels[:, None]
    chosen = decisions > 0 if task.multilabel else decisions.argmax(axis=1)[:, None]
    return [
        Outcome(task.row_name(row), names[labels].tolist(), names[own].tolist(), p[own].tolist())
        for row, (labels, own, p) in enumerate(
            zip(given, chosen, probabilities, strict=True), first
        )
    ]


def mistakes(task: Task, decisions: NDArray, probabilities: NDArray) -> list[Dispute]:
    """The test images that get a wrong class, or miss a right one, the surest first."""
    found = _contradictions(task.test.labels, decisions, probabilities)
    return _disputes(task, found[np.argsort(-found["rival"], kind="stable")], len(task.train))


def doubts(task: Task, rows: Rows, decisions: NDArray, probabilities: NDArray) -> list[Dispute]:
    """The labels of training `rows` that held-out decisions reject, the likeliest wrong first."""
    if not len(rows):
        return []
    labels = task.train.labels[rows]
    odds, judged = _odds(labels, probabilities), _recognised(labels, decisions)
    found = _contradictions(np.where(judged, labels, DIFFICULT), decisions, probabilities)
    found["row"] = rows[found["row"]]
    found = found[found["rival"] > np.maximum(0.5, odds * found["own"])]
    return _disputes(task, found[np.argsort(found["own"] / found["rival"], kind="stable")], 0)


def missed_queries(task: Task, queries: Rows, right: NDArray[np.bool_]) -> list[Dispute]:
    """Episodes record no rival. The confidence is the share of an image's episodes that missed."""
    asked, missed = np.bincount(queries), np.bincount(queries, ~right)
    rows = np.argsort(-missed / (asked + 1), kind="stable")  # So that 9 of 9 beats 1 of 1.
    first, labels = len(task.train), task.test.labels
    return [
        Dispute(
            first + r, task.row_name(first + r), task.classes[labels[r]], "", missed[r] / asked[r]
        )
        for r in rows[missed[rows] > 0].tolist()
    ]


def _recognised(labels: Labels, decisions: NDArray) -> NDArray[np.bool_]:
    """Marks the labels of classes that the probe often finds. It rejects the others wholesale."""
    if labels.ndim == 1:
        given, right = np.bincount(labels), np.bincount(labels, decisions.argmax(axis=1) == labels)
    else:
        given, right = (labels == 1).sum(axis=0), ((labels == 1) & (decisions > 0)).sum(axis=0)
    known = right >= np.maximum(_LEAST_CONFIRMED, _LEAST_RECALL * given)
    return known[labels] if labels.ndim == 1 else known


def _odds(labels: Labels, probabilities: NDArray) -> float:
    """Those of a usual label against another class, within bounds.

    Many wrong labels make a calibrated probe unsure of everything, so fixed odds would miss them.
    """
    if labels.ndim == 1:
        own, others = probabilities[np.arange(len(labels)), labels], probabilities.shape[1] - 1
    else:
        own, others = (
            np.where(labels == 1, probabilities, 1 - probabilities)[labels != DIFFICULT],
            1,
        )
    usual = float(own.mean())
    return float(np.clip(usual * others / max(1 - usual, 1e-9), *_DOUBT_ODDS))


def _contradictions(labels: Labels, decisions: NDArray, probabilities: NDArray) -> NDArray:
    """The rows whose decisions go against their labels, each with the class that does so most.

    `rival` is the probability of what is decided, and `own` that of what the label says.
    """
    if labels.ndim == 1:
        columns = decisions.argmax(axis=1)
        rows = np.flatnonzero((columns != labels) & (labels != DIFFICULT))
        rival, own = probabilities[rows, columns[rows]], probabilities[rows, labels[rows]]
    else:
        wrong = ((decisions > 0) != (labels == 1)) & (labels != DIFFICULT)
        against = np.where(wrong, np.where(labels == 1, 1 - probabilities, probabilities), -1)
        columns, rows = against.argmax(axis=1), np.flatnonzero(wrong.any(axis=1))
        rival = against[rows, columns[rows]]
        own = 1 - rival
    fields = [("row", int), ("column", int), ("rival", rival.dtype), ("own", own.dtype)]
    return np.rec.fromarrays([rows, columns[rows], rival, own], fields)


def _disputes(task: Task, found: NDArray, first: int) -> list[Dispute]:
    labels, disputes = (task.test if first else task.train).labels, []
    for row, column, confidence, _ in found.tolist():
        name = task.classes[column]
        if not task.multilabel:
            sides = task.classes[labels[row]], name
        else:
            sides = (name, f"no {name}") if labels[row, column] else (f"no {name}", name)
        disputes.append(Dispute(first + row, task.row_name(first + row), *sides, confidence))
    return disputes
