"""What was run on what: the part of the results that lets someone repeat them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from univfast.evaluation import encoders
from univfast.evaluation.cache import versions
from univfast.evaluation.classifiers.probes import PROBES
from univfast.evaluation.compare import VDC_FACTOR
from univfast.evaluation.diagnose import Diagnosis
from univfast.evaluation.plan import Plan
from univfast.evaluation.plan.models import Part
from univfast.evaluation.plan.settings import Settings
from univfast.evaluation.plan.tasks import PreparedTask
from univfast.evaluation.probe import Trials
from univfast.evaluation.results.manifests import Manifest
from univfast.features.encodings import vocabulary
from univfast.metrics.bootstrap import RESAMPLES
from univfast.metrics.confidence import CONFIDENCE


def describe(
    plan: Plan,
    trials: Trials,
    diagnoses: Mapping[str, Diagnosis],
    manifests: Mapping[str, Manifest],
    settings: Settings,
) -> dict[str, Any]:
    """`Evaluation.details`, ready for JSON."""
    cards = {model.name: list(map(_describe_part, model.parts)) for model in plan.encoders}
    precisions = {
        card["precision"] for own in cards.values() for card in own if "precision" in card
    }
    probes = {settings.probe_for(encoder) for own in plan.encoders.values() for encoder in own}
    validation: dict[str, Any] = {"probe": settings.probe if len(probes) > 1 else min(probes)}
    if not settings.episodes:
        validation["probe_grid"] = {PROBES[p].setting: PROBES[p].values for p in sorted(probes)}
        validation["probe_folds"] = PROBES[validation["probe"]].folds
    return {
        "tasks": {
            task.name: _describe_task(task, manifests.get(task.name, Manifest()), settings)
            for task in plan.tasks
        },
        "diagnoses": {task: diagnosis.to_json() for task, diagnosis in diagnoses.items()},
        "models": cards,
        "probes": {
            pair: {task: trial.fitted.notes for task, trial in by_task.items()}
            for pair, by_task in trials.items()
        },
        "skipped": plan.skipped,
        "settings": {
            **vars(settings),
            "device": str(settings.device),
            "precision": "auto" if len(precisions) > 1 else next(iter(precisions), "float32"),
            **validation,
            "vdc_factor": VDC_FACTOR,
            "confidence": CONFIDENCE,
            "resamples": RESAMPLES,
            "pyramid_levels": encoders.PYRAMID_LEVELS,
            "concept_temperature": encoders.CONCEPT_TEMPERATURE,
            "pca_dimension": vocabulary.PCA_DIMENSION,
            "max_mixture_components": vocabulary.MIXTURE_COMPONENTS,
            "max_descriptors": vocabulary.MAX_DESCRIPTORS,
        },
        "versions": dict(versions()),
    }


def _describe_part(part: Part) -> dict[str, Any]:
    seconds = part.seconds_per_image
    return part.card if seconds is None else part.card | {"seconds_per_image": seconds}


def _describe_task(
    prepared: PreparedTask, manifest: Manifest, settings: Settings
) -> dict[str, Any]:
    task, episodes = prepared.task, prepared.episodes
    accuracy = "balanced accuracy" if settings.balanced and not episodes else "accuracy"
    train_groups, test_groups = (
        len(split if split.groups is None else np.unique(split.groups))
        for split in (task.train, task.test)
    )
    return {
        "source": task.source,
        "metric": "mAP" if task.multilabel else accuracy,
        "classes": list(task.classes),
        "train_images": len(task.train),
        "test_images": len(task.test),
        "group_column": task.group_column and task.group_column.name,
        "train_groups": train_groups,
        "test_groups": test_groups,
        "tested_on": task.tested_on,
        "manifest": manifest.file,
        **({"no_manifest": manifest.obstacle} if manifest.obstacle else {}),
        "left_out": dict(task.left_out),
        "notes": list(task.notes),
        "grey_range": prepared.grey_range.to_json(),
        "strict_grey_range": prepared.grey_range.strict,
        "digest": prepared.digest,
        **({"episodes": episodes.sizes} if episodes else {}),
    }
