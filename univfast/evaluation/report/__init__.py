"""One HTML page that needs nothing else: no script, no font and no picture from elsewhere.

`templates/` has the page, and a file for each question that it answers.
"""

from collections.abc import Iterable, Mapping
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd

from univfast.common.records import Record
from univfast.evaluation.compare import Comparison
from univfast.evaluation.compare.costs import fastest_within_noise, pair_costs
from univfast.evaluation.diagnose import GALLERY, Diagnosis
from univfast.evaluation.plan.settings import Run
from univfast.evaluation.report import wording
from univfast.evaluation.report.charts import Axis, scatter
from univfast.evaluation.report.commands import next_commands, repeat_command
from univfast.evaluation.report.experts import expert_tables


def render_report(
    comparison: Comparison,
    diagnoses: Mapping[str, Diagnosis],
    details: Mapping[str, Any],
    checksums: Mapping[str, str],
    run: Run,
) -> str:
    """Return the page, which records the `checksums` of the tables beside it.

    Names are escaped, whatever they hold.
    """

    def render() -> Record:
        return Record(notes={"page": _render(comparison, diagnoses, details, checksums.values())})

    # Compiling the templates takes longer than all the rest of a warm rerun, but for its imports.
    templates = sorted(file.read_bytes() for file in (files(__name__) / "templates").iterdir())
    ends = [e.to_numpy() for own in vars(comparison.intervals).values() for e in vars(own).values()]
    findings = (
        repr([diagnoses, details]),
        checksums,
        ends,
        comparison.reference,
        comparison.ranked_by,
    )
    return run.cached(("report", templates, findings), render).notes["page"]


def _render(
    comparison: Comparison,
    diagnoses: Mapping[str, Diagnosis],
    details: Mapping[str, Any],
    checksums: Iterable[str],
) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=wording.number, counted=wording.counted, duration=wording.duration
    )
    pairs, spans = list(comparison.scores.index), comparison.intervals.metrics
    means = comparison.metrics["Avg"], spans.low["Avg"], spans.high["Avg"]
    seconds = pair_costs(comparison, details, "seconds_per_image")
    widths = {p: max(own["dimension"] for own in details["probes"][p].values()) for p in pairs}
    context = {
        **details,
        "result": comparison,
        "diagnoses": diagnoses,
        "pairs": pairs,
        "best": comparison.best,
        "tied": comparison.tied_with_best,
        "several": len(diagnoses) > 1,
        "measure": wording.measure(details["tasks"]),
        "gains": comparison.scores - comparison.scores.loc[comparison.reference],
        "experts": expert_tables(pairs, details["probes"]),
        "seconds": seconds.dropna().to_dict(),
        "multiply_adds": pair_costs(comparison, details, "multiply_adds").dropna().to_dict(),
        "widths": widths,
        "fastest": fastest_within_noise(comparison, seconds),
        "cost_chart": scatter(1000 * seconds, *means) or scatter(pd.Series(widths), *means),
        "next_commands": next_commands(comparison.best, details, "."),
        "repeat_command": repeat_command(comparison, details),
        "checksums": list(checksums),
        "Axis": Axis,
        "histogram": lambda scores: np.histogram(scores, 10, (0, 100))[0].tolist(),
        "gallery_size": GALLERY,
    }
    return environment.get_template("report.html").render(context)
