"""Boxes as rows of (x1, y1, x2, y2), and their overlaps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from univfast.metrics.aggregates import Floats

_PAIRS_AT_ONCE = 1 << 14  # few enough to stay in the cache
_SMALLEST = np.finfo(np.float64).smallest_subnormal


class Objects(NamedTuple):
    """What is in one image.

    Attributes:
        boxes: [n, 4]: x1, y1, x2, y2.
        labels: [n].
        difficult: [n], true for boxes that count neither way in detection.
    """

    boxes: ArrayLike
    labels: ArrayLike
    difficult: ArrayLike | None = None


class Detections(NamedTuple):
    """What a model found in one image.

    Attributes:
        boxes: [n, 4]: x1, y1, x2, y2.
        labels: [n].
        scores: [n].
    """

    boxes: ArrayLike
    labels: ArrayLike
    scores: ArrayLike


class LabeledBoxes(NamedTuple):
    """Checked `Objects` or `Detections`, in continuous coordinates."""

    boxes: Floats
    labels: NDArray[Any]
    values: Floats  # the scores, or 1 for a difficult box


def box_iou(first: ArrayLike, second: ArrayLike, inclusive: bool = False) -> Floats:
    """Intersection over union [n, m]; 0 for two empty boxes.

    `inclusive` boxes name their last pixel, so that the width is x2 - x1 + 1.
    """
    rows, columns = as_boxes("first", first, inclusive), as_boxes("second", second, inclusive)
    areas, others = sides(rows).prod(1), sides(columns).prod(1)
    left, top, right, bottom = np.ascontiguousarray(columns.T)
    overlaps = np.empty((len(rows), len(columns)))
    step = max(1, _PAIRS_AT_ONCE // max(1, len(columns)))
    for start in range(0, len(rows), step):
        own = slice(start, start + step)
        x1, y1, x2, y2 = rows[own].T[..., None]
        shared = np.maximum(np.minimum(x2, right) - np.maximum(x1, left), 0)
        shared *= np.maximum(np.minimum(y2, bottom) - np.maximum(y1, top), 0)
        union = np.maximum(areas[own, None] + others - shared, _SMALLEST)
        np.divide(shared, union, out=overlaps[own])
    return overlaps


def sides(boxes: Floats) -> Floats:
    return boxes[:, 2:] - boxes[:, :2]


def as_boxes(name: str, boxes: ArrayLike, inclusive: bool = False) -> Floats:
    table = np.asarray(boxes, np.float64)
    if table.size and (table.ndim != 2 or table.shape[1] != 4):
        raise ValueError(f"{name} must have shape [n, 4], got {list(table.shape)}")
    table = table.reshape(-1, 4)
    if not (np.isfinite(table).all() and (sides(table) >= 0).all()):
        row = np.argmax(~np.isfinite(table).all(1) | (sides(table) < 0).any(1))
        raise ValueError(
            f"{name}[{row}] is {table[row].tolist()}, expected finite x1 <= x2 and y1 <= y2"
        )
    return table + np.array([0, 0, 1, 1]) if inclusive else table


def paired(
    detections: Sequence[Detections], truths: Sequence[Objects], inclusive: bool
) -> list[tuple[LabeledBoxes, LabeledBoxes]]:
    """Each image's detections, best first and in the given order among ties, with its truth."""
    if len(detections) != len(truths) or not len(truths):
        raise ValueError(
            "detections and truths must have one entry for each of at least one image, "
            f"got {len(detections)} and {len(truths)}"
        )
    pairs = []
    for image, (found, truth) in enumerate(zip(detections, truths, strict=True)):
        guesses = _checked(f"detections[{image}]", Detections(*found), inclusive)
        order = np.argsort(-guesses.values, kind="stable")
        ranked = LabeledBoxes(*(part[order] for part in guesses))
        pairs.append((ranked, _checked(f"truths[{image}]", Objects(*truth), inclusive)))
    return pairs


def _checked(name: str, given: Objects | Detections, inclusive: bool) -> LabeledBoxes:
    boxes, labels = as_boxes(f"{name}.boxes", given.boxes, inclusive), np.asarray(given.labels)
    values = np.zeros(len(boxes)) if given[2] is None else np.asarray(given[2], np.float64)
    for field, column in zip(given._fields[1:], (labels, values), strict=True):
        if column.shape != (len(boxes),):
            raise ValueError(
                f"{name}.{field} must have shape [{len(boxes)}], got {list(column.shape)}"
            )
    if np.isnan(values).any():
        raise ValueError(f"{name}.{given._fields[2]} contains NaN")
    return LabeledBoxes(boxes, labels.astype(object), values)
