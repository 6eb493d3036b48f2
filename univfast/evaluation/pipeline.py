"""An evaluation from end to end: plan, extract, probe, compare, diagnose, report."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch

from univfast.common.files import prepare_folder
from univfast.evaluation.cache import DEFAULT_GIGABYTES
from univfast.evaluation.compare import compare
from univfast.evaluation.diagnose import diagnose
from univfast.evaluation.extract import Extractor
from univfast.evaluation.join import model_features
from univfast.evaluation.plan import Plan, Tasks, make_plan, pair_name
from univfast.evaluation.plan.models import Models
from univfast.evaluation.plan.settings import Run, Settings
from univfast.evaluation.plan.start import start_run
from univfast.evaluation.probe import Trials, cached_trials, probe_features
from univfast.evaluation.report import render_report
from univfast.evaluation.results import Evaluation, make_evaluation
from univfast.evaluation.results.details import describe
from univfast.evaluation.results.folder import SCORES, TABLES, check_replaceable, checksums
from univfast.evaluation.results.manifests import make_manifest
from univfast.evaluation.results.tables import format_tables


def evaluate(
    tasks: Tasks,
    models: Models | None = None,
    encoders: str | Iterable[str] | None = None,
    *,
    size: int | None = None,
    label: str | None = None,
    group: str | None = None,
    images: str | os.PathLike[str] | None = None,
    metric: str = "balanced",
    probe: str | None = None,
    shots: int | None = None,
    episodes: int | None = None,
    ways: int | None = None,
    queries: int | None = None,
    reference: str | None = None,
    out: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
    cache_size: float = DEFAULT_GIGABYTES,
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
            By default, the ready features that the tasks hold, or for images a short list:
            `mobilenetv3-small`, `resnet-50` and `dinov2-small`, and their fusion.
        encoders: Any of `avg`, `fused`, `spm`, `fisher`, `super`, `cbs` and `cle`. An impossible
            pair, such as `cbs` on a model with no classifier, is skipped with a warning. By
            default `avg`, and for the short list `fused` too.
        size: The side of every model's input in pixels, unless its name gives one, as in
            `"timm/resnet50@160px"`. By default, each model's own.
        label: A table's column of labels, as for `load_task`.
        group: Its column that marks related images, or `"none"`.
        images: The folder of its images.
        metric: What a single-label task is scored by, and its probe fitted for: `balanced`, the
            mean of the classes' recalls, or `accuracy`.
        probe: `svm`, `ridge`, `logistic` or `knn`; by default `ridge` for `fused`, and else `svm`.
            For episodes, `prototype` (default), `knn` or `svm`.
        shots: The most training images per class, or how many an episode has (by default 1).
        episodes: Score by the mean accuracy in this many few-shot episodes of each task.
        ways: An episode's classes; by default 5, or as many as the task allows.
        queries: Its test images per class; by default 15, or as many as the task allows.
        reference: A `model:encoder` to measure gains from, and so to rank by mNRG. Without one,
            the ranking is by the mean score, and gains are measured from the first pair.
        out: A folder to save the results in. Only earlier results are ever replaced.
        cache: A folder that keeps features and probes for later runs.
        cache_size: Its limit in gigabytes, beyond which it drops what was used longest ago.
        device: Where models and encoders run; by default CUDA if it is available.
        precision: Of the models: `float32`, `bfloat16`, or `auto` for the latter where it is fast
            and keeps a model's features.
        batch_size: Images per forward pass; by default 8 on the CPU and 64 elsewhere.
        seed: Decides drawn splits, shots, episodes, folds, vocabularies and the bootstrap.
        distributed: Share the work with the other processes of `torch.distributed`, all of which
            must make this call. Each gets the result, and the first saves it.
        progress: Whether to report progress on standard error.
    """
    settings = Settings.resolve(**locals())
    with start_run(settings, cache, cache_size, distributed, progress) as run:
        folder = Path(out) if out is not None and run.processes.is_main else None
        if folder:
            check_replaceable(folder, [SCORES] if settings.episodes else TABLES)
        plan = make_plan(tasks, models, encoders, reference, run)
        drawn = (task for task in plan.tasks if task.task.split_seed is not None)
        manifests = {task.name: make_manifest(task, run) for task in drawn}
        if folder:
            check_replaceable(folder, [own.file for own in manifests.values() if own.file])
            run.cache.yield_room(folder, partial(prepare_folder, folder, "results"))

        trials = _extract_and_probe(plan, run)
        run.progress.start("resampling")
        comparison = compare(plan, trials, settings)
        diagnoses = diagnose(plan, trials, comparison.best, run)
        run.pixels.close()  # The results may need its room.
        details = describe(plan, trials, diagnoses, manifests, settings)
        tables = format_tables(comparison.scores, diagnoses, manifests)
        report = render_report(comparison, diagnoses, details, checksums(tables), run)

        fitted = {
            pair: {task: trial.fitted for task, trial in trials[pair].items()}
            for pair in ([] if settings.episodes else comparison.scores.index)
        }
        networks = {model.name: [part.source for part in model.parts] for model in plan.encoders}
        evaluation = make_evaluation(
            comparison, diagnoses, details, report, tables, fitted, networks
        )
        if folder:
            run.cache.yield_room(folder, partial(evaluation.save, folder))
    return evaluation


def _extract_and_probe(plan: Plan, run: Run) -> Trials:
    """One model and task at a time, so that only their features are in memory."""
    trials: Trials = defaultdict(dict)
    number, steps = 0, len(plan.encoders) * len(plan.tasks)
    cached = {
        (model, task.name): cached_trials(model, encoders, task, run)
        for model, encoders in plan.encoders.items()
        for task in plan.tasks
    }
    run.progress.expect(
        {
            (part, task.name): (len(task.digests), part.seconds_per_image or 0)
            for model, encoders in plan.encoders.items()
            for task in plan.tasks
            if len(cached[model, task.name]) < len(encoders)
            for part in model.parts
            if part.ready_features is None
        }
    )
    for model, encoders in plan.encoders.items():
        extractors = [Extractor(part, run) for part in model.parts]
        for task in plan.tasks:
            number, started = number + 1, time.perf_counter()
            step, images = f"[{number}/{steps}] {model.name} on {task.name}", len(task.digests)
            found = cached[model, task.name]
            if missing := [encoder for encoder in encoders if encoder not in found]:
                run.progress.start(f"{step}: features", images * len(extractors))
                features = model_features(extractors, task, missing)
                run.progress.start(f"{step}: probes", len(missing))
                found |= probe_features(model, missing, task, features, run)
                del features
            for encoder in encoders:
                trials[pair_name(model.name, encoder)][task.name] = found[encoder]
            took = f"in {time.perf_counter() - started:.1f} s" if missing else "from the cache"
            left = run.progress.time_left()
            run.progress.log(f"{step}: {images} images {took}{left and '; '}{left}")
    return trials
