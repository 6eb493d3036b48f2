"""What an evaluation found, and the way from it, saved or not, to a classifier."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from univfast.common.devices import PRECISIONS
from univfast.common.records import Record
from univfast.data.images import GreyRange
from univfast.evaluation.compare import Comparison
from univfast.evaluation.compare.costs import fastest_within_noise, pair_costs
from univfast.evaluation.diagnose import Diagnosis
from univfast.evaluation.diagnose.classes import Confusion
from univfast.evaluation.plan import TaskSource
from univfast.evaluation.plan.models import READY_PREFIX, PartSource
from univfast.evaluation.predictor import Predictor
from univfast.evaluation.predictor.refit import refit_pair
from univfast.evaluation.predictor.restore import restore_backbone
from univfast.evaluation.results import folder as files
from univfast.evaluation.results.tables import parse_table
from univfast.metrics import Interval, Intervals
from univfast.metrics.aggregates import gain_metric, metrics_as_json
from univfast.metrics.tables import format_scores

Networks = PartSource | Sequence[PartSource]

_DETAILS = ("tasks", "diagnoses", "models", "probes", "skipped", "settings", "versions")


@dataclass(frozen=True, eq=False)
class Evaluation(Comparison):
    """The outcome of `evaluate`. Rows are named `model:encoder` and ranked, best first.

    Attributes:
        scores: Balanced accuracy, accuracy or mAP in percent, with one column per task.
        metrics: The columns `Avg RG VDC BC aNRG mNRG`.
        reference: The row that gains are measured from.
        ranked_by: Avg; with a named reference mNRG, or RG if that is perfect on every task.
        intervals: 95% confidence intervals for both tables, and for differences within them.
        details: The tasks, diagnoses, models, probes, skipped pairs, settings and versions.
        report: The page that `save` writes.
        confusions: The best row's commonest mistakes, by task; none for episodes.
        episodes: By task, the accuracy in each episode, with a column for each row of `scores`.
    """

    details: dict[str, Any] = field(repr=False)
    report: str = field(repr=False)
    confusions: dict[str, list[Confusion]] = field(repr=False)
    _read_tables: Callable[[], Mapping[str, bytes]] = field(repr=False)  # By file name.
    _fitted_files: dict[str, dict[str, str]] = field(repr=False)  # By pair, then by task.
    _read_fitted: Callable[[str], Record] = field(repr=False)
    _networks: Mapping[str, Sequence[PartSource]] = field(repr=False)  # By model, if at hand.
    _format_version: int = field(default=files.FORMAT_VERSION, repr=False)

    @property
    def seconds_per_image(self) -> pd.Series:
        """The measured time of each row's networks; NaN for ready features."""
        return pair_costs(self, self.details, "seconds_per_image")

    @property
    def fastest_within_noise(self) -> str | None:
        """The fastest of the first row and those tied with it; None if none was timed."""
        return fastest_within_noise(self, self.seconds_per_image)

    @property
    def predictions(self) -> pd.DataFrame:
        """The first row's answer for every test image, as in `predictions.csv`."""
        return self._table(files.PREDICTIONS)

    @property
    def doubtful_labels(self) -> pd.DataFrame:
        """The training labels that may be wrong, as in `doubtful_labels.csv`."""
        return self._table(files.DOUBTS)

    def predictor(
        self,
        task: str,
        model: str | None = None,
        *,
        network: Networks | None = None,
        refit: bool | TaskSource = False,
        cache: str | os.PathLike[str] | None = None,
    ) -> Predictor:
        """Return the module that a row fitted to a task.

        Args:
            task: The name of the task whose classes are wanted.
            model: A row, `model:encoder`; by default the best.
            network: The module or name of each part, if it cannot be loaded by its recorded name.
                Its weights must be the ones that were evaluated.
            refit: Whether to fit the probe again, to all of the task's labelled images. The task is
                read from where it was, unless this is the task or its new place. It must not have
                changed. The results stay as they are.
            cache: The evaluation's, whose features spare a refit most of its work.
        """
        task = task if task in self.scores else task.rstrip("/")  # As a shell completes a folder.
        pair = self._choose_pair(task, model)
        if refit and self._format_version == 1:
            raise ValueError(
                "cannot refit results of the first release, which do not record enough to tell "
                "whether the task has changed: evaluate it again"
            )
        name, _, encoder = pair.rpartition(":")
        fitted = self._read_fitted(self._fitted_files[pair][task])
        cards, facts = self.details["models"][name], self.details["tasks"][task]
        sources: Sequence[PartSource | None]
        if network is None:
            sources = self._networks.get(name) or [card.get("source") for card in cards]
        else:
            sources = [network] if isinstance(network, PartSource) else list(network)
        if len(sources) != len(cards):
            raise ValueError(f"{pair} has {len(cards)} part(s), and network has {len(sources)}")

        def restore(card: dict[str, Any], source: PartSource | None) -> Any:
            if "ready_features" in card:
                return READY_PREFIX + card["ready_features"]
            return restore_backbone(
                name,
                card,
                source,
                encoder=encoder,
                dimension=fitted.notes["dimension"] if len(cards) == 1 else None,
                format_version=self._format_version,
            )

        def tune(card: dict[str, Any], backbone: Any) -> Any:
            if isinstance(backbone, str):
                return backbone
            precision = card.get("precision", self.details["settings"]["precision"])
            return backbone.for_inference(PRECISIONS[precision])

        backbones = list(map(restore, cards, sources))
        # Version 1 decoded every image in full, and scaled a deep one by its type's whole range.
        sides = [card.get("preprocessing", {}).get("least_side") for card in cards]
        grey_range = None
        if "grey_range" in facts:
            strict = facts.get("strict_grey_range", False)
            grey_range = GreyRange(GreyRange.from_json(facts["grey_range"]).spans, strict)
        if refit:
            named = [isinstance(source, str) for source in sources]
            moved = None if refit is True else refit
            fitted, grey_range = refit_pair(
                self.details, task, pair, backbones, named, moved, cache
            )
        backbones, multilabel = list(map(tune, cards, backbones)), facts["metric"] == "mAP"
        return Predictor(
            backbones, sides, encoder, fitted, facts["classes"], multilabel, grey_range
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the report, the tables, `results.json` and `fitted/`, or change nothing."""
        names = (name for by_task in self._fitted_files.values() for name in by_task.values())
        fitted = {name: self._read_fitted(name) for name in names}
        tables = {files.SCORES: files.encode(format_scores(self.scores)), **self._read_tables()}
        files.write_folder(Path(folder), self._summary(), self.report, tables, fitted)

    def _table(self, name: str) -> pd.DataFrame:
        if (content := self._read_tables().get(name)) is None:
            raise ValueError(
                f"the results have no {name}: episodes and the first release write none, and one "
                "that was changed since is not read"
            )
        return parse_table(content)

    def _summary(self) -> dict[str, Any]:
        return {
            "format_version": self._format_version,
            "reference": self.reference,
            "ranked_by": self.ranked_by,
            "ranking": list(self.metrics.index),
            "tied_with_best": self.tied_with_best,
            "metrics": metrics_as_json(self.metrics),
            "scores": self.scores.to_dict(orient="index"),
            "intervals": {name: _as_json(table) for name, table in vars(self.intervals).items()},
            **self.details,
            "fitted": self._fitted_files,
        }

    def _choose_pair(self, task: str, pair: str | None) -> str:
        if not self._fitted_files:
            raise ValueError(
                "the results are of episodes, which keep no classifier to predict with: "
                "evaluate again without episodes, and with the same cache to reuse the features"
            )
        pair = self.best if pair is None else pair
        for kind, name, known in ("task", task, self.scores), ("model", pair, self.scores.index):
            if name not in known:
                raise ValueError(f"the results have no {kind} {name!r}, only {', '.join(known)}")
        return pair


def make_evaluation(
    comparison: Comparison,
    diagnoses: Mapping[str, Diagnosis],
    details: dict[str, Any],
    report: str,
    tables: dict[str, bytes],
    fitted: Mapping[str, Mapping[str, Record]],
    networks: Mapping[str, Sequence[PartSource]],
) -> Evaluation:
    """`fitted` is by pair and then by task, and `networks` by model."""
    names = {
        pair: {task: f"{record.checksum()}.safetensors" for task, record in by_task.items()}
        for pair, by_task in fitted.items()
    }
    records = {names[pair][task]: fitted[pair][task] for pair in names for task in names[pair]}
    return Evaluation(
        **vars(comparison),
        details=details,
        report=report,
        confusions={task: own.confusions for task, own in diagnoses.items() if own.predictions},
        _read_tables=tables.copy,
        _fitted_files=names,
        _read_fitted=records.__getitem__,
        _networks=networks,
    )


def load_results(results: str | os.PathLike[str]) -> Evaluation:
    """Open what `evaluate` saved. Nothing in it is run as code.

    Its `confusions` and `episodes` are empty, and each probe is read when it is asked for.

    Args:
        results: The folder, or its `results.json`.
    """
    path = Path(results, files.SUMMARY) if Path(results).is_dir() else Path(results)
    summary, folder = files.read_summary(path), path.absolute().parent
    report = folder / files.REPORT
    try:
        metrics = _as_table(summary["metrics"])
        return Evaluation(
            scores=_as_table(summary["scores"]),
            metrics=metrics,
            reference=summary["reference"],
            ranked_by=summary.get("ranked_by", gain_metric(metrics)),  # Version 1 had no choice.
            intervals=Intervals(**{k: _as_interval(v) for k, v in summary["intervals"].items()}),
            confusions={},
            episodes={},
            details={key: summary[key] for key in _DETAILS if key in summary or key != "diagnoses"},
            report=report.read_text("utf-8", "replace") if report.is_file() else "",
            _read_tables=partial(files.read_tables, folder, [*summary.get("files", {}).values()]),
            _fitted_files=summary["fitted"],
            _read_fitted=partial(files.read_fitted, folder),
            _networks={},
            _format_version=summary["format_version"],
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not the results of an evaluation: {error!r}") from error


def load_predictor(
    results: str | os.PathLike[str],
    task: str,
    model: str | None = None,
    *,
    network: Networks | None = None,
    refit: bool | TaskSource = False,
    cache: str | os.PathLike[str] | None = None,
) -> Predictor:
    """Rebuild a fitted pair from saved results: short for `load_results(...).predictor(...)`."""
    return load_results(results).predictor(task, model, network=network, refit=refit, cache=cache)


def _as_json(interval: Interval) -> dict[str, dict[str, list[float | None]]]:
    lows, highs = metrics_as_json(interval.low), metrics_as_json(interval.high)
    return {row: {name: [lows[row][name], highs[row][name]] for name in lows[row]} for row in lows}


def _as_interval(rows: dict[str, dict[str, list[float | None]]]) -> Interval:
    ends = (
        {row: {k: v[end] for k, v in own.items()} for row, own in rows.items()} for end in (0, 1)
    )
    return Interval(*map(_as_table, ends))


def _as_table(rows: dict[str, dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="model"), dtype=float)
