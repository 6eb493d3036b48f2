"""The universality metrics of Tamaazousti et al., "Learning More Universal Representations for
Transfer-Learning" (TPAMI, 2020).

With `s` a model's score on a task, `r` the reference's and `b` the best possible:

    Avg   mean of s
    RG    mean of s - r
    VDC   sum of 1000 max(0, 1 - (b - s) / (f (b - r)))^2, the Visual Decathlon score at f = 2
    BC    Borda count: a task gives its worst model 1 point, the next 2, ...; ties share points
    aNRG  mean of 100 (s - r) / (b - r), the share of the reference's error that the model removes
    mNRG  median of the same
"""

import math
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_VDC_POINTS = 1000


def universality(
    table: pd.DataFrame,
    reference: Hashable,
    best: float | Sequence[float] | pd.Series = 100,
    vdc_factor: float = 2,
) -> pd.DataFrame:
    """Aggregate each model's scores over the tasks.

    Args:
        table: Scores, with one row per model and one column per task.
        reference: The row that gains are measured from.
        best: The best possible score, for all tasks or for each. A best of 0 marks a task as an
            error rate, where lower is better; `Avg` is NaN if only some tasks are such.
        vdc_factor: The multiple of the reference's error at which a task stops earning VDC points.

    Returns:
        The columns `Avg RG VDC BC aNRG mNRG`, in the table's row order. A task on which the
        reference is perfect is left out of VDC, aNRG and mNRG, which are NaN if none is left.
    """
    scores = _checked_scores(table)
    if reference not in scores.index:
        rows = ", ".join(map(str, scores.index))
        raise ValueError(f"the reference {reference!r} is not one of the models: {rows}")
    if not 0 < vdc_factor < math.inf:
        raise ValueError(f"vdc_factor must be positive and finite, got {vdc_factor}")

    best_scores = _best_per_task(best, scores.columns)
    errors = _errors(scores.to_numpy(), best_scores)
    _refuse_cells(scores, errors < 0, "is better than the best possible score")
    percentages = scores.to_numpy()[:, best_scores == 100]
    if percentages.size and 0 < percentages.max() <= 1:
        message = "no score is above 1, but the best is 100: for fractions, set best to 1"
        warnings.warn(message, stacklevel=2)

    reference_row = list(scores.index).index(reference)
    if perfect := ", ".join(map(str, scores.columns[errors[reference_row] == 0])):
        message = f"left out of VDC, aNRG and mNRG, as the reference is perfect there: {perfect}"
        warnings.warn(message, stacklevel=2)
    metrics = aggregate(scores.to_numpy(), reference_row, best_scores, vdc_factor)
    return pd.DataFrame(metrics, index=scores.index)


def aggregate(
    scores: Floats, reference: int, best: Floats | float, vdc_factor: float, counted: Any = True
) -> dict[str, Floats]:
    """`universality` for a stack of tables `[..., models, tasks]`, without checks or warnings.

    Tasks that are not `counted` are treated as if the reference were perfect on them.
    """
    errors = _errors(scores, best)
    reference_errors = errors[..., [reference], :]
    relative_errors = errors / np.where(
        counted & (reference_errors > 0), reference_errors, math.nan
    )
    gains = 100 * (1 - relative_errors)
    points = _VDC_POINTS * (1 - relative_errors / vdc_factor).clip(min=0) ** 2
    # A model gets 1 point for itself, 1 for each that it beats and a half for each that it ties.
    rivals = np.moveaxis(errors, -2, 0)[..., None, :]
    borda = 0.5 + sum((1 + np.sign(rival - errors)) / 2 for rival in rivals)
    one_direction = np.unique(np.equal(best, 0)).size == 1
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # No task may be left.
        return {
            "Avg": scores.mean(axis=-1) * (1 if one_direction else math.nan),
            "RG": (reference_errors - errors).mean(axis=-1),
            "VDC": np.where(np.isnan(points).all(axis=-1), math.nan, np.nansum(points, axis=-1)),
            "BC": np.sum(borda, axis=-1),
            "aNRG": np.nanmean(gains, axis=-1),
            "mNRG": np.nanmedian(gains, axis=-1),
        }


def rank(metrics: pd.DataFrame, by: str = "mNRG", costs: pd.Series | None = None) -> pd.DataFrame:
    """Sort the result of `universality`, best first. Ties go by RG, the lower cost, the name."""
    keys = metrics[list(dict.fromkeys([by, "RG"]))].round(9).sort_index()
    keys = keys.assign(saving=0 if costs is None else -costs)
    return metrics.loc[keys.sort_values(list(keys), ascending=False, kind="stable").index]


def gain_metric(metrics: pd.DataFrame) -> str:
    """mNRG, or RG if the reference is perfect on every task and so leaves no error to remove."""
    return "RG" if metrics["mNRG"].isna().all() else "mNRG"


def metrics_as_json(metrics: pd.DataFrame) -> dict[str, dict[str, float | None]]:
    """Return `{model: {metric: value}}`, with None for NaN, which JSON lacks."""
    return {
        str(model): {str(name): None if math.isnan(value) else value for name, value in row.items()}
        for model, row in metrics.iterrows()
    }


def _errors(scores: Floats, best: Floats | float) -> Floats:
    return np.where(np.equal(best, 0), scores, best - scores)


def _checked_scores(table: pd.DataFrame) -> pd.DataFrame:
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"table must be a pandas DataFrame, got {type(table).__name__}")
    if table.empty:
        raise ValueError(f"table needs at least one model and one task, got shape {table.shape}")
    for kind, names in (("model", table.index), ("task", table.columns)):
        if names.has_duplicates:
            raise ValueError(f"the {kind} {names[names.duplicated()][0]!r} appears twice")
    scores = table.apply(pd.to_numeric, errors="coerce").astype(float)
    _refuse_cells(table, ~np.isfinite(scores), "is not a finite number")
    return scores


def _best_per_task(best: float | Sequence[float] | pd.Series, tasks: pd.Index) -> Floats:
    counted = np.ndim(best) == 0 or np.shape(best) == tasks.shape
    if not counted or not np.isfinite(best_scores := pd.Series(best, tasks, float)).all():
        raise ValueError(
            f"best must be one finite number, or one for each of {list(tasks)}, got {best}"
        )
    return best_scores.to_numpy()


def _refuse_cells(
    table: pd.DataFrame, bad: pd.DataFrame | NDArray[np.bool_], complaint: str
) -> None:
    if bad.any(axis=None):
        row, column = np.argwhere(bad)[0]
        raise ValueError(
            f"the score of {table.index[row]!r} on {table.columns[column]!r}, "
            f"{table.iat[row, column]}, {complaint}"
        )
