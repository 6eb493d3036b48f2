"""A trial is one model, under one encoder, on one task: a probe, and how it did."""

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.typing import NDArray

from univfast.common.arrays import on_host
from univfast.common.records import Record, as_arrays
from univfast.evaluation.classifiers.few_shot import classify_episodes
from univfast.evaluation.classifiers.probes import fit_probe
from univfast.evaluation.encoders import concatenate
from univfast.evaluation.extract import Features, part_key
from univfast.evaluation.plan.models import Model
from univfast.evaluation.plan.settings import Run
from univfast.evaluation.plan.tasks import PreparedTask


@dataclass(frozen=True, eq=False)
class Trial:
    outcome: NDArray  # The decisions [test images, classes], or the queries that were right.
    fitted: Record  # The head and each part's vocabulary; the probe's setting and dimension.
    # As in `FittedProbe`: decisions about training images by probes that saw neither them nor their
    # groups, NaN for those that could not be held out. None for episodes.
    held_out: NDArray | None = None  # [len(held_out_rows), classes]
    held_out_rows: NDArray | None = None  # All the training rows, or in a huge task a sample.


Trials = dict[str, dict[str, Trial]]  # By pair, then by task.


def cached_trials(
    model: Model, encoders: Sequence[str], task: PreparedTask, run: Run
) -> dict[str, Trial]:
    """By encoder, those that the main process has: all must agree on what is left to do."""

    def cached(encoder: str) -> Record:
        key = _key(model, encoder, task, run)
        return run.processes.broadcast(lambda: run.cache.get(key) or Record())

    return {e: _as_trial(record) for e in encoders if (record := cached(e)).arrays}


def probe_features(
    model: Model,
    encoders: Sequence[str],
    task: PreparedTask,
    by_part: Sequence[dict[str, Features]],
    run: Run,
) -> dict[str, Trial]:
    """Fit a probe to each encoder's training rows, and apply it to the test rows."""
    train, episodes, settings = task.task.train, task.episodes, run.settings

    def fit(encoder: str) -> Record:
        parts = [features[encoder] for features in by_part]
        rows = concatenate([part.rows for part in parts])
        if episodes:
            predictions = on_host(classify_episodes(rows, episodes, settings.probe))
            right = predictions == episodes.query_labels
            return Record({"outcome": right}, {"dimension": rows.shape[1]})
        trained_on, tested_on = rows.to(settings.device).tensor_split([len(train)])
        probe = fit_probe(
            settings.probe, trained_on, train.labels, settings.seed, train.groups, settings.balanced
        )
        arrays = {
            "outcome": probe.head(tested_on).numpy(force=True),
            "held_out": probe.held_out,
            "held_out_rows": probe.held_out_rows,
            **as_arrays("head", probe.head),
        }
        for index, part in enumerate(parts):
            if part.vocabulary is not None:
                arrays |= as_arrays(f"vocabulary{index}", part.vocabulary)
        return Record(arrays, {**probe.setting, "dimension": rows.shape[1]})

    trials = {}
    for encoder, record in zip(encoders, run.processes.map(fit, encoders), strict=True):
        if run.processes.is_main:
            run.cache.put(_key(model, encoder, task, run), record)
        trials[encoder] = _as_trial(record)
        run.progress.advance(1)
    return trials


def _key(model: Model, encoder: str, task: PreparedTask, run: Run) -> object:
    settings, episodes = run.settings, task.episodes
    parts = [part_key(part, settings) for part in model.parts]
    drawn = episodes and (episodes.ways, episodes.support, episodes.queries)
    probe = settings.probe, settings.metric, settings.seed
    return "trial", parts, encoder, task.digest, drawn, probe


def _as_trial(record: Record) -> Trial:
    held_out = [record.arrays.pop(name, None) for name in ("held_out", "held_out_rows")]
    return Trial(record.arrays.pop("outcome"), record, *held_out)
