"""What to type next, and what to type to get the same results again."""

import shlex
from collections.abc import Mapping
from typing import Any

from univfast.evaluation.compare import Comparison
from univfast.evaluation.plan.models import NAME_START
from univfast.features.backbones.descriptor_grids import LOCAL_DESCRIPTORS

_READING = "size", "label", "group", "images"
_OPTIONS = *_READING, "metric", "probe", "episodes", "ways", "shots", "queries"
_NUMERICS = "precision", "batch_size", "seed"


def next_commands(pair: str, details: Mapping[str, Any], folder: str) -> list[str]:
    """For the first task, with the results in `folder`. Python, where no command will do."""
    (model, _, encoder), settings = pair.rpartition(":"), details["settings"]
    cards, (task, facts) = details["models"][model], next(iter(details["tasks"].items()))
    if settings["episodes"]:  # They keep no classifier.
        if not _has_name(model, cards):
            return []
        words = [facts["source"], "--model", model, "--encoder", encoder]
        return [shlex.join(["univfast", "evaluate", *words, *_given(settings, _READING)])]
    if not all("source" in card for card in cards):
        network = "" if all("ready_features" in card for card in cards) else ", network=..."
        return [f"predictor = univfast.load({folder!r}).predictor({task!r}{network})"]

    operands = ["--"] * any(name.startswith("-") for name in (folder, task)) + [folder, task]
    commands = [shlex.join(["univfast", "predict", *operands, "IMAGE..."])]
    if not any(card["source"].partition("@")[0] in LOCAL_DESCRIPTORS for card in cards):
        out = [f"--out={task}.onnx"]
        words = out + operands if "--" in operands else [*operands, "--out", f"{task}.onnx"]
        commands.append(shlex.join(["univfast", "export", *words]))
    return commands


def repeat_command(comparison: Comparison, details: Mapping[str, Any]) -> str | None:
    """None if some model exists only in Python."""
    settings = details["settings"]
    if not all(_has_name(model, cards) for model, cards in details["models"].items()):
        return None
    if settings["probe"] != settings["fused_probe"]:  # Each encoder had its default.
        settings = {**settings, "probe": None}
    pairs = details["probes"] | details["skipped"]
    encoders = dict.fromkeys(pair.rpartition(":")[2] for pair in pairs)
    # Only the default models differ in their encoders.
    named = len(pairs) == len(details["models"]) * len(encoders)
    lines = [
        ["univfast", "evaluate"],
        *([task["source"]] for task in details["tasks"].values()),
        *(["--model", model] for model in details["models"] if named),
        [word for encoder in encoders for word in ("--encoder", encoder)],
        *([] if comparison.ranked_by == "Avg" else [["--reference", comparison.reference]]),
        _given(settings, _OPTIONS + _NUMERICS),
        [f"--device={settings['device'].partition(':')[0]}", "--out", "results"],
    ]
    return " \\\n    ".join(map(shlex.join, lines))


def _has_name(model: str, cards: list[dict[str, Any]]) -> bool:
    named = all("source" in card or "ready_features" in card for card in cards)
    return named and bool(NAME_START.match(model))


def _given(settings: Mapping[str, Any], options: tuple[str, ...]) -> list[str]:
    return [f"--{o.replace('_', '-')}={settings[o]}" for o in options if settings[o] is not None]
