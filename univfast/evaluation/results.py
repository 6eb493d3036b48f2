"""What an evaluation found, the files that record it, and the way back from them to a model."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from univfast.common.devices import PRECISIONS
from univfast.common.files import prepare_folder, write_atomically
from univfast.common.records import Record
from univfast.evaluation.confusions import Confusion
from univfast.evaluation.models import PartSource, as_backbone, weights_digest
from univfast.evaluation.predictor import Predictor
from univfast.evaluation.report import render_report
from univfast.features import Backbone, Preprocessing
from univfast.metrics import Interval, Intervals, format_scores, metrics_as_json

# Raised whenever a key of results.json is removed or changes its meaning.
FORMAT_VERSION = 1

_FITTED_FILE = re.compile(r"[0-9a-f]{32}\.safetensors")


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The outcome of `evaluate`. Rows are named `model:encoder` and ranked, best first.

    Attributes:
        scores: Test accuracy or mAP in percent, with one column per task.
        metrics: The columns `Avg RG VDC BC aNRG mNRG`.
        reference: The row that gains are measured from.
        intervals: 95% confidence intervals for both tables, and for differences within them.
        details: The tasks, models, probes, skipped pairs, settings and library versions.
        confusions: The best row's commonest mistakes, by task; none for episodes.
        episodes: By task, the accuracy in each episode, with a column for each row of `scores`.
    """

    scores: pd.DataFrame
    metrics: pd.DataFrame
    reference: str
    intervals: Intervals = field(repr=False)
    details: dict[str, Any] = field(repr=False)
    confusions: dict[str, list[Confusion]] = field(repr=False)
    episodes: dict[str, pd.DataFrame] = field(repr=False)
    _fitted: dict[str, dict[str, Record]] = field(repr=False)  # By pair, then by task.
    _sources: dict[str, list[PartSource]] = field(repr=False)  # By model.

    @property
    def ranked_by(self) -> str:
        """mNRG, or RG if the reference is perfect on every task."""
        return "RG" if self.metrics["mNRG"].isna().all() else "mNRG"

    @property
    def tied_with_best(self) -> list[str]:
        """The other rows whose gap to the first, in `ranked_by`, may be noise."""
        clear = self.intervals.gaps.excludes_zero[self.ranked_by]
        return [pair for pair in self.metrics.index[1:] if not clear[pair]]

    def predictor(self, task: str, model: str | None = None) -> Predictor:
        """Return the module that a row, by default the best, fitted to the task."""
        summary = self._summary()
        pair = _choose_pair(summary, task, model)
        sources = self._sources[pair.rpartition(":")[0]]
        return _assemble(summary, task, pair, self._fitted[pair][task], sources)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `report.html`, `scores.csv`, `results.json` and `fitted/`, or change nothing."""
        folder = prepare_folder(folder, "results")
        fitted_folder = prepare_folder(folder / "fitted", "results")
        summary = self._summary()
        fitted = {
            fitted_folder / summary["fitted"][pair][task]: record.to_bytes()
            for pair, by_task in self._fitted.items()
            for task, record in by_task.items()
        }
        texts = {
            "report.html": render_report(self),
            "scores.csv": format_scores(self.scores),
            "results.json": json.dumps(summary, indent=2, ensure_ascii=False, allow_nan=False),
        }
        # Paths need not be valid Unicode.
        files = {folder / name: t.encode(errors="backslashreplace") for name, t in texts.items()}
        write_atomically(fitted | files)
        for path in fitted_folder.iterdir():
            if _FITTED_FILE.fullmatch(path.name) and path not in fitted:
                path.unlink(missing_ok=True)

    def _summary(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "reference": self.reference,
            "ranking": list(self.metrics.index),
            "tied_with_best": self.tied_with_best,
            "metrics": metrics_as_json(self.metrics),
            "scores": self.scores.to_dict(orient="index"),
            "intervals": {name: _as_json(table) for name, table in vars(self.intervals).items()},
            **self.details,
            "fitted": {
                pair: {task: f"{record.checksum()}.safetensors" for task, record in by_task.items()}
                for pair, by_task in self._fitted.items()
            },
        }


def load_predictor(
    results: str | os.PathLike[str],
    task: str,
    model: str | None = None,
    *,
    network: PartSource | Sequence[PartSource] | None = None,
) -> Predictor:
    """Rebuild a fitted pair from saved results. Nothing in them is run as code.

    Args:
        results: The folder that `evaluate` saved, or its `results.json`.
        task: The name of the task whose classes are wanted.
        model: A row, `model:encoder`; by default the best.
        network: The module or name of each part, if it cannot be loaded by its recorded name.
            Its weights must be the ones that were evaluated.
    """
    path = Path(results, "results.json") if Path(results).is_dir() else Path(results)
    try:
        summary = json.loads(path.read_bytes())
        if (version := summary["format_version"]) != FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}, and not {FORMAT_VERSION}")
        pair = _choose_pair(summary, task, model)
        file = path.parent / "fitted" / Path(summary["fitted"][pair][task]).name
        cards = summary["models"][pair.rpartition(":")[0]]
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not the results of an evaluation: {error!r}") from error
    try:
        fitted = Record.from_bytes(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"cannot load {file}: {error}") from error

    if network is None:
        sources = [card.get("source") for card in cards]
    else:
        sources = [network] if isinstance(network, PartSource) else list(network)
    if len(sources) != len(cards):
        raise ValueError(f"{pair} has {len(cards)} part(s), and network has {len(sources)}")
    return _assemble(summary, task, pair, fitted, sources)


def _choose_pair(summary: Mapping[str, Any], task: str, pair: str | None) -> str:
    if not summary["fitted"]:
        raise ValueError(
            "the results are of episodes, which keep no classifier to predict with: "
            "evaluate again without episodes, and with the same cache to reuse the features"
        )
    pair = summary["ranking"][0] if pair is None else pair
    for kind, name, known in (
        ("task", task, summary["tasks"]),
        ("model", pair, summary["ranking"]),
    ):
        if name not in known:
            raise ValueError(f"the results have no {kind} {name!r}, only {', '.join(known)}")
    return pair


def _assemble(
    summary: Mapping[str, Any],
    task: str,
    pair: str,
    fitted: Record,
    sources: Sequence[PartSource | None],
) -> Predictor:
    model, _, encoder = pair.rpartition(":")
    precision = PRECISIONS[summary["settings"]["precision"]]
    backbones = [
        None if "ready_features" in card else _rebuild(model, card, source).for_inference(precision)
        for card, source in zip(summary["models"][model], sources, strict=True)
    ]
    facts = summary["tasks"][task]
    return Predictor(backbones, encoder, fitted, facts["classes"], facts["metric"] == "mAP")


def _rebuild(model: str, card: Mapping[str, Any], source: PartSource | None) -> Backbone:
    if source is None:
        raise ValueError(
            f"{model} was a Python module, which results do not hold: "
            "pass it to univfast.evaluation.load_predictor as network"
        )
    if isinstance(source, str | Backbone):
        backbone = as_backbone(model, source)
    else:
        backbone = Backbone(model, source, Preprocessing(**card["preprocessing"]), card["layer"])
    if weights_digest(backbone) != card["weights"]:
        raise ValueError(f"the weights of {backbone.name} are not the ones that were evaluated")
    return backbone


def _as_json(interval: Interval) -> dict[str, dict[str, list[float | None]]]:
    lows, highs = metrics_as_json(interval.low), metrics_as_json(interval.high)
    return {row: {name: [lows[row][name], highs[row][name]] for name in lows[row]} for row in lows}
