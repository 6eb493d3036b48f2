"""What each pair costs to run, from the details of an evaluation."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from univfast.evaluation.compare import Comparison
from univfast.evaluation.encoders import passes


def pair_costs(comparison: Comparison, details: Mapping[str, Any], key: str) -> pd.Series:
    """The sum over each pair's networks of what their cards give for one image, or else NaN."""

    def cost(pair: str) -> float:
        model, _, encoder = pair.rpartition(":")
        return passes(encoder) * sum(card.get(key, math.nan) for card in details["models"][model])

    return comparison.scores.index.to_series(name=key).map(cost).astype(float)


def fastest_within_noise(comparison: Comparison, seconds: pd.Series) -> str | None:
    """Among the first pair and those tied with it. Of equally fast ones, the better."""
    leading = seconds[[comparison.best, *comparison.tied_with_best]].dropna()
    return str(leading.idxmin()) if len(leading) else None
