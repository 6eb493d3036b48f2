"""A trial is one model, under one encoder, on one task: a probe, and how it did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from numpy.typing import NDArray

from univfast.common.arrays import on_host
from univfast.common.records import Record
from univfast.common.sampling import Rows
from univfast.evaluation.classifiers.few_shot import classify_episodes
from univfast.evaluation.classifiers.probes import fit_probe
from univfast.evaluation.encoders import FUSED, REGION_ENCODER
from univfast.evaluation.extract import Extractor, part_key
from univfast.evaluation.join import Features, model_features
from univfast.evaluation.plan.models import Model
from univfast.evaluation.plan.settings import Run, Settings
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
        return run.processes.broadcast(partial(_cached, _key(model, encoder, task, run), run))

    return {e: _as_trial(record) for e in encoders if (record := cached(e)).arrays}


def probe_features(
    model: Model,
    encoders: Sequence[str],
    task: PreparedTask,
    features: Mapping[str, Features],
    run: Run,
) -> dict[str, Trial]:
    """Fit a probe to each encoder's training rows, and apply it to the test rows."""
    records = run.processes.map(lambda e: _fit(features[e], e, task, run.settings), encoders)
    trials = {}
    for encoder, record in zip(encoders, records, strict=True):
        if run.processes.is_main:
            run.cache.put(_key(model, encoder, task, run), record)
        trials[encoder] = _as_trial(record)
        run.progress.advance(1)
    return trials


def learning_curve(
    model: Model, encoder: str, task: PreparedTask, run: Run, subsets: Sequence[Rows]
) -> list[NDArray]:
    """The test decisions after training on each subset. A vocabulary stays that of the whole."""
    extractors, outcomes = [Extractor(part, run) for part in model.parts], []
    for rows in subsets:
        key = "fewer", _key(model, encoder, task, run), rows
        record = run.processes.broadcast(partial(_cached, key, run))
        if not record.arrays:
            fewer = task.with_training(rows)
            features = model_features(extractors, fewer, [encoder], task)[encoder]
            record = run.cached(key, partial(_outcome, features, encoder, fewer, run.settings))
        outcomes.append(record.arrays["outcome"])
    return outcomes


def _fit(features: Features, encoder: str, task: PreparedTask, settings: Settings) -> Record:
    train, episodes, name = task.task.train, task.episodes, settings.probe_for(encoder)
    if episodes:
        right = on_host(classify_episodes(features.rows, episodes, name)) == episodes.query_labels
        return Record({"outcome": right}, {"probe": name, **features.notes()})
    trained_on, tested_on = features.rows.to(settings.device).tensor_split([len(train)])
    probe = fit_probe(
        name, trained_on, train.labels, settings.seed, train.groups, settings.balanced
    )
    stored = features.stored_with(probe.head)
    arrays = {
        "outcome": probe.head(tested_on).numpy(force=True),
        "held_out": probe.held_out,
        "held_out_rows": probe.held_out_rows,
    }
    framing = {"with_edges": True} if encoder == REGION_ENCODER else {}
    notes = {"probe": name, **probe.setting, **stored.notes, **framing}
    return Record(arrays | stored.arrays, notes)


def _outcome(features: Features, encoder: str, task: PreparedTask, settings: Settings) -> Record:
    return Record({"outcome": _fit(features, encoder, task, settings).arrays["outcome"]})


def _cached(key: object, run: Run) -> Record:
    return run.cache.get(key) or Record()


def _key(model: Model, encoder: str, task: PreparedTask, run: Run) -> object:
    settings, episodes = run.settings, task.episodes
    parts = [part_key(part, settings) for part in model.parts]
    names = [part.name for part in model.parts if encoder == FUSED]  # Its notes hold them.
    drawn = episodes and (episodes.ways, episodes.support, episodes.queries)
    probe = settings.probe_for(encoder), settings.metric, settings.seed
    return "trial", parts, names, encoder, task.digest, drawn, probe


def _as_trial(record: Record) -> Trial:
    held_out = [record.arrays.pop(name, None) for name in ("held_out", "held_out_rows")]
    return Trial(record.arrays.pop("outcome"), record, *held_out)
