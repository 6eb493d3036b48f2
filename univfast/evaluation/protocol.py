"""The frozen-feature protocol: encode, fit a probe, score it, aggregate over the tasks."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch

from univfast.common.files import prepare_folder
from univfast.common.progress import show_progress
from univfast.data import Task
from univfast.evaluation import encoders as encoding
from univfast.evaluation import probe as probing
from univfast.evaluation.cache import Cache, versions
from univfast.evaluation.confusions import worst_confusions
from univfast.evaluation.models import Models
from univfast.evaluation.plan import Plan, Tasks, make_plan
from univfast.evaluation.results import Evaluation
from univfast.evaluation.settings import Run, Settings
from univfast.evaluation.team import join_team
from univfast.evaluation.trials import Trials, run_trials
from univfast.features.encodings import vocabulary
from univfast.metrics import (
    Interval,
    bootstrap,
    intervals,
    mean_interval,
    rank,
    resample_means,
    resample_scores,
    task_score,
    universality,
)

_VDC_FACTOR = 2


def evaluate(
    tasks: Tasks,
    models: Models | None = None,
    encoders: str | Iterable[str] = "avg",
    *,
    probe: str | None = None,
    shots: int | None = None,
    episodes: int | None = None,
    ways: int | None = None,
    queries: int | None = None,
    reference: str | None = None,
    out: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
    batch_size: int | None = None,
    seed: int = 0,
    distributed: bool = False,
    progress: bool = True,
) -> Evaluation:
    """Rank every model and encoder by how well a probe on it does across the tasks.

    Encoders and probes are fitted to training images only. All arguments and image files are
    checked before any image goes through a model.

    Args:
        tasks: Anything that `univfast.data.load_task` reads.
        models: Names such as `"timm/resnet18.a1_in1k"` or `"torchvision/resnet50@layer3"`, modules,
            or `Backbone`s. Within a list or a dict, which names them, a tuple is a concatenation.
            By default, the ready features that the tasks hold.
        encoders: Any of `avg`, `spm`, `fisher`, `super`, `cbs` and `cle`. An impossible pair, such
            as `cbs` on a model with no classifier, is skipped with a warning.
        probe: `svm` (default), `logistic` or `knn`. For episodes, `prototype` (default), `knn` or
            `svm`.
        shots: The most training images per class, or how many an episode has (by default 1).
        episodes: Score by the mean accuracy in this many few-shot episodes of each task.
        ways, queries: An episode's classes, and its test images per class. By default 5 and 15, or
            as many as the task allows.
        reference: The `model:encoder` that gains are measured from; by default the one with the
            lowest mean score.
        out: A folder to save the results in.
        cache: A folder that keeps features and probes for later runs.
        device: Where models and encoders run; by default CUDA if it is available.
        precision: Of the models: `float32`, `bfloat16`, or `auto` for the latter where it is fast.
        batch_size: Images per forward pass; by default 8 on the CPU and 64 elsewhere.
        seed: Decides drawn splits, shots, episodes, folds, vocabularies and the bootstrap.
        distributed: Share the work with the other processes of `torch.distributed`, all of which
            must make this call. Each gets the result, and the first saves it.
        progress: Whether to report progress on standard error.
    """
    settings = Settings.resolve(
        device, precision, batch_size, probe, shots, seed, episodes, ways, queries
    )
    with ExitStack() as stack:
        team = stack.enter_context(join_team(distributed))
        if cache is None:  # Models that share a part still compute it once.
            cache = stack.enter_context(TemporaryDirectory(prefix="univfast-"))
        display = stack.enter_context(show_progress(progress and team.leads))
        run = Run(settings, Cache(cache), team, display)
        plan = make_plan(tasks, models, encoders, reference, run)
        if out is not None and team.leads:
            prepare_folder(out, "results")
        try:
            trials = run_trials(plan, run)
        except torch.OutOfMemoryError as error:
            advice = f"try a batch size under {settings.batch_size}"
            raise MemoryError(f"{settings.device} is out of memory: {advice}") from error
        display.start("resampling")
        evaluation = _conclude(plan, trials, reference, settings)
    if out is not None and team.leads:
        evaluation.save(out)
    return evaluation


def _conclude(plan: Plan, trials: Trials, reference: str | None, settings: Settings) -> Evaluation:
    tasks = [surveyed.task for surveyed in plan.tasks]

    def score(pair: str, task: Task) -> float:
        outcome = trials[pair][task.name].outcome
        return float(outcome.mean() if plan.episodes else task_score(outcome, task.test.labels))

    scores = pd.DataFrame(
        [[score(pair, task) for task in tasks] for pair in trials],
        index=pd.Index(list(trials), name="model"),
        columns=[task.name for task in tasks],
    )
    if reference is None:  # Rounded and sorted, so that ties ignore the order of the arguments.
        reference = str(scores.mean(axis=1).round(9).sort_index().idxmin())
    metrics = rank(universality(scores, reference, vdc_factor=_VDC_FACTOR))
    pairs = metrics.index

    resampled, accuracies, confusions = [], {}, {}
    for task in tasks:
        outcomes = [trials[pair][task.name].outcome for pair in pairs]
        generator = np.random.default_rng([settings.seed, *task.name.encode()])
        if plan.episodes:
            accuracies[task.name] = pd.DataFrame(np.stack(outcomes, axis=1), columns=pairs)
            # A child generator, since this seed has drawn the episodes.
            resampled.append(resample_means(accuracies[task.name].to_numpy(), *generator.spawn(1)))
        else:
            confusions[task.name] = worst_confusions(task, outcomes[0])
            resampled.append(resample_scores(outcomes, task.test.labels, generator))
    spans = intervals(np.stack(resampled, axis=-1), pairs, scores.columns, reference, _VDC_FACTOR)
    if accuracies:  # Means have the interval that few-shot papers report.
        gains = {task: own.sub(own[reference], axis=0) for task, own in accuracies.items()}
        spans = replace(spans, scores=_mean_intervals(accuracies), gains=_mean_intervals(gains))
    return Evaluation(
        scores.loc[pairs],
        metrics,
        reference,
        spans,
        _describe(plan, trials, settings),
        confusions,
        accuracies,
        {
            p: {task: trial.fitted for task, trial in trials[p].items()}
            for p in pairs
            if not accuracies
        },
        {model.name: [part.source for part in model.parts] for model in plan.encoders},
    )


def _mean_intervals(by_task: dict[str, pd.DataFrame]) -> Interval:
    means = pd.DataFrame({task: values.mean() for task, values in by_task.items()})
    margins = pd.DataFrame(
        {task: values.apply(lambda v: mean_interval(v).margin) for task, values in by_task.items()}
    )
    return Interval(means - margins, means + margins)


def _describe(plan: Plan, trials: Trials, settings: Settings) -> dict[str, Any]:
    validation = {}
    if not settings.episodes:
        probe = probing.PROBES[settings.probe]
        validation = {"probe_grid": {probe.setting: probe.values}, "probe_folds": probing.FOLDS}
    episodes = {task: {"episodes": drawn.sizes} for task, drawn in plan.episodes.items()}
    return {
        "tasks": {
            surveyed.task.name: {
                "source": surveyed.task.source,
                "metric": "mAP" if surveyed.task.multilabel else "accuracy",
                "classes": list(surveyed.task.classes),
                "train_images": len(surveyed.task.train),
                "test_images": len(surveyed.task.test),
                "tested_on": surveyed.task.tested_on,
                "left_out": surveyed.left_out,
                "digest": surveyed.digest(),
                **episodes.get(surveyed.task.name, {}),
            }
            for surveyed in plan.tasks
        },
        "models": {model.name: [part.card for part in model.parts] for model in plan.encoders},
        "probes": {
            pair: {task: trial.fitted.notes for task, trial in by_task.items()}
            for pair, by_task in trials.items()
        },
        "skipped": plan.skipped,
        "settings": {
            **vars(settings),
            "device": str(settings.device),
            **validation,
            "vdc_factor": _VDC_FACTOR,
            "confidence": bootstrap.CONFIDENCE,
            "resamples": bootstrap.RESAMPLES,
            "pyramid_levels": encoding.PYRAMID_LEVELS,
            "concept_temperature": encoding.CONCEPT_TEMPERATURE,
            "pca_dimension": vocabulary.PCA_DIMENSION,
            "max_mixture_components": vocabulary.MIXTURE_COMPONENTS,
            "max_descriptors": vocabulary.MAX_DESCRIPTORS,
        },
        "versions": dict(versions()),
    }
