"""What the scripts in this folder share: their arguments, and the form of their results."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import ttest_rel

TASKS = ("eurosat", "flowers", "grocery", "kth_tips", "omniglot_greek", "white_blood_cells")


def make_parser(description: str | None, quick: str) -> argparse.ArgumentParser:
    """`quick` says what --quick gives up."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--quick", action="store_true", help=quick)
    return parser


class Report:
    """Prints each result as it comes, and at the end all of them as one line of JSON."""

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []

    def add(
        self,
        method: str,
        variant: str,
        metric: str,
        value: float,
        baseline: str,
        baseline_value: float,
        interval: tuple[float, float] | None = None,
    ) -> None:
        """`interval` is the 95% interval of `value - baseline_value`."""
        row = {"method": method, "variant": variant, "metric": metric, "value": _round(value)}
        row |= {"baseline": baseline, "baseline_value": _round(baseline_value)}
        line = f"{method:18} {variant:44} {metric} {value:5.1f}   {baseline} {baseline_value:.1f}"
        if interval is not None:
            row["gain_interval"] = [_round(end) for end in interval]
            line += f"   gain {interval[0]:+.1f} to {interval[1]:+.1f}"
        print(line, flush=True)
        self.rows.append(row)

    def add_seeds(
        self, method: str, variant: str, metric: str, own: ArrayLike, baseline: str, base: ArrayLike
    ) -> None:
        """From a score for each seed, with Student's interval for the paired difference."""
        own, base = np.asarray(own), np.asarray(base)
        interval = ttest_rel(own, base).confidence_interval() if np.ptp(own - base) else None
        self.add(method, variant, metric, own.mean(), baseline, base.mean(), interval)

    def finish(self) -> None:
        print(json.dumps(self.rows))


def _round(value: float) -> float:
    return round(float(value), 2)
