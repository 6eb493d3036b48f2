"""A trial is one model, under one encoder, on one task: a probe, and how it did."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from numpy.typing import NDArray

from univfast.common.records import Record, as_arrays
from univfast.evaluation.encoders import concatenate
from univfast.evaluation.episode_classifiers import classify_episodes
from univfast.evaluation.episodes import Episodes
from univfast.evaluation.extraction import Extractor, Features, part_key
from univfast.evaluation.models import Model
from univfast.evaluation.plan import Plan, pair_name
from univfast.evaluation.probe import fit_probe
from univfast.evaluation.settings import Run
from univfast.evaluation.survey import SurveyedTask


@dataclass(frozen=True, eq=False)
class Trial:
    outcome: NDArray  # The decisions [test images, classes], or the accuracy in each episode.
    fitted: Record  # The head and each part's vocabulary; the probe's setting and dimension.


Trials = dict[str, dict[str, Trial]]  # By pair, then by task.


def run_trials(plan: Plan, run: Run) -> Trials:
    trials: Trials = defaultdict(dict)
    number, steps = 0, len(plan.encoders) * len(plan.tasks)
    for model, encoders in plan.encoders.items():
        extractors = [Extractor(part, run) for part in model.parts]
        for surveyed in plan.tasks:
            number, started, task = number + 1, time.perf_counter(), surveyed.task
            step = f"[{number}/{steps}] {model.name} on {task.name}"
            images = len(task.train) + len(task.test)

            episodes = plan.episodes.get(task.name)
            records = {e: _cached(_key(model, e, surveyed, episodes, run), run) for e in encoders}
            if missing := [encoder for encoder in encoders if not records[encoder].arrays]:
                run.progress.start(f"{step}: features", images * len(extractors))
                by_part = [extractor.features(surveyed, missing) for extractor in extractors]
                run.progress.start(f"{step}: probes", len(missing))
                records |= _fit_probes(model, surveyed, episodes, missing, by_part, run)
                del by_part
            for encoder, record in records.items():
                outcome = record.arrays.pop("outcome")
                trials[pair_name(model.name, encoder)][task.name] = Trial(outcome, record)
            took = f"in {time.perf_counter() - started:.1f} s" if missing else "from the cache"
            run.progress.log(f"{step}: {images} images {took}")
    return trials


def _key(
    model: Model, encoder: str, surveyed: SurveyedTask, episodes: Episodes | None, run: Run
) -> object:
    parts = [part_key(part, run.settings) for part in model.parts]
    drawn = episodes and (episodes.ways, episodes.support, episodes.queries)
    return "trial", parts, encoder, surveyed.digest(), drawn, run.settings.probe, run.settings.seed


def _cached(key: object, run: Run) -> Record:
    """The leader's entry, or an empty record: all processes must agree on what is left to do."""
    return run.team.from_leader(lambda: run.cache.get(key) or Record())


def _fit_probes(
    model: Model,
    surveyed: SurveyedTask,
    episodes: Episodes | None,
    encoders: Sequence[str],
    by_part: Sequence[dict[str, Features]],
    run: Run,
) -> dict[str, Record]:
    train, settings = surveyed.task.train, run.settings

    def fit(encoder: str) -> Record:
        parts = [features[encoder] for features in by_part]
        rows = concatenate([part.rows for part in parts])
        if episodes:
            accuracy = episodes.accuracy(classify_episodes(rows, episodes, settings.probe))
            return Record({"outcome": accuracy}, {"dimension": rows.shape[1]})
        rows = rows.to(settings.device)
        head, setting = fit_probe(settings.probe, rows[: len(train)], train.labels, settings.seed)
        arrays = {"outcome": head(rows[len(train) :]).numpy(force=True)}
        arrays |= as_arrays("head", head)
        for index, part in enumerate(parts):
            if part.vocabulary is not None:
                arrays |= as_arrays(f"vocabulary{index}", part.vocabulary)
        return Record(arrays, {**setting, "dimension": rows.shape[1]})

    records = {}
    for encoder, record in zip(encoders, run.team.map(fit, encoders), strict=True):
        if run.team.leads:
            run.cache.put(_key(model, encoder, surveyed, episodes, run), record)
        records[encoder] = record
        run.progress.advance(1)
    return records
