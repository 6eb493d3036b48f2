"""Detection mAP under the rules of PASCAL VOC and of ILSVRC, in percent."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from univfast.metrics._checks import check_threshold
from univfast.metrics.aggregates import Floats
from univfast.metrics.boxes import Detections, LabeledBoxes, Objects, box_iou, paired, sides
from univfast.metrics.ranking import interpolated

# From the overlaps [detections, true boxes] of one class in one image, best detection first, the
# true boxes and which are difficult, to the true box that each detection takes, or None.
Matcher = Callable[[Floats, Floats, NDArray[np.bool_]], Iterator[Any]]


def voc_detection_map(
    detections: Sequence[Detections],
    truths: Sequence[Objects],
    eleven_point: bool = False,
    threshold: float = 0.5,
    inclusive: bool = True,
) -> float:
    """A detection is matched to the true box that it overlaps most, and is false if that is taken.

    Classes with no true box are left out. `eleven_point` is as in `average_precision`.
    """
    check_threshold(threshold)
    match = partial(_match_as_voc, threshold=threshold)
    return _mean_precision(paired(detections, truths, inclusive), match, eleven_point, ())


def ilsvrc_detection_map(
    detections: Sequence[Detections],
    truths: Sequence[Objects],
    blacklist: Collection[tuple[int, Any]] = (),
    inclusive: bool = True,
) -> float:
    """A detection takes the best free true box whose own threshold it meets.

    A w x h box has the threshold min(0.5, w h / ((w + 10) (h + 10))), which spares small ones.
    `blacklist` holds pairs (the image's position, a label) that are left out on both sides.
    """
    pairs = paired(detections, truths, inclusive)
    return _mean_precision(pairs, _match_as_ilsvrc, False, set(map(tuple, blacklist)))


def _match_as_voc(
    overlaps: Floats, boxes: Floats, difficult: NDArray[np.bool_], threshold: float
) -> Iterator[Any]:
    free = np.ones(len(boxes), bool)
    for row in overlaps:
        best = row.argmax()
        if row[best] >= threshold and free[best]:
            free[best] = difficult[best]
            yield best
        else:
            yield None


def _match_as_ilsvrc(
    overlaps: Floats, boxes: Floats, difficult: NDArray[np.bool_]
) -> Iterator[Any]:
    thresholds = np.minimum(0.5, sides(boxes).prod(1) / (sides(boxes) + 10).prod(1))
    free = np.ones(len(boxes), bool)
    for row in overlaps:
        eligible = row * (free & (row >= thresholds))
        best = eligible.argmax()
        if eligible[best] > 0:
            free[best] = difficult[best]
            yield best
        else:
            yield None


def _mean_precision(
    pairs: list[tuple[LabeledBoxes, LabeledBoxes]],
    match: Matcher,
    eleven_point: bool,
    blacklist: Collection[Any],
) -> float:
    positives: Counter[Any] = Counter()
    scores, hits = defaultdict(list), defaultdict(list)
    for image, (found, truth) in enumerate(pairs):
        for label in dict.fromkeys([*truth.labels, *found.labels]):
            if (image, label) in blacklist:
                continue
            guesses, own = found.labels == label, truth.labels == label
            boxes, difficult = truth.boxes[own], truth.values[own] != 0
            positives[label] += int((~difficult).sum())
            overlaps = box_iou(found.boxes[guesses], boxes)
            taken = match(overlaps, boxes, difficult) if len(boxes) else [None] * len(overlaps)
            for score, box in zip(found.values[guesses], taken, strict=True):
                if box is None or not difficult[box]:
                    scores[label].append(score)
                    hits[label].append(box is not None)
    precisions = [
        interpolated(np.array(scores[label]), np.array(hits[label], bool), count, eleven_point)
        for label, count in (+positives).items()
    ]
    if not precisions:
        raise ValueError("truths must hold at least one box that counts, got none")
    return float(np.mean(precisions))
