"""One HTML page that needs nothing else: no script, no font and no picture from elsewhere."""

import math
import shlex
from importlib.resources import files
from typing import Any

import jinja2

from univfast.evaluation.compare import Comparison
from univfast.evaluation.encoders import REGION_ENCODER
from univfast.evaluation.plan.models import NAME_START
from univfast.evaluation.report.charts import Axis, scatter
from univfast.features.encodings.concepts import REGIONS

_OPTIONS = (
    "size label group images metric probe episodes ways shots queries precision batch_size seed"
)


def render_report(comparison: Comparison, details: dict[str, Any]) -> str:
    """Return the page. Names are escaped, whatever they hold."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = _number
    folder = files(__name__)
    template = environment.from_string((folder / "report.html").read_text("utf-8"))

    metric, intervals = comparison.ranked_by, comparison.intervals
    gains = comparison.scores - comparison.scores.loc[comparison.reference]
    ends = [*intervals.metrics.low[metric], *intervals.metrics.high[metric]]
    return template.render(
        style=(folder / "report.css").read_text("utf-8"),
        result=comparison,
        pairs=list(comparison.metrics.index),
        metric=metric,
        axis=Axis.linear(ends if metric == "Avg" else [0, *ends]),
        gains=gains,
        clear_gains=intervals.gains.excludes_zero,
        largest_gain=gains.abs().to_numpy().max() or 1,
        charts=_cost_charts(comparison, details),
        command=_command(comparison, details),
        **details,
    )


def _number(value: float, sign: str = "") -> str:
    if math.isnan(value):
        return "\N{EN DASH}"
    return f"{value:{sign}z.1f}".replace("-", "\N{MINUS SIGN}")


def _cost_charts(comparison: Comparison, details: dict[str, Any]) -> dict[str, Any]:
    compute, size = {}, {}
    for pair in comparison.metrics.index:
        model, _, encoder = pair.rpartition(":")
        cards = details["models"][model]
        passes = REGIONS if encoder == REGION_ENCODER else 1
        compute[pair] = passes * sum(card.get("multiply_adds", 0) for card in cards) / 1e9
        size[pair] = max(p["dimension"] for p in details["probes"][pair].values())
    costs = {"Billions of multiply-adds per image": compute, "Features per image": size}
    return {
        title: scatter(cost, comparison.metrics["Avg"], comparison.intervals.metrics)
        for title, cost in costs.items()
        if any(cost.values())
    }


def _command(comparison: Comparison, details: dict[str, Any]) -> str | None:
    """The command that repeats the run, unless some model exists only in Python."""
    settings = details["settings"]
    for model, cards in details["models"].items():
        named = all("source" in card or "ready_features" in card for card in cards)
        if not named or not NAME_START.match(model):
            return None
    encoders = dict.fromkeys(pair.rpartition(":")[2] for pair in details["probes"])
    given = [option for option in _OPTIONS.split() if settings[option] is not None]
    lines = [
        ["univfast", "evaluate"],
        *([task["source"]] for task in details["tasks"].values()),
        *(["--model", model] for model in details["models"]),
        [word for encoder in encoders for word in ("--encoder", encoder)],
        *([] if comparison.ranked_by == "Avg" else [["--reference", comparison.reference]]),
        [f"--{o.replace('_', '-')}={settings[o]}" for o in given],
        [f"--device={settings['device'].partition(':')[0]}", "--out", "results"],
    ]
    return " \\\n    ".join(map(shlex.join, lines))
