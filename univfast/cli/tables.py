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


def print_evaluation(evaluation: Evaluation, out: str | None) -> None:
    if evaluation.episodes:
        _print_episodes(evaluation)
    else:
        kinds = dict.fromkeys(task["metric"] for task in evaluation.details["tasks"].values())
        _print_table(f"Test {' or '.join(kinds)} (%)", _rounded(evaluation.scores))
    print()
    vdc_factor = evaluation.details["settings"]["vdc_factor"]
    print_ranking(evaluation.metrics, evaluation.ranked_by, evaluation.reference, vdc_factor)
    if tied := evaluation.tied_with_best:
        print(f"\nWithin noise of the first: {', '.join(tied)}")
    if out is not None:
        print(f"\nThe report is {Path(out, 'report.html')}")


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
