"""The frozen-feature protocol: encode, fit a linear probe, score it, aggregate over the tasks."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from itertools import product
from typing import Any

import pandas as pd
import torch

import univfast
from univfast.data import Task
from univfast.evaluation import encoders as encoding
from univfast.evaluation import probe, vocabulary
from univfast.evaluation.extraction import Features, extract_features
from univfast.evaluation.plan import Models, Plan, Tasks, choose_device, make_plan, pair_name
from univfast.evaluation.progress import Progress, show_progress
from univfast.evaluation.results import Evaluation, prepare_folder
from univfast.metrics import rank, universality

_VDC_FACTOR = 2
_LIBRARIES = ("torch", "torchvision", "timm", "scikit-learn", "numpy", "pillow")


@dataclass(frozen=True)
class _Trial:
    """One model and encoder on one task."""

    accuracy: float
    C: float
    dimension: int


_Trials = dict[str, dict[str, _Trial]]  # By pair, then by task.


def evaluate(
    tasks: Tasks,
    models: Models,
    encoders: str | Iterable[str] = "avg",
    *,
    reference: str | None = None,
    out: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Evaluation:
    """Rank every model and encoder by how well a linear probe on it does across the tasks.

    Encoders and probes are fitted to training images only. All arguments and image files are
    checked before any image goes through a model.

    Args:
        tasks: Folders with `train/<class>/` and `test/<class>/`.
        models: Names such as `"timm/resnet18.a1_in1k"` or `"torchvision/resnet50"`, modules, or
            `Backbone`s (modules with their own preprocessing). A dict gives them names.
        encoders: Any of `avg`, `spm`, `fisher`, `super` and `cbs`. A pair that is impossible, such
            as `cbs` on a model with no classifier, is skipped with a warning.
        reference: The `model:encoder` that gains are measured from; by default the one with the
            lowest mean accuracy.
        out: A folder to save the results in.
        device: Where models and encoders run; by default CUDA if it is available.
        batch_size: Images per forward pass; by default 8 on the CPU and 64 elsewhere.
        seed: Decides the cross-validation folds and the encoders' samples.
        progress: Whether to report progress on standard error.
    """
    device = choose_device(device)
    if batch_size is None:  # A CPU is fastest while the activations stay small.
        batch_size = 8 if device.type == "cpu" else 64
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed must be between 0 and 2**32 - 1, got {seed}")
    with show_progress(progress) as display:
        plan = make_plan(tasks, models, encoders, reference, display)
        if out is not None:
            prepare_folder(out)
        trials = _run_trials(plan, device, batch_size, seed, display)

    scores = pd.DataFrame(
        [[trial.accuracy for trial in by_task.values()] for by_task in trials.values()],
        index=pd.Index(list(trials), name="model"),
        columns=[task.name for task in plan.tasks],
    )
    if reference is None:  # Rounded and sorted, so that ties ignore the order of the arguments.
        reference = str(scores.mean(axis=1).round(9).sort_index().idxmin())
    metrics = rank(universality(scores, reference, vdc_factor=_VDC_FACTOR))
    details = _describe(plan, trials, device=str(device), batch_size=batch_size, seed=seed)
    evaluation = Evaluation(scores.loc[metrics.index], metrics, reference, details)
    if out is not None:
        evaluation.save(out)
    return evaluation


def _run_trials(
    plan: Plan, device: torch.device, batch_size: int, seed: int, progress: Progress
) -> _Trials:
    trials: _Trials = defaultdict(dict)
    steps = list(product(plan.encoders, plan.tasks))
    for number, (backbone, task) in enumerate(steps, start=1):
        started = time.perf_counter()
        step = f"[{number}/{len(steps)}] {backbone.name} on {task.name}"
        n_images = len(task.train) + len(task.test)
        progress.start(f"{step}: features", n_images)
        by_encoder = extract_features(
            task,
            backbone,
            encoding.Encoders(plan.encoders[backbone]),
            device=device,
            batch_size=batch_size,
            seed=seed,
            advance=progress.advance,
        )
        progress.start(f"{step}: probes", len(by_encoder))
        for encoder, features in by_encoder.items():
            trials[pair_name(backbone.name, encoder)][task.name] = _score(task, features, seed)
            progress.advance(1)
        progress.log(f"{step}: {n_images} images in {time.perf_counter() - started:.1f} s")
    return trials


def _score(task: Task, features: Features, seed: int) -> _Trial:
    fitted = probe.fit_probe(features.train, task.train.labels, seed)
    correct = int((fitted.predict(features.test) == task.test.labels).sum())
    return _Trial(100 * correct / len(task.test), fitted.C_, features.train.shape[1])


def _describe(plan: Plan, trials: _Trials, **settings: object) -> dict[str, Any]:
    return {
        "tasks": {
            task.name: {
                "source": str(task.source),
                "classes": list(task.classes),
                "train_images": len(task.train),
                "test_images": len(task.test),
            }
            for task in plan.tasks
        },
        "models": {backbone.name: backbone.describe() for backbone in plan.encoders},
        "probes": {
            pair: {task: {"C": t.C, "dimension": t.dimension} for task, t in by_task.items()}
            for pair, by_task in trials.items()
        },
        "skipped": plan.skipped,
        "settings": {
            **settings,
            "vdc_factor": _VDC_FACTOR,
            "probe_Cs": probe.CS,
            "probe_folds": probe.FOLDS,
            "pyramid_levels": encoding.PYRAMID_LEVELS,
            "concept_temperature": encoding.CONCEPT_TEMPERATURE,
            "pca_dimension": vocabulary.PCA_DIMENSION,
            "mixture_components": vocabulary.MIXTURE_COMPONENTS,
            "max_descriptors": vocabulary.MAX_DESCRIPTORS,
        },
        "versions": {"univfast": univfast.__version__} | {n: version(n) for n in _LIBRARIES},
    }
