"""Fit a pair's probe again, to the test images too, once they have served to choose it."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from univfast.common.records import Record
from univfast.data.images import GreyRange
from univfast.data.tasks.examples import every_split
from univfast.data.tasks.splits import join_splits
from univfast.evaluation.extract import Extractor
from univfast.evaluation.join import model_features
from univfast.evaluation.plan import TaskSource, read_task
from univfast.evaluation.plan.models import Model, Part
from univfast.evaluation.plan.settings import Run, Settings
from univfast.evaluation.plan.start import start_run
from univfast.evaluation.plan.tasks import PreparedTask, prepare_task
from univfast.evaluation.probe import probe_features
from univfast.features import Backbone


def refit_pair(
    details: Mapping[str, Any],
    task: str,
    pair: str,
    backbones: Sequence[Backbone | str],
    named: Sequence[bool],
    source: TaskSource | None,
    cache: str | os.PathLike[str] | None,
) -> tuple[Record, GreyRange]:
    """Return what a trial fits, and the grey range that it holds for.

    Args:
        details: Those of the evaluation.
        backbones: Of the model's parts, as they were restored. Ready features have a name.
        named: Whether each was loaded by its name, and so may share the evaluation's cache.
        source: The task, if it is not where it was.
    """
    model, _, encoder = pair.rpartition(":")
    settings = Settings.resolve(**{**details["settings"], "device": None, "batch_size": None})
    # The cache's limit is the evaluation's to set.
    with start_run(settings, cache, math.inf, distributed=False, progress=True) as run:
        prepared = _all_labelled(task, details["tasks"][task], source, run)
        cards = zip(details["models"][model], backbones, named, strict=True)
        parts = tuple(_part(model, *own, run) for own in cards)
        run.progress.start(f"{pair}: features", len(prepared.digests) * len(parts))
        every = join_splits(prepared.task.train, prepared.task.test)
        whole = replace(prepared.task, train=every, test=every.take(np.arange(0)))
        joined, extractors = replace(prepared, task=whole), [Extractor(p, run) for p in parts]
        features = model_features(extractors, joined, [encoder], prepared)

        run.progress.start(f"{pair}: probe", 1)
        trials = probe_features(Model(model, parts), [encoder], joined, features, run)
        run.progress.log(f"refitted {pair} to {len(every)} images")
    return trials[encoder].fitted, prepared.grey_range


def _all_labelled(
    name: str, facts: Mapping[str, Any], source: TaskSource | None, run: Run
) -> PreparedTask:
    """The task that was evaluated, with what its shots or its splits left unused."""
    source = facts["source"] if source is None else source
    try:
        with warnings.catch_warnings(action="ignore"):  # The evaluation gave them.
            task = read_task(source, run.settings)
            prepared = prepare_task(task, run)
    except (ValueError, OSError) as error:
        raise ValueError(
            f"cannot refit, since {error}. If {name} has moved, say where it is: "
            "--data TASK, or refit=TASK in Python"
        ) from error
    if change := _change(prepared, facts):
        raise ValueError(
            f"cannot refit, since {task.source} has changed since it was evaluated ({change}): "
            "evaluate it again"
        )
    with every_split():
        whole = read_task(source, run.settings)
    if len(whole.test) == len(task.test) and not run.settings.shots:
        return prepared
    return prepare_task(whole, replace(run, settings=replace(run.settings, shots=None)))


def _change(prepared: PreparedTask, facts: Mapping[str, Any]) -> str | None:
    task = prepared.task
    now, then = len(task.train) + len(task.test), facts["train_images"] + facts["test_images"]
    if list(task.classes) != facts["classes"]:
        return "it has other classes"
    if now != then:
        return f"it had {then} images to use, and has {now}"
    return None if prepared.digest == facts["digest"] else "some images, labels or groups differ"


def _part(
    name: str, card: Mapping[str, Any], backbone: Backbone | str, named: bool, run: Run
) -> Part:
    part = Part(name, backbone, run.cache)
    if isinstance(backbone, str):
        return part
    if named:
        part.card = {key: value for key, value in card.items() if key != "seconds_per_image"}
    else:
        part.complete_card()
        part.card["precision"] = card.get("precision", "float32")
    return part
