"""Scores and rankings, as the terminal shows them."""

from __future__ import annotations

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from univfast.evaluation import Evaluation
    from univfast.metrics import Interval

_TITLE_WIDTH = 9


def print_evaluation(evaluation: Evaluation, out: str | None) -> None:
    several = len(evaluation.scores.columns) > 1
    if evaluation.episodes:
        _print_episodes(evaluation)
    else:
        kinds = dict.fromkeys(task["metric"] for task in evaluation.details["tasks"].values())
        table = _rounded(evaluation.scores) if several else _with_interval_and_time(evaluation)
        _print_table(f"Test {' or '.join(kinds)} (%)", table)
    if several:  # For one task, the universality metrics only repeat the scores.
        print()
        vdc_factor = evaluation.details["settings"]["vdc_factor"]
        print_ranking(evaluation.metrics, evaluation.ranked_by, evaluation.reference, vdc_factor)
    if tied := evaluation.tied_with_best:
        print(f"\nWithin noise of the first: {', '.join(tied)}")
    print()
    for title, lines in _conclusion(evaluation, out).items():
        for place, line in enumerate(lines):
            print(f"{'' if place else title:<{_TITLE_WIDTH}}{line}")


def _with_interval_and_time(evaluation: Evaluation) -> pd.DataFrame:
    from univfast.evaluation.report.wording import duration

    table, spans = _rounded(evaluation.scores), evaluation.intervals.scores
    interval = (_rounded(spans.low) + " to " + _rounded(spans.high)).iloc[:, 0]
    table.insert(1, "95% interval", interval, allow_duplicates=True)
    if len(seconds := evaluation.seconds_per_image.dropna()):
        times = seconds.map(duration).reindex(table.index, fill_value="-")
        table.insert(2, "network time", times, allow_duplicates=True)
    return table


def _conclusion(evaluation: Evaluation, out: str | None) -> dict[str, list[str]]:
    """The winner, what else would do, and what to type next."""
    from univfast.evaluation.report.commands import next_commands
    from univfast.evaluation.report.wording import counted, duration, measure

    best, tied, fastest = (
        evaluation.best,
        evaluation.tied_with_best,
        evaluation.fastest_within_noise,
    )
    means, spans = evaluation.metrics["Avg"], evaluation.intervals.metrics
    seconds, details = evaluation.seconds_per_image.dropna(), evaluation.details

    def summary(pair: str) -> str:
        interval = f"{spans.low.at[pair, 'Avg']:.1f} to {spans.high.at[pair, 'Avg']:.1f}"
        time = f", {duration(seconds[pair])} an image" if pair in seconds else ""
        return f"{means[pair]:.1f}% {measure(details['tasks'])} (95% interval {interval}){time}"

    lines = {"Best": [best, summary(best)]}
    if len(means) > 1 and not tied:
        lines["Best"].append("every other candidate is clearly behind")
    elif tied and fastest == best:
        lines["Fastest"] = ["no candidate within noise of it has a faster network"]
    elif tied and fastest:
        lines["Fastest"] = [f"{fastest}, of those within noise", summary(fastest)]
    if out is None:
        return lines
    doubts = sum(own["doubtful_labels"] for own in details["diagnoses"].values())
    warning = f"{counted(doubts, 'training label')} to check, in the report"
    return lines | {
        "Data": [warning] if doubts else [],
        "Report": [str(Path(out, "report.html"))],
        "Next": next_commands(best, details, str(out)),
    }


def _print_episodes(evaluation: Evaluation) -> None:
    def with_margins(values: pd.DataFrame, interval: Interval, sign: str = "") -> pd.DataFrame:
        return _rounded(values, sign) + " ± " + _rounded(interval.high - values)

    scores, intervals, reference = evaluation.scores, evaluation.intervals, evaluation.reference
    tasks = evaluation.details["tasks"]
    names = {name: f"{name}\n{task['episodes']['ways']}-way" for name, task in tasks.items()}
    title = "{shots}-shot accuracy (%) with 95% intervals: {episodes:,} episodes, {probe} probe"
    table = with_margins(scores, intervals.scores).rename(columns=names)
    _print_table(title.format(**evaluation.details["settings"]), table)
    if len(scores) > 1:
        print()
        gains = with_margins(scores - scores.loc[reference], intervals.gains, "+")
        _print_table(f"Gain over {reference}, paired by episode", gains.drop(reference))


def print_ranking(metrics: pd.DataFrame, by: str, reference: str, vdc_factor: float) -> None:
    title = f"Ranking by {by} (reference {reference}, VDC factor {vdc_factor:g})"
    _print_table(title, _rounded(metrics))


def _rounded(values: pd.DataFrame, sign: str = "") -> pd.DataFrame:
    return values.map(lambda value: "-" if math.isnan(value) else f"{value:{sign}z.1f}")


def _print_table(title: str, cells: pd.DataFrame) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(str(name), justify="right") for name in cells.columns)
    table = Table("model", *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in cells.itertuples(name=None):
        table.add_row(*row)
    # Names are text, not markup, and a narrow window must not shorten them or the numbers.
    console = Console(markup=False, emoji=False, highlight=False, width=sys.maxsize)
    console.out(title, style="bold")
    console.print(table)
