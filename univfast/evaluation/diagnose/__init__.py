"""Look into the winner, task by task: where it fails, what labels it doubts, what more would do."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from univfast.evaluation.classifiers.heads import load_head
from univfast.evaluation.diagnose import cases, classes
from univfast.evaluation.diagnose.cases import Dispute, Outcome
from univfast.evaluation.diagnose.classes import ClassScore, Confusion
from univfast.evaluation.diagnose.curve import Curve, measure_curve
from univfast.evaluation.diagnose.thumbnails import thumbnails
from univfast.evaluation.plan import Plan, pair_name
from univfast.evaluation.plan.settings import Run
from univfast.evaluation.plan.tasks import PreparedTask
from univfast.evaluation.probe import Trial, Trials

GALLERY = 12  # The mistakes, and the doubts, that get a picture.


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """Episodes have only the first two, and pictures. Rows count the training images first."""

    classes: list[ClassScore]  # The weakest first.
    mistakes: list[Dispute]  # The surest first.
    predictions: list[Outcome] = field(default_factory=list, repr=False)
    top5: float | None = None
    confusions: list[Confusion] = field(default_factory=list)
    doubts: list[Dispute] = field(default_factory=list)  # The likeliest first.
    checked: int = 0  # The training images whose labels could be doubted.
    curve: Curve | None = None
    pictures: dict[int, str] = field(default_factory=dict)  # A JPEG in base 64, by row.

    def to_json(self) -> dict[str, Any]:
        return {
            "classes": {own.name: own.score for own in self.classes},
            "top5": self.top5,
            "checked_labels": self.checked,
            "doubtful_labels": len(self.doubts),
            "learning_curve": [point._asdict() for point in self.curve.points]
            if self.curve
            else [],
        }


def diagnose(plan: Plan, trials: Trials, pair: str, run: Run) -> dict[str, Diagnosis]:
    """By task. All processes must make this call."""
    pairs = {pair_name(m.name, e): (m, e) for m, own in plan.encoders.items() for e in own}
    diagnoses = {}
    for task in plan.tasks:
        run.progress.start(f"looking into {pair} on {task.name}")
        trial = trials[pair][task.name]
        if task.episodes:
            found = _of_episodes(task, trial.outcome)
        else:
            curve = measure_curve(*pairs[pair], task, trial.outcome, run)
            found = replace(_of_probe(task, trial), curve=curve)
        diagnoses[task.name] = _with_pictures(found, task, run)
    return diagnoses


def _of_probe(prepared: PreparedTask, trial: Trial) -> Diagnosis:
    task, decisions = prepared.task, trial.outcome
    head = load_head(trial.fitted.tensors("head"))

    def probabilities(decisions: NDArray) -> NDArray:
        return head.probabilities(torch.tensor(decisions)).numpy(force=True)

    assert trial.held_out is not None
    assert trial.held_out_rows is not None
    judged = np.isfinite(trial.held_out[:, 0])
    tested, held_out = probabilities(decisions), trial.held_out[judged]
    return Diagnosis(
        classes=classes.class_scores(task, decisions),
        mistakes=cases.mistakes(task, decisions, tested),
        predictions=cases.predictions(task, decisions, tested),
        top5=classes.top5(task, decisions),
        confusions=classes.worst_confusions(task, decisions, tested),
        doubts=cases.doubts(task, trial.held_out_rows[judged], held_out, probabilities(held_out)),
        checked=len(held_out),
    )


def _of_episodes(prepared: PreparedTask, right: NDArray[np.bool_]) -> Diagnosis:
    assert prepared.episodes is not None
    task = prepared.task
    queries = prepared.episodes.queries.ravel() - len(task.train)
    return Diagnosis(
        classes.recalls(task.classes, task.test.labels[queries], right.ravel()),
        cases.missed_queries(task, queries, right.ravel()),
    )


def _with_pictures(found: Diagnosis, task: PreparedTask, run: Run) -> Diagnosis:
    rows = {dispute.row for dispute in found.mistakes[:GALLERY] + found.doubts[:GALLERY]}
    rows.update(row for confusion in found.confusions for row in confusion.rows)
    pictures = thumbnails(task, sorted(rows), run)
    confusions = [
        replace(own, examples={str(task.images[row]): pictures[row] for row in own.rows})
        for own in found.confusions
        if pictures
    ]
    return replace(found, pictures=pictures, confusions=confusions or found.confusions)
