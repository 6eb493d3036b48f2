"""Which models meet which encoders, where the user has left that open."""

from collections import Counter
from collections.abc import Iterable

from univfast.data import Task
from univfast.evaluation.encoders import ENCODERS, FUSED
from univfast.evaluation.plan.downloads import obtainable
from univfast.evaluation.plan.models import (
    READY_PREFIX,
    Model,
    Models,
    make_models,
    name_models,
)
from univfast.evaluation.plan.settings import Run
from univfast.features.backbones.names import SHORT_NAMES

Encoders = str | Iterable[str] | None
Candidates = dict[Model, list[str]]

_PLAIN = "avg"


def choose_candidates(
    models: Models | None, encoders: Encoders, first_task: Task, run: Run
) -> Candidates:
    """Check the names, and load nothing yet."""
    given = None if encoders is None else _encoder_names(encoders)
    if models is None and not first_task.train.features:
        return _short_list(given, run)
    if models is None:
        models = [READY_PREFIX + name for name in sorted(first_task.train.features)]
    named = name_models(models)
    remedy = "give each once, or in Python name them with a dict"
    check_names("model", [name for name, _ in named], remedy)
    made = make_models(named, run.cache, run.settings.size)
    return dict.fromkeys(made, given or [_PLAIN])


def check_names(kind: str, names: list[str], remedy: str) -> None:
    if not names:
        raise ValueError(f"at least one {kind} is needed")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} {kind}s are named {name!r}: {remedy}")


def _short_list(encoders: list[str] | None, run: Run) -> Candidates:
    """Each network alone, and then their fusion. An episode has too few images to fuse by."""
    if encoders is None:
        encoders = [_PLAIN] if run.settings.episodes else [_PLAIN, FUSED]
    alone = obtainable(
        make_models(name_models(SHORT_NAMES.keys()), run.cache, run.settings.size), run
    )
    candidates = dict.fromkeys(alone, encoders)
    if FUSED in encoders and len(alone) > 1:
        parts = tuple(part for model in alone for part in model.parts)
        candidates[Model("+".join(model.name for model in alone), parts)] = [FUSED]
    return candidates


def _encoder_names(encoders: str | Iterable[str]) -> list[str]:
    names = [encoders] if isinstance(encoders, str) else list(encoders)
    for name in names:
        if name not in ENCODERS:
            raise ValueError(f"unknown encoder {name!r}: expected one of {', '.join(ENCODERS)}")
    check_names("encoder", names, "give each once")
    return names
