"""Check an evaluation's arguments, cheapest first, so that a mistake never costs a long run."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module

import torch

from univfast.common.records import Record, digest
from univfast.data import Task, load_task
from univfast.evaluation.encoders import missing_part
from univfast.evaluation.plan.candidates import Candidates, Encoders, check_names, choose_candidates
from univfast.evaluation.plan.downloads import check_downloads
from univfast.evaluation.plan.models import (
    READY_PREFIX,
    Model,
    Models,
    Part,
)
from univfast.evaluation.plan.scan import Scanner
from univfast.evaluation.plan.settings import Run, Settings, default_batch_size
from univfast.evaluation.plan.tasks import PreparedTask, prepare_task, surely_read
from univfast.features.backbones.cost import time_per_image

TaskSource = str | os.PathLike[str] | Task
Tasks = TaskSource | Iterable[TaskSource]


@dataclass(frozen=True)
class Plan:
    """Readable tasks, and models with the encoders that each can serve."""

    tasks: list[PreparedTask]
    encoders: dict[Model, list[str]]
    skipped: dict[str, str]  # The reason, by pair.
    reference: str | None


def pair_name(model: str, encoder: str) -> str:
    """What tables call a model under an encoder."""
    return f"{model}:{encoder}"


def make_plan(
    tasks: Tasks,
    models: Models | None,
    encoders: Encoders,
    reference: str | None,
    run: Run,
) -> Plan:
    """Resolve the arguments of `evaluate`, or raise at the first that is wrong."""
    loaded = _load_tasks(tasks, run.settings)
    scanner = Scanner(run)
    images = (image for task in loaded for image in surely_read(task, run.settings))
    with scanner.head_start(images) as has_new_images:
        made = choose_candidates(models, encoders, loaded[0], run)
        pairs = [pair_name(model.name, encoder) for model in made for encoder in made[model]]
        if reference is not None and reference not in pairs:
            raise ValueError(f"the reference {reference!r} is not one of {', '.join(pairs)}")
        for model in made:
            for task in loaded:
                _check_inputs(model, task)
        if models is not None:  # The short list holds only what can be had.
            check_downloads(list(made), run)
        if has_new_images():
            _import_libraries(run.settings)

    settings = vars(run.settings) | {"device": run.settings.device.type, "images": None}
    names = [task.name for task in loaded]
    run.processes.check_agreement(
        arguments=digest(names, pairs, reference), settings=digest(settings)
    )
    prepared = [prepare_task(task, run, scanner) for task in loaded]
    parts = [part for model in made for part in model.parts]
    for part in parts:
        run.progress.start(f"loading {part.name}")
        part.complete_card()
    run.processes.check_agreement(
        tasks=digest([task.digest for task in prepared]),
        weights=digest([part.card.get("weights") for part in parts]),
    )
    served, skipped = _possible_pairs(made, reference)
    for part in dict.fromkeys(part for model in served for part in model.parts):
        if part.card.get("parameters"):
            part.card["precision"] = _precision(part, run)
        if part.ready_features is None:
            part.seconds_per_image = _seconds_per_image(part, run)
    return Plan(prepared, served, skipped, reference)


def _import_libraries(settings: Settings) -> None:
    """Those that new images will need. It takes seconds, and only one core."""
    import_module("timm")
    if not settings.episodes:
        import_module("univfast.estimators")


def _precision(part: Part, run: Run) -> str:
    """For "auto", bfloat16 only if that keeps this network's features."""
    if run.settings.precision != "auto":
        return run.settings.precision
    device = run.settings.device
    key = "precision", part.card, part.behaviour, device.type

    def verdict() -> Record:
        run.progress.start(f"trying {part.name} in bfloat16")
        return Record(notes={"kept": part.try_bfloat16(device)})

    return "bfloat16" if run.cached(key, verdict).notes["kept"] else "float32"


def _seconds_per_image(part: Part, run: Run) -> float:
    device = run.settings.device
    batch_size = min(run.settings.batch_size, default_batch_size(device))
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    key = "time", part.card, part.behaviour, hardware, torch.get_num_threads()

    def measure() -> Record:
        run.progress.start(f"timing {part.name}")
        return Record(notes={"seconds": time_per_image(part.tuned(), device, batch_size)})

    return run.cached(key, measure).notes["seconds"]


def _possible_pairs(wanted: Candidates, reference: str | None) -> tuple[Candidates, dict[str, str]]:
    served: Candidates = {}
    skipped: dict[str, str] = {}
    for model, encoders in wanted.items():
        for encoder in encoders:
            pair = pair_name(model.name, encoder)
            for part in model.parts:
                if missing := missing_part(part.card, encoder):
                    skipped[pair] = f"{part.name} has no {missing}"
            if pair not in skipped:
                served.setdefault(model, []).append(encoder)
    if not served:
        reasons = "; ".join(dict.fromkeys(skipped.values()))
        raise ValueError(f"no model suits any encoder: {reasons}")
    if reference in skipped:
        raise ValueError(f"the reference {reference!r} is impossible: {skipped[reference]}")
    for pair, reason in skipped.items():
        warnings.warn(f"skipping {pair}: {reason}", stacklevel=2)
    return served, skipped


def read_task(source: TaskSource, settings: Settings) -> Task:
    if isinstance(source, Task):
        return source
    return load_task(
        source, settings.seed, label=settings.label, group=settings.group, images=settings.images
    )


def _load_tasks(tasks: Tasks, settings: Settings) -> list[Task]:
    sources = [tasks] if isinstance(tasks, str | os.PathLike | Task) else tasks
    loaded = [read_task(source, settings) for source in sources]
    check_names("task", [task.name for task in loaded], "rename one, or link to it")
    return loaded


def _check_inputs(model: Model, task: Task) -> None:
    for part in model.parts:
        wanted = part.ready_features
        if not (task.train.images if wanted is None else wanted in task.train.features):
            held = ", ".join(READY_PREFIX + name for name in task.train.features) or "images"
            raise ValueError(f"{part.name} cannot run on {task.name}, which holds only {held}")
