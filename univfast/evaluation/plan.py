"""Check an evaluation's arguments, cheapest first, so that a mistake never costs a long run."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import nn

from univfast.data import Task, check_image, load_task
from univfast.evaluation.encoders import ENCODERS, missing_part
from univfast.evaluation.progress import Progress
from univfast.features import Backbone, check_model_name, load_backbone

TaskSource = str | os.PathLike[str] | Task
ModelSource = str | nn.Module | Backbone
Tasks = TaskSource | Iterable[TaskSource]
Models = ModelSource | Iterable[ModelSource] | Mapping[str, str | nn.Module]


@dataclass(frozen=True)
class Plan:
    """Readable tasks, and loaded backbones with the encoders that each can serve."""

    tasks: list[Task]
    encoders: dict[Backbone, list[str]]
    skipped: dict[str, str]  # The reason, by pair.


def pair_name(model: str, encoder: str) -> str:
    """What tables call a model under an encoder."""
    return f"{model}:{encoder}"


def make_plan(
    tasks: Tasks,
    models: Models,
    encoders: str | Iterable[str],
    reference: str | None,
    progress: Progress,
) -> Plan:
    """Resolve the arguments of `evaluate`, or raise at the first that is wrong."""
    loaded_tasks = _load_tasks(tasks)
    encoders = _encoder_names(encoders)
    sources = _name_models(models)
    pairs = [pair_name(model, encoder) for model in sources for encoder in encoders]
    if reference is not None and reference not in pairs:
        raise ValueError(f"the reference {reference!r} is not one of {', '.join(pairs)}")
    _check_images(loaded_tasks, progress)

    served: dict[Backbone, list[str]] = {}
    skipped = {}
    for name, source in sources.items():
        progress.start(f"loading {name}")
        backbone = _as_backbone(name, source)
        for encoder in encoders:
            if part := missing_part(backbone, encoder):
                skipped[pair_name(name, encoder)] = f"{name} has no {part}"
            else:
                served.setdefault(backbone, []).append(encoder)
    if not served:
        raise ValueError(
            f"no model suits any encoder: {'; '.join(dict.fromkeys(skipped.values()))}"
        )
    if reference in skipped:
        raise ValueError(f"the reference {reference!r} is impossible: {skipped[reference]}")
    for pair, reason in skipped.items():
        warnings.warn(f"skipping {pair}: {reason}", stacklevel=3)
    return Plan(loaded_tasks, served, skipped)


def choose_device(device: str | torch.device | None) -> torch.device:
    """Return the device asked for if it works; by default CUDA where available, else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # It varies with the backend.
        cause = str(error).partition("\n")[0]
        raise ValueError(f"cannot use the device {str(device)!r}: {cause}") from error
    return torch.device(device)


def _load_tasks(tasks: Tasks) -> list[Task]:
    sources = [tasks] if isinstance(tasks, str | os.PathLike | Task) else tasks
    loaded = [source if isinstance(source, Task) else load_task(source) for source in sources]
    _check_names("task", [task.name for task in loaded], "rename a folder, or link to it")
    return loaded


def _encoder_names(encoders: str | Iterable[str]) -> list[str]:
    names = [encoders] if isinstance(encoders, str) else list(encoders)
    for name in names:
        if name not in ENCODERS:
            raise ValueError(f"unknown encoder {name!r}: expected one of {', '.join(ENCODERS)}")
    _check_names("encoder", names, "give each once")
    return names


def _name_models(models: Models) -> dict[str, ModelSource]:
    if isinstance(models, Mapping):
        named = [(str(name), source) for name, source in models.items()]
    else:
        sources = [models] if isinstance(models, ModelSource) else models
        named = [(_default_name(source), source) for source in sources]
    for _, source in named:
        if isinstance(source, str):
            check_model_name(source)
        elif not isinstance(source, ModelSource):
            got = type(source).__name__
            raise TypeError(f"a model must be a name, an nn.Module or a Backbone, got {got}")
    remedy = "give each once, or in Python name them with a dict"
    _check_names("model", [name for name, _ in named], remedy)
    return dict(named)


def _default_name(source: ModelSource) -> str:
    if isinstance(source, str):
        return source
    return source.name if isinstance(source, Backbone) else type(source).__name__


def _as_backbone(name: str, source: ModelSource) -> Backbone:
    if isinstance(source, nn.Module):
        return Backbone(name, source)
    backbone = load_backbone(source) if isinstance(source, str) else source
    if backbone.name == name:
        return backbone
    return Backbone(name, backbone.network, backbone.preprocessing)


def _check_names(kind: str, names: list[str], remedy: str) -> None:
    if not names:
        raise ValueError(f"at least one {kind} is needed")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} {kind}s are named {name!r}: {remedy}")


def _check_images(tasks: list[Task], progress: Progress) -> None:
    images = [image for task in tasks for image in task.train.images + task.test.images]
    progress.start("checking images", len(images))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for _ in pool.map(check_image, images):
            progress.advance(1)
